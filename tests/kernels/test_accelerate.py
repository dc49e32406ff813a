"""`accelerate` on plain modules."""

import copy
import gc
import inspect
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
from tuner_kernels.acceleration import decisions
from tuner_kernels.attention.templates import attn_decode
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.runtime import lookup, plans
from tuner_kernels.runtime.table_file import read


class OurCalls(TorchDispatchMode):
    """Lists the calls of our ops: a GEMM as its width and activation, and attention as the op's name."""

    def __init__(self):
        super().__init__()
        self.calls, self.torch_products = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tuner":
            name = op.__name__.removesuffix(".default")
            self.calls.append((args[1].shape[-1], args[3]) if name == "gemm" else name)
        self.torch_products += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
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


class ActivationOnTheClass(Flattens):
    act = nn.ReLU()

    def forward(self, x):
        return self.act(self.a(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Norm(nn.Module):
    """RMSNorm as Llama's code has it."""

    def __init__(self):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.rand(16)), 0.1

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)).to(x.dtype)


class NormPlusOne(Norm):
    """RMSNorm as Gemma's code has it."""

    def normalize(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)

    def forward(self, x):
        return (self.normalize(x.float()) * (1.0 + self.weight.float())).type_as(x)


class NormPlusTwo(NormPlusOne):
    def forward(self, x):
        return (2 + self.weight) * self.normalize(x)


class NormOfAxisOne(Norm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.epsilon)


class NormClamped(Norm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).clamp(max=2).mean(-1, keepdim=True) + self.epsilon)


class NormToFloat(Norm):
    def forward(self, x):
        return self.weight * x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.epsilon)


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
        (ActivationOnTheClass, [(8, "none")]),
        (Flattens, [(8, "none")] * 2),
        (Mutates, [(8, "none")] * 2),
    ],
)
def test_only_what_a_module_really_computes_is_fused(device, make, expected):
    assert check(*pair(make(), device)) == expected


@pytest.fixture
def fused_norms(monkeypatch):
    """Lists the calls of torch's fused RMSNorm on the tests' inputs."""
    calls, real = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda x, *rest: calls.extend([x] * (x.dim() == 3)) or real(x, *rest))
    return calls


@pytest.mark.parametrize("make", [Norm, NormPlusOne, NormPlusTwo, NormOfAxisOne, NormClamped, NormToFloat])
def test_only_a_plain_rms_norm_becomes_one_kernel(device, fused_norms, make):
    stock, ours = pair(make(), device, force=False)
    check(stock, ours)
    check(stock, undo_accelerate(ours))
    assert len(fused_norms) == (make in (Norm, NormPlusOne)) and vars(ours).keys() == vars(stock).keys()


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (lambda m: setattr(m, "epsilon", 3.0), True),
        (lambda m: m.half(), True),
        (lambda m: m.register_forward_hook(lambda module, args, out: out + 1), False),
        (lambda m: parametrize.register_parametrization(m, "weight", Twice()), False),
        (lambda m: setattr(m, "forward", torch.tanh), False),
        (lambda m: setattr(m, "__class__", NormPlusOne), False),
    ],
)
def test_later_changes_to_a_norm_take_effect(device, fused_norms, change, fused):
    stock, ours = pair(Norm(), device)
    change(stock), change(ours)
    check(stock, ours)
    assert len(fused_norms) == fused


def test_a_norms_method_that_is_replaced_later_takes_effect(device, fused_norms):
    stock, ours = pair(NormPlusOne(), device)
    stock.normalize = ours.normalize = torch.tanh
    check(stock, ours)
    assert not fused_norms


def test_a_norm_keeps_its_dtype_strides_and_gradients(device, fused_norms):
    (stock, ours), x = pair(Norm(), device), torch.randn(2, 3, 16, device=device)
    with torch.no_grad():
        for each in (x.half(), x.transpose(0, 1), x[..., :1]):
            torch.testing.assert_close(ours(each), stock(each), check_stride=True)
    stock(x).sum().backward(), ours(x).sum().backward()
    assert torch.equal(ours.weight.grad, stock.weight.grad) and not fused_norms


@pytest.mark.service
def test_torch_compile_sees_a_norms_own_code(device):
    graphs, x = [], torch.randn(2, 3, 16, device=device)
    for model in pair(nn.Sequential(Norm()), device):
        torch.compiler.reset()
        with torch.no_grad():
            torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
            torch.compile(model[0], fullgraph=True, backend="eager")(x)
    assert graphs[0] == graphs[1]


def test_it_compiles_on_the_meta_device():
    _, ours = pair(nn.Sequential(Attention(), Gated()), "meta")
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.compile(ours, fullgraph=True, backend="eager")(torch.empty(2, 3, 16, device="meta")).is_meta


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


