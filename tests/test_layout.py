import ast
import re
import sys

import pytest

from tests.support import ROOT, python, store_winner


def imports(folder):
    found = set()
    for path in [ROOT / folder] if str(folder).endswith(".py") else (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found |= {f"tuner.{alias.name}" for alias in node.names} if node.module == "tuner" else {node.module}
    return {name for name in found if name.split(".")[0] not in sys.stdlib_module_names}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernels", ("tuner_kernels", "torch", "triton", "transformers")),
        ("db", ("tuner_db", "sqlalchemy", "alembic", "psycopg")),
        ("reports", ("tuner_reports", "tuner_db", "plotly")),
    ],
)
def test_imports_go_one_way(folder, allowed):
    found = imports(folder)
    assert found
    assert {name for name in found if not f"{name}.".startswith(tuple(f"{each}." for each in allowed))} == set()


def test_only_the_commands_import_the_server():
    packages = [path for path in (ROOT / "tuner").iterdir() if path.name not in ("cli", "server")]
    found = {name for path in packages for name in imports(path)}
    assert "tuner.search.options" in found
    assert {name for name in found if name.startswith("tuner.server")} == set()


LAYERS = ("cli", "server", "doctor", "api.py", "capture", "tables", "search", "benchmark", "backends", "workloads")


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_none_above_it(layer):
    above = {name.removesuffix(".py") for name in LAYERS[: LAYERS.index(layer)]}
    found = {name.split(".")[1] for name in imports(f"tuner/{layer}") if name.startswith("tuner.")}
    assert found
    assert found & above == set()


def test_no_command_runs_another_command():
    runs_tuner = re.compile(r"""["']-m["'],\s*["']tuner["']|\[\s*["']tuner["']|\.invoke\(""")
    assert runs_tuner.search('[sys.executable, "-m", "tuner", "search"]')
    assert [path.name for path in (ROOT / "tuner").rglob("*.py") if runs_tuner.search(path.read_text())] == []


def test_device_code_imports_only_triton_and_other_device_code():
    """Intel's offline compiler has no torch. It skips the top package's __init__, but runs the others."""
    package = ROOT / "kernels" / "tuner_kernels"
    files = [path for path in package.rglob("*.py") if re.search(r"^@triton\.jit", path.read_text(), re.MULTILINE)]
    modules = {".".join(path.relative_to(package.parent).with_suffix("").parts) for path in files}
    assert "tuner_kernels.gemm.kernel" in modules
    for path in files:
        assert imports(path) <= {"triton", "triton.language", *modules}, path
        for folder in path.relative_to(package).parents[:-1]:
            assert imports(package / folder / "__init__.py") == set(), folder


def test_backends_and_shared_code_import_no_kernel():
    found = set().union(*(imports(f"kernels/tuner_kernels/{name}") for name in ("backends", "common", "runtime")))
    shared = {"backends", "common", "fingerprint", "hardware", "runtime", "template", "version"}
    assert {name.split(".")[1] for name in found if name.startswith("tuner_kernels.")} == shared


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
print([tuner(*command).exit_code for command in {commands}], sys.modules.keys() & {{"torch", "triton", "transformers"}})
"""
    assert python(code, TUNER_DB=str(tmp_path / "t.db"), PYTHONPATH=":".join(sys.path)) == "[0, 0, 0, 0] set()\n"


def test_start_up_imports_neither_the_server_nor_the_http_client():
    code = "import sys, tuner.cli; print('tuner.server' in sys.modules, 'httpx2' in sys.modules)"
    assert python(code, PYTHONPATH=":".join(sys.path)) == "False False\n"


def test_the_runtime_imports_transformers_only_when_asked_to_register():
    at_the_top = re.compile(
        r"^(from|import) (transformers|.*\btransformers_(attention|compiled|mask|sdpa)\b)", re.MULTILINE
    )
    found = {path.name for path in (ROOT / "kernels").rglob("*.py") if at_the_top.search(path.read_text())}
    assert found == {f"transformers_{name}.py" for name in ("attention", "compiled", "mask", "sdpa")}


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


@pytest.mark.service
def test_neither_the_kernels_nor_a_search_import_torchs_compiler():
    """That would double the start-up time of every process."""
    code = "import sys, tuner.search.scheduler; print(sys.modules.keys() & {'torch._dynamo', 'sympy'})"
    assert python(code, PYTHONPATH=":".join(sys.path)) == "set()\n"
