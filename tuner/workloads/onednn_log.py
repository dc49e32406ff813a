"""Reads GEMM and attention shapes from what oneDNN prints with ONEDNN_VERBOSE=1."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tuner.errors import BadInput
from tuner.workloads.input_file import InputFile, Row
from tuner.workloads.logged_calls import Call, NoKernel, attention, counted_rows

_MARKER = re.compile(
    r"\b(?:one|mkl)?dnnl?_verbose\"?[,;\t] *\"?(v\d|\d|info|exec|create|primitive|graph)", re.IGNORECASE
)
# Versions differ in the fields before `exec`. After the primitive's name come its implementation and its direction.
_EXECUTION = re.compile(r",exec,[^,]*,(matmul|inner_product|sdpa),([^,]*,[^,]*,[^,]*,[^,]*,[^,]*,[^,]*)")
# Such as `src:f16::blocked:ab::f0`, or `src_f16::blocked:ab:f0` before version 3.6.
_TENSOR = re.compile(r"\b(src|wei|bia|dst|query|key|val)[_:](\w*):\w*:(\w*):(\w*)")
_DTYPES = {"bf16": "bf16", "f16": "fp16", "f32": "fp32", "s8": "int8", "f8_e4m3": "fp8", "f8_e5m2": "fp8"}
_OUT_DTYPES = {"bf16": "bf16", "f16": "fp16", "f32": "fp32", "s32": "int32"}
_ACTIVATIONS = {"relu": "relu", "gelu_erf": "gelu", "gelu_tanh": "gelu_tanh", "swish": "silu", "swish:1": "silu"}
# What `grep --color` or a launcher puts around parts of a line.
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")
_CHUNK_CHARACTERS = 2**20


def matches(head: str) -> bool:
    """Returns whether a text has a line from oneDNN, which may follow the program's own output."""
    return bool(_MARKER.search(head))


def rows(file: InputFile) -> Iterator[Row]:
    """Yields a row for each distinct matmul, inner product and attention that ran, with its count."""
    counts: Counter[tuple[str, str]] = Counter()
    first_lines: dict[tuple[str, str], int] = {}
    for number, line in enumerate(_lines(file), 1):
        if "exec" not in line or not _MARKER.search(line := _COLOURS.sub("", line)):
            continue
        # A spreadsheet may have changed the separator, and quoted the fields.
        line = line if ",exec," in line else re.sub(r"[,;\t] *", ",", line.replace('"', ""))
        if ",graph,exec," in line:
            file.note(number, "left out a fused graph, whose operations the log does not describe")
        elif found := _EXECUTION.search(line):
            counts[key := (found[1], found[2])] += 1
            first_lines.setdefault(key, number)
        elif re.search(r",exec,[^,]*,(matmul|inner_product|sdpa)\b", line):
            file.note(number, "skipped an unfinished line")
    if not counts:
        raise BadInput(f"{file.path} is a oneDNN log in which no matmul ran: run with ONEDNN_VERBOSE=1")
    calls = ((first_lines[key], _call(file, first_lines[key], *key), count) for key, count in counts.items())
    return counted_rows((line, call, count) for line, call, count in calls if call)


def _lines(file: InputFile) -> Iterator[str]:
    rest = ""
    with file.stream() as read:
        for chunk in iter(functools.partial(read, _CHUNK_CHARACTERS), ""):
            *lines, rest = (rest[-_CHUNK_CHARACTERS:] + chunk).split("\n")
            yield from lines
    yield rest


