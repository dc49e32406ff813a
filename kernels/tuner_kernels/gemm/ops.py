"""`fused_gemm`."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels import dispatch
from tuner_kernels.dtypes import NAMES
from tuner_kernels.gemm.launch import transposed
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.gemm.template import gemm


def fused_gemm(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, act: str = "none", config: dispatch.Forced = None
) -> Tensor:
    """act(a @ b + bias), for a [..., m, k] and b [k, n] with any strides, so a Linear passes `weight.T`.

    b may also be [..., k, n], with a's leading dimensions.
    """
    dispatch.check_tensors(a=a, b=b, bias=bias)
    if act not in ACTIVATIONS:
        raise ValueError(f"act is {act!r}: use one of {', '.join(ACTIVATIONS)}")
    if a.dim() < 1 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: they must be [..., m, k] and [k, n]")
    if b.dim() > 2 and a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: a batched b needs a's leading dimensions")
    if bias is not None and bias.shape != b.shape[-1:]:
        raise ValueError(f"bias is {list(bias.shape)}: it must be [{b.shape[-1]}], one value for each column")
    return torch.ops.tuner.gemm(a, b, bias, act, dispatch.as_text(config))


def _run(a: Tensor, b: Tensor, bias: Tensor | None, act: str, config: str | None) -> Tensor:
    (k, n), batch = b.shape[-2:], b.shape[:-2].numel()
    m = a.shape[:-1].numel() // max(batch, 1)
    sizes = (*a.shape[:-1], n)
    if 0 in sizes:
        return a.new_empty(sizes)
    if k == 0:
        return ACTIVATIONS[act](a.new_zeros(sizes) + (0 if bias is None else bias))
    a, b = a.reshape(batch, m, k), b.reshape(batch, k, n)
    layout = "nt"[transposed(a)] + "nt"[transposed(b)]
    shape = {"m": m, "n": n, "k": k, "b": batch, "layout": layout, "bias": int(bias is not None), "act": act}
    return dispatch.run(gemm, shape | {"dtype": NAMES[a.dtype]}, config, a, b, bias, act).view(sizes)


def _fake(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


dispatch.define("gemm", _run, _fake)
