import ast
import re
import sys

import pytest

from tests.support import ROOT, python, store_winner


def imports(folder):
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module)
    return {name for name in found if name.split(".")[0] not in sys.stdlib_module_names}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernels", ("tuner_kernels", "torch", "triton", "transformers")),
        ("kernels/tuner_kernels/jit", ("tuner_kernels.jit", "triton")),
        ("db", ("tuner_db", "sqlalchemy", "alembic", "psycopg")),
        ("reports", ("tuner_reports", "tuner_db", "plotly")),
    ],
)
def test_imports_go_one_way(folder, allowed):
    found = imports(folder)
    assert found
    assert {name for name in found if not f"{name}.".startswith(tuple(f"{each}." for each in allowed))} == set()


def test_the_service_does_not_import_the_commands():
    assert not any(name.startswith("tuner.cli") for name in imports("tuner/serve"))


def test_reading_commands_do_not_import_torch(tmp_path):
    store_winner(tmp_path / "t.db", {"m": 1}, {"B": 1})
    commands = [
        ["--help"],
        ["best"],
        ["export", "--out", f"{tmp_path}/t.py"],
        ["report", "--out", f"{tmp_path}/r.html"],
    ]
    code = f"""
import sys
from tests.support import tuner
print([tuner(*command).exit_code for command in {commands}], "torch" in sys.modules, "triton" in sys.modules)
"""
    assert python(code, TUNER_DB=str(tmp_path / "t.db"), PYTHONPATH=":".join(sys.path)) == "[0, 0, 0, 0] False False\n"


def test_start_up_does_not_import_the_http_client():
    code = "import sys, tuner.cli; print('httpx2' in sys.modules)"
    assert python(code, PYTHONPATH=":".join(sys.path)) == "False\n"


def test_the_runtime_imports_transformers_only_when_asked_to_register():
    at_the_top = re.compile(r"^(from|import) (transformers|.*\bhf_(layer|mask)\b)", re.MULTILINE)
    found = {path.name for path in (ROOT / "kernels").rglob("*.py") if at_the_top.search(path.read_text())}
    assert found == {"hf_layer.py", "hf_mask.py"}


def test_without_triton_one_line_says_what_to_install():
    code = """
import sys
sys.modules["triton"] = None
from tests.support import tuner
result = tuner("search", "--kernel", "gemm", "--shape", "8x8x8")
print(result.exit_code, result.stderr, end="")
"""
    (line,) = python(code, PYTHONPATH=":".join(sys.path)).splitlines()
    assert line.startswith("2 error: Triton is not installed")
    assert "pip install triton" in line
