"""Judges a kernel's output against a higher-precision reference.

An element's error is measured against its own size plus its row's, so that small rows, such as the late rows of causal
attention, are held as tightly as large ones. It may be a few times what torch itself makes in the same dtype.
"""

import torch
from torch import Tensor

_SLACK = 4.0
# In fp32, the order of a long sum alone moves a result by this much.
_FP32_FLOOR = 1e-4
_SHORTEST_ROW = 16
_GAP = 50


class Expected:
    def __init__(self, exact: Tensor, native: Tensor | None, tolerance: float | None = None) -> None:
        """`native` is torch's own result on the inputs as they are, where it can compute one."""
        if tolerance is not None and not exact.is_floating_point():
            exact = exact.float()
        self._exact = exact
        self._native = None if exact.is_floating_point() else native
        self._beneath: tuple[Tensor, Expected] | None = None
        self._tolerance = tolerance
        self._torch_errors = 0.0, 0.0
        if exact.is_floating_point() and exact.numel():
            self._finite = exact.isfinite()
            self._scale = _scale(exact.where(self._finite, 0))
            if native is not None:
                # An overflow in torch's own result is no licence for the kernel.
                errors = self._errors(native).nan_to_num_(0, 0)
                self._torch_errors = errors.max().item(), _rms(errors).item()
            # A mask value such as -1e9 would set the scale and hide all else, so the rest is judged again without it.
            if (towering := _towering(exact.where(self._finite, 0))) is not None:
                rough = None if native is None else native.to(exact.dtype).where(~towering, 0)
                self._beneath = towering, Expected(exact.where(~towering, 0), rough, tolerance)

    def fault(self, actual: object) -> str | None:
        """What is wrong with `actual`, if anything."""
        exact = self._exact
        if not isinstance(actual, Tensor):
            return f"launch returned {type(actual).__name__} where the reference returns a tensor"
        if actual.shape != exact.shape:
            return f"the output's shape is {list(actual.shape)}, and the reference's is {list(exact.shape)}"
        if not exact.numel():
            return None
        if not exact.is_floating_point():
            # Rounding to an integer can fall either way in the two precisions.
            differs = (actual != exact) & (actual != (exact if self._native is None else self._native))
            return self._report(actual, differs, "differ from the reference")
        if not actual.is_floating_point() and self._tolerance is None:
            return f"the output is {actual.dtype}, and the reference is floating-point"

        value = actual.to(exact.dtype)
        odd = torch.where(self._finite, ~value.isfinite(), (value != exact) & ~(value.isnan() & exact.isnan()))
        if found := self._report(actual, odd, "are unwritten, or not finite where the reference is, or the reverse"):
            return found
        errors = self._errors(value)
        worst, typical = self._limits(actual.dtype)
        if found := self._report(
            actual, errors > worst, f"are off by more than the allowed {worst:.2g} of their scale"
        ):
            return found
        if (rms := _rms(errors).item()) > typical:
            return f"the typical error is {rms:.2g} of the output's scale, and {typical:.2g} is allowed"
        if self._beneath:
            towering, rest = self._beneath
            return rest.fault(value.where(~towering, 0).to(actual.dtype))
        return None

    def _limits(self, dtype: torch.dtype) -> tuple[float, float]:
        if self._tolerance is not None:
            return self._tolerance, self._tolerance
        eps = torch.finfo(dtype).eps
        floor = _FP32_FLOOR * eps / torch.finfo(torch.float32).eps if dtype.itemsize >= 4 else 2 * eps
        worst, typical = self._torch_errors
        # With few elements, torch's typical error is luck, and ours is our worst.
        rms_floor = floor if self._exact.numel() < _SHORTEST_ROW else floor / 4
        return max(_SLACK * worst, floor), max(_SLACK * typical, rms_floor)

    def _errors(self, value: Tensor) -> Tensor:
        return (value.to(self._exact.dtype) - self._exact).abs_().div_(self._scale).masked_fill_(~self._finite, 0)

    def _report(self, actual: Tensor, bad: Tensor, what: str) -> str | None:
        if not bad.any():
            return None
        first = int(bad.flatten().to(torch.uint8).argmax())
        index: list[int] = []
        for size in reversed(bad.shape):
            first, at = divmod(first, size)
            index.insert(0, at)
        got, wanted = actual[tuple(index)].item(), self._exact[tuple(index)].item()
        return f"{int(bad.sum())} of {bad.numel()} values {what}; the first, at {index}, is {got:.6g} for {wanted:.6g}"


def _rms(x: Tensor, dim: int | None = None) -> Tensor:
    return x.square().mean(dim, keepdim=dim is not None).sqrt()


def _towering(exact: Tensor) -> Tensor | None:
    """The largest values, if a wide gap parts them from all the others."""
    size = exact.abs()
    top = size > size.max() / 2
    return top if 0 < size.where(~top, 0).max() < size.max() / _GAP else None


def _scale(exact: Tensor) -> Tensor:
    overall = _rms(exact).clamp_min(torch.finfo(torch.float32).tiny)
    if exact.dim() < 2 or exact.shape[-1] < _SHORTEST_ROW:
        return exact.abs() + overall
    return exact.abs() + torch.maximum(_rms(exact, -1), overall / 20)
