"""What Intel's compiler makes of each template's default config, on shapes of real models."""

import pytest
import torch

from tests.support import TILED_KERNELS
from tests.xpu.kernels import matmul
from tests.xpu.support import default_config, needs_intel
from tuner.backends import choose_target
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.process import ChildProcess
from tuner.screen import ScreenWorker
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES

pytestmark = [pytest.mark.service, needs_intel]

MAX_GEMM_SPILL_BYTES = 2048
MAX_ATTENTION_SPILL_BYTES = {
    ("4x32x4096x64", "xpu:pvc"): 0,
    ("4x32x4096x64", "xpu:bmg"): 0,
    ("16x32x8192x64,hkv=8,sq=4", "xpu:pvc"): 0,
    ("16x32x8192x64,hkv=8,sq=4", "xpu:bmg"): 0,
    ("1x32x4096x128,hkv=8,causal=1", "xpu:pvc"): 1024,
    ("16x32x8192x128,hkv=8", "xpu:pvc"): 1024,
    ("16x32x8192x128,hkv=8,sq=4", "xpu:pvc"): 1024,
}
VARLEN = "tokens=16384,seqs=16,max=4096"
WITH_BLOCK_LOADS = [
    ("gemm", "4096x4096x4096"),
    ("gemm", "4096x4096x4096,layout=nn,dtype=fp16"),
    ("gemm", "4096x4096x4104"),
    ("gemm", "4096x4104x4096,layout=nn"),
    ("gemm", "4096x14336x4096,act=swiglu"),
    ("gemm", "4096x4096x14336,bias=1,act=gelu_tanh,residual=1"),
    ("gemm", "4096x4096x4096,bias=1,act=gelu"),
    ("gemm", "512x512x128,b=32"),
    ("gemm", "511x520x72,b=32"),
    ("gemm", "128x4096x4096"),
    ("gemm", "1x4096x4096"),
    ("gemm", "1x14336x4096,act=swiglu"),
    ("gemm", "4096x4096x4096,dtype=tf32"),
    ("gemm", "4096x4096x4096,dtype=int8,scales=row,layout=nn"),
    ("attn", "4x32x4096x64"),
    # With d=72, the strides are multiples of 16 bytes but not of 16 elements, which is all that Triton marks.
    ("attn", "1x16x4096x72"),
    ("attn-varlen", f"{VARLEN},h=3,d=72,mask=causal"),
    ("attn-decode", "16x32x8192x72,hkv=8,page=16"),
    ("attn", "1x32x4096x128,hkv=8,causal=1"),
    ("attn", "1x16x4096x256,causal=1"),
    ("attn-varlen", f"{VARLEN},h=32,hkv=8,d=128,mask=causal"),
    ("attn-varlen", f"{VARLEN},h=8,d=64,mask=tags-upper"),
    ("attn-varlen", f"{VARLEN},h=32,hkv=8,d=128,mask=causal,page=16"),
    ("attn-varlen", f"{VARLEN},h=32,hkv=8,d=128,mask=causal,page=64"),
    ("attn-decode", "16x32x8192x128,hkv=8"),
    ("attn-decode", "16x32x8192x64,hkv=8,sq=4"),
    ("attn-decode", "16x32x8192x128,hkv=8,sq=4"),
    ("attn-decode", "16x32x8192x128,hkv=8,page=16"),
    ("attn-decode", "16x32x8192x128,hkv=8,page=64"),
    ("attn-bwd", "4x32x4096x64"),
    ("attn-varlen-bwd", f"{VARLEN},h=8,d=64,mask=tags-upper"),
    ("attn-sparse", "h=32,hkv=8,s=8192,d=128"),
    ("grouped-gemm", "8192x4096x4104x8,layout=nn"),
    ("moe", "16x2048x768x128x8"),
    ("moe", "1024x2048x768x128x8"),
    ("moe", "8192x4096x7168x8x2"),
]
# Intel's Triton 3.3 and 3.6 use no block loads for a transposed A, or for a column-major 8-bit B.
# See MaterializeBlockPointer.cpp there.
WITH_DPAS_ONLY = [
    ("gemm", "4096x4096x4096,layout=tn"),
    ("gemm", "4096x4096x4096,dtype=int8,scales=row"),
    ("gemm", "4096x4096x4096,dtype=fp8,scales=tensor"),
    ("gemm", "4096x4096x4096,dtype=fp8,scales=block"),
    ("moe", "1024x7168x256x256x8,dtype=fp8,scales=block"),
]
# DPAS has no full-precision fp32.
WITH_NEITHER = [("gemm", "4096x4096x4096,dtype=fp32")]


