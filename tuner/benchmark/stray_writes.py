"""Detects stray writes: beside a tensor's memory, or into a part of an input that the kernel should leave alone."""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._library.custom_ops import OPDEFS
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tuner_kernels.template import Template

# A guard band is as large as its tensor, within these limits, and keeps the alignment of torch's allocators.
_MIN_BAND_BYTES, _MAX_BAND_BYTES, _ALIGNMENT = 2**16, 2**22, 512
# Repeated, each of these bytes is a moderate number in every float format, so that `x += 1` changes it. Tensors get
# different ones, or an unmasked copy from one band to another would go unseen.
_fill_bytes = itertools.cycle(range(0x38, 0x48))
# Temporary tensors are checked and freed after this many allocations, or bytes. That waits for the device.
_RELEASE_COUNT, _RELEASE_BYTES = 256, 2**28
# The default config may write the value that was there before, and another config may round it differently.
# This is how far off a float may then be, by its size in bytes.
_ROUNDING = {1: 2**-2, 2: 2**-6, 4: 2**-10, 8: 2**-10}
# Enough to find the typical size of a large input's values.
_SAMPLE_ELEMENTS = 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RESIZES = (torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default)


class GuardBands:
    """One allocation, with a band of known bytes before it and after it."""

    def __init__(self, like: Tensor) -> None:
        size = like.untyped_storage().nbytes()
        band = min(max(size, _MIN_BAND_BYTES), _MAX_BAND_BYTES) // _ALIGNMENT * _ALIGNMENT
        self._memory = torch.empty(size + 2 * band, dtype=torch.uint8, device=like.device)
        self._fill = next(_fill_bytes)
        self._bands = self._memory.as_strided((2, band), (band + size, 1)).fill_(self._fill)
        # A slice of a storage, unlike a view, leaves the tensor's storage offset and size as they were.
        self.storage = self._memory.untyped_storage()[band : band + size]
        self.label = f"a new {str(like.dtype).removeprefix('torch.')} tensor of shape {list(like.shape)}"

    @property
    def nbytes(self) -> int:
        return len(self._memory)

    @property
    def in_use(self) -> bool:
        """Whether any tensor still uses the allocation."""
        return torch._C._storage_Use_Count(self.storage._cdata) > 1

    def written(self) -> Tensor:
        """Return whether a band was written, as a 0-d tensor. It does not wait for the device."""
        return (self._bands != self._fill).any()

    def overrun(self) -> str | None:
        """Describe any write into the bands, and fill them again."""
        counts = zip((self._bands != self._fill).sum(1).tolist(), ("before the start", "past the end"), strict=True)
        found = " and ".join(f"{count} bytes {where}" for count, where in counts if count)
        self._bands.fill_(self._fill)
        return f"it wrote {found} of {self.label}" if found else None


