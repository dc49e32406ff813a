"""Impossible knob values, in a table's row, in `config=` and on the command line, are never launched."""

import functools
import re

import pytest
import torch
import triton
import triton.language as tl

import tuner_kernels
from tests.kernels.support import assert_matches
from tests.kernels.test_lookup import block_of, pin, write
from tests.kernels.test_templates import CARDS, example
from tests.support import DOUBLE, TILED_KERNELS, tuner
from tuner import templates
from tuner.backends.triton_hooks import intercepted
from tuner.errors import BadInput
from tuner.search import space
from tuner.workloads import shapes
from tuner_kernels import fused_gemm, pinned, stats, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.fingerprint import digest
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime import tracing
from tuner_kernels.runtime.knob_rules import KnobRules
from tuner_kernels.runtime.table_file import read
from tuner_kernels.version import template_version

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMPOSSIBLE = {
    "BLOCK_M": [-16, 0, 48, "32", None, True, 32.0, 2**21],
    "BLOCK_N": [-16, 24],
    "BLOCK_K": [-32, 0],
    "LOADS": ["paged", 1, None],
    "PEEL": ["0", None, -1],
    "CONSUMERS": [1, 4],
    "L2_MIB": [0],
    "PACK": ["no"],
    "SPLITS": [0, 257, True],
    "GROUP_M": [0, 2**32],
    "PERSISTENT": [-1],
    "SUBTILE": [3, 0, True, 2.0],
    "SPLIT_K": [0, 1.5],
    "num_warps": [0, 3, -4, "4", None],
    "num_stages": [-1, 2.5, None],
    "num_ctas": [0, 3],
    "maxnreg": [0, "128"],
    "block_m": [64],
}
BAD = [(name, value) for name, values in IMPOSSIBLE.items() for value in values]
OPS = ("fused_gemm", "flash_attn_func", "flash_attn_varlen_func", "segment_attention")
OPS += ("flash_attn_with_kvcache", "sparse_attention")


def op(name, device):
    """The op with small inputs, which lacks only `config`."""
    q, cache = torch.ones(1, 16, 1, 16, device=device), torch.zeros(1, 32, 1, 16, device=device)
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    cu, tags, layout = ints([0, 16]), ints([0] * 16), (ints([[0, 1]]), ints([[0]]), ints([16]))
    sparse = {"total_sequence_length": 16, "sparse_block_size": 16}
    args, kwargs = {
        "fused_gemm": ([q[0, :, 0]] * 2, {}),
        "flash_attn_func": ([q] * 3, {}),
        "flash_attn_varlen_func": ([*[q[0]] * 3, cu, cu, 16, 16], {}),
        "segment_attention": ([*[q[0]] * 3, tags, tags, cu, cu, 16], {"mask": "tags-lower"}),
        "flash_attn_with_kvcache": ([q, cache, cache.clone(), q, q], {"cache_seqlens": 0}),
        "sparse_attention": ([*[q[:, :, 0]] * 3, *(cache.transpose(1, 2).clone() for _ in "kv"), *layout], sparse),
    }[name]
    function = getattr(tuner_kernels, name)
    return lambda config: function(*args, **kwargs, config=config)


@pytest.mark.parametrize("name", OPS)
def test_an_impossible_config_raises_before_any_launch(device, name):
    call, launches = op(name, device), []
    with intercepted(lambda *each: launches.append(each)):
        for knob, value in BAD:
            with pytest.raises(ValueError, match=re.escape(f"config's {knob} is {value!r}")):
                call({knob: value})
        for value in (float("nan"), torch.tensor(16), object()):
            with pytest.raises(ValueError, match="give each knob a Python int"):
                call({"BLOCK_M": value})
        with pytest.raises(ValueError, match="BLOCK_M is 2048 and BLOCK_N is 1024"):
            call(triton.Config({"BLOCK_M": 2048, "BLOCK_N": 1024}))
        with pytest.raises(ValueError, match="warps"):
            call({"num_warps": 128})
        assert launches == []
        call({"BLOCK_M": 16})
    assert launches


