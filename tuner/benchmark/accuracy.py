"""Checks a kernel's output against the template's reference, computed in float64.

An element's error is measured against its own size plus its row's, so that small rows, such as the late rows of causal
attention, are held as tightly as large ones. It may be a few times the error that torch makes in the same dtype.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner.benchmark.compile_worker import as_tuple
from tuner.benchmark.stray_writes import GuardedInputs, is_plain, same_bits
from tuner.errors import BadInput
from tuner.template_checks import checked, template_errors
from tuner_kernels.template import Shape, Template

_TORCH_ERROR_FACTOR = 4.0
# In fp32, the order of a long sum alone moves a result by this much.
_FP32_FLOOR = 1e-4
_MIN_ROW_LENGTH = 16
_OUTLIER_RATIO = 50
# Past either, only a sample of the rows is checked.
_HUGE_FLOPS = 2e12
_HUGE_ELEMENTS = 2**28
_PART_ELEMENTS = 2**25


Limits = tuple[float, float]  # on the worst scaled error, and on the RMS scaled error


class AccuracyCheck:
    """Holds one shape's random inputs and the reference's outputs for them, and compares a launch's result."""

    def __init__(self, template: Template, shape: Shape, device: torch.device, seed: int, float64: bool) -> None:
        torch.manual_seed(seed)
        make = checked(template, "inputs")
        # An output buffer from `torch.empty` could otherwise still hold an earlier launch's answer.
        with template_errors(template, "inputs"), nan_filled_allocations():
            self.guarded_inputs = GuardedInputs(template, lambda: as_tuple(make(dict(shape), device)), device)
        self.inputs = self.guarded_inputs.values

        inputs, self._select_rows = self.inputs, None
        if template.sample and is_huge(template, shape, self.inputs):
            sampled, self._select_rows = template.sample(*self.inputs)
            inputs = tuple(sampled)
        precise = torch.float64 if float64 else torch.float32
        with template_errors(template, "reference"), torch.no_grad(), _true_fp32():
            exact = as_tuple(template.reference(*_copies(inputs, precise)))
            if not exact or not all(isinstance(x, Tensor) for x in exact):
                raise TypeError("it must return a tensor or a tuple of tensors")
            _refuse_empty_check(template, inputs, exact)
            native = _reference_in_own_dtype(template.reference, inputs) or [None] * len(exact)
            # An output narrower than every input and the reference would be faster, and get a looser limit.
            floats = [x for x in tensors_in((inputs, native)) if x.is_floating_point()]
            self._min_itemsize = (
                0 if template.tolerance is not None else min((x.element_size() for x in floats), default=0)
            )
            self._expected = [
                ExpectedOutput(x.to(precise) if x.is_floating_point() else x, in_own_dtype, template.tolerance)
                for x, in_own_dtype in zip(exact, native, strict=True)
            ]
        self._last_correct: dict[int, Tensor] = {}  # a copy of each output, by its position

    def mismatch(self, result: Any) -> str | None:
        """Describe what is wrong with a launch's result, or return None if it is correct."""
        for x in tensors_in(result):
            if x.is_floating_point() and x.element_size() < self._min_itemsize:
                return (
                    f"an output is {x.dtype}, narrower than the inputs and the reference: cast there too if it is meant"
                )
        outputs = as_tuple(self._select_rows(result) if self._select_rows else result)
        if len(outputs) != len(self._expected):
            return f"launch returned {len(outputs)} values, and the reference returns {len(self._expected)}"
        for index, (expected, output) in enumerate(zip(self._expected, outputs, strict=True)):
            # Many configs give the same bits. Comparing those reads the output once, and not a dozen times in float64.
            plain = isinstance(output, Tensor) and is_plain(output)
            if plain and index in self._last_correct and same_bits(output, self._last_correct[index]):
                continue
            self._last_correct.pop(index, None)
            if mismatch := expected.mismatch(output):
                return f"output {index}: {mismatch}" if len(outputs) > 1 else mismatch
            if plain:
                self._last_correct[index] = output.detach().clone()
        if self._select_rows and any(x.isnan().any() for x in as_tuple(result)):
            return "rows outside the checked sample are unwritten or NaN"
        return None

    def mismatch_of_repeat(self, result: Any, passed: Any) -> str | None:
        """Like `mismatch`, but accept a result at once if it has the same bits as `passed`, a correct result."""
        now, before = tensors_in(result), tensors_in(passed)
        if len(now) == len(before) and all(map(same_bits, now, before)):
            return None
        if (mismatch := self.mismatch(result)) or not self._select_rows:
            return mismatch
        # The reference covers only some rows. In the others, two correct results differ by at most both their errors.
        for x, earlier in zip(now, before, strict=True):
            limit = 2 * max(each.worst_allowed(x.dtype) for each in self._expected) if x.is_floating_point() else None
            for index, (part, wanted) in enumerate(zip(_parts(x), _parts(earlier), strict=True)):
                if mismatch := ExpectedOutput(wanted if limit is None else wanted.float(), None, limit).mismatch(part):
                    return f"against an earlier launch, from row {index * _rows_per_part(x)} on, {mismatch}"
        return None


