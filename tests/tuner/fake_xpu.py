"""A stand-in for torch.xpu and the profiler: a card with a queue and a clock, whose work is scripted."""

import contextlib
import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tuner.devices import timing, xpu
from tuner_kernels import vendors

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
}


class Card:
    def __init__(self, **properties):
        self.properties = PROPERTIES | properties
        self.clock_us, self.finished_us, self.wipes = 0.0, 0.0, 0
        self.profiler = True
        self.bad_samples = 0  # how many of the next readings are not positive
        self.lost = False
        self.spans, self.open_span = [], None

    def work(self, us):
        self.clock_us += us
        if self.open_span is not None:
            self.open_span.append(SimpleNamespace(duration=self.reading(us)))

    def reading(self, us):
        self.bad_samples -= 1
        return -us if self.bad_samples >= 0 else us

    def functions(card):
        """What replaces torch.xpu's own, by name."""

        def is_available():
            return True

        def device_count():
            return 2

        def get_device_properties(device=None):
            return SimpleNamespace(**card.properties)

        def synchronize(device=None):
            if card.lost:
                raise RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")
            card.finished_us = card.clock_us

        class Event:
            def __init__(self, enable_timing=False):
                assert enable_timing

            def record(self, stream=None):
                self.at_us = card.clock_us

            def query(self):
                return self.at_us <= card.finished_us

            def elapsed_time(self, end_event):
                assert end_event.query()
                return card.reading(end_event.at_us - self.at_us) / 1e3

        return {each.__name__: each for each in (is_available, device_count, get_device_properties, synchronize, Event)}

    def install(self, patch):
        for name, function in self.functions().items():
            patch.setattr(torch.xpu, name, function)
        target = GPUTarget("xpu", {"arch": self.properties.get("arch")}, 32)
        patch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: target))
        patch.setattr(xpu.Xpu, "torch_device", "cpu")
        patch.setattr(xpu, "hardware_of", vendors.hardware_of.__wrapped__)
        patch.setattr(xpu, "_WARM_S", 0.001)
        patch.setattr(xpu, "profile", self.profile)
        patch.setattr(xpu, "record_function", self.record_function)
        patch.setattr(timing, "_WIPE_BYTES", 1024)
        patch.setattr(timing.Stopwatch, "wipe_cache", lambda _: self.wipe())

    def wipe(self):
        self.wipes += 1
        self.work(200.0)

    @contextlib.contextmanager
    def profile(self, *, activities):
        if not self.profiler:
            raise RuntimeError("no profiler")
        self.spans = []
        yield SimpleNamespace(events=lambda: self.spans)

    @contextlib.contextmanager
    def record_function(self, name):
        self.open_span = []
        yield
        launch = SimpleNamespace(kernels=self.open_span, cpu_children=[])
        self.spans.append(SimpleNamespace(name=name, kernels=[], cpu_children=[launch]))
        self.open_span = None


class ScriptedXpu(xpu.Xpu):
    """For a worker process: the real device class on a Card, with kernels in the interpreter."""

    def environment(self):
        return super().environment() | {"TRITON_INTERPRET": "1"}

    def open(self):
        assert os.environ["ZE_AFFINITY_MASK"] == self.label[-1]
        global CARD
        CARD = Card(driver_version=os.environ["SCRIPTED_DRIVER"])
        CARD.install(SimpleNamespace(setattr=setattr))
        return super().open()
