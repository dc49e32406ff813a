import sys

import pytest

from tests.support import DOUBLE
from tuner import templates
from tuner_kernels.fingerprint import fingerprint

SOURCE = """
import dataclasses, functools, torch, triton
import triton.language as tl
from tuner_kernels import Template
import {helpers}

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

def run(config, x, extra):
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


@pytest.fixture
def version(tmp_path):
    def of(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        source = SOURCE.format(helpers="helpers")
        assert old in source + HELPERS
        (folder / "helpers.py").write_text(HELPERS.replace(old, new))
        (folder / f"k{folder.name}.py").write_text(source.replace(old, new))
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.delitem(sys.modules, "helpers", raising=False)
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
