"""Detects stray writes: beside a tensor's memory, or into a part of an input that the kernel should leave alone."""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tuner_kernels.template import Template

# A guard band is as large as its tensor, within these limits, and keeps the alignment of torch's allocators.
_MIN_BAND_BYTES, _MAX_BAND_BYTES, _ALIGNMENT = 2**16, 2**22, 512
# Repeated, each of these bytes is a moderate number in every float format, so that `x += 1` changes it. Tensors get
# different ones, or an unmasked copy from one band to another would go unseen.
_fill_bytes = itertools.cycle(range(0x38, 0x48))
# The default config may write the value that was there before, where another config's rounding gives one this far off.
_ROUNDING = 1 / 32


class GuardBands:
    """One allocation, with a band of known bytes before it and after it."""

    def __init__(self, like: Tensor) -> None:
        size = like.untyped_storage().nbytes()
        self._band = min(max(size, _MIN_BAND_BYTES), _MAX_BAND_BYTES) // _ALIGNMENT * _ALIGNMENT
        self._fill = next(_fill_bytes)
        self._memory = torch.full((size + 2 * self._band,), self._fill, dtype=torch.uint8, device=like.device)
        # A slice of a storage, unlike a view, leaves the tensor's storage offset and size as they were.
        self.storage = self._memory.untyped_storage()[self._band : self._band + size]
        self.label = f"a new {str(like.dtype).removeprefix('torch.')} tensor of shape {list(like.shape)}"

    @property
    def nbytes(self) -> int:
        return len(self._memory)

    def overrun(self) -> str | None:
        """Describe any write into the bands, and fill them again."""
        bands = {"before the start": self._memory[: self._band], "past the end": self._memory[-self._band :]}
        found = [(where, int(count)) for where, band in bands.items() if (count := (band != self._fill).sum())]
        if not found:
            return None
        for band in bands.values():
            band.fill_(self._fill)
        return f"it wrote {' and '.join(f'{count} bytes {where}' for where, count in found)} of {self.label}"


