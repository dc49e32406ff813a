"""The names that shapes use for dtypes, such as "bf16"."""

import torch

# What every op takes.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

FP8_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)

# A GEMM also takes and returns these. Both fp8 formats run at the same speed, so they share a name.
OPERANDS = DTYPES | {"tf32": torch.float32, "fp8": torch.float8_e4m3fn, "int8": torch.int8}
OUTPUTS = DTYPES | {"int32": torch.int32}
ALL_NAMES = NAMES | {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8", torch.int8: "int8", torch.int32: "int32"}

_SIZES = {name: dtype.itemsize for name, dtype in (OPERANDS | OUTPUTS).items()}


def itemsize(name: str) -> int:
    """Return the bytes in one element of the dtype with this name."""
    return _SIZES[name]