class ExpectedOutput:
    """One output tensor of the reference, with the error that a kernel may have against it."""

    def __init__(self, exact: Tensor, native: Tensor | None, tolerance: float | Limits | None = None) -> None:
        """`exact` is the high-precision result. `native` is torch's in the inputs' own dtype, if it can compute one."""
        if tolerance is not None and not exact.is_floating_point():
            exact = exact.float()
        self._exact = exact
        self._native = None if exact.is_floating_point() else native
        self._without_outliers: tuple[Tensor, ExpectedOutput] | None = None
        self._tolerance = tolerance
        self._torch_errors = 0.0, 0.0
        if exact.is_floating_point() and exact.numel():
            self._finite = exact.isfinite()
            self._scale = _scale(exact.where(self._finite, 0))
            if native is not None:
                # An overflow in torch's own result must not loosen the limit.
                errors = self._errors(native).nan_to_num_(0, 0)
                self._torch_errors = errors.max().item(), _rms(errors).item()
            # A mask value such as -1e9 would set the scale and hide all else, so the rest is judged again without it.
            if (outliers := _outliers(exact.where(self._finite, 0))) is not None:
                native_rest = None if native is None else native.to(exact.dtype).where(~outliers, 0)
                self._without_outliers = outliers, ExpectedOutput(exact.where(~outliers, 0), native_rest, tolerance)

    def mismatch(self, actual: object) -> str | None:
        """Describe what is wrong with `actual`, or return None if it is correct."""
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
            return self._describe(actual, differs, "differ from the reference")
        if not actual.is_floating_point() and self._tolerance is None:
            return f"the output is {actual.dtype}, and the reference is floating-point"

        value = actual.to(exact.dtype)
        not_finite = torch.where(self._finite, ~value.isfinite(), (value != exact) & ~(value.isnan() & exact.isnan()))
        if found := self._describe(
            actual, not_finite, "are unwritten, or not finite where the reference is, or the reverse"
        ):
            return found
        errors = self._errors(value)
        worst, typical = self._limits(actual.dtype)
        if found := self._describe(
            actual, errors > worst, f"are off by more than the allowed {worst:.2g} of their scale"
        ):
            return found
        if (rms := _rms(errors).item()) > typical:
            return f"the typical error is {rms:.2g} of the output's scale, and {typical:.2g} is allowed"
        if self._without_outliers:
            outliers, rest = self._without_outliers
            return rest.mismatch(value.where(~outliers, 0).to(actual.dtype))
        return None

    def worst_allowed(self, dtype: torch.dtype) -> float:
        """Return the largest scaled error that an element of this dtype may have."""
        return self._limits(dtype)[0]

    def _limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return the limits on the worst scaled error and on the RMS scaled error."""
        if self._tolerance is not None:
            return self._tolerance if isinstance(self._tolerance, tuple) else (self._tolerance, self._tolerance)
        floor = rounding_error(dtype)
        worst, typical = self._torch_errors
        # With few elements the RMS error is close to the worst, and torch's own may be small by luck.
        rms_floor = floor if self._exact.numel() < _MIN_ROW_LENGTH else floor / 4
        return max(_TORCH_ERROR_FACTOR * worst, floor), max(_TORCH_ERROR_FACTOR * typical, rms_floor)

    def _errors(self, value: Tensor) -> Tensor:
        return (value.to(self._exact.dtype) - self._exact).abs_().div_(self._scale).masked_fill_(~self._finite, 0)

    def _describe(self, actual: Tensor, bad: Tensor, what: str) -> str | None:
        if not bad.any():
            return None
        first = int(bad.flatten().to(torch.uint8).argmax())
        index: list[int] = []
        for size in reversed(bad.shape):
            first, at = divmod(first, size)
            index.insert(0, at)
        got, wanted = actual[tuple(index)].item(), self._exact[tuple(index)].item()
        return f"{int(bad.sum())} of {bad.numel()} values {what}; the first, at {index}, is {got:.6g} for {wanted:.6g}"


@contextlib.contextmanager
def nan_filled_allocations() -> Iterator[None]:
    """Make `torch.empty` fill with NaN, so that an element which a kernel skips cannot hold an earlier answer."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def rounding_error(dtype: torch.dtype) -> float:
    """Return the scaled error that rounding and the order of sums may cause in a correct result of this dtype."""
    eps = torch.finfo(dtype).eps
    return _FP32_FLOOR * eps / torch.finfo(torch.float32).eps if dtype.itemsize >= 4 else 2 * eps


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in a nested structure."""
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def is_huge(template: Template, shape: Shape, inputs: Any) -> bool:
    """Return whether the whole float64 reference would take too long or too much memory."""
    flops = template.flops(shape) if template.flops else 0
    moved = template.bytes(shape) / 2 if template.bytes else 0
    return flops > _HUGE_FLOPS or max(moved, sum(x.numel() for x in tensors_in(inputs))) > _HUGE_ELEMENTS


def _refuse_empty_check(template: Template, inputs: tuple[Any, ...], exact: tuple[Tensor, ...]) -> None:
    """Raise if a kernel that computes nothing could match this reference."""
    if any(x.numel() and x.isnan().all() for x in exact):
        raise ValueError(
            "an output is all NaN on these inputs, so an unwritten output would match it; `torch.empty` gives NaN here"
        )
    if not any(x.float().isfinite().any() if x.itemsize == 1 else x.isfinite().any() for x in exact):
        raise ValueError("it returns no finite value on these inputs, so it checks nothing")
    if (given := tensors_in(inputs)) and all(map(_is_zero, (*exact, *given))):
        raise ValueError("its inputs and outputs are all zero, so it checks nothing; make the inputs random")
    if template.tolerance is not None and not template.tolerance < 1:
        raise BadInput(
            f"template {template.name} has a tolerance of {template.tolerance}, which an output of zeros would meet: "
            "make it less than 1"
        )


def _is_zero(x: Tensor) -> bool:
    return x.layout == torch.strided and same_bits(x, torch.zeros_like(x))


def _parts(x: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor into groups of rows, so that comparing it takes little memory."""
    return (x.flatten(0, -2) if x.dim() > 1 else x.reshape(-1)).split(_rows_per_part(x))


