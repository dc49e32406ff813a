"""Times the same calls with the profiler and with events, in interleaved rounds, and prints how far they differ.

python benchmarks/timers.py
"""

import functools
import statistics
from collections.abc import Iterator

import torch

from tuner import backends
from tuner.backends import probe, profiler
from tuner.backends.base import Call, Device, DeviceInfo
from tuner.benchmark import timing
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES

# Each is run with its default config, except for the knobs given.
CASES = [
    ("attn", "b=4,h=32,hkv=8,s=4096,d=128,causal=1", {}),
    ("attn", "b=2,h=16,s=2048,d=64", {}),
    ("attn-decode", "b=32,h=32,hkv=8,sk=4096,d=128,page=16", {}),
    ("gemm", "m=4096,n=4096,k=4096,bias=1,act=gelu_tanh", {}),
    ("gemm", "m=8192,n=8192,k=8192", {}),
    ("gemm", "m=2560,n=4096,k=4096", {}),
    ("gemm", "m=4096,n=4096,k=2304", {}),
    ("attn-decode", "b=17,h=32,hkv=8,sk=4096,d=128", {}),
    ("gemm", "m=16,n=4096,k=65536", {"SPLIT_K": 4}),
    ("gemm", "m=16,n=4096,k=4096", {"SPLIT_K": 4}),
    ("gemm", "m=1024,n=1024,k=1024", {}),
]


def calls(device: Device, info: DeviceInfo) -> Iterator[tuple[str, Call]]:
    """Yields each call to time with its label: the built-in kernels, then mixes of Triton kernels and torch ops."""
    for kernel, text, knobs in CASES:
        template = TEMPLATES[kernel]
        shape = shapes.parse(template, text)
        config = template.default_for(shape, info.hardware) | knobs
        inputs = template.inputs(shape, torch.device(device.torch_device))
        yield f"{kernel} {text} {knobs or ''}", functools.partial(template.launch, config, *inputs)
    x = torch.randint(2**20, (2**27,), dtype=torch.int32, device=device.torch_device)
    yield "a Triton kernel on 512 MiB", lambda: probe.launch(x)
    yield "torch.zeros", lambda: torch.zeros_like(x)
    yield "torch.zeros, then the kernel", lambda: probe.launch(torch.zeros_like(x))
    yield "a copy, then the kernel", lambda: probe.launch(x.clone())


def main() -> None:
    device = backends.choose_device("auto", "profiler")
    info = device.open()
    by_events = backends.with_timer(device, "events")
    by_events.open()
    print(f"{info.hardware.name}\n{'profiler':>10} {'events':>10} {'differ':>7} {'records':>8} {'overlap':>8}  call")
    for label, call in calls(device, info):
        call()
        # Interleave the two timers as the re-benchmark interleaves two configs.
        timers = {functools.partial(call): each for each in (device, by_events)}
        rounds = timing.time_interleaved(
            lambda call, count, timers=timers: timers[call].time(call, count, lambda: None),
            list(timers),
            timing.REBENCHMARK,
        )
        profiled, events = map(statistics.median, rounds)
        run = profiler.record_runs(device.label.partition(":")[0], call, 20, device.gpu_timer.flush_l2)[-1]
        overlap = sum(end - start for start, end in run) / 1e3 - profiler.busy_us(run)
        print(
            f"{profiled:>10.1f} {events:>10.1f} {profiled / events - 1:>+7.1%} {len(run):>8} {overlap:>8.1f}  {label}"
        )


if __name__ == "__main__":
    main()
