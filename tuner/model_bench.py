"""`tuner bench --model`: times a transformers model with and without `accelerate`, on random weights."""

import copy
import dataclasses
import functools
import inspect
import operator
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
import triton

import tuner_kernels
from tuner.backends.base import Device
from tuner.benchmark.local import LocalExecutor
from tuner.errors import BadInput, describe_error
from tuner.search.options import ProgressFactory, SearchOptions
from tuner.search.scheduler import run_search
from tuner.tables.export import export_table
from tuner.workloads.sources import Entry, Sources, gather
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.runtime import lookup

MODES = ("eager", "compiled")
# The first run compiles, and a CUDA graph is recorded in the second.
_WARM_UP_RUNS = 3


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What to time. Decoding makes `steps` tokens after `context` tokens."""

    layers: int | None = None
    prefill: Sequence[int] = (512, 4096)
    batch: Sequence[int] = (1, 32)
    context: int = 512
    steps: int = 8
    rounds: int = 15
    modes: Sequence[str] = MODES


@dataclasses.dataclass(frozen=True)
class _Case:
    phase: str
    batch: int
    cached: int  # tokens in the cache when the timing starts
    tokens: int  # in each forward pass
    passes: int


def run(
    name: str, sizes: Sizes, device: Device, progress: ProgressFactory, db: str, options: SearchOptions
) -> dict[str, Any]:
    """Tune and time a model, and return what `tuner bench --model --json` prints."""
    interpreted = device.timing != "device"
    if interpreted and not INTERPRETED:
        raise BadInput("a benchmark needs a GPU: see `tuner devices`, or set TRITON_INTERPRET=1 to try the command")
    place = torch.device("cpu") if interpreted else torch.device(device.label)
    cases = [_Case("prefill", 1, 0, tokens, 1) for tokens in sizes.prefill]
    cases += [_Case("decode", batch, sizes.context, 1, sizes.steps) for batch in sizes.batch]
    torch.manual_seed(options.seed)
    stock = _build(name, sizes.layers, place, max(case.cached + case.tokens * case.passes for case in cases))
    # The two share their weights, so that a model which fits the device once can be measured.
    ours = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})

    with (
        torch.no_grad(),
        tempfile.TemporaryDirectory(prefix="tuner-") as folder,
        torch.accelerator.device_index(place.index),
    ):
        entries = _shapes(stock, tuner_kernels.accelerate(ours, force=True), cases)
        found = run_search(entries, dataclasses.replace(options, ratios=True), LocalExecutor([device]), db, progress)
        table, kernels = Path(folder, "table.json"), sorted({entry.template.name for entry in entries})
        export_table(table, db, kernels=kernels, device="none", allow_interpreter=interpreted)
        tuner_kernels.use_table(table)
        try:
            # No row wins on the interpreter, where the command would otherwise never reach our kernels.
            tuner_kernels.accelerate(ours, force=interpreted)
            rows = [_compare(stock, ours, case, mode, sizes.rounds) for mode in sizes.modes for case in cases]
        finally:
            lookup.drop_table(table)

    calls = sum((Counter(row["calls"]) for row in rows), Counter[str]())
    ratios = {mode: [row["ratio"] for row in rows if row["mode"] == mode] for mode in sizes.modes}
    return {
        "model": name,
        "layers": stock.config.get_text_config().num_hidden_layers,
        "baseline": stock.config._attn_implementation,
        "device": found[0].study.setup.device,
        "timing": device.timing,
        "versions": {each.__name__: each.__version__ for each in (torch, triton, transformers)},
        "results": rows,
        "geomean": {mode: statistics.geometric_mean(values) for mode, values in ratios.items()},
        "served": (calls["exact"] + calls["near"]) / calls.total() if calls.total() else None,
    }


def _build(name: str, layers: int | None, device: torch.device, tokens: int) -> Any:
    """Return the model with random weights, in its own 16-bit dtype or else bf16."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        text = config.get_text_config()
        if layers is not None and layers < text.num_hidden_layers:
            kinds = getattr(text, "layer_types", None)
            text.num_hidden_layers = layers
            if kinds:
                text.layer_types = kinds[:layers]
        # Learned positions past the table's end would fail an assertion on the device.
        if getattr(text, "max_position_embeddings", tokens) < tokens:
            text.max_position_embeddings = tokens
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
        with device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except (OSError, TypeError, ValueError) as error:
        raise BadInput(
            f"transformers cannot build {name} as a causal language model: {describe_error(error)}"
        ) from error


