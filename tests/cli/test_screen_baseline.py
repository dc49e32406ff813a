"""`tuner screen --baseline`."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT, tuner, tuner_json
from tuner import screen
from tuner.backends import choose_target
from tuner.backends.base import Usage
from tuner_db import Screened

SUBJECT = "--kernel", "double.py:double", "--shape", "1024", "--target", "cuda:90"
CHECK = "screen", "--baseline", "b.json"
USAGE = {"shared": 0, "regs": 32, "spills": 0, "matrix_unit": True, "block_loads": True}


def others(**kernels):
    return {"other_kernels": {name: USAGE | figures for name, figures in kernels.items()}}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/double.py", tmp_path)


@pytest.fixture
def compiled(monkeypatch):
    """Scripts the compiler: maps a BLOCK to the figures that differ from USAGE, or to an error."""
    script = {}

    def compile_configs(pool, configs, timeout_s, progress):
        for config in configs:
            found = script.get(config["BLOCK"], {})
            yield Screened(config, {}, found) if isinstance(found, str) else Screened(config, USAGE | found, "")

    monkeypatch.setattr(screen, "compile_pool", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(screen, "compile_configs", compile_configs)
    return script


def write(*options):
    result = tuner(*CHECK, *SUBJECT, "--set", "num_warps=4", "--update", *options)
    assert result.exit_code == 0, result.stderr


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def check(*options):
    """Returns the exit status, and each config's BLOCK, verdict and reason, where that is not `same`."""
    result = tuner(*CHECK, "--json", *options)
    found = json.loads(result.stdout)
    assert found["ok"] == (result.exit_code == 0)
    rows = [row for each in found["screenings"] for row in each["results"] if row["verdict"] != "same"]
    return result.exit_code, [(row["config"]["BLOCK"], row["verdict"], row["reason"]) for row in rows]


@pytest.mark.parametrize(
    ("before", "after", "status", "verdict"),
    [
        ({}, {"regs": 64, "shared": 1024}, 0, None),
        ({}, {"spills": 4}, 1, ("worse", "spills went from 0 to 4 B")),
        ({"spills": 100}, {"spills": 109}, 0, None),
        ({"spills": 100}, {"spills": 111}, 1, ("worse", "spills went from 100 to 111 B")),
        ({"spills": 100}, {"block_loads": False}, 1, ("worse", "lost block loads")),
        ({}, {"matrix_unit": False}, 1, ("worse", "lost matrix instructions")),
        ({"block_loads": False}, {}, 0, ("better", "gained block loads")),
        (others(b={}), others(b={"spills": 8}), 1, ("worse", "b: spills went from 0 to 8 B")),
        ({"spills": 99} | others(b={}), others(b={"block_loads": False}), 1, ("worse", "b: lost block loads")),
        (others(b={"spills": 8}), others(b={}), 0, ("better", "b: spills went from 8 to 0 B")),
        ({}, others(added={"spills": 8}), 1, ("worse", "added: spills went from 0 to 8 B")),
        (others(b={"spills": 8}), others(added={"matrix_unit": False}, b={"spills": 8}), 0, None),
        (others(b={"spills": 8}), others(renamed={"spills": 8}), 0, None),
        (others(b={}), others(renamed={"matrix_unit": False}), 1, ("worse", "renamed: lost matrix instructions")),
        (others(removed={}), {}, 0, None),
        ({}, "too large", 1, ("failed", "too large")),
        ("too large", "too large", 0, ("skipped", "too large")),
        ("too large", {}, 0, ("better", "it now compiles and fits")),
    ],
)
def test_verdicts(compiled, before, after, status, verdict):
    compiled[64] = before
    write()
    compiled[64] = after
    assert check() == (status, [(64, *verdict)] if verdict else [])


def test_the_same_configs_are_compared_after_the_template_changes(compiled):
    write()
    edit("double.py", "[64, 128, 256]", "[128, 512]")
    edit("double.py", '"num_warps": 4}', '"num_warps": 4, "num_stages": 2}')
    compiled |= {64: {"spills": 8}, 512: {"spills": 8}}
    assert check() == (1, [(64, "worse", "spills went from 0 to 8 B")])

    edit("double.py", "    launch=launch,", '    launch=launch, legal=lambda config, *_: config["BLOCK"] > 64,')
    edit("double.py", '"BLOCK": 128', '"BLOCK": 512')
    new_default = "spills went from 0 to 8 B; the new default, against BLOCK=128,num_warps=4"
    assert check() == (1, [(512, "worse", new_default), (64, "missing", "the template no longer allows it")])
    assert "Wrote 3 config(s)" in tuner(*CHECK, "--update").stdout
    assert check() == (0, [])


