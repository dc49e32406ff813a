"""A stand-in for an Intel GPU under torch. Kernel durations are scripted, and each behaviour names its source.

torch's real profiler records the host side, so spans, scopes and ids are its own. Only the device's records are added.
"kineto" below is libkineto/src/plugin/xpupti/XpuptiActivityHandlers.cpp at 114171df, and "Intel's" files are those of
intel-xpu-backend-for-triton at 6c16499.
"""

import os
from types import SimpleNamespace

import torch
import triton
from torch.autograd import DeviceType, ProfilerActivity
from torch.autograd import profiler as torch_profiler
from triton.backends.compiler import GPUTarget

from tuner.backends import gpu_timer, probe
from tuner.backends.intel import device as xpu
from tuner_kernels import backends

# The fields are those of torch's _XpuDeviceProperties, which a test checks. The id and counts are a Max 1100's.
PROPERTIES = {
    "name": "Scripted Intel GPU",
    "device_id": 0x0BDA,
    "driver_version": "1.6.1",
    "gpu_eu_count": 448,
    "gpu_subslice_count": 56,
    "local_mem_size": 128 * 1024,
    "last_level_cache_size": 1024,
    "max_num_sub_groups": 64,
    "total_memory": 2**34,
    "has_fp64": False,
    "uuid": "",  # which takes no device lock
}
PROBE_US, FLUSH_US = 400.0, 200.0
_LAUNCH = "urEnqueueKernelLaunch"


