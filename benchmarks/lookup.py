"""Times table lookups and loading, each beside a peer. It needs no GPU.

TRITON_INTERPRET=1 python benchmarks/lookup.py
"""

import dataclasses
import functools
import json
import math
import multiprocessing
import random
import re
import statistics
import tempfile
import time
import timeit
import types
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction

import tuner_kernels
from tuner.backends.triton_hooks import intercepted
from tuner.tables import python_format
from tuner.workloads import shapes
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.kernel import gemm_kernel
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import identity, lookup, pinning, tracing
from tuner_kernels.template import Shape, Template
from tuner_kernels.version import template_version

CALLS, ROUNDS = 2000, 150
NEW_SHAPES, SCANNED_SHAPES = 1000, 20
GEMM, HARDWARE = TEMPLATES["gemm"], hardware_of(torch.device("cpu"))
TUNED = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps"


@dataclasses.dataclass
class Unlaunched(triton.KernelInterface):
    """Stands where the kernel would, so that only what comes before the launch is timed."""

    fn: Any
    arg_names: list[str]

    def run(self, *args: Any, **kwargs: Any) -> None:
        pass


def table_of(template: Template, keys: list[Shape]) -> dict[str, Any]:
    """Return a table as export builds it, with a row for each shape. The rows have 64 configs between them."""
    key = {"kernel": template.name, "device": HARDWARE.name, "timing": "interpreter"}
    versions = {"template": template_version(template, HARDWARE.backend), "triton": triton.__version__, "driver": ""}
    config = template.default_for(keys[0], HARDWARE)
    host = {name: config.pop(name) for name in template.host_knobs}
    rest = {"host": host, "us": 12.34, "gain": 1.234, "near": template.sizes, "sample": {}}
    rows = [
        key | {"shape": shape, "config": config | {"num_stages": 1 + n % 64}} | rest for n, shape in enumerate(keys)
    ]
    return {"format": 1, "setups": [key | versions | shapes.key_rules(template)], "rows": rows}


def use_rows(template: Template, keys: list[Shape], path: Path) -> None:
    lookup.forget()
    path.write_text(json.dumps(table_of(template, keys)))
    tuner_kernels.use_table(path)


def dense_shapes(template: Template, sizes: str, count: int, seed: int) -> list[Shape]:
    """Return random shapes whose named sizes are all from 512 to 8,192, so that most are in range of each other."""
    rng, base = random.Random(seed), shapes.complete(template, template.example or {})
    return [base | {name: round(2 ** rng.uniform(9, 13)) for name in sizes.split(",")} for _ in range(count)]


def load_json(path: Path) -> Any:
    with path.open() as file:
        return json.load(file)


def load_and_index(path: Path) -> None:
    tuner_kernels.use_table(path)
    tracing.config_for(GEMM, shapes.parse(GEMM, "1000x1000x1000"), HARDWARE)


def seconds_and_megabytes(load: Callable[[Path], Any], path: Path) -> tuple[float, float]:
    """Return how long a load takes, and how far it raises the peak resident memory. Call it in a new process."""

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    before, start = megabytes("VmRSS"), time.process_time()
    load(path)
    return time.process_time() - start, megabytes("VmHWM") - before


def loading(count: int, folder: Path) -> None:
    """Compare loading a table, and also indexing it, with `json.load` of the same rows."""
    table, as_json, as_python = (
        table_of(GEMM, dense_shapes(GEMM, "m,n,k", count, 0)),
        folder / "t.json",
        folder / "t.py",
    )
    as_json.write_text(json.dumps(table, indent=1))
    as_python.write_text(python_format.render(table))
    loads = [(load, path) for load in (tuner_kernels.use_table, load_and_index) for path in (as_json, as_python)]
    found = []
    for load, path in [(load_json, as_json), *loads]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(seconds_and_megabytes, load, path).result())
        (seconds, megabytes), peer = found[-1], found[0]
        print(
            f"{count} rows, {load.__name__} of {path.name} ({path.stat().st_size / 1e6:.0f} MB): {seconds:.2f} s and "
            f"{megabytes:.0f} MB, {seconds / peer[0]:.1f} and {megabytes / peer[1]:.2f} times json.load's"
        )


