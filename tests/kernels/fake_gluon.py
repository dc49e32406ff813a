"""Runs the source of a Gluon kernel on the CPU, with its partitions and asynchronous operations in a random order.

Triton's interpreter has no Hopper operations. These follow Gluon's docstrings and the PTX that it emits: `expect` is
an arrival too, and `wait` passes once the phase of that parity has completed. A partition acts as one thread, since
Triton synchronises its warps before each arrival. Layouts and swizzles are not modelled.
"""

import contextlib
import functools
import math
import threading
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
import triton.language as tl

from tuner_kernels.common.operands import recorder


class Tile(np.ndarray):
    """A Triton tensor or scalar. It is immutable, and its integer division rounds towards zero."""

    type = SimpleNamespace(layout=None)

    def to(self, dtype):
        if isinstance(dtype, torch.dtype):
            return tile(torch.tensor(np.asarray(self)).to(dtype).float().numpy())
        return self.astype(dtype)

    def __mod__(self, other):
        assert np.all(other != 0), "division by zero"
        return np.fmod(self, other)

    def __floordiv__(self, other):
        return np.floor_divide(self - self % other, other)

    __iadd__, __isub__, __imul__, __iand__ = (getattr(np.ndarray, f"__{op}__") for op in ("add", "sub", "mul", "and"))


def tile(value):
    value = np.asarray(value)
    return value.astype({"i": np.int32, "f": np.float32, "b": bool}[value.dtype.kind]).view(Tile)


class Pointer:
    def __init__(self, tensor, offset=0):
        self.tensor, self.offset = tensor, offset

    def __add__(self, offset):
        return Pointer(self.tensor, self.offset + offset)

    def load(self):
        assert 0 <= self.offset < self.tensor.numel(), "a load is out of bounds"
        return tile(self.tensor[int(self.offset)].item())

    def store(self, values, mask):
        offsets = np.asarray(self.offset[mask])
        assert np.all((offsets >= 0) & (offsets < self.tensor.numel())), "a store is out of bounds"
        self.tensor.view(-1)[offsets] = torch.tensor(np.asarray(values[mask]))


class Descriptor:
    """A tensor map. Elements outside its shape read as zero and are not written, and addresses wrap at 2^64."""

    def __init__(self, host):
        self.host, self.dtype, self.block_shape, self.layout = host, host.base.dtype, host.block_shape, host.layout
        self.block_type = SimpleNamespace(nbytes=math.prod(host.block_shape) * host.base.element_size())
        self.memory = torch.empty(0, dtype=self.dtype).set_(host.base.untyped_storage())

    def locate(self, coordinates):
        """Returns which of a block's elements are inside the shape, and where those are in `memory`."""
        axes = np.ix_(*(int(at) + np.arange(size) for at, size in zip(coordinates, self.block_shape, strict=True)))
        inside, offsets, itemsize = True, np.int64(0), self.host.base.element_size()
        for index, size, stride in zip(axes, self.host.shape, self.host.strides, strict=True):
            inside, offsets = inside & (index >= 0) & (index < size), offsets + index * (stride * itemsize)
        offsets = offsets[inside] // itemsize + self.host.base.storage_offset()
        assert np.all((offsets >= 0) & (offsets < len(self.memory))), "a TMA copy is out of bounds"
        return inside, torch.from_numpy(offsets)


class Buffer:
    """One slot of shared memory, or a view of it. It fails on a write and a read that are not ordered."""

    def __init__(self, dtype, data, state=None):
        self.dtype, self.data, self.shape = dtype, data, list(data.shape)
        self.state = state or SimpleNamespace(readers=0, loading=False, unfenced_by=None)

    def reshape(self, shape):
        return Buffer(self.dtype, self.data.reshape(shape), self.state)

    def permute(self, order):
        return Buffer(self.dtype, self.data.transpose(order), self.state)

    def store(self, values):
        self.check_idle()
        self.data[...], self.state.unfenced_by = values, threading.current_thread()

    def check_idle(self):
        assert not (self.state.readers or self.state.loading), "a buffer is overwritten while it is in use"

    def start_read(self):
        assert not self.state.loading, "a buffer is read while it is being loaded"
        assert not self.state.unfenced_by, "a buffer is read asynchronously with no fence after its store"
        self.state.readers += 1