def _call(file: InputFile, line: int, primitive: str, fields: str) -> Call | None:
    _, direction, described, attributes, auxiliary, problem = (field.strip() for field in fields.split(","))
    tensors = {found[1]: found for found in _TENSOR.finditer(described) if found[2] != "undef"}
    try:
        backward = direction.startswith("backward")
        if primitive == "inner_product":
            if backward:
                raise NoKernel("an inner product's backward pass")
            if not (sizes := re.fullmatch(r"mb(\d+)ic(\d+)oc(\d+)", problem)):
                raise NoKernel("an inner product over several axes")
            m, k, n = map(int, sizes.groups())
            return _gemm(file, line, {"m": m, "n": n, "k": k, "layout": "nt"}, tensors, attributes)
        first, second, *others = ([int(size) for size in each.split("x")] for each in problem.split(":"))
        if primitive == "sdpa":
            if len({tensors[name][2] for name in ("query", "key", "val")}) > 1:
                raise NoKernel("a quantised cache")
            (b, h, sq, d), (_, hkv, sk, dv) = first, others[0]
            return attention(b, h, hkv, sq, sk, d, dv, "causal" in auxiliary, _dtype(tensors["query"][2]), backward)
        # A weight that all batches share makes one large product.
        shared = math.prod(second[:-2]) == 1
        batch = math.prod(map(max, first[:-2], second[:-2]))
        shape: dict[str, Any] = {"m": math.prod(first[:-1]) if shared else first[-2], "n": second[-1], "k": first[-1]}
        shape |= {"b": 1 if shared else batch}
        shape["layout"] = _order(tensors["src"], "n") + _order(tensors["wei"], "t")
        return _gemm(file, line, shape, tensors, attributes)
    except NoKernel as error:
        file.note(line, f"left out, as there is no kernel for {error}")
    except (LookupError, ValueError):
        file.note(line, "skipped a line that is cut short, or mixed with other output")
    return None


def _gemm(
    file: InputFile, line: int, shape: dict[str, Any], tensors: dict[str, re.Match[str]], attributes: str
) -> Call:
    source, weight, out = (tensors[name][2] for name in ("src", "wei", "dst"))
    if (dtype := _dtype(source)) != _DTYPES.get(weight) or out not in _OUT_DTYPES:
        raise NoKernel(f"{source} times {weight} into {out}")
    dtype = "tf32" if dtype == "fp32" and "attr-fpmath:tf32" in attributes else dtype
    shape |= {"dtype": dtype, "out": _OUT_DTYPES[out], "bias": int("bia" in tensors)}
    if scales := re.search(r"attr-scales:(\S+)", attributes):
        shape["scales"] = _scale_kind(scales[1], dtype)
    post_ops = re.search(r"attr-post-ops:(\S+)", attributes)
    for step in post_ops[1].split("+") if post_ops else ():
        if step.removeprefix("eltwise_") in _ACTIVATIONS:
            shape["act"] = _ACTIVATIONS[step.removeprefix("eltwise_")]
        elif step.startswith(("sum", "binary_add")):
            # The mask has a bit for each axis along which the addend varies. With one bit, it is a bias.
            mask = re.match(r"binary_add:\w+:(\d+)", step)
            shape["bias" if mask and int(mask[1]).bit_count() <= 1 else "residual"] = 1
        else:
            file.note(line, f"ignored the post-op {step.partition(':')[0]}, which the GEMM does not fuse")
    return Call.of("gemm", shape)


def _scale_kind(scales: str, dtype: str) -> str:
    """Returns the GEMM's `scales` for entries such as `wei:3:f32:128x128`: a mask, a dtype and a group size."""
    if not (groups := re.findall(r":(\d+x\d+)", scales)):
        return "row" if re.search(r"(src0?|wei):[1-9]", scales) else "tensor"
    if (dtype, groups) != ("fp8", ["1x128", "128x128"]):
        raise NoKernel(f"{dtype} with scales in groups of {' and '.join(groups)}")
    return "block"


def _dtype(name: str) -> str:
    if name not in _DTYPES:
        raise NoKernel(name)
    return _DTYPES[name]


def _order(tensor: re.Match[str], packed: str) -> str:
    """Returns "n" for a row-major matrix and "t" for a column-major one, or `packed` for oneDNN's own layouts."""
    tag = tensor[4]
    if not (len(tag) > 1 and tag.isalpha() and tag.islower() and tag != "any"):
        return packed
    # The axes are named a, b, c and so on, and the tag ends with the innermost.
    return "t" if tag[-1] == sorted(tag)[-2] else "n"
