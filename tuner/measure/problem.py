"""One shape's random inputs, and what a kernel must make of them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tuner.errors import BadInput, describe_error
from tuner.measure.check import Expected
from tuner.measure.compiler import as_tuple
from tuner_kernels import Template
from tuner_kernels.template import Shape

# Past either, a whole float64 reference takes too long or too much memory.
_HUGE_FLOPS = 2e12
_HUGE_ELEMENTS = 2**28


class Problem:
    def __init__(self, template: Template, shape: Shape, device: torch.device, seed: int, float64: bool) -> None:
        torch.manual_seed(seed)
        with _blamed(template, "inputs"):
            self.inputs = as_tuple(template.inputs(dict(shape), device))
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors_in(self.inputs)}
        self._saved = [(storage, storage.clone()) for storage in storages.values()]

        inputs, self._pick = self.inputs, None
        if template.sample and is_huge(template, shape, self.inputs):
            sampled, self._pick = template.sample(*self.inputs)
            inputs = tuple(sampled)
        wide = torch.float64 if float64 else torch.float32
        with _blamed(template, "reference"), torch.no_grad(), _true_fp32():
            exact = as_tuple(template.reference(*_copies(inputs, wide)))
            if not exact or not all(isinstance(x, torch.Tensor) for x in exact):
                raise TypeError("it must return a tensor or a tuple of tensors")
            native = _native(template.reference, inputs) or [None] * len(exact)
            # A kernel must not buy speed, and a looser limit, with a dtype that nothing else here has.
            floats = [x for x in tensors_in((inputs, native)) if x.is_floating_point()]
            self._narrowest = (
                0 if template.tolerance is not None else min((x.element_size() for x in floats), default=0)
            )
            self._expected = [
                Expected(x.to(wide) if x.is_floating_point() else x, rough, template.tolerance)
                for x, rough in zip(exact, native, strict=True)
            ]

    def restore(self) -> None:
        for storage, saved in self._saved:
            storage.copy_(saved)

    def restorer(self) -> Callable[[], object]:
        """Restores just the inputs that have been changed by now."""
        changed = [pair for pair in self._saved if not torch.equal(*map(_as_bytes, pair))]
        return lambda: [storage.copy_(saved) for storage, saved in changed]

    def fault(self, result: Any) -> str | None:
        """What is wrong with a launch's result, if anything."""
        for x in tensors_in(result):
            if x.is_floating_point() and x.element_size() < self._narrowest:
                return (
                    f"an output is {x.dtype}, narrower than the inputs and the reference: cast there too if it is meant"
                )
        outputs = as_tuple(self._pick(result) if self._pick else result)
        if len(outputs) != len(self._expected):
            return f"launch returned {len(outputs)} values, and the reference returns {len(self._expected)}"
        for index, (expected, output) in enumerate(zip(self._expected, outputs, strict=True)):
            if fault := expected.fault(output):
                return f"output {index}: {fault}" if len(outputs) > 1 else fault
        if self._pick and any(x.isnan().any() for x in as_tuple(result)):
            return "rows outside the checked sample are unwritten or NaN"
        return None


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """In the block `torch.empty` gives NaN, so an element that a kernel skips cannot hold an earlier right answer."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def is_huge(template: Template, shape: Shape, inputs: Any) -> bool:
    flops = template.flops(shape) if template.flops else 0
    moved = template.bytes(shape) / 2 if template.bytes else 0
    return flops > _HUGE_FLOPS or max(moved, sum(x.numel() for x in tensors_in(inputs))) > _HUGE_ELEMENTS


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copies(inputs: tuple[Any, ...], wide: torch.dtype | None) -> tuple[Any, ...]:
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.to(wide if wide and x.is_floating_point() else x.dtype, copy=True)

    return tuple(pytree.tree_map_only(torch.Tensor, copy, inputs))


def _native(reference: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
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


@contextlib.contextmanager
def _blamed(template: Template, field: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise BadInput(f"the shape's {field} cannot fit the device: use a smaller shape, or free its memory") from error
    except Exception as error:
        raise BadInput(f"`{field}` of template {template.name} failed ({describe_error(error)}): mend it") from error
