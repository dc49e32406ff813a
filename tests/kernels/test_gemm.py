import contextvars
import dataclasses
import itertools
import random
import sys

import pytest
import torch
from torch.nn import functional

from tests.kernels.support import LIMITS, assert_matches, random_config, scattered, seeds, spread
from tests.kernels.test_tables import launched
from tests.kernels.test_templates import CARDS
from tests.support import store_winner, tuner
from tuner.backends import typical_card
from tuner.benchmark.accuracy import AccuracyCheck, nan_filled_allocations
from tuner.benchmark.compile_worker import meta_inputs
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels import fused_gemm, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import OPERANDS
from tuner_kernels.common.operands import Operand, load_style, recorder
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.runtime import dispatch, plans


def exact(a, b, bias=None, act="none", residual=None, pre="none", scale_a=None, scale_b=None, out_dtype=None):
    """The documented formula in float64, with nothing taken from the template's reference."""
    if scale_a is not None and scale_a.dim() and scale_a.shape[-1] > 1 and scale_a.dim() == a.dim():
        a, b, scale_a, scale_b = a.double() * spread(scale_a, a, 1), b.double() * spread(scale_b, b, 128), None, None
    x = (a.double().exp() if pre == "exp" else a.double()) @ b.double()
    x = x * (1 if scale_a is None else scale_a.double()) * (1 if scale_b is None else scale_b.double())
    x = x + (0 if bias is None else bias.double())
    half = x.shape[-1] // 2
    x = {
        "none": lambda: x,
        "relu": lambda: x.clamp_min(0),
        "gelu": lambda: x * torch.special.ndtr(x),
        "gelu_tanh": lambda: functional.gelu(x, approximate="tanh"),
        "silu": lambda: x * x.sigmoid(),
        "swiglu": lambda: x[..., :half] * x[..., :half].sigmoid() * x[..., half:],
    }[act]()
    return x + (0 if residual is None else residual.double())


def sample(given, device):
    a, b, fusion = gemm.inputs(shapes.complete(gemm, given), device)
    return a, b, {name: value for name, value in fusion._asdict().items() if name not in ("tf32", "block_scales")}


@pytest.fixture
def allow_tf32():
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [setting.fp32_precision for setting in settings]

    def allow(on):
        for setting in settings:
            setting.fp32_precision = "tf32" if on else "ieee"
        if torch.xpu.is_available():
            torch.backends.mkldnn.allow_tf32 = on

    yield allow
    allow(False)
    for setting, value in zip(settings, before, strict=True):
        setting.fp32_precision = value


def random_shape(rng):
    sizes = rng.choice([[1, 7, 33, 130, 257], [16, 80, 144, 272]])
    given = {name: rng.choice(sizes) for name in "mnk"} | {"b": rng.choice([1, 1, 2])}
    given |= {name: rng.choice([0, 1]) for name in ("bias", "residual")}
    given |= {"layout": rng.choice(["nt", "nn", "tn", "tt"]), "act": rng.choice([*ACTIVATIONS, "swiglu"])}
    given["dtype"] = rng.choice([*OPERANDS, "bf16"])
    if given["dtype"] in ("fp8", "int8"):
        given["scales"] = rng.choice(["row", "row", "tensor", "none"])
    elif rng.random() < 0.3:
        given["pre"] = "exp"
    return given | ({"out": rng.choice(["bf16", "fp16", "fp32"])} if rng.random() < 0.4 else {})


@pytest.mark.parametrize("seed", seeds(48))
def test_random_shapes_epilogues_and_configs(device, seed, allow_tf32):
    rng = random.Random(seed)
    given = random_shape(rng)
    a, b, options = sample(given, device)
    a, b = scattered(rng, a), scattered(rng, b) if seed % 3 == 0 else b
    allow_tf32(given["dtype"] == "tf32")

    with nan_filled_allocations():
        out = fused_gemm(a, b, **options, config=random_config(rng, gemm, given, device))

    assert out.dtype == options["out_dtype"]
    # TF32 is cut to fp16's 10 bits where fp16 is rounded, and Hopper gathers fp8 products in 14.
    rough = {"tf32": torch.bfloat16, "fp8": torch.float16}.get(given["dtype"]) if device.type != "cpu" else None
    rounded = [out.dtype, rough or out.dtype, a.dtype if "pre" in given else out.dtype]
    assert_matches(out, exact(a, b, **options), max(rounded, key=LIMITS.get))


