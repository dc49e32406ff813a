"""The warp-specialised kernel's results. Without a GPU, its source runs on the stand-in in fake_gluon.py."""

import contextlib
import dataclasses
import itertools
import json
import random
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.kernels import fake_gluon
from tests.kernels.support import assert_lse_matches, assert_matches, random_score_options, wide
from tests.support import NO_RULES
from tuner.backends import typical_card
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner.workloads import shapes
from tuner_kernels import flash_attn_func, use_table
from tuner_kernels.attention import launch, reference, warp_specialized
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions
from tuner_kernels.attention.templates import attn, attn_varlen, indices, normal
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.version import template_version

H100 = typical_card("cuda:90")
KERNEL = "warp_specialized_attention_kernel"
# Around the edges of a consumer's rows, of both query tiles, and of the key tiles.
LENGTHS = [1, 7, 63, 64, 65, 127, 129, 191, 193, 256, 300, 449]


@pytest.fixture
def hopper(device):
    if device.type != "cpu" and (hardware_of(device).backend, hardware_of(device).arch) != ("cuda", "90"):
        pytest.skip("needs a Hopper GPU")
    return device


def config_of(n=128, stages=2, consumers=2, persistent=1, l2_mib=16):
    tiles = {"BLOCK_N": n, "num_stages": stages, "CONSUMERS": consumers, "PERSISTENT": persistent, "L2_MIB": l2_mib}
    return warp_specialized.fixed_knobs(consumers) | tiles | {"WARP_SPECIALIZE": 1}


def table_of(rows, device, triton_version=triton.__version__, near=("b", "sq", "sk")):
    """Returns a table of (kernel, shape, config) rows."""
    table = {"format": 1, "setups": [], "rows": []}
    for kernel, text, config in rows:
        template, where = TEMPLATES[kernel], {"kernel": kernel, "device": device}
        shape = {name: value for name, value in shapes.parse(template, text).items() if not template.keys[name].sample}
        versions = {"template": template_version(template, "cuda"), "triton": triton_version, "driver": "1"}
        table["setups"].append(where | versions | NO_RULES)
        table["rows"].append(where | {"shape": shape, "config": config, "host": {}, "near": near})
    return table


def random_case(rng, monkeypatch):
    """Returns head sizes and a legal config. The device gets few cores, so that a program loops over several tiles."""
    card = dataclasses.replace(H100, cores=rng.choice([1, 2, 3, 5]))
    monkeypatch.setattr(warp_specialized, "hardware_of", lambda device: card)
    hkv, (d, dv) = rng.choice([1, 2]), rng.choice([(64, 64), (64, 64), (40, 24), (128, 128), (72, 96), (256, 256)])
    shape = {"h": hkv * rng.choice([1, 3]), "hkv": hkv, "d": d, "dv": dv, "dtype": rng.choice(["bf16", "fp16"])}
    while True:
        config = config_of(*map(rng.choice, ([64, 128], [2, 3, 4, 5], [2, 3], [0, 1, 1], [1, 16])))
        if attn.allows(config, shapes.complete(attn, shape | {"s": 1}), H100):
            return shape, config


def padded(rng, x):
    """The same values, often in another order of axes, and with NaN all around them."""
    order = rng.sample(range(x.ndim - 1), x.ndim - 1) + [x.ndim - 1]  # noqa: RUF005
    room = x.new_full([x.shape[axis] + (16 if axis == x.ndim - 1 else 2) for axis in order], torch.nan)
    view = room[(*[slice(1, -1)] * (x.ndim - 1), slice(8, -8))].permute([order.index(axis) for axis in range(x.ndim)])
    return rng.choice([x, view.copy_(x)])


@contextlib.contextmanager
def running(rng, device, **replaced):
    """Fails unless the block launches this kernel."""
    if device.type == "cpu":
        with nan_filled_allocations(), fake_gluon.Gluon(rng, replaced).launching():
            yield
        return
    names = []
    with nan_filled_allocations(), intercepted(lambda kernel, kwargs, run: names.append(kernel.__name__) or run()):
        yield
    assert set(names) == {KERNEL}


seeded = pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(pytest.param("cpu", seed, marks=[pytest.mark.service] * (seed >= 3)) for seed in range(10)),
        *(pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(16)),
    ],
    indirect=["device"],
)
on_a_gpu = pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@seeded
def test_random_batches(hopper, seed, monkeypatch):
    rng = random.Random(seed)
    shape, config = random_case(rng, monkeypatch)
    b, sq = rng.choice([1, 2]), rng.choice(LENGTHS)
    sk = rng.choice([sq, rng.choice(LENGTHS), 700])
    q, k, v = (
        padded(rng, normal(shape, hopper, b, *sizes)) for sizes in ((sq, "h", "d"), (sk, "hkv", "d"), (sk, "hkv", "dv"))
    )
    options, _ = random_score_options(rng, shape["d"])
    lse = rng.choice([None, *[torch.full((b, shape["h"], sq), torch.nan, device=hopper)] * 3])

    with running(rng, hopper):
        out = launch.dense(config, q, k, v, options, lse)

    exact, exact_lse = reference.dense(*wide(q, k, v), options)
    assert_matches(out, exact)
    if lse is not None:
        assert_lse_matches(lse, exact_lse)


