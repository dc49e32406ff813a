"""Notices when a shape file's name, or a kernel's name in it, suggests another dtype than a row is read with.

aiter's tables, for one, often state their dtype only there. A name is never trusted to set the dtype: `a8w8` means
int8 in some of those tables, and fp8 in others.
"""

import functools
import re

from tuner.workloads import cells
from tuner.workloads.input_file import Pairs
from tuner_kernels import Template
from tuner_kernels.template import Shape

_FOUR_BITS = r"a\d+w4|w4a\d+|(?:mx|nv)?fp4|f4(?=gemm)|int4"
_QUANTISED = re.compile(rf"(?<![a-z0-9])({_FOUR_BITS}|a\d+w8|w8a\d+|(?:mx)?fp8|float8|int8|i8(?=gemm))(?!\d)")
_FLOAT = re.compile(r"(?<![a-z0-9])(?:bf16|fp16|fp32|tf32)(?!\d)")
_AITER_NAME = re.compile(r"tuned_(batched_)?gemm")
_KERNEL_NAME_COLUMNS = ("kernel", "kernelname")


def mismatch_note(template: Template, shape: Shape, given: Pairs, file_name: str, fields: Pairs) -> str | None:
    """Returns a note if a row's dtype or scales may be misread. `given` has the row's values for shape keys."""
    if "dtype" not in shape:
        return None
    if any(cells.key_for(template, name) == "dtype" for name, _ in given):
        if "blockscale" in file_name.lower() and (scales := shape.get("scales", "none")) not in ("none", "block"):
            return f"the file's name says blockscale, but this is read as scales={scales}: add a scales column"
        return None
    source, word = "the file's name", _word_in_file_name(file_name, str(shape["dtype"]))
    if not word:
        names = " ".join(str(value) for name, value in fields if cells.normalize_name(name) in _KERNEL_NAME_COLUMNS)
        # A kernel's name also has the float dtypes of its accumulator and output, so those say nothing.
        source, word = "the kernel's name", (found[0] if (found := _QUANTISED.search(names.lower())) else "")
    if not word and _AITER_NAME.search(file_name.lower()) and not _FLOAT.search(file_name.lower()):
        return f"this aiter table states no dtype, so it is read as {shape['dtype']}: for another, add a dtype column"
    if not word or word == shape["dtype"]:
        return None
    if re.fullmatch(_FOUR_BITS, word):
        advice = "no built-in kernel takes 4 bits, so add a dtype column with the one to tune"
    else:
        advice = "add a dtype column" + (", with fp8 or int8" if word in ("a8w8", "w8a8") else "")
    return f"there is no dtype, so this is read as {shape['dtype']}, but {source} says {word}: {advice}"


@functools.lru_cache(maxsize=64)
def _word_in_file_name(name: str, default: str) -> str:
    if found := _QUANTISED.search(name.lower()):
        return found[0]
    floats = _FLOAT.findall(name.lower())
    return floats[0] if floats and default not in floats else ""