@pytest.mark.parametrize("seed", seeds(12))
def test_tile_widths_between_powers_of_two(device, seed):
    rng = random.Random(seed)
    given = random_shape(rng) | {"dtype": "bf16", "scales": "none", "out": "bf16", "n": rng.choice([33, 144, 272, 400])}
    a, b, options = sample(given, device)
    config = {"BLOCK_M": 64, "BLOCK_N": rng.choice([48, 96, 144, 160, 192]), "BLOCK_K": 64, "num_warps": 4}
    config |= {"num_stages": 3, "PERSISTENT": seed % 2, "SUBTILE": rng.choice([1, 2]), "SPLIT_K": rng.choice([1, 1, 2])}
    config["LOADS"] = ["pointers", "tma", "descriptors"][seed % 3] if hardware_of(device).descriptors else "pointers"
    with nan_filled_allocations():
        out = fused_gemm(a, b, **options, config=config)
    assert_matches(out, exact(a, b, **options))


@pytest.mark.parametrize(("text", "widths"), [("512x6144x4096", [192]), ("512x4096x4096", []), ("16x6144x4096", [])])
def test_a_width_between_powers_of_two_is_searched_only_where_it_fills_the_wave(text, widths):
    shape = shapes.parse(gemm, text)
    picks = [pick["BLOCK_N"] for pick in gemm.picks(shape, CARDS[1]) if pick["SPLIT_K"] == 1]
    assert [width for width in picks if width.bit_count() > 1] == widths
    assert [width for width in gemm.space_for(shape, CARDS[1])["BLOCK_N"] if width.bit_count() > 1] == widths
    assert gemm.default_for(shape, CARDS[1])["BLOCK_N"].bit_count() == 1


@pytest.mark.parametrize("seed", seeds(8))
def test_a_split_tail_gives_the_same_result_from_a_plan_too(device, seed, monkeypatch):
    rng, module = random.Random(seed), sys.modules[gemm.launch.__module__]
    given = {"m": rng.choice([5, 16]), "n": rng.choice([65, 72, 80]), "k": rng.choice([200, 256]), "bias": 1}
    given |= {"act": "gelu", "residual": seed % 2, "scales": ["row", "tensor", "none"][seed % 3], "dtype": "fp16"}
    a, b, options = sample(given | {"layout": rng.choice(["nt", "nn"])}, device)
    config = {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 64, "SUBTILE": 1, "SPLIT_K": "tail"}
    config |= {"LOADS": rng.choice(["pointers", "tma"]) if hardware_of(device).descriptors else "pointers"}
    # With four cores, the fifth tile is a wave of its own.
    monkeypatch.setattr(module, "hardware_of", lambda device: dataclasses.replace(hardware_of(device), cores=4))
    monkeypatch.setattr(module, "_PARTIAL_SUM_TERMS", 16)
    monkeypatch.setattr(plans, "enabled", True)
    assert module.tail_columns_and_splits(16, 16, 1, given["m"], given["n"], given["k"], 4) == (given["n"] - 64, 4)
    with nan_filled_allocations():
        first, _, planned = (fused_gemm(a, b, **options, config=config) for _ in range(3))
    assert_matches(first, exact(a, b, **options))
    assert torch.equal(first, planned)


@pytest.mark.parametrize("text", ["777x3584x18944,bias=1", "600x5120x13824", "3000x2888x4096,residual=1"])
def test_meta_tensors_compile_every_kernel_that_a_split_tail_launches_on_a_gpu(text, monkeypatch):
    shape = shapes.parse(gemm, text)
    config, inputs = gemm.default_for(shape, CARDS[1]) | {"SPLIT_K": "tail"}, meta_inputs(gemm.inputs, shape)

    def binaries():
        found = set()

        def note(kernel, programs, device, loads, /, **arguments):
            found.add((kernel, loads, arguments["splits"] is None, arguments["N"] % 16 == 0))

        context = contextvars.copy_context()
        context.run(recorder.set, note)
        context.run(gemm.launch, config, *inputs)
        return found

    compiled, on_gpus = binaries(), set()
    monkeypatch.setattr(torch.Tensor, "is_meta", False)
    for cores in (78, 114, 132):
        card = dataclasses.replace(CARDS[1], cores=cores)
        monkeypatch.setattr(sys.modules[gemm.launch.__module__], "hardware_of", lambda device, card=card: card)
        on_gpus |= binaries()
    assert len(on_gpus) >= 3 and on_gpus <= compiled


