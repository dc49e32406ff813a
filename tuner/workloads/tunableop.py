"""Reads GEMM shapes from the untuned and results files of PyTorch's TunableOp."""

import re
from collections.abc import Iterator

from tuner.workloads.input_file import InputFile, Row

_SIGNATURE = re.compile(r'^[ \t"]*(\w+TunableOp_|Validator"?\s*[,;\t])', re.IGNORECASE | re.MULTILINE)
_OP = re.compile(r"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(.+)_([nt]{2})")
_SIZES = re.compile(
    r"(?P<orders>[nt]{2})_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?:_b_(?P<b>\d+))?(?:_ld(?:_\d+){3})?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)
_DTYPES = {"bfloat16": "bf16", "half": "fp16", "float": "fp32", "tf32": "tf32", "float8": "fp8"}


def matches(file: InputFile) -> bool:
    """Returns whether the file starts like a TunableOp file."""
    return bool(_SIGNATURE.search(file.text, 0, 4096))


def rows(file: InputFile) -> Iterator[Row]:
    """Yields a `gemm` row for each line such as `GemmTunableOp_Half_TN,tn_3072_129_4096`."""
    for line, text in enumerate(file.text.lower().split("\n"), 1):
        op, sizes, *_ = [*(cell for cell in re.split(r"""[,;|\s"']+""", text) if cell), "", ""]
        if not op or op == "validator" or op.startswith(("#", "sep=")):
            continue
        if "tunableop_" not in text and not _SIZES.search(text):
            file.note(line, "skipped, as it names no TunableOp")
            continue
        op_parts, found = _OP.fullmatch(op), _SIZES.fullmatch(sizes)
        if not (
            op_parts and found and op_parts[3] == found["orders"] and bool(found["b"]) == ("batched" in op_parts[1])
        ):
            raise file.error(line, "cannot read this row: write it as GemmTunableOp_Half_TN,tn_<n>_<m>_<k>")
        # A scaled GEMM names both operands' dtypes, and then the output's.
        dtypes = [_DTYPES.get(name) for name in re.sub(r"(?<=float8)_e\dm\d[a-z]*", "", op_parts[2]).split("_")]
        if None in dtypes or len(set(dtypes[:2])) > 1 or dtypes[2:] == ["fp8"]:
            file.note(line, f"left out, as there is no kernel for {op_parts[2]}")
            continue
        # BLAS is column-major, so torch asks it for the transposed product: sizes and orders are swapped.
        shape = {name: found[name] for name in ("m", "n", "k", "b") if found[name]}
        shape |= {"layout": found["orders"][::-1], "dtype": dtypes[0]}
        if op_parts[1] == "gemmandbias" or found["bias"] not in (None, "none"):
            shape["bias"] = 1
        if op_parts[1] == "scaledgemm":
            shape["scales"] = "row" if found["rowwise"] == "1" else "tensor"
        if dtypes[2:]:
            shape["out"] = dtypes[2]
        yield Row(line, shape=list(shape.items()))
