"""The dtype names of shape keys."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

# What a GEMM takes and gives besides. Both fp8 formats run at one speed, so they share a name.
OPERANDS = DTYPES | {"tf32": torch.float32, "fp8": torch.float8_e4m3fn, "int8": torch.int8}
OUTPUTS = DTYPES | {"int32": torch.int32}
ALL_NAMES = NAMES | {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8", torch.int8: "int8", torch.int32: "int32"}

_SIZES = {name: dtype.itemsize for name, dtype in (OPERANDS | OUTPUTS).items()}


def itemsize(name: str) -> int:
    return _SIZES[name]