def test_a_split_tail_is_legal_only_if_its_partial_sums_fit_too():
    shape = shapes.parse(gemm, "3000x2880x4096")
    config = gemm.picks(shape, CARDS[1])[0] | {"SPLIT_K": "tail"}
    assert (config["BLOCK_N"], config["num_stages"], config["PERSISTENT"]) == (256, 4, 1)
    # Triton 3.6 gives the split launch 262,176 and 229,408 bytes of shared memory, and an H100 has 232,448.
    assert [gemm.allows(config | {"SUBTILE": count}, shape, CARDS[1]) for count in (2, 4)] == [False, True]


@pytest.mark.parametrize(("n", "block_n", "warps"), [(4096, 128, 4), (2112, 64, 4), (2080, 128, 8)])
def test_a_large_block_scaled_tile_has_four_warps_only_if_its_columns_share_a_scale(n, block_n, warps):
    shape = shapes.parse(gemm, f"4096x{n}x7168,dtype=fp8,scales=block")
    default = gemm.default_for(shape, CARDS[1])
    assert [default[name] for name in ("BLOCK_M", "BLOCK_N", "num_warps")] == [128, block_n, warps]
    assert gemm.allows(default | {"num_warps": 4}, shape, CARDS[1]) == (warps == 4)


def test_a_search_starts_with_splits_where_the_last_wave_is_part_filled_but_no_default_has_one():
    h100 = CARDS[1]
    for text, value in (("777x3584x18944", 2), ("323x6144x5120", "tail")):
        shape = shapes.parse(gemm, text)
        assert any(pick["SPLIT_K"] == value for pick in gemm.picks(shape, h100))
        assert gemm.default_for(shape, h100)["SPLIT_K"] == 1


@pytest.mark.parametrize("seed", seeds(10))
def test_random_shapes_and_configs_with_block_scales(device, seed):
    rng = random.Random(seed)
    given = {"m": rng.choice([1, 33, 80]), "n": rng.choice([48, 130, 192, 256]), "k": rng.choice([144, 257, 384])}
    given |= {"b": rng.choice([1, 1, 2]), "act": ["swiglu", "none", "gelu"][seed % 3], "bias": rng.choice([0, 1])}
    given |= {"dtype": "fp8", "scales": "block", "layout": rng.choice(["nt", "nt", "nn", "tn"]), "out": "fp16"}
    a, b, options = sample(given, device)
    if seed % 2:
        options |= {name: options[name].contiguous() for name in ("scale_a", "scale_b")}
    with nan_filled_allocations():
        out = fused_gemm(a, b, **options, config=random_config(rng, gemm, given, device))
    assert_matches(out, exact(a, b, **options))


@pytest.mark.parametrize("knobs", [{"BLOCK_K": 256, "BLOCK_N": 256}, {"SPLIT_K": 3, "BLOCK_K": 32, "LOADS": "tma"}])
def test_block_scales_allow_tiles_larger_than_a_block_and_splits_that_pass_the_end(device, knobs):
    shape = shapes.parse(gemm, "16x320x320,dtype=fp8,scales=block")
    problem = AccuracyCheck(gemm, shape, device, 0, True)
    a, b, fusion = problem.inputs
    config = {"BLOCK_M": 16, "num_stages": 2} | knobs
    assert not problem.mismatch(fused_gemm(a, b, scale_a=fusion.scale_a, scale_b=fusion.scale_b, config=config))
    assert problem.mismatch(fused_gemm(a, b, scale_a=fusion.scale_a, scale_b=fusion.scale_b.flip(-1), config=config))


