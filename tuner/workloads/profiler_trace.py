"""Reads GEMM and attention shapes from a PyTorch profiler trace, as `export_chrome_trace` writes it."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.workloads.input_file import InputFile, Row
from tuner.workloads.logged_calls import Call, NoKernel, attention, counted_rows
from tuner_kernels.gemm.scales import blocks

_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[')
_SEPARATOR = re.compile(r"[\s,]*")
_CHUNK_CHARACTERS = 2**22

_DTYPES = {"c10::BFloat16": "bf16", "c10::Half": "fp16", "float": "fp32", "signed char": "int8"}
_DTYPES |= {f"c10::Float8_{name}": "fp8" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}
# The numbers of c10::ScalarType.
_OUT_DTYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}

# The position of each product's first operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "linear": 0, "_int_mm": 0, "_scaled_mm": 0}
# The position of `is_causal`. A compiled model calls a backend's op directly.
_ATTENTIONS = {
    "scaled_dot_product_attention": 5,
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_for_cpu": 4,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_fused_attention_overrideable": 5,
}
# The positions of `is_causal` and of the mask, if it has one. The output's gradient comes first, and then q, k and v.
_BACKWARD_ATTENTIONS = {
    "_scaled_dot_product_flash_attention_backward": (11, None),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (7, 8),
    "_scaled_dot_product_efficient_attention_backward": (11, 4),
    "_scaled_dot_product_cudnn_attention_backward": (14, 8),
    "_scaled_dot_product_fused_attention_overrideable_backward": (13, 4),
}
_NAMES = {f"aten::{op}": op for op in (*_PRODUCTS, *_ATTENTIONS, *_BACKWARD_ATTENTIONS)}


class _Span(NamedTuple):
    """One op's time on its thread, and the line that it is on. `call` is None if there is no kernel for it."""

    start: float
    end: float
    op: str
    line: int
    call: Call | None


def matches(head: str) -> bool:
    """Returns whether a text starts like a trace."""
    return bool(_EVENTS.search(head))


def rows(file: InputFile) -> Iterator[Row]:
    """Yields a row for each distinct call, with its count. The ops that a call runs inside itself are not counted."""
    threads: dict[str, list[_Span]] = defaultdict(list)
    calls: dict[Call | None, Call | None] = {}
    for line, event in _events(file):
        if not (isinstance(event, dict) and (op := _NAMES.get(str(event.get("name"))))):
            continue
        try:
            if "Input Dims" not in (inputs := event.get("args", {})):
                raise BadInput(f"{file.path} is a profiler trace with no shapes: profile with record_shapes=True")
            start, call = float(event.get("ts", 0)), _call(file, line, op, inputs)
            span = _Span(start, start + float(event.get("dur", 0)), op, line, calls.setdefault(call, call))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise file.error(line, f"cannot read the inputs of this aten::{op}: export the trace again") from error
        threads[f"{event.get('pid')}/{event.get('tid')}"].append(span)
    if not threads:
        raise BadInput(f"{file.path} is a trace with no torch matmul or attention op: profile CPU activity too")
    spans = sorted((span for each in threads.values() for span in _outermost(each)), key=lambda span: span.line)
    first_lines = {span.call: span.line for span in reversed(spans)}
    counts = Counter(span.call for span in spans)
    return counted_rows((first_lines[call], call, count) for call, count in counts.items() if call)