@pytest.mark.service
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("value", [-16, "32", None])
def test_an_impossible_config_raises_the_same_when_compiled(device, name, value):
    torch.compiler.reset()
    traced, launches = torch.compile(op(name, device), fullgraph=True, backend="aot_eager"), []
    with intercepted(lambda *each: launches.append(each)), pytest.raises(ValueError, match=f"BLOCK_M is {value!r}"):
        traced({"BLOCK_M": value})
    assert launches == []


def test_an_override_is_checked_together_with_the_knobs_that_it_leaves(device):
    with pytest.raises(ValueError, match="BLOCK_M is 524288 and BLOCK_N is"):
        op("fused_gemm", device)({"BLOCK_M": 2**19})
    with pytest.raises(ValueError, match="SUBTILE is 4: use at most BLOCK_N"):
        op("fused_gemm", device)({"BLOCK_N": 2, "SUBTILE": 4})


@pytest.mark.parametrize(
    "config",
    [
        {"BLOCK_M": 8, "GROUP_M": 3},
        {"SPLIT_K": 99},
        {"BLOCK_N": 16, "SUBTILE": 4},
        {"PERSISTENT": True, "maxnreg": None},
    ],
)
def test_a_config_that_no_search_would_try_still_runs(device, config):
    a = torch.randn(16, 16, device=device)
    assert_matches(fused_gemm(a, a, config=config), a.double() @ a.double())


def test_a_repeated_config_and_a_cached_row_are_not_checked_again(device, monkeypatch):
    call = op("fused_gemm", device)
    with intercepted(lambda *_: None):
        call({"GROUP_M": 2})
        monkeypatch.setattr(KnobRules, "problem", lambda *_: "checked again")
        call({"GROUP_M": 2})
        call(None)
        with pytest.raises(ValueError, match="checked again"):
            call({"GROUP_M": 77})


@pytest.mark.parametrize("name", TILED_KERNELS)
def test_a_bad_row_is_named_at_load_and_the_others_serve(device, tmp_path, name):
    template, hardware = TEMPLATES[name], hardware_of(device)
    shape, _, default = example(template, device)
    key = {name: value for name, value in shape.items() if not template.keys[name].sample}
    other, version = key | {"dtype": "fp16"}, template_version(template, hardware.backend)
    near = key | {template.sizes[-1]: key[template.sizes[-1]] + 1}
    for knob, value in [*BAD, ("grf_mode", "auto")]:
        rows = [(other, {"num_stages": 1}, {}), (key, {knob: value}, {})]
        path = write(tmp_path / "t.json", name, hardware.name, rows, template=version)
        with pytest.warns(UserWarning, match=rf"(?s){path} has rows.*row 2, {name} .*: {knob} is {value!r}"):
            use_table(path)
        assert tracing.config_for(template, key, hardware) == default
        assert tracing.config_for(template, near, hardware) == template.default_for(near, hardware)
        assert tracing.config_for(template, other, hardware)["num_stages"] == 1
    assert stats()["exact"] == len(BAD) + 1


def test_many_bad_rows_of_a_table_in_the_environment_give_one_short_warning(device, tmp_path, monkeypatch):
    rows = [({"m": m}, {}, {"host": {"SPLIT_K": 0}}) for m in range(50)]
    version = template_version(TEMPLATES["gemm"], hardware_of(device).backend)
    path = write(tmp_path / "t.json", "gemm", hardware_of(device).name, rows, template=version)
    monkeypatch.setenv("TUNER_TABLES", str(path))
    with pytest.warns(UserWarning, match="row 10, gemm m=9: SPLIT_K is 0.*\n  and 40 more$") as said:
        op("fused_gemm", device)(None)
    assert len(said) == 1


def test_every_searched_and_shipped_value_is_possible():
    for template in TEMPLATES.values():
        for card in CARDS:
            knobs = template.space_for(shapes.complete(template, template.example), card)
            assert not any(template.knob_rules.problem({name: x}) for name, values in knobs.items() for x in values)
    rows = [row for path in tables.SHIPPED.glob("*.json") for row in read(path).rows]
    assert rows
    assert not any(TEMPLATES[row.kernel].knob_rules.problem(row.knobs) for row in rows)


