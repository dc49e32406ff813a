"""`accelerate` on plain modules."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import store_winner, tuner
from tuner.workloads import shapes
from tuner_db import Finalist, PeerTimes, Store
from tuner_kernels import accelerate, undo_accelerate, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.runtime.table_file import read


class OurCalls(TorchDispatchMode):
    """Lists the calls of our ops: a GEMM as its width and activation, and attention as the op's name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tuner":
            name = op.__name__.removesuffix(".default")
            self.calls.append((args[1].shape[-1], args[3]) if name == "gemm" else name)
        return op(*args, **(kwargs or {}))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, mask=None):
        batch, tokens, _ = x.shape
        q, k, v = (layer(x).view(batch, tokens, 1, 16).transpose(1, 2) for layer in (self.a, self.b, self.c))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)[:, 0]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(16, 20), nn.Linear(16, 20), nn.Linear(20, 16)
        self.scale = 0.5

    def forward(self, x):
        return x + self.scale * self.down(self.up(x) * F.silu(self.gate(x)))


class Flattens(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        return self.a(x).view(-1) + self.b(x).view(-1)


class Mutates(Flattens):
    def forward(self, x):
        x = x.clone()
        return self.a(x) + self.b(x.mul_(2))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


def pair(model, device, **options):
    stock = model.to(device).eval()
    return stock, accelerate(copy.deepcopy(stock), **({"force": True} | options))


def check(stock, ours, *others):
    """Compare the two on one input, and return our calls."""
    weight = next(stock.parameters())
    x = torch.randn(2, 3, 16, dtype=weight.dtype, device=weight.device)
    with torch.no_grad():
        with OurCalls() as seen:
            actual = ours(x, *others)
        tolerance = 1e-5 if weight.dtype == torch.float32 else 5e-3
        torch.testing.assert_close(actual, stock(x, *others), atol=tolerance, rtol=tolerance)
    return seen.calls


GATED = [(40, "swiglu"), (16, "none")]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Gated, GATED),
        (Attention, [(48, "none"), "attn"]),
        (lambda: nn.Sequential(nn.Linear(16, 8), nn.GELU("tanh")), [(8, "gelu_tanh")]),
        (lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU6()), [(8, "none")]),
        (lambda: nn.Sequential(Doubled(16, 8), nn.ReLU()), []),
        (Flattens, [(8, "none")] * 2),
        (Mutates, [(8, "none")] * 2),
    ],
)
def test_only_what_a_module_really_computes_is_fused(device, make, expected):
    assert check(*pair(make(), device)) == expected


def test_a_mask_goes_to_torch(device):
    assert check(*pair(Attention(), device), torch.eye(3, dtype=torch.bool, device=device)) == [(48, "none")]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.gate.register_forward_hook(lambda module, args, out: out + 1),
        lambda m: m.up.register_forward_pre_hook(lambda module, args: args[0] * 2),
        lambda m: setattr(m, "gate", nn.Sequential(m.gate, nn.Tanh())),
        lambda m: setattr(m, "scale", 3.0),
        lambda m: parametrize.register_parametrization(m.gate, "weight", Twice()),
        lambda m: prune.l1_unstructured(m.up, "weight", 0.5),
    ],
)
def test_later_changes_to_a_fused_module_take_effect(device, change):
    stock, ours = pair(Gated(), device)
    change(stock), change(ours)
    assert (40, "swiglu") not in check(stock, ours)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: m.half(),
        lambda m: (m.up.weight.data.mul_(3), m)[1],
        lambda m: (setattr(m.up.weight, "data", m.up.weight.data * 3), m)[1],
        lambda m: (m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}), m)[1],
        lambda m: (m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True), m)[1],
    ],
)
def test_weights_can_be_copied_moved_and_updated(device, change):
    stock, ours = map(change, pair(Gated(), device))
    assert check(stock, ours) == GATED
    assert ours.up.weight.data_ptr() == ours.gate.weight.data_ptr() + ours.gate.weight.nbytes
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in ours.state_dict().values())


def test_gradients_go_to_torch(device):
    stock, ours = pair(Gated(), device)
    x = torch.randn(3, 16, device=device)
    stock(x).sum().backward(), ours(x).sum().backward()
    torch.testing.assert_close(ours.gate.weight.grad, stock.gate.weight.grad)


def test_an_adapter_on_frozen_weights_gets_its_gradient(device):
    x, grads = torch.randn(2, 3, 16, device=device), []
    for model in pair(Attention().requires_grad_(False), device):
        shift = torch.ones(16, device=device, requires_grad=True)
        model.a(x)
        model.b(x).add_(shift).square().sum().backward()
        grads.append(shift.grad)
    torch.testing.assert_close(*grads)


def test_undoing_leaves_no_trace_and_a_deleted_model_is_freed_at_once(device):
    stock, ours = pair(Gated(), device)
    assert check(stock, undo_accelerate(ours)) == []
    assert [vars(m).keys() for m in ours.modules()] == [vars(m).keys() for m in stock.modules()]
    model = accelerate(Attention())
    gc.collect()
    weight = weakref.ref(model.a.weight)
    del model
    assert weight() is None


def test_tied_weights_stay_tied(device):
    model = Gated()
    model.up.weight = model.gate.weight
    stock, ours = pair(model, device)
    assert (40, "swiglu") not in check(stock, ours)
    assert ours.up.weight is ours.gate.weight


def table_with(folder, device, ratio):
    """Export a row for Gated's fused GEMM, whose fastest real peer took `ratio` times as long."""
    hardware, db, out = hardware_of(device), folder / "t.db", folder / "table.py"
    shape = shapes.complete(gemm, {"m": 6, "n": 20, "k": 16, "bias": 1, "act": "swiglu", "dtype": "fp32"})
    config = gemm.default_for(shape, hardware)
    study = store_winner(db, shape, config, device=hardware.name)
    peers = {name: Finalist({}, us, us, us) for name, us in {"copy": 1, "a": 10 * (ratio or 1), "b": 99}.items()}
    with Store(str(db)) as store:
        store.record_peer_times(study, PeerTimes(Finalist(config if ratio else {"other": 1}, 10, 10, 10), peers))
    assert tuner("export", "--db", db, "--out", out, "--device", "none").exit_code == 0
    assert read(out).rows[0].ratio == ratio
    return out


@pytest.mark.parametrize(("ratio", "expected"), [(1.2, GATED[:1]), (0.9, []), (None, [])])
def test_our_kernel_runs_only_where_its_row_beats_torch(device, tmp_path, ratio, expected):
    stock, ours = pair(Gated(), device, force=False)
    assert check(stock, ours) == []
    use_table(table_with(tmp_path, device, ratio))
    assert check(stock, ours) == expected


@pytest.mark.service
@pytest.mark.parametrize(("force", "fused"), [(True, 2), (False, 1)])
def test_it_compiles_into_one_graph(device, tmp_path, force, fused):
    use_table(table_with(tmp_path, device, 1.2))
    stock, ours = pair(nn.Sequential(Attention(), Gated()), device, force=force)
    graphs, x = [], torch.randn(2, 3, 16, device=device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), stock(x))
            for model in (stock, ours):
                model[1].up.weight.data = model[1].up.weight.data * 2
    (graph,) = graphs
    assert sum("stacked_gemm" in str(node.target) for node in graph.graph.nodes) == fused