class Card:
    """An in-order queue that is slower than the host: work ends only when something waits for it."""

    def __init__(self, **properties):
        self.properties = PROPERTIES | properties
        self.clock_us, self.finished_us, self.flushes = 0.0, 0.0, 0
        self.current_device = 0
        self.profiler = True  # False: torch was built without PTI
        self.events = True  # False: `elapsed_time` raises, as it did in torch's aten/src/ATen/xpu/XPUEvent.h
        self.zero_records = 0  # how many of the next kernels read zero, which Intel's driver.py says PTI can do
        self.lost_records = 0  # how many get no record, which Intel's benchmark_testing.py guards against
        # True: kineto since a8fd013b, which gives a user scope one device record from its first kernel to its last.
        self.user_annotations = False
        self.ocloc_works = True
        self.lost = False
        self._launched = []

    def work(self, us):
        """Queues a kernel as Triton's launcher does: inside no torch op (Intel's driver.c, without INJECT_PYTORCH)."""
        self._launched.append((self.clock_us, us))
        self.clock_us += us
        # This marks the place in the host's trace. It becomes the driver call's record.
        with torch._C._profiler._RecordFunctionFast(_LAUNCH):
            pass

    def torch_op(self, us):
        """Queues a kernel from inside a torch op."""
        with torch._C._profiler._RecordFunctionFast("aten::fill_"):
            self.work(us)

    def functions(card):
        """What replaces torch.xpu's own, by name."""

        def is_available():
            return True

        def init():
            pass

        def device_count():
            return 2

        def set_device(device):
            card.current_device = device

        def get_device_properties(device=None):
            return SimpleNamespace(**card.properties)

        def synchronize(device=None):
            if card.lost:
                # As users' logs of Arc cards have it, from the SYCL runtime.
                raise RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")
            card.finished_us = card.clock_us

        class Event:
            """Follows torch's XPUEvent.h: both events must be complete, and the time is in milliseconds."""

            def __init__(self, enable_timing=False):
                assert enable_timing

            def record(self, stream=None):
                self.at_us = card.clock_us

            def query(self):
                return self.at_us <= card.finished_us

            def elapsed_time(self, end_event):
                assert self.query() and end_event.query()
                if not card.events:
                    raise NotImplementedError("elapsed_time is not supported by XPUEvent.")
                return (end_event.at_us - self.at_us) / 1e3

        named = is_available, init, device_count, set_device, get_device_properties, synchronize, Event
        return {each.__name__: each for each in named}

    def install(self, patch):
        for name, function in self.functions().items():
            patch.setattr(torch.xpu, name, function)
        # Intel's driver.py: the target's `arch` is a dict of the device's properties.
        target = GPUTarget("xpu", {"arch": self.properties.get("arch")}, 32)
        patch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: target))
        patch.setattr(xpu, "hardware_of", lambda device: backends.hardware_of.__wrapped__(torch.device("xpu")))
        patch.setattr(xpu, "_WARMUP_S", 0.001)
        patch.setattr(gpu_timer, "_FLUSH_BYTES", 1024)
        patch.setattr(gpu_timer.GpuTimer, "flush_l2", lambda _: self._flush())
        patch.setattr(probe.increment_kernel, "run", self._run_probe)
        self._install_profiler(patch)

    def _flush(self):
        self.flushes += 1
        self.torch_op(FLUSH_US)

    def _run_probe(self, *args, generate_native_code=False, **kwargs):
        if generate_native_code and not self.ocloc_works:
            # Intel's compiler.py, make_zebin, in 3.6.0.
            raise RuntimeError("`ocloc` failed with error code 223\n`ocloc` stderr:")
        self.work(PROBE_US)

    def _install_profiler(self, patch):
        host = {ProfilerActivity.CPU}
        prepare, enable = torch_profiler._prepare_profiler, torch_profiler._enable_profiler
        disable = torch_profiler._disable_profiler

        def start(config, activities):
            self._launched = []
            enable(config, host)

        def stop():
            result = disable()
            events = self._with_device_records(result.events())
            return _Like(result, events=events)

        patch.setattr(
            torch_profiler, "_supported_activities", lambda: host | {ProfilerActivity.XPU} if self.profiler else host
        )
        patch.setattr(torch_profiler, "_prepare_profiler", lambda config, _, **more: prepare(config, host, **more))
        patch.setattr(torch_profiler, "_enable_profiler", start)
        patch.setattr(torch_profiler, "_disable_profiler", stop)

    def _with_device_records(self, recorded):
        events, open_scopes, launched, annotations = [], [], iter(self._launched), {}
        for event in sorted(recorded, key=lambda event: (event.start_ns(), -event.end_ns())):
            open_scopes = [scope for scope in open_scopes if scope.end_ns() >= event.end_ns()]
            if event.name() != _LAUNCH:
                events.append(event)
                open_scopes.append(event)
                continue
            # torch's profiler/collection.cpp keeps user scopes and ops on separate stacks of correlation ids. kineto
            # links a driver call and its kernel to the innermost op only, and numbers them in a series of its own.
            ops = [scope for scope in open_scopes if not scope.is_user_annotation()]
            link = {"linked_correlation_id": ops[-1].correlation_id() if ops else 0, "correlation_id": len(events)}
            events.append(_Like(event, **link))
            start_us, us = next(launched)
            self.zero_records, self.lost_records = self.zero_records - 1, self.lost_records - 1
            start, end = int(start_us * 1e3), int((start_us + us * (self.zero_records < 0)) * 1e3)
            if self.lost_records >= 0:
                continue
            events.append(_Like(event, name="kernel", device_type=DeviceType.XPU, start_ns=start, end_ns=end, **link))
            if self.user_annotations and (users := [scope for scope in open_scopes if scope.is_user_annotation()]):
                annotations.setdefault(users[-1].correlation_id(), [users[-1], start, end])[2] = end
        for id_, (scope, start, end) in annotations.items():
            events.append(
                _Like(scope, device_type=DeviceType.XPU, start_ns=start, end_ns=end, linked_correlation_id=id_)
            )
        return events


class _Like:
    """One of torch's objects, with some of its getters' values replaced."""

    def __init__(self, real, **values):
        self._real, self._values = real, values

    def __getattr__(self, name):
        return (lambda: self._values[name]) if name in self._values else getattr(self._real, name)


class HostXpu(xpu.XpuDevice):
    """The real device class with its tensors in host memory. A Card must be installed."""

    def __init__(self, index, timer=None):
        super().__init__(index, timer)
        self.torch_device = "cpu"


class ScriptedXpu(HostXpu):
    """For a worker process, where it installs the Card. `faults` sets the Card's attributes."""

    def __init__(self, index, timer=None, **faults):
        super().__init__(index, timer)
        self.faults = faults

    def environment(self):
        return super().environment() | {"TRITON_INTERPRET": "1"}

    def open(self):
        global CARD
        CARD = Card(driver_version=os.environ.get("SCRIPTED_DRIVER", "1"))
        vars(CARD).update(self.faults)
        CARD.install(SimpleNamespace(setattr=setattr))
        return super().open()