def test_forward_keeps_its_signature(device):
    stock, ours = pair(Attention(), device)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)


def test_with_no_row_gradients_go_to_torch(device):
    stock, ours = pair(Gated(), device, force=False)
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


@pytest.mark.gpu
def test_memory_does_not_grow(gpu):
    model = nn.Sequential(*(Gated() for _ in range(4)))
    for each in model:
        each.up, each.gate = nn.Linear(2048, 2048), nn.Linear(2048, 2048)
    memory = torch.get_device_module(gpu)
    model.to(gpu), gc.collect(), memory.empty_cache()
    allocated, reserved = memory.memory_allocated(), memory.memory_reserved()
    accelerate(model)
    assert model[0].up.weight.data_ptr() == model[0].gate.weight.data_ptr() + 2**24
    assert memory.memory_allocated() <= allocated + 2**22
    assert memory.memory_reserved() <= reserved + 2**25


def test_tied_weights_stay_tied(device):
    model = Gated()
    model.up.weight = model.gate.weight
    stock, ours = pair(model, device)
    assert (40, "swiglu") not in check(stock, ours)
    assert ours.up.weight is ours.gate.weight


@pytest.mark.parametrize(
    "tie",
    [lambda m: setattr(m, "up", m.gate), lambda m: setattr(m.up, "weight", m.gate.weight)],
    ids=["layer", "weight"],
)
def test_weights_that_are_tied_later_follow_updates(device, tie):
    stock, ours = pair(Gated(), device)
    for _ in range(2):
        for model in (stock, ours):
            tie(model)
            model.gate.weight.data.mul_(2)
        assert (40, "swiglu") not in check(stock, ours)


def test_a_sequential_that_is_reordered_runs_in_its_new_order(device):
    stock, ours = pair(nn.Sequential(nn.Linear(16, 16), nn.ReLU()), device)
    for model in (stock, ours):
        model._modules["0"] = model._modules.pop("0")
    assert check(stock, ours) == [(16, "none")]


def test_a_layer_that_is_replaced_is_freed(device):
    _, ours = pair(Gated(), device)
    weight, ours.up = weakref.ref(ours.up.weight), nn.Identity()
    gc.collect()
    assert weight() is None


def test_a_bias_that_broadcasts_goes_to_torch(device):
    model = nn.Linear(16, 8)
    model.bias = nn.Parameter(torch.ones(1))
    assert check(*pair(model, device)) == []


def use_row(folder, device, template, shape, us, peers, timed_config=None):
    """Export and use a row that took `us`, and whose peers took these multiples of that. Return the row."""
    hardware, db, out = hardware_of(device), folder / "t.db", folder / "table.py"
    shape = shapes.parse(template, shape)
    config, rules = template.default_for(shape, hardware), shapes.key_rules(template)
    study = store_winner(db, shape, config, us=us, rules=rules, kernel=template.name, device=hardware.name)
    times = {name: Finalist({}, *[us * ratio] * 3) for name, ratio in (peers | {"copy": 0.1}).items()}
    with Store(str(db)) as store:
        store.record_peer_times(study, PeerTimes(Finalist(timed_config or config, us, us, us), times))
    assert tuner("export", "--db", db, "--out", out, "--device", "none").exit_code == 0
    use_table(out)
    return read(out).rows[0]


FUSED = "n=20,k=16,bias=1,act=swiglu,dtype=fp32"


@pytest.mark.parametrize(
    ("peers", "timed_config", "ratios", "expected"),
    [
        ({"eager": 1.2, "other": 9}, None, (1.2, None), GATED[:1]),
        ({"eager": 1.2, "copy": 0.5, "tuner, two calls": 0.9}, None, (1.2, None), GATED[:1]),
        ({"eager": 0.9, "other": 9}, None, (0.9, None), []),
        ({"eager": 1.2, "other": 0.9}, None, (0.9, 1.2), GATED[:1]),
        ({"eager": 1.2}, {"other": 1}, (None, None), []),
    ],
)
def test_our_kernel_runs_only_where_its_row_beats_torch(device, tmp_path, peers, timed_config, ratios, expected):
    stock, ours = pair(Gated(), device, force=False)
    assert check(stock, ours) == []
    row = use_row(tmp_path, device, gemm, f"m=6,{FUSED}", 1000, peers, timed_config)
    assert (row.ratio, row.eager_ratio) == ratios
    assert check(stock, ours) == expected


def is_ours(device, batch, tokens, n=20, act="swiglu"):
    x = torch.empty(batch, tokens, 16, device=device)
    return decisions.choose_gemm(x, n, "nt", True, act, force=False) == "ours"