class GuardedAllocations(TorchDispatchMode):
    """Moves every tensor that a torch op makes on the device, inside the `with` block, between guard bands."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self.guards: list[GuardBands] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # By default torch wraps the handler in a way that imports its whole compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = {x.untyped_storage().data_ptr() for x in pytree.tree_leaves((args, kwargs)) if _is_plain(x)}

        def guarded(x: Tensor) -> Tensor:
            if not (_is_plain(x) and x.device.type == self._device_type and x.numel()):
                return x
            if x.untyped_storage().data_ptr() in known:
                return x
            self.guards.append(guard := GuardBands(x))
            as_bytes(guard.storage).copy_(as_bytes(x.untyped_storage()))
            return x.new_empty(0).set_(guard.storage, x.storage_offset(), x.shape, x.stride())

        return pytree.tree_map_only(Tensor, guarded, result)


@dataclass(eq=False)
class InputBuffer:
    """The whole storage of an input, seen as a flat tensor, and a copy of what it held at first."""

    position: int  # among the inputs
    live: Tensor
    saved: Tensor
    # What it holds after the default config has run, and a mask of the elements which that changed.
    default_result: Tensor | None = None
    writable: Tensor | None = None

    def restore(self) -> None:
        """Undo any write."""
        self.live.copy_(self.saved)


class GuardedInputs:
    """Makes a template's inputs between guard bands, restores them, and judges what a launch wrote into them."""

    def __init__(self, template: Template, make: Callable[[], tuple[Any, ...]], device: torch.device) -> None:
        with GuardedAllocations(device) as allocations:
            self.values = make()
        self._template = template
        self.knows_writable = False
        buffers: dict[int, InputBuffer] = {}
        for position, value in enumerate(self.values):
            for x in _reachable_tensors(value, set()):
                if (address := x.untyped_storage().data_ptr()) not in buffers:
                    live = x.detach().new_empty(0).set_(x.untyped_storage())
                    buffers[address] = InputBuffer(position, live, live.clone())
        self._buffers = list(buffers.values())
        self._guards = [guard for guard in allocations.guards if guard.storage.data_ptr() in buffers]
        for guard in self._guards:
            guard.label = f"input {buffers[guard.storage.data_ptr()].position}"

    def restore(self) -> None:
        """Undo whatever a kernel wrote into the inputs."""
        for buffer in self._buffers:
            buffer.restore()

    def changed(self) -> list[InputBuffer]:
        """Return the buffers that no longer hold what they did at first."""
        return [buffer for buffer in self._buffers if not same_bits(buffer.live, buffer.saved)]

    def overrun(self) -> str | None:
        """Describe any write beside an input."""
        return first_overrun(self._guards)

    def judged(self, buffers: Iterable[InputBuffer]) -> list[InputBuffer]:
        """Return those of the buffers that the template does not declare as scratch."""
        return [buffer for buffer in buffers if buffer.position not in self._template.scratch]

    def allow_default_writes(self) -> None:
        """Let every config write what has been changed now, which is right after a launch of the default config."""
        for buffer in self.judged(self.changed()):
            buffer.default_result, buffer.writable = buffer.live.clone(), _differs(buffer.live, buffer.saved)
        self.knows_writable = True

    def allow_returned(self, result: Any) -> None:
        """Let every config write the parts of the inputs that a launch returns. It serves when the default fails."""
        for buffer, x in itertools.product(self._buffers, _reachable_tensors(result, set())):
            if (x.untyped_storage().data_ptr(), x.itemsize) == (buffer.live.data_ptr(), buffer.live.itemsize):
                if buffer.writable is None:
                    buffer.writable = torch.zeros_like(buffer.live, dtype=torch.bool)
                buffer.writable.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(True)
        self.knows_writable = True

    def stray_write(self, contents: Mapping[InputBuffer, Tensor]) -> str | None:
        """Describe any change outside the writable parts, given what some buffers held after a launch."""
        for buffer in self.judged(contents):
            now, stray = contents[buffer], _differs(contents[buffer], buffer.saved)
            if buffer.writable is not None:
                stray &= ~buffer.writable
            if buffer.default_result is not None and stray.any():
                expected = buffer.default_result.float()
                typical = expected[buffer.writable].nan_to_num(0, 0, 0).square().mean().sqrt()
                limit = max(self._template.tolerance or 0, _ROUNDING) * (expected.abs() + typical)
                stray &= ~((now.float() - expected).abs() <= limit)
            if count := int(stray.sum()):
                return (
                    f"it changed {count} values of input {buffer.position} that the default config leaves alone, from "
                    f"offset {int(stray.to(torch.uint8).argmax())} on; if that input is a workspace, declare it with "
                    f"Template(scratch=[{buffer.position}])"
                )
        return None


def first_overrun(guards: Iterable[GuardBands]) -> str | None:
    """Check all the guard bands, and describe the first that was written."""
    found = [guard.overrun() for guard in guards]
    return next(filter(None, found), None)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are identical. Unlike `torch.equal`, it holds for NaN and works for every dtype."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(_element_bytes(a), _element_bytes(b))


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    """Return a uint8 tensor over a whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _element_bytes(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(-1, 1).view(torch.uint8)


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return (_element_bytes(a) != _element_bytes(b)).any(1)


def _is_plain(x: object) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and isinstance(x, Tensor) and x.layout == torch.strided


def _reachable_tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors in a nested structure, and in the attributes of the objects in it."""
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            if leaf.layout == torch.strided and leaf.numel():
                yield leaf
        elif id(leaf) not in seen and not isinstance(leaf, type | types.ModuleType | types.FunctionType):
            seen.add(id(leaf))
            yield from _reachable_tensors(list(getattr(leaf, "__dict__", {}).values()), seen)