class GuardedAllocations(TorchDispatchMode):
    """Puts guard bands around each tensor that torch allocates on the device inside the `with` block."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type, self._backend = device.type, torch.get_device_module(device.type)
        self.guards: list[GuardBands] = []
        self._bytes_since_release = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise `torch.compile` would run eagerly in the checked launch, and compiled in the timed ones.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way to skip the handler imports its whole compiler, which takes seconds. See below this class.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        # A result such as a sparse tensor's `values()` shares its memory. A CUDA graph would replay the copy below.
        if not (isinstance(func, torch._ops.OpOverload) and all(map(is_plain, tensors))) or self._capturing():
            return func(*args, **kwargs)
        if func.name() in OPDEFS and tensors and all(x.device.type == self._device_type for x in tensors):
            # The body of a `custom_op` or `triton_op` allocates its own outputs, so it runs inside this mode too.
            key = getattr(torch.DispatchKey, self._device_type.upper())
            with self:
                return func.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        result = _run_resizable(func, args, kwargs)
        # `torch.tensor` passes its new tensor through `lift_fresh`.
        old = () if func is torch.ops.aten.lift_fresh.default else [x.untyped_storage().data_ptr() for x in tensors]
        return pytree.tree_map_only(Tensor, lambda x: self._guarded(x) if self._is_new(x, old) else x, result)

    def _capturing(self) -> bool:
        return getattr(self._backend, "is_current_stream_capturing", lambda: False)()

    def _is_new(self, x: Tensor, old_addresses: Iterable[int]) -> bool:
        if not (_has_memory(x) and x.device.type == self._device_type):
            return False
        storage = x.untyped_storage()
        # Memory that cannot be resized is borrowed, as from numpy. `x` and `storage` are two users of any memory.
        unshared = storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2
        return unshared and storage.data_ptr() not in old_addresses

    def _guarded(self, x: Tensor) -> Tensor:
        """Return a copy of `x` between guard bands, or `x` itself if the device has no room for a copy."""
        self._bytes_since_release += max(x.untyped_storage().nbytes(), _RELEASE_BYTES // _RELEASE_COUNT)
        if self._bytes_since_release > _RELEASE_BYTES:
            self._release_unused()
        try:
            self.guards.append(guard := GuardBands(x))
        except torch.OutOfMemoryError:
            return x
        as_bytes(guard.storage).copy_(as_bytes(x.untyped_storage()))
        return x.new_empty(0).set_(guard.storage, x.storage_offset(), x.shape, x.stride())

    def _release_unused(self) -> None:
        """Free the allocations that no tensor uses any more, unless their bands were written."""
        self._bytes_since_release = 0
        if unused := [guard for guard in self.guards if not guard.in_use]:
            self._backend.synchronize()
            clean = set(unused) - set(_written(unused))
            self.guards = [guard for guard in self.guards if guard not in clean]


# `torch.compile` must not trace the handler, or anything that it calls.
eval_frame.set_code_exec_strategy(
    GuardedAllocations.__torch_dispatch__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)


def _run_resizable(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op. Guarded memory cannot grow, so a tensor that `resize_` or `out=` must grow moves to plain memory."""
    targets = [x for x in (args[:1] if func in _RESIZES else kwargs.values()) if isinstance(x, Tensor)]
    layouts = [(x.storage_offset(), x.shape, x.stride()) for x in targets]
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    for x, layout in zip(targets, layouts, strict=True):
        x.set_(x.untyped_storage().clone(), *layout)
    return func(*args, **kwargs)


