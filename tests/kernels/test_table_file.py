"""Reading .py and .json tables: what formatters and editors make of them, and the limits."""

import ast
import json
import random
import subprocess
import sys
import tracemalloc

import pytest

from tests.support import ROOT
from tuner.tables import python_format
from tuner_kernels.runtime import python_table, table_file
from tuner_kernels.runtime.table_file import read

RELEASED = ROOT / "tests" / "release" / "files"
SETUP = {"kernel": "k", "device": "d", "template": "", "triton": "", "driver": "", "defaults": {}, "same_as": {}}


def table(*rows):
    base = {"kernel": "k", "device": "d", "shape": {"n": 1}, "config": {"B": 1, "num_warps": 4}, "host": {}}
    return {"format": 1, "setups": [SETUP], "rows": [base | {"timing": "device"} | row for row in rows]}


def rows_of(path, text):
    path.write_bytes(text.encode())
    return read(path).rows


@pytest.fixture
def as_if_large(monkeypatch):
    """Python's parser may have the released table's header and functions, but not its rows too."""
    source = (RELEASED / "table.py").read_text()
    rows = source[source.index("ROWS = [") : source.index("_INDEX = ")]
    monkeypatch.setattr(python_table, "MAX_AST_CHARACTERS", len(source) - len(rows) // 2)
    return source


EDITS = {
    "none": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "one line": lambda text: ast.unparse(ast.parse(text)),
    "comments": lambda text: text.replace("}},\n", "}},  # it's ] {\n").replace("ROWS = [", "ROWS = [ # rows"),
    "spaced options": lambda text: text.replace("num_warps=", "num_warps = "),
    "code": lambda text: f"raise SystemExit\n{text}",
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_large_python_table_loads_after_an_edit(tmp_path, as_if_large, edit):
    assert rows_of(tmp_path / "t.py", EDITS[edit](as_if_large)) == read(RELEASED / "table.json").rows


@pytest.mark.service
@pytest.mark.parametrize("width", [40, 88])
def test_a_large_python_table_loads_after_a_formatter(tmp_path, as_if_large, monkeypatch, width):
    command = [sys.executable, "-m", "ruff", "format", "--isolated", f"--line-length={width}", "-"]
    text = subprocess.run(command, input=as_if_large, capture_output=True, text=True, check=True).stdout
    monkeypatch.setattr(python_table, "MAX_AST_CHARACTERS", len(text) - len(as_if_large) // 3)
    assert rows_of(tmp_path / "t.py", text) == read(RELEASED / "table.json").rows


def test_other_literals_load_in_a_small_table_and_are_named_in_a_large_one(tmp_path, as_if_large, monkeypatch):
    text = as_if_large.replace("'sq': 32", "'sq': (0x20)", 1)
    with pytest.raises(ValueError, match="line 23 is cut short, or is not a plain literal"):
        rows_of(tmp_path / "t.py", text)
    monkeypatch.undo()
    assert rows_of(tmp_path / "t.py", text) == read(RELEASED / "table.json").rows


def test_any_value_reads_back_from_python_as_from_json(tmp_path, monkeypatch):
    rng = random.Random(0)
    words = ["'", '"', "\\", "\n", "#", "]", ",}", "None", "triton.Config(", "x=", "é", "😀", "\t", " ", "\0", "1e5"]

    def value():
        text = "".join(rng.choices(words, k=rng.randrange(4)))
        return rng.choice([text, text, None, True, False, -3, 1, 1.0, 2**70, 1e-7, -1e22, float("inf")])

    data = table(
        *({"shape": {"a": value()}, "config": {f"_{value()}": value(), "maxnreg": value()}} for _ in range(300))
    )
    monkeypatch.setattr(python_table, "MAX_AST_CHARACTERS", 5000)
    for name, text in (("t.py", python_format.render(data)), ("t.json", json.dumps(data))):
        found = [(row.shape, row.config) for row in rows_of(tmp_path / name, text)]
        assert repr(found) == repr([(row["shape"], row["config"]) for row in data["rows"]])


def test_rows_in_a_string_are_not_the_tables(tmp_path):
    text = '"""\nROWS = []\n"""\n' + python_format.render(table({}))
    assert len(rows_of(tmp_path / "t.py", text)) == 1


@pytest.mark.parametrize("name", ["t.py", "t.json"])
def test_a_row_takes_a_few_kilobytes_to_load(tmp_path, name):
    data = json.loads((RELEASED / "table.json").read_text())
    data["rows"] *= 60
    (tmp_path / name).write_text(python_format.render(data) if name == "t.py" else json.dumps(data, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        # A read reserves the whole limit, though it touches only what the file fills.
        patch.setattr(table_file, "MAX_BYTES", (tmp_path / name).stat().st_size)
        tracemalloc.start()
        count, peak = len(read(tmp_path / name).rows), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak / count < 5000


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.py", "ROWS = " + "[" * 100_000, "nested too deeply"),
        ("t.py", "FORMAT = " + "[" * 100_000, "too many nested"),
        ("t.py", "FORMAT = " + "-" * 100_000 + "1", "nested too deeply"),
        ("t.py", "FORMAT = 1" + "+1" * 20_000, "nested too deeply"),
        ("t.py", "#" * 2**21, "no list named ROWS"),
        ("t.py", python_format.render(table({}, {})).partition("\n]\n\n_INDEX")[0], "never closed"),
        ("t.json", "[]" * 1_500_000, "limit of 200,000 rows"),
        ("t.json", '{"format": "1"}', "its format is '1'"),
        ("t.json", "," * 13_000_000, "limit of 200,000 rows"),
        ("t.py", "ROWS = [" + "None" * 20_000, "never closed"),
        ("t.json", json.dumps(table({}, {"config": {"B": [1]}})), r"row 2: B is \[1\]"),
        ("t.json", json.dumps(table({"us": 10**400})), "row 1: int too large"),
        ("t.json", json.dumps(table({"near": [["n"]]})), "row 1"),
        ("t.json", json.dumps(table() | {"rows": [5]}), "row 1: it is 5"),
        ("t.json", json.dumps(table() | {"rows": [{"kernel": "k"}]}), "row 1: it has no 'device'"),
        ("t.json", json.dumps(table({"shape": []}, {"host": 1}) | {"format": 2}), "upgrade"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_table_gets_one_line(tmp_path, name, text, words):
    with pytest.raises(ValueError, match=words) as caught:
        rows_of(tmp_path / name, text)
    assert str(caught.value).startswith(str(tmp_path / name))
    assert "\n" not in str(caught.value)


def test_the_limits_on_rows_and_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_ROWS", 20)
    assert len(rows_of(tmp_path / "t.json", json.dumps(table(*[{"near": [], "sample": {}}] * 20)))) == 20
    with pytest.raises(ValueError, match="limit of 20 rows"):
        rows_of(tmp_path / "t.json", json.dumps(table(*[{}] * 21)))
    monkeypatch.setattr(table_file, "MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        rows_of(tmp_path / "t.json", " " * 2**21)
