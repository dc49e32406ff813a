import os
import signal
import subprocess
import sys

import pytest

from tests.kernels.pinning_support import autotuned, write_table
from tests.support import tuner

PROGRAM = """
import multiprocessing, os, sys

def step():
    from tests.kernels.pinning_support import autotuned, block_of
    print(block_of(autotuned(), 50), flush=True)

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    print(sys.argv[1:], "triton" in sys.modules, flush=True)
    os.chdir("/")
    child = multiprocessing.get_context("spawn").Process(target=step)
    child.start()
    child.join()  # Two processes that print at once can mix their lines.
    step()
    sys.exit(7)
"""


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "t.json", autotuned(), [(40, 32)])


def start(folder, *args):
    command = [sys.executable, "-m", "tuner", "pin", *args]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


@pytest.mark.service
def test_a_program_and_its_children_are_pinned(tmp_path, table):
    (tmp_path / "train.py").write_text(PROGRAM)
    write_table(tmp_path / "later.json", autotuned(), [(40, 64)])
    options = ["--table", "t.json", "--table", "later.json", "--on-miss", "nearest"]
    with start(tmp_path, *options, "--", sys.executable, "train.py", "--debug", "--", "-h") as process:
        assert process.stdout.read().splitlines() == ["['--debug', '--', '-h'] False", "64", "64"]
    assert process.returncode == 7


@pytest.mark.service
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_program(tmp_path, table, sent):
    with start(tmp_path, "--table", table, "--", "sh", "-c", "echo ready; exec sleep 30") as process:
        process.stdout.readline()
        process.send_signal(sent)
    assert process.returncode == -sent


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--table t.json", "no command is given"),
        ("-- true", "no table is given"),
        ("--table t.json -- train.py", "write `python train.py`"),
        (f"--table t.json -- {sys.executable} -uI train.py", "with -uI, Python does not load"),
        ("--table none.json -- true", "does not exist"),
        ("--table bad.json -- true", "is not a table"),
        ("--table a:b.json -- true", "separates tables"),
        ("--table t.json --on-miss near -- true", "is not one of"),
    ],
)
def test_bad_input_stops_before_the_program(tmp_path, table, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the program started"))
    for name in ("bad.json", "a:b.json"):
        (tmp_path / name).write_text("[]")
    result = tuner("pin", *args.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
