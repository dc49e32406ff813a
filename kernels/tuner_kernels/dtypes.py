"""The dtype names of shape keys."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def itemsize(name: str) -> int:
    return DTYPES[name].itemsize
