"""`--kernel` means the same in every command, also where a template's variable has another name than the template."""

import json
import sys
from pathlib import Path

import pytest

from tests.server.test_client import scripted
from tests.support import ROOT, python, store_winner, tuner, tuner_json
from tuner import api, templates
from tuner.tables import export

SOURCE = (ROOT / "examples" / "double.py").read_text()
MINE = "mine.py:double"


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNER_DB", "t.db")
    Path("mine.py").write_text(SOURCE.replace('name="double"', 'name="twice"') + "print('loading')\n")
    # Another template has the name of that variable.
    for kernel in ("twice", "double", "gemm"):
        store_winner("t.db", {"n": 1}, {"B": 1}, kernel=kernel)


def options(*kernels):
    return [word for kernel in kernels for word in ("--kernel", kernel)]


def best(*kernels):
    return [each["kernel"] for each in tuner_json("best", *options(*kernels))["results"]]


def exported(*kernels):
    assert tuner("export", "--out", "t.json", "--device", "none", *options(*kernels)).exit_code == 0
    return [row["kernel"] for row in json.loads(Path("t.json").read_text())["rows"]]


@pytest.mark.parametrize("read", [best, exported])
def test_a_file_names_its_variable_and_the_option_repeats(read):
    assert read(MINE) == read("TWICE") == read("twice", MINE, MINE) == ["twice"]
    assert read(MINE, "gemm") == ["gemm", "twice"]
    assert read() == ["double", "gemm", "twice"]


def test_the_api_takes_one_kernel_or_several():
    template = templates.load(MINE)
    for given, names in ((MINE, ["twice"]), (template, ["twice"]), ([template, "gemm"], ["gemm", "twice"])):
        assert [each.kernel for each in api.best(given)] == names
        assert api.export("t.json", kernel=given, device="none").rows == len(names)


def test_export_checks_each_kernels_rows_with_its_own_template(monkeypatch):
    checked = {}
    monkeypatch.setattr(export, "_validate", lambda db, kernel, name, *_: checked.update({name: kernel}))
    api.export("t.json", kernel=[MINE, "twice", "GEMM"], device="cuda")
    assert checked == {"twice": MINE, "gemm": "gemm"}


def test_dump_takes_a_file():
    store_winner("t.db", {"n": 2}, {"B": 1}, kernel="twice")
    assert "of 2 shape(s)" in tuner("db", "dump", "--out", "t.csv", *options(MINE)).stdout
    assert "choose one with --kernel" in tuner("db", "dump", "--out", "t.csv", *options(MINE, "gemm")).stderr


@pytest.mark.parametrize("kernel", ["elsewhere.py:twice", "mine.py:twice"])
def test_a_template_that_cannot_be_loaded_falls_back_to_the_stored_name(kernel):
    assert best(kernel) == ["twice"]
    assert "Using the stored results of twice" in tuner("best", *options(kernel)).stderr


@pytest.mark.parametrize(
    ("kernels", "words"),
    [
        (["mine.py"], "write mine.py:double"),
        (["mine.py:triple"], "template in mine.py"),
        (["elsewhere.py:triple"], "no Python file"),
        ([MINE, "copy.py:double"], "two of the given templates are named twice"),
    ],
)
def test_a_bad_value_is_refused_as_search_refuses_it(kernels, words):
    Path("copy.py").write_text(Path("mine.py").read_text())
    for command in (["best"], ["export", "--out", "t.py"], ["search", "--shape", "n=8", "--device", "cpu"]):
        result = tuner(*command, *options(*kernels))
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_shapes_are_gathered_for_several_kernels():
    def gathered(*arguments):
        return [(each["kernel"], each["shape"]["n"]) for each in tuner_json("shapes", *arguments)]

    assert gathered(*options(MINE, f"{ROOT}/examples/double.py:double"), "--shape", "n=8") == [
        ("twice", 8),
        ("double", 8),
    ]
    rows = [("twice", "n=8"), ("gemm", "8x16x32"), ("attn", "1x2x32x16")]
    Path("s.json").write_text(json.dumps([{"kernel": kernel, "shape": shape} for kernel, shape in rows]))
    arguments = *options(MINE, "gemm"), "--shapes", "s.json"
    assert gathered(*arguments) == [("twice", 8), ("gemm", 16)]
    notes = tuner("shapes", *arguments).stderr.removeprefix("loading\n")
    assert notes.endswith(": left out the rows of attn, as --kernel is twice and gemm\n") and notes.count("\n") == 1
    Path("s.csv").write_text("kernel,m,n,k\ngemm,8,16,32\n")
    assert gathered(*options("attn", "gemm"), "--shapes", "s.csv") == [("gemm", 16)]


def test_a_server_is_sent_only_names():
    with scripted(*[(429, {"error": "full"})] * 4) as (url, asked):
        for kernels in ([], [MINE], [MINE, "gemm"]):
            tuner("export", "--server", url, "--out", "t.py", *options(*kernels))
        tuner("search", "--server", url, "--shape", "n=8", *options(MINE))
    assert [body["kernel"] for _, body in asked[:3]] == [None, "twice", ["twice", "gemm"]]
    assert asked[3][1]["shapes"] == [{"kernel": "twice", "shape": "n=8"}]


@pytest.mark.service
def test_plain_names_need_no_torch():
    code = """
import sys
from tests.support import tuner
names = "--kernel", "twice", "--kernel", "gemm"
commands = ["best"], ["export", "--out", "t.py", "--device", "none", "--max-configs", "1"]
print([tuner(*command, *names).exit_code for command in commands], "torch" in sys.modules)
"""
    assert python(code, PYTHONPATH=":".join([str(ROOT), *sys.path])) == "[0, 0] False\n"