def _shapes(stock: Any, forced: Any, cases: list[_Case]) -> list[Entry]:
    """Return the shapes that the cases call. Of a growing cache's lengths, the longest serves the others."""
    lookup.clear_choices()
    for case in cases:
        _time(stock, forced, case, _new_cache(stock, case))
    shapes: dict[Any, tuple[str, dict[str, Any]]] = {}
    for choice in sorted(lookup.choices.values(), key=lambda choice: choice.shape.get("sk", 0)):
        lengths = {"sk": 0} if choice.kernel == "attn-decode" else {}
        shapes[choice.kernel, *(choice.shape | lengths).items()] = choice.kernel, choice.shape
    if not shapes:
        raise BadInput("this model has no layer that `accelerate` can use")
    return [entry for kernel, shape in shapes.values() for entry in gather(Sources(kernel, [shape]))]


def _compare(stock: Any, ours: Any, case: _Case, mode: str, rounds: int) -> dict[str, Any]:
    """Time one case on both models in alternating rounds, and return its row."""
    forwards = {"stock": stock, "ours": ours}
    if mode == "compiled":
        # Each case gets graphs of its own, with static sizes.
        torch.compiler.reset()
        forwards = {name: torch.compile(model, mode="reduce-overhead") for name, model in forwards.items()}
        static = transformers.StaticCache(config=stock.config, max_cache_len=case.cached + case.tokens * case.passes)
        # The cache allocates on first use, which must be outside a graph.
        _time(stock, stock, case, static)
        cache = functools.partial(_new_cache, stock, case, static)
    else:
        cache = functools.partial(copy.deepcopy, _new_cache(stock, case))
    before, times = tuner_kernels.stats(), {name: list[float]() for name in forwards}
    for index in range(_WARM_UP_RUNS + rounds):
        for name in sorted(forwards, reverse=bool(index % 2)):
            times[name].append(_time(stock, forwards[name], case, cache()))
    timed = [each[_WARM_UP_RUNS:] for each in times.values()]
    stock_ms, ms = (1e3 * statistics.median(each) / case.passes for each in timed)
    # A shared host's speed can change by half within a second, which the two runs of one round mostly have in common.
    ratio = statistics.median(map(operator.truediv, *timed))
    calls = {name: count - before[name] for name, count in tuner_kernels.stats().items()}
    head = {"mode": mode, "phase": case.phase, "batch": case.batch, "tokens": case.cached or case.tokens}
    return head | {"stock_ms": stock_ms, "ms": ms, "ratio": ratio, "calls": calls}


def _new_cache(stock: Any, case: _Case, static: Any = None) -> Any:
    """Return a dynamic cache, or this static one reset, after the stock model has put the case's context in it."""
    if static is not None:
        static.reset()
    cache = transformers.DynamicCache(config=stock.config) if static is None else static
    if case.cached:
        stock(_random_tokens(stock, case.batch, case.cached), **_options(stock, cache))
    return cache


def _time(stock: Any, forward: Callable[..., Any], case: _Case, cache: Any) -> float:
    """Return the seconds that a case's forward passes take."""
    inputs, options = _random_tokens(stock, case.batch, case.tokens), _options(stock, cache)
    synchronize = torch.get_device_module(stock.device).synchronize
    synchronize(stock.device)
    start = time.perf_counter()
    for _ in range(case.passes):
        torch.compiler.cudagraph_mark_step_begin()
        forward(inputs, **options)
    synchronize(stock.device)
    return time.perf_counter() - start


def _random_tokens(model: Any, batch: int, count: int) -> torch.Tensor:
    return torch.randint(model.get_input_embeddings().weight.shape[0], (batch, count), device=model.device)


def _options(model: Any, cache: Any) -> dict[str, Any]:
    """Return the keyword arguments of a forward pass. As in `generate`, only the last token's logits are computed."""
    parameters = inspect.signature(model.forward).parameters
    options = {"cache" if "cache" in parameters else "past_key_values": cache, "use_cache": True}
    return options | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
