"""The built-ins' explicit versions."""

import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
import triton

from tests.kernels import generated_code
from tests.support import ROOT, TILED_KERNELS, python
from tuner_db import Store
from tuner_kernels.fingerprint import fingerprint
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.version import check_version, template_version

GEMM = TEMPLATES["gemm"]


@pytest.fixture
def recorded():
    record = json.loads(generated_code.RECORD.read_text())
    if triton.__version__ not in record:
        pytest.skip("no code is recorded for this Triton: run python -m tests.kernels.generated_code")
    return record[triton.__version__]


def digests(names, *first_on_path):
    code = f"import json, tests.kernels.generated_code as g; print(json.dumps(g.digests({list(names)})))"
    return json.loads(python(code, TRITON_INTERPRET="0", PYTHONPATH=":".join(map(str, [*first_on_path, *sys.path]))))


def test_generated_code_changes_only_with_a_version(recorded):
    found = digests(TEMPLATES)
    assert generated_code.unversioned_changes(recorded, found) == [], "raise the template's `version` or `revisions`"
    assert found == recorded, "record the new version: python -m tests.kernels.generated_code"


@pytest.mark.service
@pytest.mark.parametrize(
    ("kernel", "old", "new", "noticed"),
    [
        ("attn-decode", "pages_stride", "table_stride", False),
        ("attn-decode", "1 if self.pages is None else self.pages.shape[1]", "2 if self.pages is None else 3", True),
        ("attn-decode", "-3.0e38", "-2.0e38", True),
        ("attn", "worker_num_regs=[232, 40]", "worker_num_regs=[232, 24]", True),
    ],
)
def test_a_real_change_is_noticed_and_a_new_name_is_not(recorded, tmp_path, kernel, old, new, noticed):
    files = list(shutil.copytree(ROOT / "kernels", tmp_path / "kernels").rglob("*.py"))
    assert any(old in file.read_text() for file in files)
    for file in files:
        file.write_text(file.read_text().replace(old, new))
    assert bool(generated_code.unversioned_changes(recorded, digests([kernel], tmp_path / "kernels"))) == noticed


def test_version_1_is_stored_as_the_hashes_in_existing_databases(tmp_path):
    with Store(str(shutil.copy(ROOT / "reports" / "example.db", tmp_path))) as store:
        studies = [study for study in store.studies() if study.setup.kernel in TILED_KERNELS]
        stored = {(s.setup.kernel, s.setup.template, s.trials[0].outcome.kernel_metadata["check"]) for s in studies}
    first = [dataclasses.replace(TEMPLATES[name], version=1, revisions={}, check_version=1) for name in TILED_KERNELS]
    assert stored == {(each.name, template_version(each, "cuda"), check_version(each)) for each in first}


def test_a_revision_changes_one_backends_version():
    revised = dataclasses.replace(GEMM, version=7, revisions={"xpu": 2})
    assert [template_version(revised, backend) for backend in ("xpu", "cuda", "cpu")] == ["7.2", "7", "7"]


def test_a_renamed_copy_of_a_built_in_keeps_its_versions():
    copy = dataclasses.replace(GEMM, name="mine", space={"BLOCK_M": [64]})
    assert (template_version(copy, "cuda"), check_version(copy)) == (
        template_version(GEMM, "cuda"),
        check_version(GEMM),
    )


def test_a_copy_of_a_built_in_with_a_users_function_is_hashed():
    own = dataclasses.replace(GEMM, name="own", launch=lambda config, a, b, fusion: a @ b)
    assert template_version(own, "cuda") == fingerprint(own)
    assert check_version(dataclasses.replace(GEMM, tolerance=0.1)) != check_version(GEMM)


@pytest.mark.service
def test_the_release_check_names_outdated_shipped_tables(tmp_path):
    shipped = shutil.copytree(ROOT / "kernels", tmp_path / "kernels") / "tuner_kernels" / "shipped" / "h100.json"
    table = json.loads(shipped.read_text())
    for setup in table["setups"]:
        setup["template"] = "0" if setup["kernel"] == "gemm" else template_version(TEMPLATES[setup["kernel"]], "cuda")
    shipped.write_text(json.dumps(table))
    command = [sys.executable, ROOT / "scripts" / "check-shipped"]
    done = subprocess.run(command, env={"PYTHONPATH": str(tmp_path / "kernels")}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("is at version"), "h100.json: gemm" in done.stderr) == (1, 1, True)
