"""Replaces the `forward` of transformers' experts modules, which hold every expert's weights in 3D tensors."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from tuner_kernels.acceleration import fp8
from tuner_kernels.acceleration.decisions import autocast_copies, can_take, may_win, use_ours
from tuner_kernels.acceleration.layers import Override
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.moe.launch import GATES
from tuner_kernels.moe.op import fused_moe, grouped_gemm
from tuner_kernels.moe.templates import MAX_EXPERTS, MAX_TOP_K

# transformers' `use_experts_implementation` sets these, and they say all that such a module computes.
_FLAGS = ("has_gate", "has_bias", "is_transposed")


class ExpertsForward(Override):
    """Runs experts as one `fused_moe` if they are plain gated MLPs, and otherwise as two grouped GEMMs."""

    def __init__(self, module: Any, force: bool) -> None:
        super().__init__(module)
        self.force, self.up = force, "gate_up_proj" if module.has_gate else "up_proj"
        self.act = (
            _gated_activation(module) if module.has_gate and not (module.has_bias or module.is_transposed) else None
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module()
        may_be_faster = self.force or may_win("moe" if self.act else "grouped-gemm")
        if may_be_faster and len(args) == 3 and not kwargs and (out := self._ours(module, *args)) is not None:
            return out
        return type(module).forward(module, *args, **kwargs)

    def _ours(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        up, down = getattr(module, self.up), module.down_proj
        if x.dim() != 2 or ids.dim() != 2 or ids.shape[1] > MAX_TOP_K or down.shape[0] > MAX_EXPERTS:
            return None
        if not can_take(x, up, down, ids, weights, any_dtype=True):
            return None
        keys, scales = {}, {}
        if fp8.has_block_scales(module, x, (self.up, f"{self.up}_scale_inv"), ("down_proj", "down_proj_scale_inv")):
            keys = fp8.KEYS
            scales = {
                "scale_gate_up": getattr(module, f"{self.up}_scale_inv"),
                "scale_down": module.down_proj_scale_inv,
            }
        elif not can_take(x, up, down) or (autocast_copies(down) and not self.force):
            return None
        if not self.act:
            return None if scales else self._as_grouped_gemms(module, x, ids, weights, up, down)
        experts, h, i = down.shape
        sizes = {"tokens": x.shape[0], "h": h, "i": i, "experts": experts, "top_k": ids.shape[1]}
        if use_ours("moe", x, sizes, keys | {"act": self.act}, self.force):
            return fused_moe(x, up, down, weights, ids, act=self.act, **scales).to(x.dtype)
        return None

    def _as_grouped_gemms(
        self, module: Any, x: Tensor, ids: Tensor, weights: Tensor, *matrices: Tensor
    ) -> Tensor | None:
        """Run the two products on sorted tokens, with the module's own biases and activation between them."""
        up, down = (each if module.is_transposed else each.mT for each in matrices)
        experts, keys = down.shape[0], {"layout": "nn" if module.is_transposed else "nt"}
        for b in (up, down):
            sizes = {"m": ids.numel(), "n": b.shape[2], "k": b.shape[1], "experts": experts}
            if not use_ours("grouped-gemm", x, sizes, keys, self.force):
                return None
        # Another rank's slots have the id `experts`, so they sort last, where no row is written.
        in_order, order = ids.flatten().sort()
        offsets = torch.searchsorted(in_order, torch.arange(experts, device=x.device), right=True)

        def product(a: Tensor, b: Tensor, name: str) -> Tensor:
            y = grouped_gemm(a, b, offsets)
            return y + getattr(module, f"{name}_bias")[in_order.clamp_max(experts - 1)] if module.has_bias else y

        activation = module._apply_gate if module.has_gate else module.act_fn
        y = product(activation(product(x[order // ids.shape[1]], up, self.up)), down, "down_proj")
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, ids.shape)
        return (y * weights[..., None]).where(ids[..., None] < experts, 0).sum(1).to(x.dtype)


def is_experts(module: nn.Module) -> bool:
    """Return whether a module is one that `ExpertsForward` can run."""
    flagged = all(name in module.__dict__ for name in _FLAGS) and "forward" not in module.__dict__
    down = module._parameters.get("down_proj")
    return flagged and down is not None and down.dim() == 3 and not getattr(module, "has_post_expert_norm", False)


def _gated_activation(module: Any) -> str | None:
    """Return the activation of `fused_moe` that a module's gate computes, or None.

    Models clamp, cap and interleave their gates under many names, so this tries the gate on small and large values.
    """
    sizes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
    gate = torch.cat([sizes, -sizes])
    with contextlib.suppress(RuntimeError, TypeError), torch.no_grad():
        actual = module._apply_gate(torch.cat([gate, gate.flip(0)])[None])
        for act, name in GATES.items():
            if torch.allclose(actual, ACTIVATIONS[name](gate) * gate.flip(0), rtol=1e-5, atol=1e-3):
                return act
    return None
