"""`accelerate` on transformers models, and `tuner bench --model`."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import save_model

from tests.kernels.test_accelerate import OurCalls, use_row
from tests.support import store_winner, tuner, tuner_json
from tuner.workloads import shapes
from tuner_kernels import accelerate, undo_accelerate, use_table
from tuner_kernels.attention.templates import attn_decode
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.templates import gemm

pytestmark = [pytest.mark.service, pytest.mark.filterwarnings("ignore::FutureWarning")]

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GQA = {"num_key_value_heads": 1, "head_dim": 16}
LLAMA = [(64, "none"), "attn", (32, "none"), (80, "swiglu"), (32, "none")]


def ungated(width, act):
    return [(96, "none"), "attn", (32, "none"), (width, act), (32, "none")]


FAMILIES = {
    "llama": (GQA, LLAMA),
    "mistral": (GQA | {"sliding_window": 3}, LLAMA),
    "qwen2": (GQA, LLAMA),
    "qwen3": (GQA, LLAMA),
    "phi3": (GQA, LLAMA),
    "olmo2": (GQA, LLAMA),
    "gemma": (GQA, [*LLAMA[:3], (40, "gelu_tanh"), (40, "none"), (32, "none")]),
    "gpt2": ({}, ungated(128, "gelu_tanh")),
    "gpt_neox": ({}, ungated(40, "gelu")),
    "phi": ({}, ungated(40, "gelu_tanh")),
    "opt": ({"ffn_dim": 40, "word_embed_proj_dim": 32}, ungated(40, "none")),
}


def config_of(family):
    return transformers.AutoConfig.for_model(family, initializer_range=0.2, **SIZES, **TOKENS, **FAMILIES[family][0])


def pair(family, device):
    stock = transformers.AutoModelForCausalLM.from_config(config_of(family)).to(device).eval()
    return stock, accelerate(copy.deepcopy(stock), force=True)


def generate(model, ids, steps=2, **options):
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    return torch.stack(model.generate(ids, max_new_tokens=steps, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_and_generates_the_same_logits(device, family):
    (stock, ours), ids = pair(family, device), torch.randint(2, 50, (1, 5), device=device)
    with OurCalls() as seen:
        actual = generate(ours, ids)
    torch.testing.assert_close(actual, generate(stock, ids), atol=1e-4, rtol=1e-4)
    prefill = [*FAMILIES[family][1], (50, "none")]
    assert seen.calls == prefill + ["attn_decode" if call == "attn" else call for call in prefill]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("row", "ours_decodes"), [([0, 0, 1, 1], True), ([1, 1, 0, 0], False), ([1, 0, 1, 1], False)])
def test_any_padding_generates_the_same_logits(device, cache, row, ours_decodes):
    (stock, ours), ids = pair("llama", device), torch.randint(2, 50, (2, 4), device=device)
    mask = torch.tensor([[1] * 4, row], device=device)
    options = {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    with OurCalls() as seen:
        actual = generate(ours, ids, **options)
    torch.testing.assert_close(actual, generate(stock, ids, **options), atol=1e-4, rtol=1e-4)
    assert ("attn_decode" in seen.calls) == ours_decodes


def test_a_4d_mask_and_gradients_go_to_torch(device):
    (stock, ours), ids = pair("llama", device), torch.randint(2, 50, (1, 4), device=device)
    mask = torch.eye(4, dtype=torch.bool, device=device)[None, None]
    with torch.no_grad():
        torch.testing.assert_close(*(model(ids, attention_mask=mask).logits for model in (ours, stock)))
    for model in (stock, ours):
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (ours, stock)))


def test_inference_mode_and_autocast(device):
    (stock, ours), ids = pair("mistral", device), torch.randint(2, 50, (1, 5), device=device)
    with torch.inference_mode(), torch.autocast(device.type, torch.float16):
        with OurCalls() as seen:
            actual = ours(ids).logits
        torch.testing.assert_close(actual, stock(ids).logits, atol=2e-2, rtol=2e-2)
    assert seen.calls == [*LLAMA, (50, "none")]


def test_without_a_table_the_logits_are_torchs_own(device):
    (stock, ours), ids = pair("llama", device), torch.randint(2, 50, (2, 5), device=device)
    with OurCalls() as seen:
        actual = generate(accelerate(ours), ids)
    # Q, K and V share one GEMM, for which a GPU's library may sum in another order.
    tolerance = 1e-6 if device.type == "cpu" else 1e-5
    torch.testing.assert_close(actual, generate(stock, ids), atol=tolerance, rtol=tolerance)
    assert seen.calls == []


@pytest.mark.parametrize("adapter_first", [True, False])
def test_a_peft_adapter_generates_trains_and_merges(device, adapter_first):
    peft = pytest.importorskip("peft")
    (stock, ours), ids = pair("llama", device), torch.randint(2, 50, (1, 5), device=device)

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    def our_calls():
        with torch.no_grad():
            with OurCalls() as seen:
                actual = ours(ids).logits
            torch.testing.assert_close(actual, stock(ids).logits, atol=1e-4, rtol=1e-4)
        return seen.calls

    stock = adapted(stock)
    ours = accelerate(adapted(undo_accelerate(ours)), force=True) if adapter_first else adapted(ours)
    assert {"attn", (40, "none")} <= {*our_calls()}
    for model in (stock, ours):
        model(ids, labels=ids).loss.backward()
    grads = ([x.grad for x in model.parameters() if x.requires_grad] for model in (ours, stock))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    # Layers that were fused before the adapter came are fused again.
    assert ((80, "swiglu") in our_calls()) != adapter_first
    accelerate(ours, force=True)
    assert our_calls() == [*LLAMA, (50, "none")]


def test_saving_is_unchanged(device, tmp_path):
    stock, ours = pair("qwen2", device)
    for name, model in (("stock", stock), ("ours", pickle.loads(pickle.dumps(ours))), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
        save_model(model, tmp_path / name / "plain.safetensors")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "ours")]
    assert files[0] == files[1]
    assert undo_accelerate(ours).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("force", [True, False])
def test_compiled_decoding_with_a_static_cache_is_one_graph(device, tmp_path, force):
    (stock, ours), ids = pair("llama", device), torch.randint(2, 50, (2, 4), device=device)
    if not force:
        use_row(tmp_path, device, attn_decode, "b=2,h=2,hkv=1,sk=16,d=16,dtype=fp32", 10, {"SDPA": 1.1})
        accelerate(ours)
    graphs, options = [], {"attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]], device=device)}
    compiling = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    actual = generate(ours, ids, 5, cache_implementation="static", compile_config=compiling, **options)
    torch.testing.assert_close(actual, generate(stock, ids, 5, **options), atol=1e-4, rtol=1e-4)
    (graph,) = graphs
    assert graph.code.count("tuner.attn_decode") == 1
    assert graph.code.count("tuner_accelerate.stacked_gemm") == (2 if force else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("force", [True, False])
def test_decoding_in_cuda_graphs_generates_the_same_logits(gpu, force):
    (stock, ours), ids = pair("llama", gpu), torch.randint(2, 50, (2, 4), device=gpu)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    # `generate` compiles with "reduce-overhead" when its cache is static.
    actual = generate(accelerate(ours, force=force), ids, 8, cache_implementation="static")
    torch.testing.assert_close(actual, generate(stock, ids, 8), atol=1e-3, rtol=1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert gpu.type != "cuda" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def use_large_tiles(folder, config):
    """Give the model's GEMMs tiles that the interpreter, which is slow for each tile, gets through quickly."""
    hidden, inner, db = config.hidden_size, config.intermediate_size, folder / "t.db"
    hardware, tiles = hardware_of(torch.device("cpu")), {"BLOCK_M": 16, "BLOCK_N": 1024, "BLOCK_K": 1024}
    for n, k, act in (
        (hidden, hidden, "none"),
        (inner, hidden, "swiglu"),
        (hidden, inner, "none"),
        (49152, hidden, "none"),
    ):
        shape = shapes.complete(gemm, {"m": 4, "n": n, "k": k, "act": act, "dtype": "fp32"})
        store_winner(db, shape, gemm.default_for(shape, hardware) | tiles, device=hardware.name)
    tuner("export", "--db", db, "--out", folder / "table.json", "--device", "none")
    use_table(folder / "table.json")