@seeded
def test_random_packed_sequences(hopper, seed, monkeypatch):
    rng = random.Random(seed + 1000)
    shape, config = random_case(rng, monkeypatch)
    q_lengths = rng.sample([*rng.choices([0, 0, *LENGTHS], k=3), 40], 4)
    k_lengths = rng.choice([q_lengths, [*rng.choices([0, 0, *LENGTHS], k=3), 70]])
    # The rows before the first sequence and after the last belong to none.
    first = rng.choice([0, 0, 200])
    q = normal(shape, hopper, first + sum(q_lengths) + first, "h", "d")
    k, v = (normal(shape, hopper, first + sum(k_lengths) + first, "hkv", size) for size in ("d", "dv"))
    cu_q, cu_k = ([*itertools.accumulate(each, initial=first)] for each in (q_lengths, k_lengths))
    used_q = used_k = None
    if rng.random() < 0.5:
        q_lengths, k_lengths = ([n - n // 3 for n in each] for each in (q_lengths, k_lengths))
        used_q, used_k = indices(q_lengths, hopper), indices(k_lengths, hopper)
    q_used, k_used = used_rows(len(q), cu_q, q_lengths), used_rows(len(k), cu_k, k_lengths)
    q[~q_used] = k[~k_used] = v[~k_used] = torch.nan
    q, cache = padded(rng, q), KVCache(padded(rng, k), padded(rng, v))
    packing = Packing(indices(cu_q, hopper), used_q, indices(cu_k, hopper), used_k)
    options, _ = random_score_options(rng, shape["d"])
    lse = torch.full((shape["h"], len(q)), torch.nan, device=hopper)

    with running(rng, hopper):
        out = launch.varlen(config, q, cache, packing, None, options, lse)

    exact, exact_lse = reference.varlen(*wide(q, cache), packing, None, options)
    assert_matches(out[q_used], exact[q_used])
    assert_lse_matches(lse[:, q_used], exact_lse[:, q_used])
    assert out[~q_used].isnan().all() and lse[:, ~q_used].isnan().all()


def used_rows(count, starts, lengths):
    used = torch.zeros(count, dtype=torch.bool)
    for start, length in zip(starts, lengths, strict=False):
        used[start : start + length] = True
    return used


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("replaced", "words"),
    [
        ({"_release": lambda ring, step: None}, "deadlock"),
        ({"_acquire": lambda ring, step: ring[0].index(step % 2).reshape([64, 64])}, "while it is being loaded"),
        ({"fence_async_shared": lambda: None}, "no fence"),
        ({"tma": SimpleNamespace(store_wait=lambda pending: None)}, "in use|in flight"),
    ],
)
def test_the_stand_in_finds_a_broken_protocol(device, replaced, words):
    q = torch.randn(1, 200, 1, 64).half()
    with pytest.raises(AssertionError, match=words):
        for seed in range(30):
            with running(random.Random(seed), device, **replaced):
                launch.dense(config_of(n=64), q, q, q, ScoreOptions(0.125))


def test_misaligned_tensors_take_the_portable_kernel(hopper):
    q, names = torch.randn(1 + 70 * 64, device=hopper).half()[1:].view(1, 70, 1, 64), []
    with intercepted(lambda kernel, kwargs, run: names.append(kernel.__name__) or run()):
        out = launch.dense(config_of(consumers=3), q, q, q, ScoreOptions(0.125))
    assert names == ["dense_attention_kernel"]
    assert_matches(out, reference.dense(*wide(q, q, q), ScoreOptions(0.125))[0])


@on_a_gpu
@pytest.mark.parametrize(
    ("template", "text"),
    [
        *((attn, f"b=3,h=12,hkv=4,s=1500,d={d},causal=1") for d in (64, 128, 256)),
        (attn_varlen, "tokens=9000,seqs=20,cv=1,h=8,d=64,mask=causal"),
    ],
)
def test_every_pick_gives_the_same_bits_each_time_on_a_full_device(hopper, template, text):
    shape = shapes.parse(template, text)
    inputs = template.inputs(shape, hopper)
    exact = template.reference(*wide(*inputs))
    picks = [pick for pick in template.picks(shape, hardware_of(hopper)) if pick["WARP_SPECIALIZE"]]
    assert picks
    for pick in picks:
        with running(None, hopper):
            first, *others = (template.launch(pick, *inputs) for _ in range(10))
        assert_matches(first, exact)
        assert all(torch.equal(first, each) for each in others)


@on_a_gpu
def test_an_op_runs_it_from_a_row_then_from_a_plan_and_in_a_graph(hopper, tmp_path):
    rows = [("attn", text := "b=2,h=4,hkv=2,s=300,d=128,causal=1", config_of())]
    (tmp_path / "t.json").write_text(json.dumps(table_of(rows, hardware_of(hopper).name)))
    use_table(tmp_path / "t.json")
    q, k, v, options = attn.inputs(shapes.parse(attn, text), hopper)
    with running(None, hopper):
        first = flash_attn_func(q, k, v, causal=True)
    others = [flash_attn_func(q, k, v, causal=True) for _ in range(4)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        others.append(flash_attn_func(q, k, v, causal=True))
    graph.replay()
    assert_matches(first, reference.dense(*wide(q, k, v), options)[0])
    assert all(torch.equal(first, each) for each in others)


@on_a_gpu
def test_offsets_past_two_to_the_31(hopper):
    room = torch.empty(3, 2**30 + 2**20, dtype=torch.float16, device=hopper)
    q, k, v = (room[:, at : at + 8192].view(3, 64, 2, 64).normal_() for at in (0, 8192, 16384))
    with running(None, hopper):
        out = launch.dense(config_of(), q, k, v, ScoreOptions(0.125))
    assert_matches(out, reference.dense(*wide(q, k, v), ScoreOptions(0.125))[0])
