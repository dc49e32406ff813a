"""`fused_gemm`."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels import dispatch
from tuner_kernels.dtypes import NAMES
from tuner_kernels.gemm.launch import transposed
from tuner_kernels.gemm.reference import ACTIVATIONS, reference
from tuner_kernels.gemm.template import gemm
from tuner_kernels.template import Shape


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
    if a.dim() != b.dim() or a.dim() > 3:
        batch = (b.shape[:-2].numel(),) if b.dim() > 2 else ()
        m = a.shape[-2] if batch else a.shape[:-1].numel()
        out = _run(a.reshape(*batch, m, a.shape[-1]), b.reshape(*batch, *b.shape[-2:]), bias, act, config)
        return out.view(*a.shape[:-1], b.shape[-1])
    (*outer, m, k), n = a.shape, b.shape[-1]
    if 0 in (*outer, m, n, k):
        return reference(a, b, bias, act)
    shape: Shape = {"m": m, "n": n, "k": k, "b": outer[0] if outer else 1}
    shape |= {"layout": "nt"[transposed(a)] + "nt"[transposed(b)], "bias": int(bias is not None), "act": act}
    return dispatch.run(gemm, shape | {"dtype": NAMES[a.dtype]}, config, a, b, bias, act)


def _fake(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


dispatch.define("gemm", _run, _fake)