def test_smollm2_gives_the_same_logits(device, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France", return_tensors="pt").input_ids
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    if device.type == "cpu":
        use_large_tiles(tmp_path, model.config)
    with torch.no_grad():
        expected = model(ids.to(device)).logits
        with OurCalls() as seen:
            actual = accelerate(model, force=True)(ids.to(device)).logits
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert len(seen.calls) == 5 * model.config.num_hidden_layers + 1


def test_bench_tunes_and_times_a_model(device, tmp_path):
    config_of("llama").save_pretrained(tmp_path)
    sizes = ["--prefill", 1, "--batch", 1, "--context", 4, "--steps", 2, "--rounds", 1, "--trials", 1]
    # Inductor takes a minute to build C++ for the CPU.
    with torch.compiler.set_stance(force_backend="aot_eager" if device.type == "cpu" else None):
        found = tuner_json("bench", "--model", tmp_path, "--device", device.type, "--db", tmp_path / "t.db", *sizes)
    cases = [(row["mode"], row["phase"]) for row in found["results"]]
    assert cases == [(mode, phase) for mode in ("eager", "compiled") for phase in ("prefill", "decode")]
    assert all(row["ratio"] == pytest.approx(row["stock_ms"] / row["ms"]) for row in found["results"])
    # On a GPU, no row of so small a model need beat torch.
    assert found["served"] == 1 or (found["served"] is None and device.type != "cpu")
