"""Kernels as Intel's Triton compiles them for PVC, run on the CPU and judged by the product's accuracy check.

This shows that the arithmetic and the addresses in the SPIR-V are right. It shows nothing of native code or of speed.
"""

import itertools
from unittest import mock

import pytest
import torch

from tests.kernels.support import LIMITS, wide
from tests.support import TILED_KERNELS
from tests.xpu import cpu_runtime
from tests.xpu.kernels import matmul
from tests.xpu.support import default_config, needs, needs_intel
from tuner.backends import typical_card
from tuner.benchmark.accuracy import AccuracyCheck, nan_filled_allocations
from tuner.benchmark.process import RestartingWorker
from tuner.errors import TunerError
from tuner.workloads import shapes
from tuner_kernels import flash_attn_with_kvcache
from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import Packing, ScoreOptions
from tuner_kernels.attention.templates import indices, normal, paged_cache
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import dispatch

pytestmark = [pytest.mark.service, needs_intel, needs(cpu_runtime.LIBRARY, "run make test-xpu")]

# What the kernels must call, so that a fall back to pointers cannot pass unnoticed.
DPAS = {"dpas"}
NT = {"dpas", "read", "read_transpose"}
NN = {"dpas", "read", "read_transform"}
QKV = {"dpas", "read_transpose", "read_transform"}
# The CPU runtime takes minutes to build the emulated fp8 conversions of larger tiles.
SMALL_TILES = {"BLOCK_M": 8, "BLOCK_K": 32, "DOWN_BLOCK_M": 8, "DOWN_BLOCK_K": 32}


@pytest.fixture(scope="module")
def run():
    worker = RestartingWorker(cpu_runtime.CpuRuntime, cpu_runtime.ENVIRONMENT)
    yield lambda function, *args: worker.call(lambda runtime: runtime.call(function, *args), timeout_s=900)
    worker.close()


def problem_of(name, shape):
    template = TEMPLATES[name]
    return AccuracyCheck(template, shapes.parse(template, shape), torch.device("cpu"), seed=0, float64=True)


def template_fault(name, shape, config):
    problem = problem_of(name, shape)
    with nan_filled_allocations():
        return problem.mismatch(TEMPLATES[name].launch(config, *problem.inputs))


def case(name, shape, builtins, default_of=None, **knobs):
    """`default_of` is a shape too large to run here, whose default config is wanted."""
    label = "-".join([name, shape, *(f"{knob}={value}" for knob, value in knobs.items())])
    return pytest.param(name, shape, builtins, default_of or shape, knobs, id=label)


# No size is a multiple of its tile.
CASES = [
    case("gemm", "300x288x96", NT, default_of="4096x4096x4096"),
    case("gemm", "100x160x96,layout=nn,dtype=fp16", NN),
    case("gemm", "104x160x96,layout=tn", {"dpas", "read_transform"}),
    case("gemm", "100x160x96,b=2,bias=1,act=gelu_tanh,residual=1", NT),
    case("gemm", "100x160x96,act=swiglu", NT),
    case("gemm", "100x160x416,bias=1", NT, SPLIT_K=4),
    case("gemm", "100x168x104", NT),
    case("gemm", "1x544x160", NT, default_of="1x4096x4096"),
    case("gemm", "100x160x160,dtype=int8,scales=row", {"dpas", "read"}),
    case("gemm", "100x160x160,dtype=fp8,scales=tensor,layout=nn", DPAS),
    case("gemm", "100x160x40,dtype=tf32", NT),
    case("gemm", "100x160x40,dtype=fp32", set()),
    case("gemm", "20x160x288,dtype=fp8,scales=block", DPAS, BLOCK_M=8, BLOCK_N=64, BLOCK_K=32, num_warps=4),
    case("grouped-gemm", "100x160x104x3,layout=nn,skew=2", NN),
    case("moe", "21x160x104x3x2,ep=2", NT | {"write"}),
    case("moe", "21x160x104x3x2", {"dpas", "read_transpose"}, GATHER=1),
    case("moe", "11x160x144x2x2,dtype=fp8,scales=block", DPAS, **SMALL_TILES),
    case("attn", "h=4,hkv=2,sq=150,sk=210,d=64,causal=1", QKV),
    case("attn", "b=2,h=1,sq=270,sk=77,d=128,dtype=fp16", QKV, default_of="1x32x4096x128,dtype=fp16"),
    # With d=72, most heads start at an address that is not a multiple of 64 bytes.
    case("attn", "b=2,h=3,sq=45,sk=77,d=72", QKV | {"write", "prefetch"}),
    case("attn-decode", "b=2,h=6,hkv=3,sk=80,d=72,fill=0.9,page=16", QKV | {"prefetch"}, SPLITS=1),
    case("attn-varlen", "lengths=150/0/70,h=2,hkv=1,d=64,mask=causal", QKV),
    case("attn-varlen", "lengths=290/70,h=1,d=64,mask=tags-upper,groups=2", QKV),
    case("attn-varlen", "lengths=150/70,h=2,hkv=1,d=64,mask=causal,page=64", QKV),
    case("attn-decode", "b=2,h=4,hkv=2,sk=300,d=64,fill=0.9", QKV, SPLITS=1),
    case("attn-decode", "b=2,h=4,hkv=2,sk=320,d=128,fill=0.9,page=16", QKV, SPLITS=1),
    case("attn-decode", "b=2,h=4,hkv=2,sq=3,sk=640,d=64,fill=0.9,page=64", QKV, SPLITS=3),
    case("attn-decode", "b=2,h=4,hkv=2,sk=96,d=64,fill=0.9,page=16,dtype=fp8", DPAS, SPLITS=1),
    case("attn-bwd", "h=2,hkv=1,sq=140,sk=150,d=64,causal=1", QKV | {"read", "write", "prefetch"}),
    case("attn-varlen-bwd", "lengths=140/0/30,h=1,d=32,mask=tags-upper,groups=2", QKV | {"read", "write"}),
    case("attn-sparse", "h=2,hkv=1,s=420,d=64,local=2,stride=3", QKV),
]
# Any other built-in runs on its example shape.
CASES += [
    case(name, ",".join(f"{key}={value}" for key, value in template.example.items()), set())
    for name, template in TEMPLATES.items()
    if name not in {each.values[0] for each in CASES}
]