def test_nvidias_dot_needs_key_tiles_of_32_bytes():
    attn, card = TEMPLATES["attn"], CARDS[1]
    shape = shapes.parse(attn, "h=2,s=64,d=64")
    assert [attn.allows(attn.default_for(shape, card) | {"BLOCK_N": n}, shape, card) for n in (8, 16)] == [False, True]


@pytest.mark.parametrize(
    ("knob", "value"), [*(("BLOCK", x) for x in (-16, 0, 48, "32", None, True)), ("num_warps", 3), ("BLOCKS", 64)]
)
def test_a_pinned_kernel_names_a_bad_row_and_runs_its_default(device, tmp_path, knob, value):
    rows = [({"n": 40}, {knob: value}, {}), ({"n": 50}, {"BLOCK": 64}, {})]
    kernel = pin(["n"])

    def serve():
        use_table(write(tmp_path / "t.json", "scale", hardware_of(device).name, rows))
        return [block_of(kernel, torch.rand(n, device=device), n) for n in (40, 50)]

    with pytest.warns(UserWarning, match=f"row 1, scale n=40: {knob} is {value!r}") as said:
        assert serve() == [32, 64]
    assert len(said) == 1


@pinned("optional", key=["n"], default={"BLOCK": 32})
@triton.jit
def optional_tile_kernel(x, n, BLOCK: tl.constexpr):
    if BLOCK > 0:
        tl.store(x + tl.arange(0, BLOCK), 0)


def test_a_pinned_knob_that_the_source_does_not_restrict_takes_any_value(device, tmp_path):
    use_table(write(tmp_path / "t.json", "optional", hardware_of(device).name, [({"n": 1}, {"BLOCK": -1}, {})]))
    assert optional_tile_kernel.config_for((torch.ones(1, device=device), 1), {}) == {"BLOCK": -1}


def test_the_version_of_a_decorated_kernel_does_not_depend_on_the_runtime(device):
    before = digest(optional_tile_kernel)
    pin().config_for((torch.ones(1, device=device), 1), {})
    assert digest(optional_tile_kernel) == before


def test_set_takes_possible_values_outside_the_space_and_refuses_others(device):
    gemm, hardware = templates.load("gemm"), hardware_of(device)
    build = functools.partial(space.build, gemm, shapes.parse(gemm, "64x64x64"), hardware)
    built = build({"block_m": ["8"], "GROUP_M": ["3"]})
    assert {(each["BLOCK_M"], each["GROUP_M"]) for each in built.legal} == {(8, 3)}
    assert [built.allows(built.default | {"BLOCK_M": m}) for m in (32, -16, "32")] == [True, False, False]
    for knob, value in (("BLOCK_M", "-16"), ("BLOCK_K", "48"), ("SUBTILE", "3"), ("num_warps", "0")):
        with pytest.raises(BadInput, match=f"{knob} is {value}: use"):
            build({knob: ["4", value]})
    with pytest.raises(BadInput, match="num_warps is 3: use a power of two"):
        space.build(templates.load(DOUBLE), {"n": 8}, hardware, {"num_warps": ["3"]})


@pytest.mark.service
def test_run_refuses_an_impossible_config():
    result = tuner("run", "--kernel", "gemm", "--shape", "16x16x16", "--device", "cpu", "--config", "BLOCK_M=-16")
    assert result.exit_code == 2
    assert "--config's BLOCK_M is -16: use a power of two" in result.stderr


def test_set_takes_a_word_that_this_shapes_space_leaves_out():
    gemm, hardware = TEMPLATES["gemm"], hardware_of(torch.device("cpu"))
    build = functools.partial(space.build, gemm, shapes.parse(gemm, "64x64x64"), hardware)
    assert "tail" not in build({}).knobs["SPLIT_K"]
    assert set(build({"SPLIT_K": ["2", "Tail"]}).knobs["SPLIT_K"]) == {2, "tail"}
    with pytest.raises(BadInput, match="SPLIT_K cannot be 'head'"):
        build({"SPLIT_K": ["head"]})