def new_lookups(template: Template, sizes: str, count: int, folder: Path) -> None:
    """Compare an op's whole first lookup of a shape that has no row with a bare linear scan for the nearest point."""
    keys, (first, *wanted) = dense_shapes(template, sizes, count, 0), dense_shapes(template, sizes, NEW_SHAPES + 1, 1)
    use_rows(template, keys, folder / "table.json")
    tracing.config_for(template, first, HARDWARE)
    points = [[math.log2(shape[name]) for name in template.sizes] for shape in keys]

    def scan(shape: Shape) -> float:
        target = [math.log2(shape[name]) for name in template.sizes]
        return min(math.dist(target, point) for point in points)

    def milliseconds(call: Callable[[Shape], Any], shape: Shape) -> float:
        return 1e3 * timeit.timeit(lambda: call(shape), number=1, timer=time.process_time)

    ours = sorted(milliseconds(lambda shape: tracing.config_for(template, shape, HARDWARE), each) for each in wanted)
    theirs = statistics.median(milliseconds(scan, each) for each in wanted[:SCANNED_SHAPES])
    print(
        f"{count} rows of {template.name} over {sizes}, a new lookup: median {statistics.median(ours):.2f} ms, 99th "
        f"percentile {ours[len(ours) * 99 // 100]:.2f} ms; a linear scan {theirs:.2f} ms; {tuner_kernels.stats()}"
    )


def gemm_launch(shape: Shape) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments of a launch of the GEMM kernel, with its config."""
    config, calls = GEMM.default_for(shape, HARDWARE), []
    with intercepted(lambda _, kwargs, run: calls.append((run.args[1:], kwargs))):
        GEMM.launch(config, *GEMM.inputs(shape, torch.device("cpu")))
    full = calls[0][1] | {"grid": (1,), "warmup": False}
    # A user's launch passes its tensors and sizes by position.
    args = tuple(full.pop(name) for name in gemm_kernel.arg_names[: gemm_kernel.arg_names.index("K") + 1])
    return args, full


def fastest_microseconds(rivals: dict[str, Callable[[], Any]]) -> dict[str, float]:
    rounds = [{name: timeit.timeit(call, number=CALLS) for name, call in rivals.items()} for _ in range(ROUNDS)]
    return {name: 1e6 * min(each[name] for each in rounds) / CALLS for name in rivals}


def cached_lookups(folder: Path) -> None:
    """Compare cached lookups with @triton.autotune's dispatch, on the GEMM kernel's arguments."""
    args, full = gemm_launch(shape := shapes.parse(GEMM, "64x64x64"))
    kwargs = {name: value for name, value in full.items() if name not in TUNED}
    configs = [triton.Config(dict.fromkeys(TUNED[:3], size)) for size in (32, 64)]

    bare = Unlaunched(gemm_kernel, gemm_kernel.arg_names)
    theirs = triton.autotune(configs, key=["M", "N", "K"], do_bench=lambda call, quantiles: [1.0])(bare)
    own = tuner_kernels.pinned("own", key={"m": "M", "n": "N", "k": "K", "dtype": "A"}, default=configs[0])(bare)
    rivals = {
        "bare": lambda: bare.run(*args, **full),
        "@triton.autotune": lambda: theirs.run(*args, **kwargs),
        "@pinned": lambda: own.run(*args, **kwargs),
        "an op's lookup": lambda: tracing.config_for(GEMM, shape, HARDWARE),
        "@pinned's lookup": lambda: own.config_for(args, kwargs),
    }
    for count in (10, 10_000):
        use_rows(GEMM, keys := [shape | {"m": shape["m"] + n} for n in range(count)], folder / "table.json")
        for each in keys:
            tracing.config_for(GEMM, each, HARDWARE)
        us = fastest_microseconds(rivals)
        # What the two decorators add to a launch.
        us |= {name: us[name] - us["bare"] for name in ("@triton.autotune", "@pinned")}
        for name in list(rivals)[1:]:
            print(f"{count} rows, {name}: {us[name]:.2f} us, {us[name] / us['@triton.autotune']:.2f} of autotune's")


def add_kernel(x: Any, y: Any, out: Any, n: int, BLOCK: int) -> None:
    """A kernel with few arguments, for which @triton.autotune's dispatch costs least."""


