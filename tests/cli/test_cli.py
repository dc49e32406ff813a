import os

import click
import pytest
from click.testing import CliRunner

from tests.support import ROOT, store_winner, tuner
from tuner import templates
from tuner.cli import display, main
from tuner.errors import BadInput
from tuner.search import plan
from tuner.workloads import shapes

GEMM = "search", "--device", "cpu", "--kernel", "gemm", "--shape"
OWN = "search", "--device", "cpu", "--shape", "n=8", "--kernel"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((*OWN, "gem"), "did you mean gemm"),
        ((*OWN, "missing.py:x"), "no Python file"),
        ((*OWN, "broken.py:x"), "SyntaxError"),
        ((*OWN, ROOT / "examples/double.py"), "double.py:double"),
        ((*OWN, f"{ROOT}/examples/double.py:doubel"), "did you mean double"),
        ((*GEMM, "m=8,n=8,k=8,bais=1"), "did you mean bias"),
        ((*GEMM, "8x0x8"), "must be positive"),
        ((*GEMM, "4096x4096x4096"), "too large for Triton's interpreter"),
        ((*GEMM, f"{10**15}x{10**15}x{10**15}"), "cannot fit"),
        ((*GEMM, "8x8x8", "--trials", 0), "--trials"),
        ((*GEMM, "8x8x8", "--time", "soon"), "such as 90s"),
        ((*GEMM, "8x8x8", "--set", "BLOCK_M"), "KNOB=a,b"),
        ((*GEMM, "8x8x8", "--device", "tpu"), "unknown device"),
        ((*GEMM, "8x8x8", "--device", "cuda:99"), "no device cuda:99"),
        ((*GEMM, "8x8x8", "--db", "broken.py"), "not a tuner database"),
        ((*GEMM, "8x8x8", "--db", "no/such/t.db"), "make the folder"),
        (("best",), "run `tuner search` first"),
        (("export", "--out", "t.txt"), ".py or .json"),
        (("serach",), "serach"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, monkeypatch, args, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("def (")
    result = tuner(*args)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in line
    assert os.listdir() == ["broken.py"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((["export", "--device", "none"], name) for name in ("t.py", "t.json")),
        *((["report"], name) for name in ("r.html", "r.csv", "r.md")),
        (["db", "dump"], "d.csv"),
    ],
)
def test_out_replaces_only_the_commands_own_kind_of_file(tmp_path, command, name):
    store_winner(db := tmp_path / "t.db", {"m": 1}, {"B": 64})
    out, mine = tmp_path / name, 'FORMAT = 1\n{"format": 1}\nshape,kernel\n'
    out.write_text(mine)
    refused = tuner(*command, "--out", out, "--db", db)
    assert (refused.exit_code, "that tuner wrote" in refused.stderr, out.read_text()) == (2, True, mine)
    out.write_text("")
    assert [tuner(*command, "--out", out, "--db", db).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["table.py", "table.json"])
def test_a_released_table_can_be_replaced(tmp_path, name):
    store_winner(db := tmp_path / "t.db", {"m": 1}, {"B": 64})
    (out := tmp_path / name).write_bytes((ROOT / "tests/release/files" / name).read_bytes().replace(b"\n", b"\r\n"))
    assert tuner("export", "--device", "none", "--out", out, "--db", db).exit_code == 0


def test_debug_shows_the_traceback():
    assert "Traceback" in tuner(*OWN, "gem", "--debug").stderr


def test_a_shape_must_fit_the_devices_memory():
    template = templates.load("gemm")
    plan.check_fits(template, shapes.parse(template, "4096x4096x4096"), "Card", 2**30)
    with pytest.raises(BadInput, match="cannot fit Card"):
        plan.check_fits(template, shapes.parse(template, "40000x40000x16"), "Card", 2**30)


def test_kernels_and_devices():
    listing = tuner("kernels", "--device", "cpu").stdout
    assert all(word in listing for word in ("attn", "gemm", "hkv", "BLOCK_K", "m x n x k"))
    assert "\n    DOWN_BLOCK_M  16, 32, 64\n    DOWN_BLOCK_N" in listing and "\n    GATHER        1, 0\n" in listing
    assert tuner("devices").stdout.splitlines()[-1].startswith("cpu")


def test_best_shows_the_winner_and_suggests_a_kernel(tmp_path):
    store_winner(tmp_path / "t.db", {"m": 64}, {"B": 1}, default={"B": 2})
    assert "10.00 us  B=1  (2.00x the default)" in tuner("best", "--db", tmp_path / "t.db").stdout
    assert "did you mean gemm" in tuner("best", "--db", tmp_path / "t.db", "--kernel", "gem").stderr


def test_a_heading_is_bold_up_to_its_marks_whatever_the_device_is_called(tmp_path):
    store_winner(db := tmp_path / "t.db", {"m": 64}, {"B": 1}, device="Card [A]", timing="interpreter")
    heading, *rest = CliRunner().invoke(main, ["best", "--db", str(db)], color=True).stdout.splitlines()
    assert heading == click.style("gemm m=64 on Card [A]", bold=True) + " [interpreter]"
    assert rest == tuner("best", "--db", db).stdout.splitlines()[1:]


def test_a_stray_url_is_quoted_without_its_password():
    result = tuner("best", "postgresql://me:secret@127.0.0.1/db")
    assert (result.exit_code, "me@127.0.0.1" in result.stderr, "secret" in result.stderr) == (2, True, False)


def test_a_table_keeps_text_as_it_is_and_is_never_cut(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    text = "[bold]x[/bold] :smile: [/oops] " + "y=1, " * 100 + "z"
    display.print_table("><", [("count", "shape"), (7, text)])
    assert capsys.readouterr().out == f"count  shape\n    7  {text}\n"