def _rows_per_part(x: Tensor) -> int:
    return max(_PART_ELEMENTS // max(x.shape[-1] if x.dim() > 1 else 1, 1), 1)


def _copies(inputs: tuple[Any, ...], precise: torch.dtype | None) -> tuple[Any, ...]:
    def copy(x: Tensor) -> Tensor:
        return x.to(precise if precise and x.is_floating_point() else x.dtype, copy=True)

    return tuple(pytree.tree_map_only(Tensor, copy, inputs))


def _reference_in_own_dtype(reference: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    try:
        return as_tuple(reference(*_copies(inputs, None)))
    except (RuntimeError, TypeError):
        # Torch has few operations for dtypes such as fp8. The output's own precision then sets the limit.
        return None


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _rms(x: Tensor, dim: int | None = None) -> Tensor:
    return x.square().mean(dim, keepdim=dim is not None).sqrt()


def _outliers(exact: Tensor) -> Tensor | None:
    """Return a mask of the largest values, if they are far larger than all the others."""
    size = exact.abs()
    top = size > size.max() / 2
    return top if 0 < size.where(~top, 0).max() < size.max() / _OUTLIER_RATIO else None


def _scale(exact: Tensor) -> Tensor:
    """Return what each element's error is divided by: its own size plus its row's RMS."""
    overall = _rms(exact).clamp_min(torch.finfo(torch.float32).tiny)
    if exact.dim() < 2 or exact.shape[-1] < _MIN_ROW_LENGTH:
        return exact.abs() + overall
    return exact.abs() + torch.maximum(_rms(exact, -1), overall / 20)