def _events(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Yields each event with its line. A trace can be far larger than a shape file, so it is parsed piece by piece."""
    decoder = json.JSONDecoder()
    with file.stream() as read:
        text = read(_CHUNK_CHARACTERS)
        found = _EVENTS.search(text)
        assert found
        at, line = found.end(), 1 + text.count("\n", 0, found.end())
        while True:
            if len(text) - at < _CHUNK_CHARACTERS // 2 and (more := read(_CHUNK_CHARACTERS)):
                text, at = text[at:] + more, 0
            start = _SEPARATOR.match(text, at).end()  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            if text.startswith("]", start):
                return
            try:
                event, at = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise file.error(line, "the trace is cut short, or this event is not valid JSON") from error
            yield line, event
            line += text.count("\n", start, at)


def _outermost(spans: list[_Span]) -> list[_Span]:
    """Drops the ops that ran inside another. Under autocast an op calls itself, with the dtype that counts."""
    kept: list[_Span] = []
    for span in sorted(spans, key=lambda each: (each.start, -each.end)):
        if not (kept and span.end <= kept[-1].end and span[:2] != kept[-1][:2] and span.start < kept[-1].end):
            kept.append(span)
        elif span.op == kept[-1].op:
            kept[-1] = kept[-1]._replace(call=span.call)
    return kept


def _call(file: InputFile, line: int, op: str, inputs: dict[str, Any]) -> Call | None:
    first = _PRODUCTS.get(op, 0)
    dims, types = inputs["Input Dims"], inputs["Input type"]
    values = [*inputs.get("Concrete Inputs", ()), *[""] * 16]
    try:
        if (dtype := _DTYPES.get(types[first])) is None:
            raise NoKernel(types[first])
        if op in _PRODUCTS:
            if not (strides := inputs.get("Input Strides")) and op != "linear":
                file.note(line, "the trace has no strides, so the layout is read as nt")
            return _product(op, dtype, dims, strides, values)
        if backward := op in _BACKWARD_ATTENTIONS:
            flag, mask = _BACKWARD_ATTENTIONS[op]
            tensors, masked = dims[1:4], mask is not None and any(dims[mask : mask + 1])
        else:
            flag, tensors, masked = _ATTENTIONS[op], dims[:3], any(dims[3:])
        if (causal := values[flag]) not in ("True", "False"):
            file.note(line, "the trace does not say whether this attention is causal, so it is read as not")
        elif causal == "False" and masked:
            file.note(line, "this attention has a mask that the trace does not describe, so it is read as not causal")
        (*batch, h, sq, d), (hkv, sk, dv) = tensors[0], tensors[2][-3:]
        return attention(math.prod(map(int, batch)), h, hkv, sq, sk, d, dv, causal == "True", dtype, backward)
    except NoKernel as error:
        file.note(line, f"left out, as there is no kernel for {error}")
        return None


def _product(op: str, dtype: str, dims: Sequence[Any], strides: Sequence[Any] | None, values: Sequence[str]) -> Call:
    first = _PRODUCTS[op]
    a, b = ([int(size) for size in each] for each in dims[first : first + 2])
    if op == "linear":
        if len(b) != 2:
            raise NoKernel("a weight that is no matrix")
        a, b = [math.prod(a[:-1]), a[-1]], b[::-1]
    shape: dict[str, Any] = {"m": a[-2], "n": b[-1], "k": a[-1], "b": math.prod(a[:-2]), "dtype": dtype}
    if strides:
        a_strides, b_strides = strides[first], strides[first + 1][:: -1 if op == "linear" else 1]
        orders = (
            "t" if len(each) > 1 and int(each[-2]) == 1 != int(each[-1]) else "n" for each in (a_strides, b_strides)
        )
        shape["layout"] = "".join(orders)
    if first:
        # What is added is a bias if it has one value for each column.
        shape["bias" if math.prod(dims[0][:-1]) == 1 else "residual"] = 1
    elif op == "linear":
        shape["bias"] = int(any(dims[2:3]))
    elif op == "_int_mm":
        shape["out"] = "int32"
    elif op == "_scaled_mm":
        m, n, k_blocks = shape["m"], shape["n"], blocks(shape["k"])
        kinds = {(m * k_blocks, k_blocks * blocks(n)): "block", (m, n): "row", (1, 1): "tensor"}
        if (counts := (math.prod(dims[2]), math.prod(dims[3]))) not in kinds:
            raise NoKernel("block scales other than 1 x 128 for a and 128 x 128 for b")
        shape |= {"scales": kinds[counts], "bias": int(any(dims[4:5]))}
        shape["out"] = _OUT_DTYPES.get(values[6], "bf16")
    return Call.of("gemm", shape)
