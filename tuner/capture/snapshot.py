"""Saves one launch to its folder, and loads it again in a worker, with the same values, strides and aliasing."""

import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner.benchmark.stray_writes import as_bytes
from tuner.capture import folder as captures
from tuner.capture.folder import Launch, Storage
from tuner.pickling import KernelPickler, register_sources

# Libraries set these as they are imported, and they change what Triton compiles.
_COMPILE_VARIABLES = ("TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION")
_CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class Variant:
    """How the kernel is launched with one config."""

    arguments: dict[str, Any]  # the config's own, and those of any heuristics beneath the autotuner
    grid: tuple[int, ...]
    pre_hook: Callable[[dict[str, Any]], object] | None


@dataclass(frozen=True)
class KernelCall:
    """A jit function with the arguments of one call."""

    kernel: Any
    arguments: dict[str, Any]
    variants: dict[str, Variant]  # by `configs.recorded_key`


class Snapshot(KernelPickler):
    """Pickles a call at once, and keeps its tensors' storages apart until `write`."""

    def __init__(self, call: KernelCall) -> None:
        super().__init__()
        self._indices: dict[tuple[torch.device, int], int] = {}
        self._tensors: list[list[Tensor]] = []  # by storage
        self.uses_dot = False
        self._pickled = self.dumps(call)
        self.storages = [_describe(tensors, call.arguments) for tensors in self._tensors]

    def imports_kernels_of(self, module: str) -> bool:
        # Importing a library in each worker would be slow, and would open the device.
        return module.partition(".")[0] in ("triton", "tuner_kernels")

    def persistent_id(self, value: Any) -> Any:
        self.uses_dot |= isinstance(value, types.CodeType) and "dot" in value.co_names
        if not isinstance(value, Tensor):
            return None
        storage, index = value.untyped_storage(), None
        if storage.nbytes() and storage.data_ptr():
            index = self._indices.setdefault((storage.device, storage.data_ptr()), len(self._tensors))
            if index == len(self._tensors):
                self._tensors.append([])
            self._tensors[index].append(value)
        return index, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()

    def write(self, folder: Path) -> None:
        """Write the call, and the bytes that its storages hold now."""
        environment = {name: os.environ[name] for name in _COMPILE_VARIABLES if name in os.environ}
        context = self.sources, environment, list(map(os.path.abspath, sys.path))
        captures.write_private(folder / captures.CALL_FILE, pickle.dumps((*context, self._pickled)))
        # One buffer serves every copy from the device, since new host memory is slow to touch for the first time.
        host = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        for index, tensors in enumerate(self._tensors):
            for chunk in as_bytes(_largest_storage(tensors)).split(_CHUNK_BYTES):
                content = host[: len(chunk)].copy_(chunk).numpy()
                captures.write_private(captures.storage_file(folder, index), content, "ab")


def load_storages(launch: Launch, device: torch.device) -> list[Tensor]:
    """Return each of a launch's storages as a flat tensor on the device. On the meta device nothing is read."""
    tensors = []
    for index, storage in enumerate(launch.storages):
        dtype = getattr(torch, storage.dtype)
        tensors.append(tensor := torch.empty(storage.nbytes // dtype.itemsize, dtype=dtype, device=device))
        if device.type != "meta":
            file = captures.storage_file(Path(launch.folder), index)
            saved: Any = torch.UntypedStorage.from_file(str(file), shared=False, nbytes=storage.nbytes)
            tensor.view(torch.uint8).copy_(as_bytes(saved))
    return tensors


def load_call(launch: Launch, storages: Sequence[Tensor], device: torch.device) -> KernelCall:
    """Unpickle a launch's call, with its tensors as views of `storages`."""
    sources, environment, path, pickled = pickle.loads(Path(launch.folder, captures.CALL_FILE).read_bytes())
    register_sources(sources)
    os.environ.update(environment)
    # A hook or a class may come from a module beside the user's script.
    sys.path += [each for each in path if each not in sys.path]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Tensor:
            index, dtype, offset, shape, strides = saved
            if index is None:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return torch.empty(0, dtype=dtype, device=device).set_(
                storages[index].untyped_storage(), offset, shape, strides
            )

    return Unpickler(io.BytesIO(pickled)).load()


def _largest_storage(tensors: Sequence[Tensor]) -> torch.UntypedStorage:
    return max((x.untyped_storage() for x in tensors), key=torch.UntypedStorage.nbytes)


def _describe(tensors: Sequence[Tensor], arguments: Mapping[str, Any]) -> Storage:
    def holds_it(value: Any) -> bool:
        # A tensor descriptor, or a tensor with a Triton dtype, keeps its tensor in `base`.
        leaves = (x if isinstance(x, Tensor) else getattr(x, "base", None) for x in pytree.tree_leaves(value))
        return any(leaf is x for leaf in leaves for x in tensors)

    name = next((name for name, value in arguments.items() if holds_it(value)), "of its pre_hook")
    nbytes, dtype = _largest_storage(tensors).nbytes(), tensors[0].dtype
    # Memory that holds several dtypes can be compared only bit for bit.
    if nbytes % dtype.itemsize or any(x.dtype != dtype for x in tensors):
        dtype = torch.uint8
    return Storage(name, str(dtype).removeprefix("torch."), nbytes)
