"""Turns the calls that a profiler trace or a library's log records into rows of kernels, shapes and counts."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tuner.workloads.input_file import Row
from tuner_kernels.attention.shapes import MAX_HEAD_SIZE, uses_decode_op


class NoKernel(Exception):
    """No built-in kernel takes this call. The message says what about it."""


class Call(NamedTuple):
    """A built-in kernel and a shape, in a form that can be counted."""

    kernel: str
    shape: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: str, shape: dict[str, Any]) -> "Call":
        """Returns the call, or raises NoKernel if a tensor is empty."""
        if any(shape[name] == 0 for name in shape.keys() - {"bias", "causal"}):
            raise NoKernel("an empty tensor")
        return cls(kernel, tuple(shape.items()))


def attention(
    b: int, h: int, hkv: int, sq: int, sk: int, d: int, dv: int, causal: bool, dtype: str, backward: bool = False
) -> Call:
    """Returns the call for an attention: `attn-bwd`, `attn-decode` for a few queries over a cache, or else `attn`."""
    sizes = dict(zip(("b", "h", "hkv", "sq", "sk", "d", "dv"), map(int, (b, h, hkv, sq, sk, d, dv)), strict=True))
    if max(sizes["d"], sizes["dv"]) > MAX_HEAD_SIZE:
        raise NoKernel(f"heads of over {MAX_HEAD_SIZE}")
    if dtype not in ("bf16", "fp16", "fp32"):
        raise NoKernel(f"attention in {dtype}")
    if not backward and uses_decode_op(sizes["sq"], sizes["sk"]):
        return Call.of("attn-decode", sizes | {"dtype": dtype})
    return Call.of("attn-bwd" if backward else "attn", sizes | {"causal": int(causal), "dtype": dtype})


def counted_rows(calls: Iterable[tuple[int, Call, int]]) -> Iterator[Row]:
    """Yields a row for each (line, call, count).

    A cache grows by one key at each step, so decode calls whose lengths round up to the same power of two are counted
    under the longest of them.
    """
    groups: dict[Any, tuple[int, Call, int]] = {}
    for line, call, count in calls:
        shape = dict(call.shape)
        if call.kernel == "attn-decode":
            shape["sk"] = (shape["sk"] - 1).bit_length()
        first_line, other, total = groups.get(key := (call.kernel, *shape.items()), (line, call, 0))
        groups[key] = first_line, max(call, other), total + count
    for line, call, count in groups.values():
        yield Row(line, [("kernel", call.kernel), ("count", count)], call.shape)
