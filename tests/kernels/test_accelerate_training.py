"""Training a plain module after `accelerate`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.kernels.test_accelerate import GATED, Gated, check, pair
from tests.kernels.test_lookup import write
from tuner.workloads import shapes
from tuner_kernels import accelerate, use_table
from tuner_kernels.acceleration import decisions
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup, plans

# A Linear(16, 24) on 6 tokens: its output, its input's gradient, and its weight's.
LINEAR = "6x24x16,bias=1", "6x16x24,layout=nn", "24x16x6,layout=tn"


@pytest.fixture(autouse=True)
def with_plans(monkeypatch):
    monkeypatch.setattr(plans, "enabled", True)


def use_rows(folder, device, *rows, us=1000, dtype="fp32", **knobs):
    """Use rows that each took `us`. Each is a kernel, a shape, and torch's time over ours, or None to leave it out."""
    hardware = hardware_of(device)
    for index, (kernel, text, ratio) in enumerate(row for row in rows if row[2]):
        shape = shapes.parse(template := TEMPLATES[kernel], f"{text},dtype={dtype}")
        row = shape, template.default_for(shape, hardware) | knobs, {"us": us, "ratio": ratio}
        use_table(write(folder / f"{kernel}{index}.json", kernel, hardware.name, [row]))


def linear_rows(*ratios):
    return (("gemm", text, ratio) for text, ratio in zip(LINEAR, ratios, strict=True))


def step(stock, ours, tokens=6, input_grad=True, call=lambda model, x: model(x), tolerance=1e-4):
    """Compare the two models' gradients, and return how many shapes of each kernel ours called."""
    x = torch.randn(1, tokens, 16, device=next(stock.parameters()).device, requires_grad=input_grad)
    lookup.clear_choices()
    found = []
    for model in (ours, stock):
        model.zero_grad()
        x.grad, out = None, call(model, x)
        out.square().sum().backward()
        found.append([out.detach(), x.grad, *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
    return [choice.shape.get("layout", choice.kernel) for choice in lookup.choices.values()]


@pytest.mark.parametrize(
    ("ratios", "all_trained", "frozen_weight", "first_layer"),
    [
        ((1.1, 1.1, 1.1), True, True, True),
        ((1.2, 1.2, 0.5), False, True, False),
        ((1.2, 0.8, 1.2), True, False, True),
        ((1.5, 1.5, None), False, True, False),
        # With activation checkpointing, the forward pass's loss would outweigh the gain.
        ((0.8, 1.15, 1.15), False, False, False),
        # The gain is less than the host time of an autograd function.
        ((1.01, 1.01, 1.01), False, False, False),
    ],
)
def test_a_layer_is_ours_if_the_gemms_of_its_step_win_in_sum(
    device, tmp_path, ratios, all_trained, frozen_weight, first_layer
):
    stock, ours = pair(nn.Linear(16, 24), device, force=False)
    use_rows(tmp_path, device, *linear_rows(*ratios))
    assert step(stock, ours) == ["nt", "nn", "tn"] * all_trained
    assert step(stock, ours, input_grad=False) == ["nt", "tn"] * first_layer
    assert step(stock.requires_grad_(False), ours.requires_grad_(False)) == ["nt", "nn"] * frozen_weight


@pytest.mark.parametrize(("ratio", "tokens", "wins"), [(1.2, 8, True), (1.2, 4, False), (1.1, 8, False)])
def test_near_rows_are_scaled_to_the_tokens_and_pay_for_their_plans(device, tmp_path, ratio, tokens, wins):
    stock, ours = pair(nn.Linear(16, 24), device, force=False)
    use_rows(tmp_path, device, *linear_rows(ratio, ratio, ratio))
    assert step(stock, ours, tokens) == ["nt", "nn", "tn"] * wins


@pytest.mark.parametrize("atomic", [0, 1])
def test_a_row_with_atomics_says_nothing_of_deterministic_training(device, tmp_path, request, atomic):
    use_rows(tmp_path, device, ("attn", "1x2x20x16", 1.2))
    use_rows(tmp_path, device, ("attn-bwd", "1x2x20x16", 1.2), ATOMIC=atomic)
    q = torch.empty(1, 2, 20, 16, device=device, requires_grad=True)
    assert decisions.use_attention(q, q, q, (-1, -1), decode=False, force=False)
    torch._C._set_deterministic_algorithms(True)  # the public function imports Inductor
    request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    assert decisions.use_attention(q, q, q, (-1, -1), decode=False, force=False) == (not atomic)


def test_a_row_for_inference_does_not_decide_training(device, tmp_path):
    stock, ours = pair(nn.Linear(16, 24), device, force=False)
    use_rows(tmp_path, device, *linear_rows(2, None, None))
    assert check(stock, ours) == [(24, "none")]
    assert step(stock, ours) == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_an_optimiser_updates_the_stacked_weights_that_inference_reads(device, reentrant):
    stock, ours = pair(Gated(), device)
    optimisers = [torch.optim.SGD(model.parameters(), 0.01, foreach=True) for model in (stock, ours)]
    address = ours.up.weight.data_ptr()
    for _ in range(2):
        assert "tn" in step(stock, ours, call=lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
        for optimiser in optimisers:
            optimiser.step()
    assert check(stock, ours) == GATED
    assert ours.up.weight.data_ptr() == address == ours.gate.weight.data_ptr() + ours.gate.weight.nbytes


def test_tied_weights_dropout_and_an_activation_in_place(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(16, 16))
    model[3].weight = model[0].weight
    stock, ours = (each.train() for each in pair(model, device))
    assert step(stock, ours, call=lambda model, x: (torch.manual_seed(1), model(x))[1]) == ["nt", "nn", "tn"]


class WeightCasts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and args[0].shape == (24, 16)
        return op(*args, **(kwargs or {}))


def test_fp32_weights_train_under_autocast(device, tmp_path):
    stock, ours = pair(nn.Linear(16, 24), device, force=False)
    use_rows(tmp_path, device, *linear_rows(1.2, 1.2, 1.2), dtype="fp16")

    def twice(model, x):
        with torch.autocast(device.type, torch.float16), WeightCasts() as casts:
            out = model(x) + model(x)
        # The CPU's autocast gives no way to reach its copy.
        assert casts.count == 1 or device.type == "cpu"
        return out

    assert step(stock, ours, call=twice, tolerance=5e-2) == ["nt", "nn", "tn"]
    assert {choice.shape["dtype"] for choice in lookup.choices.values()} == {"fp16"}


@pytest.mark.service
def test_weights_that_fsdp_gathers_are_never_stale(device, request):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    stock, ours = pair(Gated(), device)
    fully_shard(ours, mesh=torch.distributed.init_device_mesh(device.type, (1,)), reshard_after_forward=True)
    x = torch.randn(3, 16, device=device)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ours(x), stock(x))
            for parameter in (*ours.parameters(), *stock.parameters()):
                parameter.mul_(2)


@pytest.mark.service
@pytest.mark.parametrize(("ratio", "wins"), [(1.01, True), (0.99, False)])
def test_a_compiled_step_is_one_graph_and_pays_no_host_time(device, tmp_path, ratio, wins):
    stock = nn.Sequential(nn.Linear(16, 24), nn.GELU()).to(device)
    use_rows(tmp_path, device, *linear_rows(ratio, ratio, ratio))
    torch.compiler.reset()
    ours = torch.compile(accelerate(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    assert step(stock, ours) == ["nt", "nn", "tn"] * wins