@dataclass(eq=False)
class InputBuffer:
    """The whole storage of an input, and a copy of what it held at first. Both are flat tensors of its bits."""

    position: int  # among the inputs
    live: Tensor
    saved: Tensor
    dtype: torch.dtype  # of the input
    in_object: bool  # whether only an object's attributes lead to it
    # A mask of the elements that a config may change, and the RMS of what the default config wrote there.
    writable: Tensor | None = None
    typical: float | None = None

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
        direct = {x.untyped_storage().data_ptr() for x in pytree.tree_leaves(self.values) if _has_memory(x)}
        for position, value in enumerate(self.values):
            for x in filter(_has_memory, _contents(value)):
                if (address := x.untyped_storage().data_ptr()) not in buffers:
                    dtype = x.dtype.to_real()
                    live = torch.empty(0, dtype=_INTEGERS[dtype.itemsize], device=x.device).set_(x.untyped_storage())
                    buffers[address] = InputBuffer(position, live, live.clone(), dtype, address not in direct)
        self.buffers = list(buffers.values())
        positions = {buffer.position for buffer in self.buffers if buffer.in_object}
        self._first_contents = {position: list(_contents(self.values[position])) for position in positions}
        self._guards = [guard for guard in allocations.guards if guard.storage.data_ptr() in buffers]
        for guard in self._guards:
            guard.label = f"input {buffers[guard.storage.data_ptr()].position}"

    def name_inputs(self, names: Sequence[str]) -> None:
        """Make messages use these names in place of the inputs' positions."""
        positions = {buffer.live.data_ptr(): buffer.position for buffer in self.buffers}
        for guard in self._guards:
            guard.label = names[positions[guard.storage.data_ptr()]]

    def restore(self) -> None:
        """Undo whatever a kernel wrote into the inputs."""
        self._forget_stateful_objects()
        for buffer in self.buffers:
            buffer.restore()

    def changed(self) -> list[InputBuffer]:
        """Return the buffers that no longer hold what they did at first."""
        self._forget_stateful_objects()
        return [buffer for buffer in self.buffers if not torch.equal(buffer.live, buffer.saved)]

    def overrun(self) -> str | None:
        """Describe any write beside an input."""
        return first_overrun(self._guards)

    def judged(self, buffers: Iterable[InputBuffer]) -> list[InputBuffer]:
        """Return those of the buffers that the template does not declare as scratch."""
        return [buffer for buffer in buffers if buffer.position not in self._template.scratch]

    def allow_default_writes(self) -> None:
        """Let every config write the elements that the default config changed. Call it right after that has run."""
        for buffer in self.judged(self.changed()):
            buffer.writable = buffer.live != buffer.saved
            start = int(buffer.writable.view(torch.uint8).argmax())
            part = slice(start, start + _SAMPLE_ELEMENTS)
            written = as_numbers(buffer.live[part][buffer.writable[part]], buffer.dtype)
            buffer.typical = written.nan_to_num(0, 0, 0).square().mean().sqrt().item()
        self.knows_writable = True

    def allow_returned(self, result: Any) -> None:
        """Let every config write the parts of the inputs that a launch returns. Use it if the default config fails."""
        for buffer, x in itertools.product(self.buffers, filter(_has_memory, _contents(result))):
            if x.untyped_storage().data_ptr() == buffer.live.data_ptr() and (x := _bits(x)).dtype == buffer.live.dtype:
                if buffer.writable is None:
                    buffer.writable = torch.zeros_like(buffer.live, dtype=torch.bool)
                buffer.writable.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(True)
        self.knows_writable = True

    def stray_write(self, contents: Mapping[InputBuffer, Tensor]) -> str | None:
        """Describe any change outside the writable parts, given what some buffers held after a launch."""
        for buffer in self.judged(contents):
            stray = contents[buffer] != buffer.saved
            if buffer.writable is not None:
                stray.masked_fill_(buffer.writable, False)
            if not stray.any():
                continue
            offsets = stray.nonzero()[:, 0]
            if len(offsets := offsets[~self._only_rounding(buffer, contents[buffer][offsets], buffer.saved[offsets])]):
                return (
                    f"it changed {len(offsets)} values of input {buffer.position} that the default config leaves "
                    f"alone, from offset {int(offsets[0])} on; if that input is a workspace, declare it with "
                    f"Template(scratch=[{buffer.position}])"
                )
        return None

    def _only_rounding(self, buffer: InputBuffer, now: Tensor, before: Tensor) -> Tensor:
        """Return a mask of the changed elements that the default config may have rounded back to their old value."""
        if buffer.typical is None:
            return torch.zeros_like(now, dtype=torch.bool)
        now, before = as_numbers(now, buffer.dtype), as_numbers(before, buffer.dtype)
        share = max(self._template.tolerance or 0, _ROUNDING[buffer.dtype.itemsize] * buffer.dtype.is_floating_point)
        # Quantised values can round either way too.
        step = int(buffer.dtype in (torch.int8, torch.uint8))
        return (now - before).abs() <= (share * (before.abs() + buffer.typical)).clamp_min(step)

    def _forget_stateful_objects(self) -> None:
        """Stop restoring and judging the tensors of an object whose attributes a launch has changed.

        Such an object may fill a tensor on its first launch, and set a flag so that it never does so again.
        """
        for position, first in list(self._first_contents.items()):
            if list(map(id, _contents(self.values[position]))) != list(map(id, first)):
                del self._first_contents[position]
                self.buffers = [each for each in self.buffers if not (each.in_object and each.position == position)]


def first_overrun(guards: Iterable[GuardBands]) -> str | None:
    """Check all the guard bands, and describe the first that was written."""
    found = [guard.overrun() for guard in _written(list(guards))]
    return found[0] if found else None


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are identical. Unlike `torch.equal`, it holds for NaN and works for every dtype."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(_bits(a), _bits(b))


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    """Return a uint8 tensor over a whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _written(guards: list[GuardBands]) -> list[GuardBands]:
    """Return the guards whose bands were written. It waits for the device only once."""
    flags = torch.stack([guard.written() for guard in guards]).tolist() if guards else []
    return list(itertools.compress(guards, flags))


def _bits(x: Tensor) -> Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(_INTEGERS[x.itemsize])


def as_numbers(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values that some bits stand for, in fp32 or fp64. Packed fp4 has no cast, so its bits serve."""
    return (bits if "float4" in str(dtype) else bits.view(dtype)).to(
        torch.float64 if dtype == torch.float64 else torch.float32
    )


def is_plain(x: Tensor) -> bool:
    """Return whether a tensor is an ordinary array of elements in its own storage."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(x):
        return False
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized or x._is_zerotensor())


def _has_memory(x: Any) -> bool:
    return isinstance(x, Tensor) and is_plain(x) and x.numel() > 0


def _contents(value: Any) -> Iterator[Any]:
    """Yield a value, and everything in its containers and in its objects' attributes."""
    waiting, seen = [value], set()
    while waiting:
        yield (value := waiting.pop())
        if id(value) in seen or isinstance(value, Tensor | type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            waiting += value.values() if isinstance(value, dict) else value
        else:
            waiting += getattr(value, "__dict__", {}).values()
            waiting += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
