"""Adds the kernel of docs/extending.md to a copy of the package, exactly as that page says."""

import json
import re
import shutil
import sys

import pytest

from tests.support import ROOT, python
from tests.xpu.support import needs_intel

pytestmark = pytest.mark.service


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs Python code on the copy, and parses the JSON that it prints."""
    kernels = shutil.copytree(ROOT / "kernels", tmp_path_factory.mktemp("copy") / "kernels")
    package = kernels / "tuner_kernels"
    files = dict(re.findall(r"```python\n# (silu/\w+\.py)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S))
    assert list(files) == ["silu/kernel.py", "silu/templates.py"]
    (package / "silu").mkdir()
    for name, source in (files | {"silu/__init__.py": ""}).items():
        (package / name).write_text(source)
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace("FOLDERS = (\n", 'FOLDERS = (\n    "silu",\n'))
    environment = {"PYTHONPATH": ":".join([str(kernels), str(ROOT), *sys.path]), "TUNER_DB": str(kernels / "t.db")}
    return lambda code, **more: json.loads(python(code, **environment, **more))


def tuner(run, command):
    return run(f"from tuner.cli import main; main({command.split()} + ['--json'])")


def test_it_is_searched_on_the_interpreter(run):
    (result,) = tuner(run, "search --kernel silu --shape n=3000 --device cpu")["results"]
    assert result["trials"] == {"ok": 6, "wrong": 0, "invalid": 0, "crash": 0, "timeout": 0}
    assert result["best"]["config"].keys() == {"BLOCK", "num_warps"}


def test_it_has_a_space_and_a_legal_default_on_every_vendor(run):
    found = run("""
import json
from tuner.backends import typical_card
from tuner_kernels.registry import TEMPLATES
silu, shape = TEMPLATES["silu"], {"n": 3000, "dtype": "bf16"}
found = {}
for card in map(typical_card, ("cuda:90", "hip:gfx942", "xpu:pvc")):
    default = silu.default_for(shape, card)
    found[card.backend] = silu.space_for(shape, card), default, silu.allows(default, shape, card)
print(json.dumps(found))
""")
    space, default = {"BLOCK": [256, 1024, 4096], "num_warps": [4, 8]}, {"BLOCK": 1024, "num_warps": 4}
    assert found["cuda"] == found["hip"] == [space, default, True]
    assert found["xpu"] == [space | {"grf_mode": ["128", "256"]}, default | {"grf_mode": "256"}, True]


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942", pytest.param("xpu:pvc", marks=needs_intel)])
def test_it_compiles_for_every_vendor(run, target):
    results = tuner(run, f"screen --kernel silu --shape n=3000 --target {target} --set BLOCK=1024")
    assert len(results) >= 2
    assert all(result["error"] is None and result["regs"] for result in results)


def test_its_generated_code_can_be_recorded(run):
    code = "import json, tests.kernels.generated_code as g; print(json.dumps(g.digests(['silu'])))"
    found = run(code, TRITON_INTERPRET="0")["silu"]
    assert {backend: each["version"] for backend, each in found.items()} == {"cuda": "1", "hip": "1", "xpu": "1"}
