"""The parts of `vllm-moe` that need no vLLM: its shapes, the sort, and running functions from a package's source."""

import random
import sys

import pytest
import torch

from tests.support import tuner, tuner_json
from tuner.workloads import shapes
from tuner.workloads.vllm_ladder import LADDER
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


def test_a_layer_stands_for_the_whole_ladder(any_vllm):
    assert batch_sizes("--shape", LAYER) == list(LADDER)
    assert batch_sizes("--shape", LAYER, "--tokens", "3,8192") == [3, 8192]
    assert batch_sizes("--shape", f"{LAYER},Tokens=5") == [5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"{LAYER},dtype=fp8"], "give dtype=fp8 with scales="),
        ([f"{LAYER},dtype=bf16,scales=row"], "give dtype=fp8 with scales="),
        (["h=8,i=8,experts=2,top_k=3"], "more than the 2 experts"),
        ([f"{LAYER},tokens={2**30}"], "give fewer tokens"),
        ([f"{LAYER},tokens=4", "--tokens", "8"], "keep one"),
    ],
)
def test_a_bad_layer_is_refused(any_vllm, options, message):
    refused = tuner("shapes", "--kernel", "vllm-moe", "--shape", *options)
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


def test_a_rank_always_gets_a_token():
    torch.manual_seed(0)
    shape = shapes.parse(template.vllm_moe, "tokens=1,h=16,i=16,experts=1,top_k=1,ep=1000")
    assert template.inputs(shape, torch.device("cpu"))[2].topk_ids.tolist() == [[0]]