@pytest.mark.parametrize(
    ("dtype", "a_scales", "b_scales", "message"),
    [
        (torch.float8_e4m3fn, (4, 2), (), r"scale_a has block scales, so scale_b must too, as \[2, 3\]"),
        (torch.float8_e4m3fn, (4, 1), (2, 3), r"scale_b has block scales, so scale_a must too, as \[4, 2\]"),
        (torch.float8_e4m3fn, (4, 2), (3, 2), r"scale_b is \[3, 2\]: .* each block of 128, as \[2, 3\]"),
        (torch.int8, (4, 2), (2, 3), "scale_a has block scales, which are for fp8"),
    ],
)
def test_block_scales_that_do_not_fit_are_refused(dtype, a_scales, b_scales, message):
    a, b = torch.empty(4, 256, dtype=dtype), torch.empty(256, 300, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        fused_gemm(a, b, scale_a=torch.ones(a_scales), scale_b=torch.ones(b_scales))


@pytest.mark.parametrize("dtype", OPERANDS)
def test_the_tuners_check_passes_each_dtype_and_fails_a_lost_term(dtype, device):
    given = {"m": 32, "n": 32, "k": 256, "bias": 1, "act": "swiglu", "residual": 1, "scales": "row", "dtype": dtype}
    shape = shapes.complete(gemm, given)
    problem, config = AccuracyCheck(gemm, shape, device, 0, True), gemm.default_for(shape, hardware_of(device))
    a, b, fusion = problem.inputs
    assert problem.mismatch(gemm.launch(config, a, b, fusion)) is None
    assert problem.mismatch(gemm.launch(config, a[..., 1:], b[..., 1:, :], fusion))


@pytest.mark.parametrize("splits", [1, 4, 16])
def test_a_long_split_sum_passes_the_check_with_the_same_bits_every_time(device, splits):
    shape = shapes.parse(gemm, f"64x64x{2048 if device.type == 'cpu' else 32768},dtype=fp16")
    problem, hardware = AccuracyCheck(gemm, shape, device, 0, True), hardware_of(device)
    config = gemm.default_for(shape, hardware) | {"SPLIT_K": splits}
    first, *others = (gemm.launch(config, *problem.inputs) for _ in range(2 if device.type == "cpu" else 50))
    assert problem.mismatch(first) is None
    assert all(torch.equal(first, other) for other in others)
    a, b, fusion = problem.inputs
    kept = shape["k"] // 16 * 15
    assert problem.mismatch(gemm.launch(config, a[..., :kept], b[:, :kept], fusion))


@pytest.mark.parametrize("act", ["gelu", "swiglu"])
@pytest.mark.parametrize("splits", [2, 3, 99])
def test_a_split_sum_gets_the_whole_epilogue_once(device, act, splits):
    given = {"m": 5, "n": 33, "k": 300, "b": 2, "bias": 1, "act": act, "residual": 1, "scales": "row", "pre": "exp"}
    a, b, options = sample(given | {"dtype": "fp32"}, device)
    with nan_filled_allocations():
        assert_matches(fused_gemm(a, b, **options, config={"SPLIT_K": splits}), exact(a, b, **options))


@pytest.mark.parametrize("splits", [1, 3])
def test_an_int32_result_is_exact_past_the_integers_of_fp32(device, splits):
    a, b = (torch.randint(100, 128, size, dtype=torch.int8, device=device) for size in ((5, 2001), (2001, 7)))
    out = fused_gemm(a, b, out_dtype=torch.int32, config={"SPLIT_K": splits})
    assert out.min() > 2**24
    assert torch.equal(out.cpu(), a.cpu().int() @ b.cpu().int())


@pytest.mark.parametrize(
    ("a_scales", "b_scales"), [((), (40,)), ((2, 3, 1), (1, 1)), ((2, 3), (1, 40)), ((1,), None), (None, (40,))]
)
def test_scales_of_either_kind_on_either_side_and_both_fp8_formats(device, a_scales, b_scales):
    a = torch.randn(2, 3, 32, device=device).to(torch.float8_e5m2)
    b = torch.randn(40, 32, device=device).to(torch.float8_e4m3fn).T
    scale_a, scale_b = (
        None if size is None else torch.rand((*size, 2), device=device)[..., 0] for size in (a_scales, b_scales)
    )
    out = fused_gemm(a, b, scale_a=scale_a, scale_b=scale_b)
    assert out.dtype == torch.bfloat16
    assert_matches(out, exact(a, b, scale_a=scale_a[..., None] if a_scales == (2, 3) else scale_a, scale_b=scale_b))


def test_tf32_follows_torchs_setting(device, allow_tf32):
    a = torch.randn(32, 32, device=device)
    for allowed, precision in ((False, "ieee"), (True, "tf32")):
        allow_tf32(allowed)
        assert launched(lambda: fused_gemm(a, a))["PRECISION"] == precision


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)])
def test_leading_dimensions_as_in_linear(device, leading):
    x, layer = torch.randn(*leading, 24, device=device), torch.nn.Linear(24, 40, device=device)
    skip = torch.randn(*leading, 40, device=device)
    with torch.no_grad():
        out = fused_gemm(x, layer.weight.T, bias=layer.bias, residual=skip)
        assert_matches(out, layer.double()(x.double()) + skip)


