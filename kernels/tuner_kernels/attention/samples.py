"""Random inputs for the attention templates."""

import torch
from torch import Tensor

from tuner_kernels.attention.cache import Cache
from tuner_kernels.common.dtypes import DTYPES
from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Shape


def normal(shape: Shape, device: torch.device, *sizes: str | int) -> Tensor:
    """Each size is a number, or the name of a shape key."""
    numbers = [shape[size] if isinstance(size, str) else size for size in sizes]
    return torch.randn(numbers, dtype=DTYPES[shape["dtype"]], device=device)


def indices(values: object, device: torch.device) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def paged_cache(shape: Shape, device: torch.device, lengths: list[int]) -> Cache:
    """Each sequence's pages lie scattered, as in a server that has run for a while."""
    counts = [cdiv(length, shape["page"]) for length in lengths]
    owned = torch.randperm(sum(counts)).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True)
    k, v = (normal(shape, device, sum(counts), "page", "hkv", size) for size in ("d", "dv"))
    return Cache(k, v, indices(table, device))
