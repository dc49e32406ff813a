"""A cached lookup against @triton.autotune's dispatch, on the GEMM kernel's arguments. It needs no GPU.

TRITON_INTERPRET=1 python benchmarks/lookup.py
"""

import dataclasses
import json
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch
import triton

import tuner_kernels
from tuner.backends.triton_hooks import intercepted
from tuner.workloads import shapes
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.kernel import gemm_kernel
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup
from tuner_kernels.version import template_version

CALLS, ROUNDS = 20_000, 15
GEMM, HARDWARE = TEMPLATES["gemm"], hardware_of(torch.device("cpu"))
TUNED = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps"


@dataclasses.dataclass
class Unlaunched(triton.KernelInterface):
    """Stands where the kernel would, so that only what comes before the launch is timed."""

    fn: Any
    arg_names: list[str]

    def run(self, *args: Any, **kwargs: Any) -> None:
        pass


def use_rows(count: int, shape: dict[str, Any], config: dict[str, Any], path: Path) -> None:
    key = {"kernel": "gemm", "device": HARDWARE.name}
    versions = {"template": template_version(GEMM, HARDWARE.backend), "triton": triton.__version__, "driver": ""}
    setup = key | versions | shapes.key_rules(GEMM)
    rows = [key | {"shape": shape | {"m": shape["m"] + n}, "config": config, "host": {}, "us": 1} for n in range(count)]
    path.write_text(json.dumps({"format": 1, "setups": [setup], "rows": rows}))
    tuner_kernels.use_table(path)
    for row in rows:
        lookup.config_for(GEMM, row["shape"], HARDWARE)


def main(folder: Path) -> None:
    shape = shapes.parse(GEMM, "64x64x64")
    config, calls = GEMM.default_for(shape, HARDWARE), []
    with intercepted(lambda _, kwargs, run: calls.append((run.args[1:], kwargs))):
        GEMM.launch(config, *GEMM.inputs(shape, torch.device("cpu")))
    full = calls[0][1] | {"grid": (1,), "warmup": False}
    # A user's launch passes its tensors and sizes by position.
    args = tuple(full.pop(name) for name in gemm_kernel.arg_names[: gemm_kernel.arg_names.index("K") + 1])
    kwargs = {name: value for name, value in full.items() if name not in TUNED}
    configs = [triton.Config(dict.fromkeys(TUNED[:3], size)) for size in (32, 64)]

    bare = Unlaunched(gemm_kernel, gemm_kernel.arg_names)
    theirs = triton.autotune(configs, key=["M", "N", "K"], do_bench=lambda call, quantiles: [1.0])(bare)
    own = tuner_kernels.pinned("own", key={"m": "M", "n": "N", "k": "K", "dtype": "A"}, default=configs[0])(bare)
    rivals = {
        "bare": lambda: bare.run(*args, **full),
        "@triton.autotune": lambda: theirs.run(*args, **kwargs),
        "@pinned": lambda: own.run(*args, **kwargs),
        "an op's lookup": lambda: lookup.config_for(GEMM, shape, HARDWARE),
        "@pinned's lookup": lambda: own.config_for(args, kwargs),
    }
    for count in (10, 10_000):
        use_rows(count, shape, config, folder / "table.json")
        rounds = [{name: timeit.timeit(call, number=CALLS) for name, call in rivals.items()} for _ in range(ROUNDS)]
        us = {name: 1e6 * min(each[name] for each in rounds) / CALLS for name in rivals}
        # What the two decorators add to a launch.
        us |= {name: us[name] - us["bare"] for name in ("@triton.autotune", "@pinned")}
        for name in list(rivals)[1:]:
            print(f"{count} rows, {name}: {us[name]:.2f} us, {us[name] / us['@triton.autotune']:.2f} of autotune's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