def test_any_strides(device):
    a, b = torch.randn(20, 48, device=device)[:, ::2], torch.randn(24, 1, device=device).expand(24, 40)
    options = {"bias": torch.randn(80, device=device)[::2], "act": "swiglu"}
    for residual in (torch.randn(20, 20, device=device).T, torch.randn(20, device=device).expand(20, 20)):
        assert_matches(fused_gemm(a, b, residual=residual, **options), exact(a, b, residual=residual, **options))


def test_a_strided_bias_reaches_a_split_sum(device):
    a, b, _ = sample({"m": 5, "n": 48, "k": 256, "dtype": "fp32"}, device)
    for _ in range(3):
        bias = torch.randn(96, device=device)[::2]
        assert_matches(fused_gemm(a, b, bias=bias, config={"SPLIT_K": 2, "BLOCK_K": 32}), exact(a, b, bias=bias))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 256, 256), (4, 0, 256), (4, 256, 0)])
@pytest.mark.parametrize("by_block", [False, True])
def test_empty_operands_with_scales(device, m, n, k, by_block):
    a, b = (torch.ones(size, device=device).to(torch.float8_e4m3fn) for size in ((m, k), (k, n)))
    sizes = ((m, k // 128), (k // 128, n // 128)) if by_block else ((m, 1), (1, n))
    scale_a, scale_b = (torch.ones(size, device=device) for size in sizes)
    bias = torch.randn(n, device=device).bfloat16()
    assert torch.equal(fused_gemm(a, b, bias=bias, scale_a=scale_a, scale_b=scale_b), bias.expand(m, n))


def test_empty_sum_leaves_the_bias(device):
    a, b, bias = (torch.randn(size, device=device) for size in ((3, 0), (0, 4), (4,)))
    assert torch.equal(fused_gemm(a, b, bias=bias, act="relu"), bias.relu().expand(3, 4))


@pytest.mark.parametrize("loads", ["pointers", "descriptors", "tma"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_offsets_past_32_bits(device, loads, by_columns):
    if loads != "pointers" and not hardware_of(device).descriptors:
        pytest.skip("needs descriptors")
    # Only the rows in use are ever touched.
    far = torch.empty(17, 2**27, dtype=torch.int8, device=device)[:, :32].random_(-9, 9)
    a, b = (far.T, far) if by_columns else (far, far[1:].T)
    out = fused_gemm(a, b, out_dtype=torch.int32, config={"LOADS": loads, "BLOCK_M": 32, "BLOCK_N": 32})
    assert torch.equal(out.double(), exact(a, b))


@pytest.mark.parametrize("knobs", [{"PERSISTENT": 1, "LOADS": "tma"}, {"SPLIT_K": 2}])
def test_the_path_for_sizes_past_32_bits(device, knobs, monkeypatch):
    monkeypatch.setattr("tuner_kernels.gemm.launch.MAX_INT32_SIZE", 100)
    a, b, options = sample({"m": 144, "n": 80, "k": 528, "bias": 1, "act": "swiglu", "scales": "row"}, device)
    assert_matches(fused_gemm(a, b, **options, config=knobs), exact(a, b, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(2**16 + 8, 2**15, 64), (2**16 + 8, 64, 2**15), (2**31 + 5, 1, 1)])
def test_matrices_of_over_two_billion_elements(gpu, m, n, k):
    a, b, _ = sample({"m": m, "n": n, "k": k}, gpu)
    out = fused_gemm(a, b)
    for rows in (slice(300), slice(m // 2, m // 2 + 300), slice(-300, None)):
        assert_matches(out[:, rows], exact(a[:, rows], b))


@pytest.mark.parametrize("seed", range(4))
def test_a_config_that_is_legal_for_one_shape_cannot_spoil_another(device, seed):
    rng = random.Random(seed)
    config = random_config(rng, gemm, {"m": 16, "n": 64, "k": 4096}, device)
    a, b, options = sample({"m": 33, "n": 7, "k": 5, "layout": "tn", "bias": 1}, device)
    assert_matches(fused_gemm(a, b, **options, config=config), exact(a, b, **options))


def pinned_and_chosen(given, knobs, device, tmp_path, monkeypatch):
    shape, hardware = shapes.complete(gemm, given), hardware_of(device)
    pinned = gemm.default_for(shape, hardware) | knobs
    store_winner(tmp_path / "t.db", shape, pinned, rules=shapes.key_rules(gemm), device=hardware.name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.py", "--device", "none")
    use_table(tmp_path / "t.py")
    chosen, choose = [], dispatch.config_for
    monkeypatch.setattr(dispatch, "config_for", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    a, b, options = sample(given, device)
    fused_gemm(a, b, **options)
    return pinned, chosen[0]


@pytest.mark.parametrize("seed", range(8))
def test_the_op_finds_the_row_of_the_shape_that_was_searched(device, seed, allow_tf32, tmp_path, monkeypatch):
    given = random_shape(random.Random(seed)) | {"m": 32, "n": 48, "k": 64}
    allow_tf32(given["dtype"] == "tf32")
    pinned, chosen = pinned_and_chosen(given, {"GROUP_M": 3}, device, tmp_path, monkeypatch)
    assert chosen == pinned


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("side", "mnk")
def test_the_op_finds_the_row_of_a_vector(device, layout, side, tmp_path, monkeypatch):
    given = {"m": 32, "n": 32, "k": 32, "layout": layout, side: 1}
    pinned, chosen = pinned_and_chosen(given, {"GROUP_M": 3}, device, tmp_path, monkeypatch)
    assert chosen == pinned


@pytest.mark.parametrize("knobs", [{"LOADS": "tma"}, {"SPLIT_K": 16}])
def test_a_row_that_is_illegal_for_its_shape_is_not_launched(device, knobs, tmp_path, monkeypatch):
    _, chosen = pinned_and_chosen({"m": 32, "n": 48, "k": 65}, knobs, device, tmp_path, monkeypatch)
    assert (chosen["LOADS"], chosen["SPLIT_K"]) == ("pointers", 1)


@pytest.mark.parametrize("hardware", CARDS, ids=lambda card: card.name)
def test_every_card_has_a_default_in_its_space_for_every_kind_of_product(hardware):
    for m, dtype, act, out in itertools.product((1, 100, 1000, 4096), OPERANDS, ("none", "swiglu"), ("bf16", "fp32")):
        shape = shapes.parse(gemm, f"{m}x4096x4096,dtype={dtype},act={act},out={out},residual=1")
        space = gemm.space_for(shape, hardware)
        assert all(value in space[name] for name, value in gemm.default_for(shape, hardware).items())


@pytest.mark.parametrize(
    ("sizes", "tile"), [("512x4096x14336", (128, 128)), ("256x4096x4096", (64, 128)), ("4096x4096x4096", (128, 256))]
)
def test_hoppers_default_has_the_tile_that_wins_there_and_the_exact_activation(sizes, tile):
    shape, hopper = shapes.parse(gemm, f"{sizes},bias=1,act=gelu_tanh"), typical_card("cuda:90")
    default = gemm.default_for(shape, hopper)
    assert (default["BLOCK_M"], default["BLOCK_N"], default["APPROX"]) == (*tile, 0)
    assert default | {"APPROX": 1} in gemm.picks(shape, hopper)


def test_it_traces_whole(device):
    a, b, options = sample({"m": 8, "n": 16, "k": 32, "act": "swiglu", "dtype": "int8", "scales": "row"}, device)
    traced = torch.compile(lambda: fused_gemm(a, b, **options) + 1, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(), fused_gemm(a, b, **options) + 1)


def test_a_traced_config_may_change(device):
    a = torch.ones(16, 128, device=device)
    traced = torch.compile(lambda config: fused_gemm(a, a.T, config=config), fullgraph=True, backend="aot_eager")
    assert [traced({"SPLIT_K": splits})[0, 0] for splits in (1, 2)] == [128, 128]


@pytest.mark.parametrize("subtile", [1, 2, 4])
def test_gate_and_up_in_one_tile(device, subtile):
    a, b, options = sample({"b": 2, "m": 70, "n": 72, "k": 136, "act": "swiglu", "bias": 1}, device)
    assert_matches(
        fused_gemm(a, b, **options, config={"LOADS": "tma", "BLOCK_N": 64, "BLOCK_K": 32, "SUBTILE": subtile}),
        exact(a, b, **options),
    )


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("knobs", [{"PERSISTENT": 2}, {"SPLIT_K": 2}])
def test_tiles_that_overlap_at_the_edges(device, layout, knobs):
    given = {"m": 88, "n": 72, "k": 64, "layout": layout, "bias": 1, "residual": 1, "scales": "row"}
    a, b, options = sample(given, device)
    config = {"LOADS": "tma", "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4} | knobs
    with nan_filled_allocations():
        assert_matches(fused_gemm(a, b, **options, config=config), exact(a, b, **options))


@pytest.mark.parametrize(("act", "loads"), [("none", "pointers"), ("silu", "tma"), ("swiglu", "tma")])
@pytest.mark.parametrize(("m", "scales"), [(40, "row"), (200, "row"), (200, "block")])
def test_an_fp8_tile_in_two_subtiles_along_m(device, act, loads, m, scales, monkeypatch):
    monkeypatch.setattr("tuner_kernels.gemm.launch.m_subtiles", lambda *_, separate_up: 1 if separate_up else 2)
    given = {"m": m, "n": 80, "k": 160, "dtype": "fp8", "scales": scales, "act": act, "bias": 1, "residual": 1}
    a, b, options = sample(given, device)
    tiles = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
    with nan_filled_allocations():
        out = fused_gemm(a, b, **options, config=tiles | {"LOADS": loads, "SUBTILE": 2})
    assert_matches(out, exact(a, b, **options))


def test_batches_may_share_their_column_scales(device):
    a, b, scale = (torch.rand(sizes, device=device) for sizes in ((2, 5, 16), (2, 16, 24), (1, 24)))
    assert_matches(fused_gemm(a, b, scale_b=scale), exact(a, b, scale_b=scale))


def test_descriptors_get_the_width_and_pitch_that_block_loads_need():
    row, thin = (
        Operand(torch.empty(sizes, dtype=torch.bfloat16), (None, None, 0, 1)) for sizes in ((1, 4096), (64, 8))
    )
    assert (row.layout.strides[2], load_style("descriptors", row)) == (4096, "descriptors")
    assert (load_style("descriptors", thin), load_style("tma", thin)) == ("pointers", "tma")


def int8(*sizes):
    return torch.ones(sizes, dtype=torch.int8)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"a": None}, "a must be a tensor"),
        ({"act": "gleu"}, "gelu_tanh"),
        ({"pre": "log"}, "none, exp"),
        ({"b": torch.ones(5, 4)}, "must be"),
        ({"b": torch.ones(2, 3, 4)}, "leading dimensions"),
        ({"b": torch.ones(3, 4).half()}, "must match"),
        ({"b": torch.ones(3, 5), "act": "swiglu"}, "gate's columns first"),
        ({"a": torch.ones(2, 3).double()}, "use bfloat16"),
        ({"bias": torch.ones(3)}, "one value for each column"),
        ({"bias": torch.ones(4, device="meta")}, "must match"),
        ({"residual": torch.ones(4)}, "output's shape"),
        ({"residual": torch.ones(2, 4).half()}, "the output is torch.float32"),
        ({"scale_a": torch.ones(1, 2)}, "each row of a"),
        ({"scale_b": torch.ones(4, 1)}, "each column of b"),
        ({"scale_b": torch.ones(4).half()}, "use float32"),
        ({"scale_a": 2.0}, "must be a tensor"),
        ({"out_dtype": torch.int32}, "plain int8"),
        ({"out_dtype": torch.float8_e5m2}, "out_dtype is"),
        ({"a": int8(2, 3), "b": int8(3, 4), "pre": "exp"}, "cannot be applied"),
        ({"a": int8(1, 2**17), "b": int8(2**17, 1)}, "overflow"),
    ],
)
def test_bad_arguments_raise(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        fused_gemm(**{"a": torch.ones(2, 3), "b": torch.ones(3, 4)} | change)


@pytest.mark.parametrize(
    ("text", "words"),
    [("dtype=fp8,pre=exp", "cannot be applied"), ("out=int32", "plain int8"), ("out=fp8", "unknown out")],
)
def test_shapes_that_the_op_would_refuse_are_bad_input(text, words):
    with pytest.raises(BadInput, match=words):
        shapes.parse(gemm, f"8x8x8,{text}")
