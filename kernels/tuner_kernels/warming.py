"""`warm_up`: compiles the kernels that the tables' rows need, before any request does."""

import contextvars
import os
import warnings
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.common.meta import SkipRandomFills
from tuner_kernels.common.operands import recorder
from tuner_kernels.hardware import Hardware
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import direct_launch, key_lengths, launch_options, lookup
from tuner_kernels.runtime.row_index import MAX_FACTOR
from tuner_kernels.template import Config, Shape
from tuner_kernels.version import BuiltinTemplate

# Each compile takes a few hundred MB.
_MAX_DEFAULT_WORKERS = 16


def warm_up(device: torch.device | str | None = None, *, workers: int | None = None) -> int:
    """Compile and load the kernels that the ops need for a device's table rows, and for the lengths near them.

    It allocates no inputs and launches nothing. Returns how many kernels are ready, which is 0 in the interpreter.
    """
    if INTERPRETED:
        return 0
    if (device := device or torch.accelerator.current_accelerator(check_available=True)) is None:
        raise ValueError("there is no GPU to compile for: install torch's build for your GPU")
    if (device := torch.device(device)).index is None and device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
    hardware, errors = hardware_of(device), list[Exception]()

    def load(kernel: Any) -> None:
        with torch.accelerator.device_index(device.index):
            direct_launch.load(kernel)

    # Threads are enough: the compiler's passes and the vendor's tools run without the interpreter's lock.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS) if workers is None else workers)
    with pool, torch.accelerator.device_index(device.index):
        kernels = contextvars.copy_context().run(_compile_all, hardware, pool, errors)
        loads = [pool.submit(load, kernel) for kernel in kernels]
    failed = [error for each in loads if (error := each.exception())]
    if problems := [*errors, *failed]:
        message = f"{len(problems)} kernel(s) could not be compiled or loaded. The first failed with: {problems[0]}"
        warnings.warn(message, stacklevel=2)
    return len(kernels) - len(failed)


def _compile_all(hardware: Hardware, pool: ThreadPoolExecutor, errors: list[Exception]) -> list[Any]:
    """Return the distinct compiled kernels, and add any errors to the list. It changes the context's `recorder`."""
    pending, compiled = {}, {}

    def submit(kernel: Any, programs: int, device: torch.device, loads: str, /, **arguments: Any) -> None:
        result = kernel.run(grid=(programs,), warmup=True, **arguments)
        pending[id(result)] = result

    recorder.set(submit)
    with triton.AsyncCompileMode(pool, ignore_errors=True):
        for template in TEMPLATES.values():
            assert isinstance(template, BuiltinTemplate)
            for config, shape in _distinct_cases(template, hardware):
                with SkipRandomFills():
                    inputs = template.inputs(shape, torch.device("meta"))
                (template.launch_variants or template.launch)(
                    launch_options.to_triton(config, triton.__version__), *inputs
                )
        for each in pending.values():
            try:
                kernel = each.result() if isinstance(each, triton.FutureKernel) else each
                compiled[id(kernel)] = kernel
            except Exception as error:
                errors.append(error)
    return [*compiled.values()]


def _distinct_cases(template: BuiltinTemplate, hardware: Hardware) -> Iterator[tuple[Config, Shape]]:
    """Yield a config and a shape for each binary that the rows and the lengths near them may need."""
    seen: set[Hashable] = set()
    for shape in _shapes_near_rows(template, hardware):
        config = key_lengths.uncached_choice(template, shape, hardware).config
        # Triton compiles anew for an integer that is 1, and for one that is a multiple of 16.
        sizes = ((size == 1, size % 16 == 0) if name in template.length_keys else size for name, size in shape.items())
        if (case := (*config.items(), *sizes, shape.get("sq") == shape.get("sk"))) in seen:
            continue
        try:
            full = template.derive(shape) if template.derive else shape
            full = {name: key.default for name, key in template.keys.items()} | full
            if template.check_shape:
                template.check_shape(full)
        except ValueError:
            # No call has this shape: a paged cache's length is a whole number of pages, for example.
            continue
        seen.add(case)
        yield config, full


def _shapes_near_rows(template: BuiltinTemplate, hardware: Hardware) -> Iterator[Shape]:
    """Yield each row's shape, and those that differ in one length, as far as the row may serve."""
    with lookup.choices_lock:
        rows = [*lookup.index_for(template, hardware).rows()]
    defaults: Shape = {name: key.default for name, key in template.keys.items() if not key.sample}
    seen = set()
    for row in (defaults | each.shape for each in rows):
        if not _can_serve(template, row):
            continue
        for name in template.length_keys:
            for length in (row[name], *_lengths_near(row[name])):
                shape = template.resized(row, name, length) if template.resized else row | {name: length}
                if (values := tuple(shape.values())) not in seen:
                    seen.add(values)
                    yield shape


def _can_serve(template: BuiltinTemplate, row: Shape) -> bool:
    """Return whether a call can have a row's shape. One that was edited may have other keys or values."""
    if row.keys() - (keys := template.keys).keys():
        return False
    typed = all(
        type(value) is keys[name].type or (type(value), keys[name].type) == (int, float) for name, value in row.items()
    )
    chosen = all(row[name] in key.choices for name, key in keys.items() if key.choices)
    return typed and chosen and all(row[name] > 0 for name in template.sizes)


def _lengths_near(length: int) -> Iterator[int]:
    """Yield eight round lengths in each power of two, and the one after each, which may need another tile."""
    size = max(length // MAX_FACTOR, 1)
    while size <= length * MAX_FACTOR:
        yield from (size, size + 1)
        step = max(1 << size.bit_length() >> 4, 1)
        size += step - size % step
