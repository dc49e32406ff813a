"""The `grouped-gemm` and `moe` templates."""

from tuner_kernels.common.dtypes import DTYPES
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.launch import MAX_INT32_SIZE
from tuner_kernels.moe import configs, cost, inputs, reference
from tuner_kernels.moe.launch import GATES, launch_grouped, launch_layer
from tuner_kernels.template import Key, Shape
from tuner_kernels.version import BuiltinTemplate

MAX_EXPERTS = 4096
MAX_TOP_K = 64
_MAX_SKEW = 16
# The sample's routing is drawn from this many scores, on the host.
_MAX_SCORES = 2**27

_SHARED_KEYS = {
    "scales": Key(str, "none", choices=scales.KINDS),
    "dtype": Key(str, "bf16", choices=(*DTYPES, "fp8")),
    "out": Key(str, same_as="dtype", choices=tuple(DTYPES)),
    "skew": Key(float, 0.0, minimum=0, sample=True),
}


def check_limits(experts: int, top_k: int, *sizes: int) -> None:
    """Raise unless the kernels can take this many experts and choices, and index these sizes in 32 bits."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"there are {experts} experts: use 1 to {MAX_EXPERTS}")
    if top_k > MAX_TOP_K:
        raise ValueError(f"top_k is {top_k}: use at most {MAX_TOP_K}")
    if any(size > MAX_INT32_SIZE for size in sizes):
        raise ValueError(f"a product has over {MAX_INT32_SIZE:,} rows or columns: split the call")


def _derive(given: Shape) -> Shape:
    """Fill in the output dtype, and the scales that fp8 needs."""
    return {"out": "bf16", "scales": "row"} | given if given.get("dtype") == "fp8" else given


def with_ranks(given: Shape) -> Shape:
    """Give `ep` a default: the fewest ranks that together hold `top_k` experts. Table rows do not store `ep`."""
    ranks = cdiv(given.get("top_k", 1), max(given.get("experts", 1), 1))
    return {"ep": max(ranks, 1)} | given


def _check_shared(shape: Shape) -> None:
    if (shape["dtype"] == "fp8") != (shape["scales"] != "none"):
        raise ValueError("dtype=fp8 needs scales, and no other dtype takes them")
    if shape["skew"] > _MAX_SKEW:
        raise ValueError(
            f"skew is {shape['skew']}: use at most {_MAX_SKEW}, which sends every token to the same experts"
        )


def _check_grouped(shape: Shape) -> None:
    _check_shared(shape)
    check_limits(shape["experts"], 1, shape["m"], shape["n"], shape["k"])


def _check_layer(shape: Shape) -> None:
    _check_shared(shape)
    check_limits(shape["experts"], shape["top_k"], shape["tokens"] * shape["top_k"], shape["h"], 2 * shape["i"])
    if shape["dtype"] not in ("fp8", shape["out"]):
        raise ValueError(f"dtype is {shape['dtype']} and out is {shape['out']}: they may differ only with dtype=fp8")
    if not shape["top_k"] <= shape["experts"] * shape["ep"] <= MAX_EXPERTS:
        raise ValueError(f"all ranks together hold experts * ep experts, which must be from top_k to {MAX_EXPERTS}")
    if shape["tokens"] * shape["experts"] * shape["ep"] > _MAX_SCORES:
        raise ValueError(f"tokens * experts * ep is over {_MAX_SCORES:,}: tune fewer tokens")


grouped = BuiltinTemplate(
    name="grouped-gemm",
    version=2,
    shape={
        "m": int,
        "n": int,
        "k": int,
        "experts": Key(int, exact=True),
        "layout": Key(str, "nt", choices=("nt", "nn")),
        **_SHARED_KEYS,
    },
    length_keys=("m",),
    short_form=("m", "n", "k", "experts"),
    example={"m": 96, "n": 128, "k": 128, "experts": 3},
    derive=_derive,
    check_shape=_check_grouped,
    **configs.GROUPED.template_fields(),
    inputs=inputs.grouped_inputs,
    launch=launch_grouped,
    reference=reference.grouped_reference,
    sample=inputs.grouped_sample,
    flops=cost.flops,
    bytes=cost.memory_bytes,
    peers=reference.grouped_baselines,
)

layer = BuiltinTemplate(
    name="moe",
    version=2,
    shape={
        "tokens": int,
        "h": int,
        "i": int,
        "experts": Key(int, exact=True),
        "top_k": Key(int, exact=True),
        "act": Key(str, "swiglu", choices=tuple(GATES)),
        **_SHARED_KEYS,
        "ep": Key(int, 1, sample=True),
    },
    length_keys=("tokens",),
    short_form=("tokens", "h", "i", "experts", "top_k"),
    example={"tokens": 24, "h": 128, "i": 64, "experts": 3, "top_k": 2},
    derive=lambda given: with_ranks(_derive(given)),
    check_shape=_check_layer,
    **configs.LAYER.template_fields(),
    inputs=inputs.layer_inputs,
    launch=launch_layer,
    reference=reference.layer_reference,
    sample=inputs.layer_sample,
    flops=lambda shape: sum(map(cost.flops, cost.products(shape))),
    bytes=cost.layer_bytes,
    peers=reference.layer_baselines,
)

TEMPLATES = (grouped, layer)
