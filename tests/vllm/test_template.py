"""The parts of `vllm-moe` that need no vLLM: its shapes, the sort, and running functions from a package's source."""

import json
import random
import sys
from pathlib import Path

import pytest
import torch

from tests.support import tuner, tuner_json
from tuner.workloads import shapes
from tuner.workloads.vllm_batch_sizes import BATCH_SIZES
from tuner_kernels.integrations.vllm import template
from tuner_kernels.integrations.vllm.sorting import sort_pairs
from tuner_kernels.integrations.vllm.source import LazyPackage

LAYER = "h=144,i=16,experts=8,top_k=2"


@pytest.fixture
def any_vllm(monkeypatch):
    """Lets the template load. Reading shapes calls nothing of vLLM's."""
    monkeypatch.setattr("tuner.templates._with_its_library", lambda template: template)


def write_package(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def batch_sizes(*options):
    return [row["shape"]["tokens"] for row in tuner_json("shapes", "--kernel", "vllm-moe", *options)]


def test_a_layer_stands_for_every_batch_size(any_vllm):
    assert batch_sizes("--shape", LAYER) == list(BATCH_SIZES)
    assert batch_sizes("--shape", LAYER, "--tokens", "3,8192") == [3, 8192]
    assert batch_sizes("--shape", f"{LAYER},Tokens=5") == [5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"{LAYER},dtype=fp8"], "give dtype=fp8 with scales="),
        ([f"{LAYER},dtype=bf16,scales=row"], "give dtype=fp8 with scales="),
        (["h=8,i=8,experts=2,top_k=3,ep=1"], "must be from top_k to"),
        ([f"{LAYER},tokens={2**30}"], "a product has over"),
        ([f"{LAYER},tokens=4", "--tokens", "8"], "keep one"),
    ],
)
def test_a_bad_layer_is_refused(any_vllm, options, message):
    refused = tuner("shapes", "--kernel", "vllm-moe", "--shape", *options)
    assert (refused.exit_code, message in refused.stderr) == (2, True)


QWEN = {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "torch_dtype": "bfloat16"}
MIXTRAL = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK = {"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8}
DEEPSEEK |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DBRX = {"d_model": 6144, "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}}


def model_shapes(config, *options):
    Path("config.json").write_text(json.dumps(config))
    return tuner("shapes", "--kernel", "vllm-moe", "--model", "config.json", "--json", *options)


@pytest.mark.parametrize(
    ("config", "options", "layer"),
    [
        (QWEN, "", (2048, 768, 128, 8, "bf16", "none")),
        ({"text_config": MIXTRAL, "dtype": "float16"}, "--tp 2", (4096, 7168, 8, 2, "fp16", "none")),
        (DEEPSEEK, "--tp 8", (7168, 256, 256, 8, "fp8", "block")),
        (DEEPSEEK, "--tp 8 --ep 8", (7168, 2048, 32, 8, "fp8", "block")),
        (QWEN, "--tp 8 --ep 2", (2048, 192, 64, 8, "bf16", "none")),
        (DBRX | {"quantization_config": {"quant_method": "fp8"}}, "--tp 4", (6144, 2688, 16, 4, "fp8", "tensor")),
        (QWEN | {"moe_intermediate_size": [64, 64]}, "", (2048, 64, 128, 8, "bf16", "none")),
    ],
)
def test_a_model_gives_its_layer_at_the_18_batch_sizes(any_vllm, config, options, layer):
    rows = json.loads(model_shapes(config, *options.split()).stdout)
    keys = "tokens", "h", "i", "experts", "top_k", "dtype", "scales"
    assert [tuple(row["shape"][key] for key in keys) for row in rows] == [(tokens, *layer) for tokens in BATCH_SIZES]
    assert len(rows) == 18


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"hidden_size": 64}, "", "it has no experts"),
        (QWEN, "--tp 5", "width is 768, which 5 ranks cannot share: choose a --tp"),
        (QWEN, "--ep 3", "experts is 128, which 3 ranks cannot share: choose a --ep"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, "", "cannot tune this fp4 quantisation"),
        (QWEN | {"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}}, "", "this mxfp4 quant"),
        (DEEPSEEK, "--tp 32", "cuts its 128 x 128 blocks"),
        (QWEN | {"quantization_config": {"quant_method": "awq"}}, "", "cannot tune this awq quantisation"),
        (QWEN | {"moe_intermediate_size": [1536, 512]}, "", "moe_intermediate_size is [1536, 512]"),
        (QWEN | {"num_experts_per_tok": None}, "", "lacks num_experts_per_tok"),
        (QWEN | {"hidden_size": None}, "", "or hidden_size: give the layer"),
    ],
)
def test_a_model_whose_files_vllm_would_not_read_is_refused(any_vllm, config, options, message):
    refused = model_shapes(config, *options.split())
    assert (refused.exit_code, message in refused.stderr) == (2, True)


