"""A fault in any of a user's template's functions is one line that names the function, the file and the line."""

import pytest
import torch

from tests.support import DOUBLE, tuner
from tuner import templates
from tuner.benchmark.accuracy import AccuracyCheck
from tuner.errors import BadInput
from tuner.search import plan, space
from tuner.workloads import shapes
from tuner_kernels.backends import hardware_of
from tuner_kernels.version import check_version, template_version

CPU = torch.device("cpu")
SOURCE = """from dataclasses import replace; import sys
def faulty(*args):
    {body}
from tuner import templates
mine = replace(templates.load({double!r}), **{{"sample": None, "flops": lambda _: {flops}, {field!r}: faulty}})
"""
WRONG_RESULTS = {
    "space": ["None", "{'BLOCK': 64}", "{'BLOCK': range(10**12)}", "{1: [2]}"],
    "default": ["None", "[64]"],
    "legal": ["'too large'", "(False, 'too large')", "(x > 0 for x in [0])"],
    "picks": ["None", "{'BLOCK': 64}", "iter(dict, None)"],
    "cost": ["'3'", "None", "0", "float('nan')"],
    "derive": ["None"],
    "check_shape": ["False", "ValueError('odd')"],
    "flops": ["'many'", "None", "-1", "float('inf')", "10**400"],
    "bytes": ["'12'", "float('nan')"],
    "sample": ["None", "args"],
    "peers": ["None", "{'torch': 1}"],
    "inputs": ["None"],
    "reference": ["None"],
}


def write(tmp_path, field, body):
    # Only a huge shape is sampled.
    flops = 1e13 if field == "sample" else 8
    (path := tmp_path / "mine.py").write_text(SOURCE.format(body=body, double=DOUBLE, field=field, flops=flops))
    return f"{path}:mine"


def call_everything(spec):
    template = templates.load(spec)
    shape = shapes.complete(template, {"n": 8})
    plan.roofline_cost(template, shape)
    space.build(template, shape, hardware_of(CPU), {}).list_candidates()
    inputs = AccuracyCheck(template, shape, CPU, 0, True).inputs
    return template.peers and template.peers(*inputs)


@pytest.mark.parametrize("body", ["sys.exit(0)", "return {}['missing']"])
@pytest.mark.parametrize("field", WRONG_RESULTS)
def test_an_exit_or_an_exception_names_its_line(tmp_path, field, body):
    with pytest.raises(BadInput, match=rf"mine.py:3: `{field}` of template double failed \((SystemExit|KeyError)"):
        call_everything(write(tmp_path, field, body))


@pytest.mark.parametrize(("field", "result"), [(f, r) for f, results in WRONG_RESULTS.items() for r in results])
def test_a_wrong_result_names_the_function(tmp_path, field, result):
    with pytest.raises(BadInput, match=rf"mine.py:2: `{field}` of template double "):
        call_everything(write(tmp_path, field, f"return {result}"))


@pytest.mark.parametrize(("result", "allowed"), [("[64]", True), ("{64}", True), ("[]", False), ("''", False)])
def test_legal_may_return_what_python_takes_as_true_or_false(tmp_path, result, allowed):
    template = templates.load(write(tmp_path, "legal", f"return {result}"))
    assert template.legal({}, {}, hardware_of(CPU)) is allowed


@pytest.mark.parametrize("field", ["derive", "check_shape"])
def test_a_value_error_refuses_the_shape_in_its_own_words(tmp_path, field):
    result = tuner("shapes", "--kernel", write(tmp_path, field, "raise ValueError('n is odd')"), "--shape", "n=7")
    assert (result.exit_code, result.stderr) == (2, "error: n is odd\n")


@pytest.mark.parametrize(("command", "field"), [("shapes", "derive"), ("search", "flops"), ("search", "inputs")])
def test_a_command_exits_with_2_and_one_line(tmp_path, monkeypatch, command, field):
    monkeypatch.chdir(tmp_path)
    device = ["--device", "cpu"] if command == "search" else []
    result = tuner(command, "--kernel", write(tmp_path, field, "sys.exit(0)"), "--shape", "n=8", *device)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2
    assert f"mine.py:3: `{field}`" in line


def test_guarding_changes_no_version():
    plain = templates._import_file(templates.Path(DOUBLE.rpartition(":")[0])).double
    guarded = templates.load(DOUBLE)
    assert template_version(guarded, "cpu") == template_version(plain, "cpu")
    assert check_version(guarded) == check_version(plain)


@pytest.mark.service
def test_an_exit_in_a_worker_is_one_line_too(tmp_path):
    kernel = write(tmp_path, "peers", "sys.exit(0)")
    options = "--shape", "n=8", "--device", "cpu", "--trials", 1, "--peers", "--db", tmp_path / "t.db"
    result = tuner("search", "--kernel", kernel, *options)
    assert (result.exit_code, "mine.py:3: `peers`" in result.stderr.splitlines()[-1]) == (2, True), result.stderr
