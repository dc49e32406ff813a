"""A user's template may be older than the built-in that has its name. Each runs only its own rows."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.test_lookup import write
from tests.support import DOUBLE, ROOT, tuner, tuner_json
from tuner import templates
from tuner.errors import BadInput
from tuner_kernels import pinned, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import lookup
from tuner_kernels.runtime import table as tables
from tuner_kernels.version import RESERVED_NAMES, is_builtin_result, template_version

NEWER_NAMES = sorted(templates.BUILT_IN.keys() - RESERVED_NAMES)
CPU = hardware_of(torch.device("cpu"))

pytestmark = pytest.mark.filterwarnings("error:The table")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def renamed(name, original=DOUBLE):
    source = (
        f"import dataclasses\nfrom tuner import templates\nmine = dataclasses.replace(templates.load({original!r}), "
    )
    Path("mine.py").write_text(f"{source}name={name!r})")
    return "mine.py:mine"


def test_the_reserved_names_are_those_of_the_release():
    assert sorted(RESERVED_NAMES) == ["attn", "attn-decode", "attn-sparse", "attn-varlen", "gemm"]


@pytest.mark.parametrize("name", NEWER_NAMES)
def test_the_template_loads_and_reads_its_own_shapes(name):
    assert not is_builtin_result(name, template_version(templates.load(renamed(name)), "cpu"))
    Path("misses.jsonl").write_text(json.dumps({"kernel": name, "shape": {"n": 7}, "count": 2}))
    found = tuner_json("shapes", "--kernel", renamed(name), "--shape", "n=8", "--shapes", "misses.jsonl")
    assert [each["shape"] for each in found] == [{"n": 8}, {"n": 7}]


def test_a_copy_of_another_built_in_cannot_take_the_name():
    with pytest.raises(BadInput, match="rename the template"):
        templates.load(renamed("moe", "grouped-gemm"))


def test_each_kernel_gets_only_its_own_rows(tmp_path, monkeypatch):
    @pinned("moe", key=["n"], default={"BLOCK_M": 16})
    @triton.jit
    def kernel(x, n, BLOCK_M: tl.constexpr):
        pass

    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    built_in = templates.BUILT_IN["moe"]
    version = template_version(built_in, "cpu")
    write(tmp_path / "shipped/a.json", "moe", CPU.name, [({"n": 1}, {"BLOCK_M": 32}, {})], template=version)
    # The built-in cannot take this value.
    use_table(write(tmp_path / "t.json", "moe", CPU.name, [({"n": 2}, {"BLOCK_M": 1}, {})], template="0a" * 8))
    assert [kernel.config_for((torch.ones(1), n), {})["BLOCK_M"] for n in (1, 2)] == [16, 1]
    with lookup.choices_lock:
        index = lookup.index_for(built_in, CPU)
    defaults = {name: key.default for name, key in built_in.keys.items() if key.default is not None and not key.sample}
    assert [bool(index.exact(defaults | {"n": n})) for n in (1, 2)] == [True, False]


@pytest.mark.service
def test_it_is_searched_exported_and_verified_as_a_users_template():
    spec, cpu = renamed("moe"), ("--device", "cpu")
    assert tuner("search", "--kernel", spec, "--shape", "n=100", "--trials", 2, *cpu).exit_code == 0
    export = "export", "--out", "t.json", "--allow-interpreter", *cpu
    assert "pass --kernel FILE.py:NAME" in tuner(*export).stderr
    assert tuner(*export, "--kernel", spec).exit_code == 0
    assert [row["near"] for row in json.loads(Path("t.json").read_text())["rows"]] == [["n"]]
    assert "pass --kernel FILE.py:NAME" in tuner("verify", "t.json", *cpu).stderr
    assert [each["status"] for each in tuner_json("verify", "t.json", "--kernel", spec, *cpu)["results"]] == ["ok"]


@pytest.mark.service
def test_a_model_does_not_give_it_the_built_ins_shapes():
    model = "--model", ROOT / "examples/llama-3-8b.json", "--tokens", 16, "--train"
    assert "has shapes only for" in tuner("shapes", "--kernel", renamed("attn-bwd"), *model).stderr
