"""`accelerate` on transformers' experts and block-scaled fp8 layers."""

import copy
import json

import pytest
import torch
import transformers

from tests.kernels.support import assert_matches
from tests.kernels.test_accelerate import OurCalls
from tests.kernels.test_accelerate_transformers import GQA, SIZES, TOKENS
from tests.kernels.test_moe import FP8, exact_layer, in_fp8, scaled
from tests.support import store_winner, tuner
from tuner.workloads import shapes
from tuner_kernels import accelerate, undo_accelerate, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.moe.templates import layer

pytestmark = [pytest.mark.service, pytest.mark.filterwarnings("ignore::FutureWarning")]

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, initializer_range=0.2, **SIZES | TOKENS | GQA | EXPERTS | changes)


def model_of(family, device, **changes):
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)).to(device).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model.requires_grad_(False)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(device, tokens=5, h=32):
    weights, ids = torch.rand(tokens, 3, device=device).topk(2)
    return torch.randn(tokens, h, device=device), ids, weights


def calls_of(module, *args):
    with OurCalls() as seen:
        out = module(*args)
    return out, [call for call in seen.calls if isinstance(call, str) and not call.startswith("attn")]


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("mixtral", {}, ["moe"]),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, ["moe"]),
        ("qwen3_moe", {"hidden_act": "relu"}, ["grouped_gemm"] * 2),
        ("gpt_oss", {}, ["grouped_gemm"] * 2),
    ],
)
def test_a_family_gives_the_same_logits(device, family, changes, expected):
    stock, ids = model_of(family, device, **changes), torch.randint(2, 50, (1, 5), device=device)
    ours = accelerate(copy.deepcopy(stock), force=True)
    out, calls = calls_of(ours, ids)
    torch.testing.assert_close(out.logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    assert calls == expected
    assert calls_of(undo_accelerate(ours), ids)[1] == []


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_another_ranks_slots_add_nothing_and_the_call_compiles_whole(device, family):
    stock, (x, ids, weights) = experts_of(model_of(family, device)), routed(device)
    expected = stock(x, ids, weights * torch.tensor([1, 0], device=device))
    ids[:, 1] = 3
    ours = torch.compile(accelerate(stock, force=True), fullgraph=True, backend="eager")
    torch.testing.assert_close(ours(x, ids, weights), expected, atol=1e-4, rtol=1e-4)


def test_gradients_go_to_torch(device):
    experts = accelerate(experts_of(model_of("mixtral", device)), force=True).requires_grad_()
    out, calls = calls_of(experts, *routed(device))
    assert out.requires_grad and calls == []


@pytest.mark.parametrize(("ratio", "expected"), [(1.2, ["moe"]), (0.9, [])])
def test_the_table_decides(device, tmp_path, ratio, expected):
    shape, hardware, path = shapes.parse(layer, "5x32x40x3x2,dtype=fp32"), hardware_of(device), tmp_path / "t.json"
    config = layer.default_for(shape, hardware)
    store_winner(tmp_path / "t.db", shape, config, rules=shapes.key_rules(layer), kernel="moe", device=hardware.name)
    tuner("export", "--db", tmp_path / "t.db", "--out", path, "--device", "none")
    table = json.loads(path.read_text())
    table["rows"][0] |= {"ratio": ratio, "us": 1000.0}
    path.write_text(json.dumps(table))
    use_table(path)
    experts, graphs = accelerate(experts_of(model_of("mixtral", device))), []
    assert calls_of(experts, *routed(device))[1] == expected
    if expected:
        torch.compile(experts, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(*routed(device))
        assert "tuner.moe" in graphs[0].code


def randomised(module, device):
    for name, parameter in module.to(device).requires_grad_(False).named_parameters():
        drawn = torch.rand(parameter.shape) / 10 if "scale" in name else torch.randn(parameter.shape)
        parameter.copy_(drawn.to(parameter.dtype))
    return module


def test_an_fp8_linear_quantises_its_input_by_blocks(device):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    linear = accelerate(randomised(FP8Linear(272, 144, (128, 128), has_bias=True), device), force=True)
    x = torch.randn(2, 3, 272, device=device).half()
    assert linear.weight.dtype == FP8
    exact = in_fp8(x, 128) @ scaled(linear.weight, linear.weight_scale_inv, 128).T + linear.bias
    assert_matches(linear(x), exact)
    assert_matches(torch.compile(linear, fullgraph=True, backend="aot_eager")(x), exact)


@pytest.mark.parametrize("changes", [{}, {"swiglu_limit": 7.0}, {"scheme": "static"}, {"block": (64, 64)}], ids=str)
def test_fp8_experts_run_as_one_call_unless_they_compute_something_else(device, monkeypatch, changes):
    from transformers.integrations import finegrained_fp8

    model = model_of("mixtral", "cpu", hidden_size=144, intermediate_size=256, moe_intermediate_size=256)
    model.config.swiglu_limit = changes.get("swiglu_limit")
    scheme = transformers.FineGrainedFP8Config(changes.get("scheme", "dynamic"), changes.get("block", (128, 128)))
    finegrained_fp8.replace_with_fp8_linear(model, quantization_config=scheme)
    experts = accelerate(randomised(experts_of(model).to_empty(device=device), device), force=True)
    # transformers' own fp8 kernels come from the Hub.
    monkeypatch.setattr(type(experts), "forward", lambda *args: None)
    x, ids, weights = routed(device, 2, 144)
    out = experts(x := x.half(), ids, weights)
    if changes:
        assert out is None
    else:
        scales = {"scale_gate_up": experts.gate_up_proj_scale_inv, "scale_down": experts.down_proj_scale_inv}
        exact = exact_layer(x, experts.gate_up_proj, experts.down_proj, weights, ids, **scales, block=True)
        assert_matches(out, exact, torch.bfloat16)