class Barrier:
    def init(self, count):
        self.count, self.pending, self.bytes, self.phases = count, count, 0, 0

    def update(self, arrivals=0, nbytes=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + nbytes
        assert self.pending >= 0, "a barrier has too many arrivals"
        if self.pending == self.bytes == 0:
            self.pending, self.phases = self.count, self.phases + 1


class Partition(threading.Thread):
    """Runs only between `resume` and its next `pause`, so that the seed alone decides the order."""

    def __init__(self, function, args):
        super().__init__(daemon=True)
        self.call, self.finished, self.error = functools.partial(function, *args), False, None
        self.is_ready, self.mmas, self.stores = lambda: True, [], 0
        self.resumed, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self.resumed.acquire()
        try:
            if not self.finished:
                self.call()
        except BaseException as error:
            self.error = error
        self.finished = True
        self.paused.release()

    def resume(self):
        self.resumed.release()
        self.paused.acquire()
        if self.error:
            raise self.error

    def pause(self, is_ready=lambda: True):
        self.is_ready = is_ready
        self.paused.release()
        self.resumed.acquire()
        if self.finished:
            raise SystemExit

    def stop(self):
        self.finished = True
        self.resumed.release()


class Gluon:
    """Launches kernels. `replaced` has functions to run in place of the kernel's own, by name."""

    def __init__(self, rng, replaced=None):
        self.rng, self.namespaces = rng, {}
        language = SimpleNamespace(
            **{name: getattr(np, name) for name in ("int32", "int64", "float32")},
            **{
                name: _tiled(getattr(np, name))
                for name in ("minimum", "maximum", "where", "exp2", "log2", "max", "sum")
            },
            **dict.fromkeys(("SliceLayout", "DotOperandLayout", "NVMMADistributedLayout"), lambda *_: None),
            program_id=lambda axis: tile(self.program),
            num_programs=lambda axis: tile(self.programs),
            cdiv=lambda a, b: (a + b - 1) // b,
            arange=lambda start, end, layout: tile(np.arange(start, end)),
            zeros=lambda shape, dtype, layout: tile(np.zeros(shape, dtype)),
            convert_layout=lambda x, layout: x,
            static_range=range,
            load=Pointer.load,
            store=Pointer.store,
            allocate_shared_memory=self.allocate,
            warp_specialize=self.warp_specialize,
        )
        barriers = {"init": Barrier.init, "wait": self.wait, "expect": self.arrive, "arrive": self.arrive}
        self.names = {
            "gl": language,
            "tl": language,
            "mbarrier": SimpleNamespace(MBarrierLayout=lambda: Barrier, **barriers),
            "tma": SimpleNamespace(store_wait=self.store_wait),
            **{name: getattr(self, name) for name in ("tma_load", "tma_store", "fence_async_shared")},
            **{name: getattr(self, name) for name in ("warpgroup_mma", "warpgroup_mma_wait")},
            **(replaced or {}),
        }

    @contextlib.contextmanager
    def launching(self):
        token = recorder.set(self.launch)
        try:
            yield self
        finally:
            recorder.reset(token)

    def launch(self, kernel, programs, device, loads, /, **arguments):
        def convert(value):
            if isinstance(value, torch.Tensor):
                return Pointer(value)
            return Descriptor(value) if hasattr(value, "block_shape") else None if value is None else tile(value)

        assert kernel.is_gluon()
        values = [arguments[p.name] if p.is_constexpr else convert(arguments[p.name]) for p in kernel.params]
        for program in self.rng.sample(range(programs), programs):
            self.program, self.programs, self.buffers, self.copies = program, programs, [], []
            self.bound(kernel.fn)(*values)

    def bound(self, function):
        """Returns the function with this object's names in place of Triton's, also in all that it calls."""
        if (names := self.namespaces.get(function.__module__)) is None:
            names = self.namespaces[function.__module__] = {}
            for name, value in function.__globals__.items():
                if isinstance(value, tl.constexpr):
                    value = value.value
                elif isinstance(getattr(value, "fn", None), FunctionType):
                    value = self.bound(value.fn)
                names[name] = self.names.get(name, value)
        plain = FunctionType(function.__code__, names)
        return lambda *args: _as_tiles(plain(*args))

    def allocate(self, dtype, shape, layout):
        if layout is Barrier:
            slots = [Barrier() for _ in range(shape[0])]
        else:
            slots = [Buffer(dtype, np.full(shape[1:], np.nan, np.float32)) for _ in range(shape[0])]
            self.buffers += slots
        return SimpleNamespace(shape=shape, index=lambda at: dict(enumerate(slots))[int(at)])

    def warp_specialize(self, functions, worker_num_warps, worker_num_regs):
        partitions = [Partition(*each) for each in functions]
        # Very unequal speeds let one partition run as far ahead as the barriers allow.
        speeds = {each: self.rng.choice([1, 30, 1000]) for each in (*partitions, self.finish_a_copy)}
        try:
            while running := [each for each in partitions if not each.finished]:
                ready = [each for each in running if each.is_ready()] + [self.finish_a_copy] * bool(self.copies)
                assert ready, "deadlock"
                (chosen,) = self.rng.choices(ready, [speeds[each] for each in ready])
                chosen.resume() if isinstance(chosen, Partition) else chosen()
            assert not (self.copies or any(each.mmas for each in partitions)), "a program ends with work in flight"
        finally:
            for each in partitions:
                each.stop()

    def finish_a_copy(self):
        self.copies.pop(self.rng.randrange(len(self.copies)))()

    def wait(self, barrier, parity):
        assert parity in (0, 1)
        threading.current_thread().pause(lambda: barrier.phases % 2 != parity)

    def arrive(self, barrier, nbytes=0):
        barrier.update(1, nbytes)
        threading.current_thread().pause()

    def fence_async_shared(self):
        for buffer in self.buffers:
            if buffer.state.unfenced_by is threading.current_thread():
                buffer.state.unfenced_by = None

    def tma_load(self, descriptor, coordinates, barrier, buffer):
        def finish():
            inside, offsets = descriptor.locate(coordinates)
            buffer.data[...] = 0
            buffer.data[inside], buffer.state.loading = descriptor.memory[offsets].float().numpy(), False
            barrier.update(nbytes=-descriptor.block_type.nbytes)

        buffer.check_idle()
        buffer.state.loading = True
        self.copies.append(finish)

    def tma_store(self, descriptor, coordinates, buffer):
        def finish():
            inside, offsets = descriptor.locate(coordinates)
            descriptor.memory[offsets] = torch.from_numpy(buffer.data[inside]).to(descriptor.dtype)
            buffer.state.readers -= 1
            partition.stores -= 1

        partition = threading.current_thread()
        buffer.start_read()
        partition.stores += 1
        self.copies.append(finish)

    def store_wait(self, pending):
        partition = threading.current_thread()
        partition.pause(lambda: partition.stores <= pending)

    def warpgroup_mma(self, a, b, acc, *, is_async, use_acc=True):
        assert is_async
        buffers = [each for each in (a, b) if isinstance(each, Buffer)]
        for buffer in buffers:
            buffer.start_read()
        # BLAS's threads would be slower on tiles this small.
        product = np.einsum("mk,kn->mn", np.asarray(a.data if isinstance(a, Buffer) else a), b.data)
        mma = SimpleNamespace(buffers=buffers, result=tile(product + acc if use_acc else product), done=False)
        threading.current_thread().mmas.append(mma)
        return mma

    def warpgroup_mma_wait(self, outstanding, deps):
        partition = threading.current_thread()
        partition.pause()
        while len(partition.mmas) > outstanding:
            (mma := partition.mmas.pop(0)).done = True
            for buffer in mma.buffers:
                buffer.state.readers -= 1
        assert all(isinstance(each, Tile) or each.done for each in deps), "an MMA's result is read too early"
        results = tuple(each if isinstance(each, Tile) else each.result for each in deps)
        return results[0] if len(deps) == 1 else results


def _tiled(function):
    return lambda *args: tile(function(*args))


def _as_tiles(value):
    """Triton turns the numbers that a function returns into tensors."""
    if isinstance(value, tuple):
        return tuple(map(_as_tiles, value))
    return tile(value) if isinstance(value, int | float | np.generic) else value
