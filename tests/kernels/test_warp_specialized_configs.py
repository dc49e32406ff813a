"""When the warp-specialised kernel may run: its space, its picks, and the rows that select it."""

import json
import sys

import pytest
import torch
import triton

from tests.kernels.test_warp_specialized import H100, config_of, table_of
from tests.support import python
from tuner.backends import typical_card
from tuner.search import loop, space
from tuner.search.options import Budget
from tuner.workloads import shapes
from tuner_kernels import use_table
from tuner_kernels.attention.templates import attn, attn_varlen
from tuner_kernels.attention.warp_specialized import KNOBS_WHEN_OFF
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import dispatch, tracing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "2x16x8192x128,causal=1"
SHAPE = shapes.parse(attn, TEXT)
DEFAULT = attn.default_for(SHAPE, H100)


def use_row(tmp_path, config, **changes):
    (tmp_path / "t.json").write_text(json.dumps(table_of([("attn", TEXT, config)], H100.name, **changes)))
    use_table(tmp_path / "t.json")


def launched(monkeypatch, override=None, fails=0):
    """Returns the configs that a call of the op launches on an H100, where the first few run out of shared memory."""
    configs = []

    def launch(config, x):
        configs.append(config)
        if len(configs) <= fails:
            raise triton.OutOfResources(2, 1, "shared memory")

    launch.__module__ = attn.launch.__module__
    monkeypatch.setitem(vars(attn), "launch", launch)
    monkeypatch.setattr(dispatch, "hardware_of", lambda device: H100)
    dispatch.run(attn, SHAPE, dispatch.serialize_config(override), torch.empty(0, device="meta"))
    return configs


@pytest.mark.parametrize("d", [64, 96, 128, 256])
@pytest.mark.parametrize(("template", "text"), [(attn, "h=8,s=2048"), (attn_varlen, "h=8,lengths=900/70,mask=causal")])
def test_it_is_a_pick_in_each_tile_order_and_never_the_default(template, text, d):
    shape = shapes.parse(template, f"{text},d={d}")
    built = space.build(template, shape, H100, {})
    assert KNOBS_WHEN_OFF.items() <= built.default.items()
    assert {pick["PERSISTENT"] for pick in built.picks if pick["WARP_SPECIALIZE"]} == {0, 1}


def test_a_short_search_tries_it_and_no_portable_config_twice():
    built = space.build(attn, SHAPE, H100, {})
    assert [config["WARP_SPECIALIZE"] for config in loop.initial_configs(built, Budget(trials=3))] == [0, 1, 1]
    assert all(KNOBS_WHEN_OFF.items() <= config.items() for config in built.legal if not config["WARP_SPECIALIZE"])
    assert min(built.legal, key=lambda config: attn.cost(config, SHAPE, H100))["WARP_SPECIALIZE"]


@pytest.mark.parametrize(
    ("kernel", "text", "card"),
    [
        *(("attn", TEXT, card) for card in ("cuda:80", "cuda:100", "hip:gfx942", "xpu:pvc")),
        *(("attn", f"h=8,s=2048,{keys}", "cuda:90") for keys in ("d=32", "d=100", "d=192,dv=128", "d=64,dtype=fp32")),
        *(("attn-varlen", f"h=8,lengths=900,d=64,{keys}", "cuda:90") for keys in ("page=64", "mask=tags-upper")),
        ("attn-sparse", "h=8,s=2048,d=128", "cuda:90"),
        ("attn-decode", "h=8,sk=2048,d=128", "cuda:90"),
    ],
)
def test_other_shapes_and_devices_do_not_have_its_knobs(kernel, text, card):
    template, hardware = TEMPLATES[kernel], typical_card(card)
    shape = shapes.parse(template, text)
    assert not template.space_for(shape, hardware).keys() & KNOBS_WHEN_OFF
    assert not any(pick.keys() & KNOBS_WHEN_OFF for pick in template.picks(shape, hardware))
    assert template.knob_rules.problem(config_of()) or not template.allows(config_of(), shape, hardware)


@pytest.mark.parametrize(("near", "elsewhere"), [(["b", "sq", "sk"], config_of()), (None, DEFAULT)])
def test_a_row_of_this_triton_serves_the_shapes_that_it_was_checked_on(tmp_path, near, elsewhere):
    use_row(tmp_path, config_of(), near=near)
    assert tracing.config_for(attn, SHAPE, H100) == config_of()
    assert tracing.config_for(attn, SHAPE | {"b": 3}, H100) == elsewhere


def test_a_row_of_another_triton_is_not_used(tmp_path):
    use_row(tmp_path, config_of(), triton_version="3.5.0")
    with pytest.warns(UserWarning) as warned:
        assert tracing.config_for(attn, SHAPE, H100) == DEFAULT
    assert "has rows with WARP_SPECIALIZE" in str(warned[-1].message)


def test_a_row_without_its_knobs_runs_the_portable_kernel(tmp_path):
    old = {name: value for name, value in DEFAULT.items() if name not in KNOBS_WHEN_OFF} | {"BLOCK_N": 32}
    use_row(tmp_path, old)
    assert attn.allows(old, SHAPE, H100)
    assert tracing.config_for(attn, SHAPE, H100) == old | KNOBS_WHEN_OFF


def test_an_override_cannot_select_it_or_change_its_row(tmp_path, monkeypatch):
    use_row(tmp_path, config_of())
    assert launched(monkeypatch) == [config_of()]
    assert launched(monkeypatch, {"BLOCK_N": 32}) == [DEFAULT | {"BLOCK_N": 32}]
    with pytest.raises(ValueError, match="WARP_SPECIALIZE is experimental"):
        launched(monkeypatch, config_of())


def test_it_is_no_fallback_for_a_config_that_does_not_fit(monkeypatch):
    assert [config["WARP_SPECIALIZE"] for config in launched(monkeypatch, fails=2)] == [0, 0, 0]


@pytest.mark.service
def test_it_builds_without_spills_or_serialised_mmas_and_runs_from_a_plan(tmp_path):
    code = f"from tests.kernels import warp_specialized_build; warp_specialized_build.main({str(tmp_path)!r})"
    assert python(code, TRITON_INTERPRET="0", PYTHONPATH=":".join(sys.path)) == "ok\n"
