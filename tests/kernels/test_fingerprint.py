import linecache
import sys

import pytest

from tests.support import DOUBLE
from tuner import templates
from tuner_kernels.fingerprint import digest, fingerprint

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


GIVEN = """
import typing, torch
from tuner_kernels import Template

class Pages:
    def __len__(self):
        return 21

class Base:
    def stride(self):
        return 22

class Cache(Base):
    SLOTS = 23
    def __init__(self):
        self.pages, self.spare = Pages(), 24
    @property
    def capacity(self):
        return self.slots() * len(self.pages)
    def slots(self):
        return self.SLOTS
    def gathered(self):
        return 25

class Plain(typing.NamedTuple):
    x: torch.Tensor

class Maker:
    def make(self):
        return torch.ones(26)

class Layer(torch.nn.Module):
    def forward(self):
        return 27

def template(inputs, launch):
    return Template(name="t", shape={}, space={}, default={}, inputs=inputs, launch=launch, reference=print)

methods = template(lambda shape, device: (Cache(),), lambda config, cache: cache.capacity * cache.stride())
by_name = template(lambda shape, device: (Cache(),), lambda config, cache: getattr(cache, config["NAME"]))
module = template(lambda shape, device: (Layer(),), lambda config, layer: layer())
none = template(lambda shape, device: (Plain(Maker().make()),), lambda config, plain: plain.x)
"""


def given(path, name, old="", new=""):
    assert old in GIVEN
    path.write_text(GIVEN.replace(old, new))
    return templates.load(f"{path}:{name}")


@pytest.mark.parametrize(
    ("name", "old", "changes"),
    [
        *(("methods", old, True) for old in ("21", "22", "23", "* len")),
        *(("methods", old, False) for old in ("24", "25", "26")),
        ("by_name", "25", True),
        ("module", "27", True),
    ],
)
def test_follows_the_methods_that_launch_uses_of_its_arguments(tmp_path, name, old, changes):
    before = fingerprint(given(tmp_path / "a.py", name))
    after = fingerprint(given(tmp_path / "b.py", name, old, "+ len" if "len" in old else "99"))
    assert (after != before) == changes


def test_a_notebook_cell_has_the_version_of_a_file_with_its_text(tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(GIVEN), None, GIVEN.splitlines(True), "<cell>"))
    exec(compile(GIVEN, "<cell>", "exec"), cell := {"__name__": "__main__"})
    assert fingerprint(cell["methods"]) == fingerprint(given(tmp_path / "a.py", "methods"))


def test_arguments_without_methods_add_nothing(tmp_path):
    template = given(tmp_path / "a.py", "none")
    assert fingerprint(template) == digest(template.launch)
