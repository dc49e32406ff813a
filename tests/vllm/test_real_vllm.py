"""`vllm-moe` with a real release's kernel, launcher and config loader."""

import itertools
import json
import random
from pathlib import Path

import pytest

from tests.kernels.support import assert_matches, wide
from tests.support import python, tuner, tuner_json
from tuner.backends import BACKENDS
from tuner.search import space
from tuner.tables import vllm_format
from tuner.workloads import shapes
from tuner.workloads.vllm_batch_sizes import BATCH_SIZES
from tuner_kernels import Hardware
from tuner_kernels.backends import hardware_of
from tuner_kernels.integrations.vllm import configs, installed
from tuner_kernels.integrations.vllm.template import vllm_moe

pytestmark = [pytest.mark.service, pytest.mark.usefixtures("real_vllm")]

H100 = Hardware("cuda", "NVIDIA H100 80GB HBM3", "90", 132, 232448, 32)
B70 = Hardware("xpu", "Intel(R) Arc(TM) Pro B70 Graphics", "bmg", 32, 128 * 1024, 64, grf_modes=("128", "256"))


@pytest.mark.parametrize("seed", range(12))
def test_random_legal_configs_match_float64(device, seed):
    rng, hardware = random.Random(seed), hardware_of(device)
    scales = ["none", "tensor", "row", "block"][seed % 4]
    # vLLM skips the sort for the first kind of routing, and the last has experts on other ranks.
    tokens, experts, top_k, ep = [(1, 8, 2, 1), (37, 3, 2, 1), (20, 2, 3, 4)][seed % 3]
    # The interpreter multiplies bf16 wrongly, unless a search has patched it.
    dtype = "fp8" if scales != "none" else "fp16" if device.type == "cpu" else rng.choice(["bf16", "fp16"])
    sizes = {"tokens": tokens, "h": rng.choice([144, 256]), "i": rng.choice([48, 128]), "experts": experts}
    shape = shapes.complete(vllm_moe, sizes | {"top_k": top_k, "ep": ep, "dtype": dtype, "scales": scales})
    knobs = configs.CONFIGS.unpruned_space(hardware) | {"num_stages": [2]}
    drawn = ({name: rng.choice(values) for name, values in knobs.items()} for _ in itertools.count())
    config = next(each for each in drawn if vllm_moe.allows(each, shape, hardware))
    inputs = vllm_moe.inputs(shape, device)
    # vLLM's weights are contiguous, and it uses TMA only if they are.
    assert inputs[0].w.is_contiguous() and inputs[1].w.is_contiguous()
    exact = vllm_moe.reference(*wide(*inputs))
    for actual, expected in zip(vllm_moe.launch(config, *inputs), exact, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize(
    ("hardware", "layer"), [(H100, "h=4096,i=7168,experts=8,top_k=2"), (B70, "h=2048,i=384,experts=128,top_k=8")]
)
def test_the_default_is_the_config_that_vllm_ships(hardware, layer):
    shape = shapes.parse(vllm_moe, f"{layer},tokens=1")
    name = vllm_format.file_name(shape, hardware.name)
    shipped = json.loads((installed.folder() / "model_executor/layers/fused_moe/configs" / name).read_text())
    shipped.pop("triton_version", None)
    for tokens, config in shipped.items():
        built = space.build(vllm_moe, shape | {"tokens": int(tokens)}, hardware, {})
        assert built.default == {knob: config.get(knob, 1) for knob in built.default}
        assert built.picks


@pytest.mark.parametrize("target", ["cuda:80", "cuda:90", "xpu:pvc", "xpu:b70"])
def test_every_batch_size_has_a_default_picks_and_a_cost(target):
    backend, arch = target.split(":")
    hardware = BACKENDS[backend].target.card(arch)
    for tokens, scales in itertools.product(BATCH_SIZES, ["none", "block"]):
        shape = shapes.parse(vllm_moe, f"tokens={tokens},h=7168,i=256,experts=256,top_k=8,scales={scales}")
        built = space.build(vllm_moe, shape, hardware, {})
        assert built.picks and all(built.cost(config, shape) > 0 for config in (built.default, *built.picks))
        assert ("grf_mode" in built.default) == (backend == "xpu")


@pytest.mark.parametrize("name", [H100.name, B70.name, "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "Card A/B  2"])
def test_files_have_the_names_that_vllm_looks_for(name):
    theirs = installed.fused_moe(installed.Platform("cuda", name=name)).get_config_file_name
    layer = {"experts": 8, "i": 64, "dtype": "fp8"}
    assert vllm_format.file_name(layer | {"dtype": "fp16", "scales": "none"}, name) == theirs(8, 64, None)
    assert vllm_format.file_name(layer | {"scales": "row"}, name) == theirs(8, 64, "fp8_w8a8")
    assert vllm_format.file_name(layer | {"scales": "block"}, name) == theirs(8, 64, "fp8_w8a8", [128, 128])


def test_compile_workers_build_hoppers_kernels_from_meta_tensors():
    code = """
import sys
from triton.backends.compiler import GPUTarget
from tuner.benchmark.compile_worker import CompileWorker
from tuner.workloads import shapes
from tuner_kernels.integrations.vllm.template import vllm_moe
worker = CompileWorker("vllm-moe")
shape = shapes.parse(vllm_moe, "tokens=64,h=256,i=128,experts=8,top_k=2,scales=block")
worker.prepare(GPUTarget("cuda", 90, 32), shape)
config = dict(BLOCK_SIZE_M=16, BLOCK_SIZE_N=64, BLOCK_SIZE_K=64, GROUP_SIZE_M=1, num_warps=4, num_stages=2)
print(worker.compile(config, 2**17).status, ["tensordesc" in key for key in worker.cache_keys(config)])
print(sys.modules.keys() & {"sympy", "torch._dynamo", "vllm"})
"""
    # vLLM loads block-scaled weights with TMA there, so a binary without a descriptor would never be used.
    # Each of those imports would delay every compile worker.
    assert python(code, TRITON_INTERPRET="0") == "ok [True, True]\nset()\n"


def test_vllms_loader_gives_the_winners_and_its_own_configs_between_them(device):
    layer = "h=32,i=16,experts=2,top_k=2"
    where = "--device", device.type
    options = "--tokens", "2,8", "--trials", 2, "--set", "BLOCK_SIZE_M=64", "--set", "num_warps=8"
    results = tuner_json("search", "--kernel", "vllm-moe", "--shape", layer, *options, *where)["results"]
    assert [result["trials"]["ok"] for result in results] == [2, 2]
    exported = tuner("export", "--format", "vllm", "--out", "tuned", "--allow-interpreter", *where)
    assert (exported.exit_code, "unchecked" in exported.stdout) == (0, False), exported.stderr
    winners, name = {each["shape"]["tokens"]: each["best"]["config"] for each in results}, results[0]["device"]
    folder = str(Path("tuned").absolute())
    loader = installed.fused_moe(installed.Platform(device.type, name=name), folder).get_moe_configs
    assert list(loader(2, 16, None)) == list(BATCH_SIZES)
    for tokens, nearest in {1: 1, 2: 2, 8: 8, 11: 8, 16: 16, 27: 24, 1000: 1024, 9000: 4096}.items():
        shape = results[0]["shape"] | {"tokens": tokens}
        expected = winners.get(nearest) or installed.chosen_config(shape | {"tokens": nearest}, device.type, name)
        assert installed.chosen_config(shape, device.type, name, folder) == expected