def test_a_baseline_holds_several_screenings_and_works_from_any_folder(compiled, monkeypatch):
    write()
    write("--target", "CUDA:80")
    written = Path("b.json").read_text()
    write("--seed", 1)
    assert (Path("b.json").read_text(), os.path.exists("tuner.db")) == (written, False)
    os.mkdir("inner")
    monkeypatch.chdir("inner")
    for options, targets in ((), ["cuda:80", "cuda:90"]), (("--target", "cuda:90"), ["cuda:90"]):
        found = tuner_json("screen", "--baseline", "../b.json", "--kernel", "../double.py:double", *options)
        assert [each["target"] for each in found["screenings"]] == targets


def test_another_compiler_is_named_and_the_verdicts_still_count(compiled):
    write()
    assert "another compiler" not in tuner(*CHECK).stderr
    edit("b.json", '"compiler": "', '"compiler": "old ')
    compiled[64] = {"spills": 8}
    result = tuner(*CHECK)
    assert (result.exit_code, "another compiler (old " in result.stderr) == (1, True)
    assert "1 worse, 2 same\n  worse  BLOCK=64,num_warps=4  (spills went from 0 to 8 B)" in result.stdout


def test_comparing_nothing_fails_and_a_broken_kernel_is_not_written(compiled):
    write()
    edit("b.json", '"error": null', '"error": "too large"')
    written = Path("b.json").read_text()
    compiled |= dict.fromkeys((64, 128, 256), "too large")
    for options, words in ((), "nothing was compared"), (["--update"], "nothing was written"):
        result = tuner(*CHECK, *options)
        assert (result.exit_code, words in result.stderr, Path("b.json").read_text()) == (1, True, written)


@pytest.mark.parametrize(
    ("change", "args", "words"),
    [
        (None, ("screen", "--baseline", "none.json"), "there is no baseline"),
        (None, (*CHECK, "--target", "cuda:80"), "no such screening"),
        (None, (*CHECK, "--trials", 2), "--trials chooses new configs"),
        (None, ("screen", *SUBJECT, "--update"), "add --baseline"),
        (None, ("screen", *SUBJECT[:4]), "missing --target"),
        (None, ("screen", *SUBJECT, "--baseline", "no/b.json", "--update"), "make it first"),
        (None, ("screen", *SUBJECT, "--baseline", "double.py", "--update"), "is not a baseline"),
        (('"spills": 0', '"spills": "0"'), CHECK, "config 1 of screening 1 has no valid 'spills'"),
        (('"spills": 0', '"spills": null'), CHECK, "neither results nor an error"),
        (('"error"', '"other_kernels": [], "error"'), CHECK, "no valid 'other_kernels'"),
        (('"error"', '"other_kernels": {"b": {}}, "error"'), CHECK, "kernel 'b' in config 1"),
        (('"screenings": [', '"screenings": [], "unused": ['), CHECK, "has no screenings: add one"),
        (('"screen_baseline": 1', '"screen_baseline": 2'), CHECK, "upgrade it"),
        (("double.py", "moved.py"), CHECK, "cannot screen moved.py:double n=1024 for cuda:90 of b.json"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(compiled, change, args, words):
    write()
    if change:
        edit("b.json", *change)
    files = {path: path.read_text() for path in Path().glob("*.*")}
    result = tuner(*args)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, words in line) == (2, True)
    assert {path: path.read_text() for path in Path().glob("*.*")} == files


def test_a_baseline_alone_has_the_other_launches(compiled, monkeypatch):
    edit("double.py", "    return out", "    double_kernel[(1,)](x, out, 1, 64)\n    return out")
    usages = iter([Usage(**USAGE), Usage(**USAGE | {"spills": 8})])
    target = SimpleNamespace(hardware=choose_target("cuda:90").hardware, open=lambda: None)
    target.build = lambda *_: next(usages)
    worker = screen.ScreenWorker("double.py:double", {"n": 1024}, target)
    compiled[128] = worker.screen({"BLOCK": 128, "num_warps": 4}).kernel_metadata
    assert compiled[128] == USAGE | others(**{"double_kernel (launch 2)": {"spills": 8}})

    pool = SimpleNamespace(call=lambda work: work(worker))
    monkeypatch.setattr(screen, "compile_pool", lambda *_: contextlib.nullcontext(pool))
    for _ in ("compiled", "stored"):
        (row,) = tuner_json("screen", *SUBJECT, "--trials", 1)
        assert row.keys() == {"config", "error", *USAGE}


@pytest.mark.service
def test_an_edit_that_loses_the_matrix_instructions_fails_with_the_real_compiler():
    load, square = "2 * tl.load(x_ptr + i, i < n)", "tl.load(x_ptr + i, i < n).reshape(16, 16).to(tl.float16)"
    edit("double.py", load, f"tl.dot({square}, {square}).reshape(BLOCK)")
    edit("double.py", '"BLOCK": 128', '"BLOCK": 256')
    write("--trials", 1)
    edit("double.py", f"tl.dot({square}, {square}).reshape(BLOCK)", load)
    assert check() == (1, [(256, "worse", "lost matrix instructions")])