def test_a_row_must_save_more_than_its_host_time(device, tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "enabled", True)
    for act in ("swiglu", "none"):
        use_row(tmp_path, device, gemm, "m=6," + FUSED.replace("swiglu", act), 250, {"eager": 1.2})
    use_row(tmp_path, device, gemm, "m=6," + FUSED.replace("n=20", "n=30"), 90, {"eager": 2.2})
    # Each saves 50 µs. A plain GEMM this long shows that the device is the limit, and a gated one does not.
    assert is_ours(device, 2, 3, act="none") and not is_ours(device, 2, 3)
    # A step's plan is reused, and that of a prompt with no row may not be.
    assert is_ours(device, 5, 1, act="none") and not is_ours(device, 1, 5, act="none")
    # Half the row's tokens may take half its time.
    assert not is_ours(device, 3, 1, act="none")
    monkeypatch.setattr(plans, "enabled", False)
    lookup.clear_choices()
    assert not is_ours(device, 2, 3, act="none") and is_ours(device, 2, 3, n=30)


@pytest.mark.parametrize(("ratio", "near_wins"), [(1.03, False), (1.2, True)])
def test_a_near_row_needs_a_margin_and_the_same_widths(device, tmp_path, ratio, near_wins):
    use_row(tmp_path, device, gemm, f"m=6,{FUSED}", 10000, {"eager": ratio})
    assert [is_ours(device, 6, 1), is_ours(device, 5, 1), is_ours(device, 6, 1, n=18)] == [True, near_wins, False]
    assert not lookup.choices


def test_attention_is_compared_with_what_the_model_would_run(device, tmp_path):
    use_row(tmp_path, device, attn_decode, "h=4,hkv=2,sk=48,d=16,dtype=fp16", 1000, {"SDPA": 1.2, "cuDNN": 0.6})
    q, k = (torch.empty(1, h, s, 16, dtype=torch.float16, device=device) for h, s in ((4, 1), (2, 40)))
    assert decisions.use_attention(q, k, k, (-1, -1), decode=True, force=False)
    # Compiled with a mask, transformers copies the KV heads.
    assert decisions.decode_may_win((1, 4, 1, 16, 2, 48, 16), (-1, 0), device, q.dtype) == (device.type != "xpu")
    assert not decisions.decode_may_win((1, 2, 1, 16, 2, 48, 16), (-1, 0), device, q.dtype)


@pytest.mark.parametrize(("batch", "tokens", "products"), [(2, 3, 1), (2, 1, 1), (400, 3, 3)])
def test_with_no_row_few_tokens_share_one_of_torchs_gemms(device, batch, tokens, products):
    (stock, ours), x = pair(Attention(), device, force=False), torch.randn(batch, tokens, 16, device=device)
    with torch.no_grad():
        with OurCalls() as seen:
            actual = ours(x)
        torch.testing.assert_close(actual, stock(x))
    assert (seen.calls, seen.torch_products) == ([], products)


def test_weights_that_autocast_would_copy_stay_with_torch(device, tmp_path):
    use_row(tmp_path, device, gemm, "m=6," + FUSED.replace("fp32", "fp16"), 1000, {"eager": 1.2})
    _, ours = pair(Gated(), device, force=False)
    for dtype, expected in ((torch.float32, []), (torch.float16, GATED[:1])):
        with torch.no_grad(), torch.autocast(device.type, torch.float16), OurCalls() as seen:
            ours.to(dtype)(torch.randn(2, 3, 16, device=device))
        assert seen.calls == expected


@pytest.mark.service
@pytest.mark.parametrize(
    ("force", "ratio", "ours_runs"), [(True, 0.9, [True, True]), (False, 1.2, [False, True]), (False, 0.9, [False])]
)
def test_it_compiles_into_one_graph(device, tmp_path, force, ratio, ours_runs):
    use_row(tmp_path, device, gemm, f"m=6,{FUSED}", 10, {"torch": ratio, "eager": 2})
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
    assert [node.args[-1] for node in graph.graph.nodes if "stacked_gemm" in str(node.target)] == ours_runs


@pytest.mark.service
def test_repeated_blocks_that_are_compiled_one_by_one_share_a_graph(device):
    stock, ours = pair(nn.ModuleList(nn.Sequential(Attention(), Gated()) for _ in range(3)), device)
    graphs, x = [], torch.randn(2, 3, 16, device=device)
    torch.compiler.reset()
    compiler = torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for block, expected in zip(ours, stock, strict=True):
            torch.testing.assert_close(compiler(block)(x), expected(x))
    assert [graph.code.count("tuner_accelerate.stacked_gemm") for graph in graphs] == [2]