def renamed(function: Any, module: str = "other") -> Any:
    """Return a copy of a function, as if another module had defined it."""
    return types.FunctionType(function.__code__, function.__globals__ | {"__name__": module})


def pinned_programs(folder: Path) -> None:
    """Compare what `pin_all` adds to a launch with what @triton.autotune does.

    The interpreter returns at once from a warm-up, so those launches run every hook and no kernel.
    """
    # Pinning leaves this package's own kernels alone, so the GEMM kernel is given another module.
    gemm = renamed(gemm_kernel.fn, "library")
    x, (gemm_args, gemm_kwargs) = torch.zeros(64), gemm_launch(shapes.parse(GEMM, "64x64x64"))
    # These are the methods as they are before `pin_all` hooks them.
    autotuner_run, jit_run = Autotuner.run, InterpretedFunction.run
    for function, args, full, key, knobs in (
        (gemm, gemm_args, gemm_kwargs, ["M", "N", "K"], TUNED[:3]),
        (add_kernel, (x, x, x, 64), {"BLOCK": 32, "grid": (1,)}, ["n"], ("BLOCK",)),
    ):
        full |= {"warmup": True, "num_warps": 4, "num_stages": 3}
        kwargs = {name: value for name, value in full.items() if name not in (*TUNED, *knobs)}
        configs = [triton.Config(dict.fromkeys(knobs, size)) for size in (32, 64)]
        tune = triton.autotune(configs, key, do_bench=lambda call, quantiles: [1.0])
        theirs, ours, other = tune(triton.jit(function)), tune(triton.jit(function)), triton.jit(function)
        theirs.run, theirs.fn.run = types.MethodType(autotuner_run, theirs), types.MethodType(jit_run, theirs.fn)
        other.fn = lambda: None

        named = {"kernel": identity.kernel_name(ours), "device": HARDWARE.name}
        versions = {"template": identity.kernel_version(ours), "triton": triton.__version__, "driver": ""}
        row = {"shape": identity.launch_shape(ours, args, kwargs), "config": identity.knobs_of(configs[0]), "host": {}}
        table = {"format": 1, "setups": [named | versions | {"defaults": {}, "same_as": {}}], "rows": [named | row]}
        (folder / "table.json").write_text(json.dumps(table))
        tuner_kernels.pin_all(folder / "table.json", on_miss="error")
        # With on_miss="error", this launch checks that the table's row is used.
        ours.run(*args, **kwargs)
        tuner_kernels.pin_all()
        launches = {"bare": (theirs.fn, full), "@triton.autotune": (theirs, kwargs), "pin_all": (ours, kwargs)}
        launches["pin_all, on a jit function that has no rows"] = (other, full)
        launches["pin_all, on an autotuner that has no rows"] = (tune(triton.jit(renamed(function))), kwargs)
        us = fastest_microseconds(
            {name: functools.partial(kernel.run, *args, **given) for name, (kernel, given) in launches.items()}
        )
        added = {name: us[name] - us["bare"] for name in list(us)[1:]}
        for name, each in added.items():
            share = each / added["@triton.autotune"]
            print(f"{len(ours.arg_names)} arguments, {name}: {each:.2f} us, {share:.2f} of autotune's")
    pinning.unpin()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cached_lookups(Path(scratch))
        pinned_programs(Path(scratch))
        for rows in (10_000, 100_000):
            loading(rows, Path(scratch))
            new_lookups(GEMM, "m,n,k", rows, Path(scratch))
            new_lookups(TEMPLATES["attn"], "b,h,sq,sk", rows, Path(scratch))