@pytest.mark.parametrize(("name", "shape", "builtins", "default_of", "knobs"), CASES)
def test_the_default_config_is_correct(run, name, shape, builtins, default_of, knobs):
    fault, called = run(template_fault, name, shape, default_config(name, default_of, "xpu:pvc") | knobs)
    assert fault is None
    assert called >= builtins


def mixed_batch_error(q_lengths):
    """Returns the worst error of a server's call, with packed new tokens, sinks and ALiBi, and the largest output."""
    torch.manual_seed(0)
    shape, cpu, card = (
        {"hkv": 1, "d": 64, "dv": 64, "page": 16, "dtype": "fp16"},
        torch.device("cpu"),
        typical_card("xpu:pvc"),
    )
    cu, before = indices([0, *itertools.accumulate(q_lengths)], cpu), indices([40, 70, 9], cpu)
    q, k, v = (normal(shape, cpu, sum(q_lengths) + 1, heads, "d") for heads in (4, 1, 1))
    cache = paged_cache(shape, cpu, [80] * 3)
    scores = ScoreOptions(0.125, right=0, sinks=torch.randn(4), slopes=torch.rand(4) / 8)

    def config_for(template, shape, _):
        config = template.default_for(shape, card)
        return config | {"SPLITS": 2} if "SPLITS" in config else config

    with nan_filled_allocations(), mock.patch.multiple(dispatch, INTERPRETED=True, config_for=config_for):
        out = flash_attn_with_kvcache(
            q, cache.k, cache.v, k, v, cache_seqlens=before, page_table=cache.pages, cu_seqlens_q=cu,
            cu_seqlens_k_new=cu, max_seqlen_q=max(q_lengths), causal=True, sinks=scores.sinks,
            alibi_slopes=scores.slopes,
        )  # fmt: skip
    assert torch.equal(reference.gather_cache(cache, 2, 9, 9 + q_lengths[2])[1], v[cu[2] : -1])
    exact = reference.varlen(*wide(q, cache), Packing(cu, None, None, before + cu.diff()), None, scores)[0]
    return (out - exact).abs().max().item(), exact.abs().max().item()


@pytest.mark.parametrize("q_lengths", [[1, 0, 1], [1, 1, 30]])
def test_a_servers_batch_is_correct(run, q_lengths):
    (error, largest), called = run(mixed_batch_error, q_lengths)
    assert error <= LIMITS[torch.float16] * largest
    assert called >= QKV


def test_every_tiled_kernel_is_run():
    assert {each.values[0] for each in CASES} >= set(TILED_KERNELS)


def matmul_fault(changes):
    problem = problem_of("gemm", "32x32x96")
    (a,), (b,) = problem.inputs[:2]
    with nan_filled_allocations():
        return problem.mismatch(matmul(a, b.mT, a.new_empty(32, 32), **changes)[None])


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"first": 2}, "off by more than"), ({"k": 94}, "off by more than"), ({"m": 31}, "unwritten")],
)
def test_a_wrong_kernel_fails_the_check(run, changes, words):
    assert run(matmul_fault, {}) == (None, NT | {"write", "prefetch"})
    assert words in run(matmul_fault, changes)[0]


def access(c_offset, changes):
    a, c = (torch.zeros(64 * 64, dtype=torch.bfloat16)[at:][:2048].view(32, 64) for at in (0, c_offset))
    # With one stage nothing is prefetched, and it is the reads that are judged.
    matmul(a, a, c, **{"num_stages": 1} | changes)


@pytest.mark.parametrize(
    ("c_offset", "changes", "message"),
    [
        (1, {}, "multiples of 4 bytes.* write has base % 64 = 2"),
        (0, {"k": 30}, "width must be 64 to.* width = 60"),
        (0, {"k": 2**23 + 2, "first": 2**23}, "width must be 64 to.* width = 16777220"),
        (0, {"n": 33}, "multiples of 4 bytes.* write.* width = 66"),
        (0, {"m": 0}, "height must be.* height = 0"),
        (0, {"m": 2**24 + 1}, "height must be.* height = 16777217"),
        (0, {"lda": 56}, "pitch must be from.* pitch = 112"),
        (0, {"lda": 2**23 + 8}, "pitch must be from.* pitch = 16777232"),
        (0, {"ldc": 36}, "pitch must be a multiple of 16.* pitch = 72"),
        (0, {"first": 1}, "x must be a multiple of 4 bytes.* read has"),
    ],
)
def test_each_rule_of_block_io_is_enforced(run, c_offset, changes, message):
    run(access, 0, {})
    with pytest.raises(TunerError, match=message):
        run(access, c_offset, changes)