class Builder:
    def screen(self, name, shape, target, config):
        return ScreenWorker(name, shapes.parse(TEMPLATES[name], shape), choose_target(target)).screen(config)

    def build_matmul(self, changes, offset=0):
        target, built = choose_target("xpu:pvc"), []
        with intercepted(lambda kernel, _, launch: built.append(target.build(kernel, launch))):
            matmul(*[torch.empty(offset + 32 * 32, dtype=torch.float16)[offset:].view(32, 32)] * 3, **changes)
        return built[0]


@pytest.fixture(scope="module")
def builder():
    worker = ChildProcess(Builder, {"TRITON_INTERPRET": "0"})
    yield worker.proxy(timeout_s=600)
    worker.close()


@pytest.mark.parametrize("target", ["xpu:pvc", "xpu:bmg"])
@pytest.mark.parametrize(("name", "shape"), WITH_BLOCK_LOADS + WITH_DPAS_ONLY + WITH_NEITHER)
def test_the_default_builds_with_dpas_and_block_loads_and_within_its_spill_limit(builder, name, shape, target):
    outcome = builder.screen(name, shape, target, default_config(name, shape, target))
    assert outcome.message == ""
    dpas, block_loads = (name, shape) not in WITH_NEITHER, (name, shape) in WITH_BLOCK_LOADS
    assert (outcome.kernel_metadata["matrix_unit"], outcome.kernel_metadata["block_loads"]) == (dpas, block_loads)
    if not name.startswith("attn"):
        assert outcome.kernel_metadata["spills"] <= MAX_GEMM_SPILL_BYTES
    elif (shape, target) in MAX_ATTENTION_SPILL_BYTES:
        assert outcome.kernel_metadata["spills"] <= MAX_ATTENTION_SPILL_BYTES[shape, target]


def test_every_tiled_kernel_is_built():
    assert {name for name, _ in WITH_BLOCK_LOADS} >= set(TILED_KERNELS)


def test_every_shape_with_a_spill_limit_is_built():
    assert {shape for shape, _ in MAX_ATTENTION_SPILL_BYTES} <= {shape for _, shape in WITH_BLOCK_LOADS}


@pytest.mark.parametrize(("name", "shape"), [("gemm", "128x4096x4096"), ("attn-decode", "16x32x8192x64,hkv=8")])
def test_the_pointer_style_has_no_block_loads(builder, name, shape):
    config = default_config(name, shape, "xpu:pvc") | {"LOADS": "pointers"}
    facts = builder.screen(name, shape, "xpu:pvc", config).kernel_metadata
    assert (facts["matrix_unit"], facts["block_loads"]) == (True, False)


@pytest.mark.parametrize(
    ("k_step", "pitch_step", "offset", "expected"),
    [(2, 8, 0, True), (2, 8, 8, True), (1, 8, 0, False), (2, 4, 0, False), (2, 8, 1, False)],
)
def test_a_users_descriptors_get_block_loads_if_provably_aligned(builder, k_step, pitch_step, offset, expected):
    usage = builder.build_matmul({"K_STEP": k_step, "LD_STEP": pitch_step}, offset)
    assert (usage.matrix_unit, usage.block_loads) == (True, expected)
