import sys

import pytest

from tests.support import DOUBLE
from tuner import templates
from tuner_kernels.fingerprint import fingerprint
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.vendors import nvidia

SOURCE = """
import dataclasses, functools, torch, triton
import triton.language as tl
from tuner_kernels import Template
import {helpers}, variants

FACTOR = tl.constexpr(2)
UNUSED = 1
PADDING = {{"rows": 0}}

@dataclasses.dataclass
class Grid:
    spare: int = 0
    def of(self, n, block):
        return (triton.cdiv(n, block) + self.spare + PADDING["rows"],)

@triton.jit
def scaled(x):
    return FACTOR * x

@triton.heuristics({{"EVEN": lambda args: args["n"] % 2 == 0}})
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(out, scaled(tl.load(x)))

class Wrapper(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * WEIGHTS

WEIGHTS = torch.full((2000,), 0.12341)

@triton.jit
def other_kernel(x):
    tl.store(x, 11)

bound = other_kernel[(1,)]

@torch.library.custom_op("versions::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x + 13

def run(config, x, extra):
    bound(Wrapper.apply(torch.ops.versions.op(x)))
    getattr(variants, config["NAME"])()
    from {helpers} import late
    kernel[Grid().of(1, 1)](x, {helpers}.output(x), late(), **config)

run_it = functools.partial(run, extra=5)
t = Template(name="t", shape={{}}, space={{"BLOCK": [64]}}, default={{"BLOCK": 64}}, launch=lambda c, x: run_it(c, x),
             inputs=lambda shape, device: (), reference=lambda x: x + x)
"""
HELPERS = """
import functools
@functools.cache
def output(x):
    return x.new_empty(1)
def late():
    return 7
def other():
    return 8
"""
VARIANTS = "def first():\n    return 15\n"


@pytest.fixture
def version(tmp_path):
    def of(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        source = SOURCE.format(helpers="helpers")
        assert old in source + HELPERS + VARIANTS
        (folder / "helpers.py").write_text(HELPERS.replace(old, new))
        (folder / "variants.py").write_text(VARIANTS.replace(old, new))
        (folder / f"k{folder.name}.py").write_text(source.replace(old, new))
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            for name in ("helpers", "variants"):
                sys.modules.pop(name, None)
            return fingerprint(templates.load(f"{folder}/k{folder.name}.py:t"))

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("constexpr(2)", "constexpr(3)"),
        ("FACTOR * x", "FACTOR + x"),
        ('"rows": 0', '"rows": 1'),
        ("spare: int = 0", "spare: int = 1"),
        ("+ self.spare", "- self.spare"),
        ("% 2 == 0", "% 4 == 0"),
        ("new_empty(1)", "new_zeros(1)"),
        ("return 7", "return 9"),
        ("0.12341", "0.12344"),
        ("x * WEIGHTS", "x / WEIGHTS"),
        ("(x, 11)", "(x, 12)"),
        ("x + 13", "x + 14"),
        ("return 15", "return 16"),
        ("extra=5", "extra=6"),
        ("run_it(c, x)", "run_it(c, -x)"),
    ],
)
def test_follows_all_that_launch_reaches(version, old, new):
    assert version(old, new) != version()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "# a comment\n\n\nUNUSED = 2"),
        ("    return FACTOR * x", '    """Scales."""\n    return (FACTOR*x)  # twice'),
        ("[64]", "[64, 128]"),
        ('default={"BLOCK": 64}', 'default={"BLOCK": 128}'),
        ("x + x", "2 * x"),
        ("return 8", "return 9"),
    ],
)
def test_ignores_the_rest(version, old, new):
    assert version(old, new) == version()


def test_is_the_same_on_every_python_and_triton():
    assert fingerprint(templates.load(DOUBLE)) == "b4532eef259e13f1"


def test_a_built_ins_version_does_not_follow_the_vendors_spaces(monkeypatch):
    before = [fingerprint(template) for template in TEMPLATES.values()]
    monkeypatch.setitem(nvidia._GEMM, "BLOCK_M", [1])
    monkeypatch.setattr(nvidia, "_fits", print)
    assert [fingerprint(template) for template in TEMPLATES.values()] == before