def test_without_vllm_it_is_listed_and_a_search_says_what_is_missing(no_vllm):
    assert "vllm-moe\n" in tuner("kernels", "--device", "cpu").stdout
    refused = tuner("search", "--kernel", "vllm-moe", "--shape", LAYER, "--device", "cpu")
    assert (refused.exit_code, "needs vLLM, which is not installed" in refused.stderr) == (2, True)


def test_a_vllm_without_the_launcher_is_refused(tmp_path, monkeypatch):
    write_package(tmp_path, {"vllm/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path)
    refused = tuner("shapes", "--kernel", "vllm-moe", "--shape", LAYER)
    assert (refused.exit_code, "lacks invoke_fused_moe_triton_kernel" in refused.stderr) == (2, True)


def test_a_function_runs_with_only_the_statements_that_it_needs(tmp_path):
    files = {
        "lazy/__init__.py": "raise SystemExit",
        "lazy/settings.py": "raise SystemExit\ndef __getattr__(name): return len(name)",
        "lazy/inner/__init__.py": "",
        "lazy/inner/helpers.py": "import absent\nimport math\ndef root(x): return math.isqrt(x)",
        "lazy/inner/main.py": "import lazy.settings as settings\nfrom lazy.device import count\n"
        "from .helpers import root, absent\nBASE: int = 81\ndef total(): return root(BASE) + settings.FOUR + count",
    }
    write_package(tmp_path, files)
    main = LazyPackage(tmp_path / "lazy", {"lazy.device": {"count": 100}}).module("lazy.inner.main")
    assert (main.total(), hasattr(main, "other"), "lazy" in sys.modules) == (113, False, False)


@pytest.mark.parametrize("seed", range(20))
def test_the_sort_puts_every_local_pair_once_in_a_tile_of_its_expert(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    experts, rows = rng.choice([1, 3, 64]), rng.choice([8, 16, 128])
    ids = torch.randint(-1, experts, (rng.choice([1, 7, 100]), rng.choice([1, 4])), dtype=torch.int32)
    pairs, tile_experts, padded_count = sort_pairs(ids, experts, rows)
    tiles = [tile[tile < ids.numel()] for tile in pairs[: padded_count.item()].view(-1, rows)]
    found = [(pair, tile_experts[at].item()) for at, tile in enumerate(tiles) for pair in tile.tolist()]
    assert sorted(found) == [(pair, expert) for pair, expert in enumerate(ids.flatten().tolist()) if expert >= 0]
    assert len(tiles) == sum(-(-count // rows) for count in ids[ids >= 0].bincount().tolist())


@pytest.mark.parametrize("scales", ["none", "tensor", "row", "block"])
def test_the_sample_of_a_large_layer_has_the_whole_references_rows(scales, monkeypatch):
    monkeypatch.setattr(template, "_SAMPLED_WEIGHTS", 0)
    torch.manual_seed(0)
    shape = shapes.parse(template.vllm_moe, f"{LAYER},tokens=30,ep=2,scales={scales}")
    inputs = template.inputs(shape, torch.device("cpu"))
    sampled, select = template.sample(*inputs)
    assert len(sampled[0].w) == 2
    torch.testing.assert_close(template.reference(*sampled), select(template.reference(*inputs)))


def test_skew_sends_more_tokens_to_the_busiest_expert():
    torch.manual_seed(0)
    layers = (shapes.parse(template.vllm_moe, f"{LAYER},tokens=400,skew={skew}") for skew in (0, 2))
    even, skewed = (template.inputs(x, torch.device("cpu"))[2].topk_ids.flatten().bincount().max() for x in layers)
    assert even < 150 < 300 < skewed


def test_a_row_with_more_choices_than_local_experts_has_inputs_without_its_sample():
    # The export checks nearby batch sizes from the row's key alone, and skips those that give no shape.
    assert shapes.parse(template.vllm_moe, "tokens=16,h=4096,i=14336,experts=1,top_k=2")["ep"] == 2


def test_a_rank_always_gets_a_token():
    torch.manual_seed(0)
    shape = shapes.parse(template.vllm_moe, "tokens=1,h=16,i=16,experts=1,top_k=1,ep=1000")
    assert template.inputs(shape, torch.device("cpu"))[2].topk_ids.tolist() == [[0]]
