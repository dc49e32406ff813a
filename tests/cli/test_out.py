"""An --out that cannot be written, and a write that is interrupted."""

import signal
import subprocess
import sys

import pytest

from tests.support import store_winner, tuner


@pytest.mark.parametrize("folder", ["t.db/inside", "missing", "loop", "x" * 300])
@pytest.mark.parametrize(
    ("command", "name"), [("export --device none", "t.json"), ("report", "r.csv"), ("db dump", "d.csv")]
)
def test_a_folder_that_cannot_be_entered_is_one_line(tmp_path, command, name, folder):
    store_winner(tmp_path / "t.db", {"m": 1}, {"B": 1})
    (tmp_path / "loop").symlink_to("loop")
    result = tuner(*command.split(), "--db", tmp_path / "t.db", "--out", tmp_path / folder / name)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, line.endswith("choose another --out")) == (2, True)


@pytest.mark.service
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_during_a_write_leaves_a_whole_file_and_no_other(tmp_path, number):
    (out := tmp_path / "t.json").write_text("old")
    code = f"""
import os, pathlib, signal
from tuner.files import write_atomically
signal.signal(signal.SIGHUP, signal.SIG_DFL), signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda _: os.kill(os.getpid(), {number})
write_atomically(pathlib.Path({str(out)!r}), "new")
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -number
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "old" if number == signal.SIGINT else "new")
