"""An H100 that only records launches. Triton compiles for it and runs its own launcher, down to the C functions.

It needs a process with TRITON_INTERPRET=0. CPU tensors stand for the GPU's.
"""

import itertools
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as cuda

from tuner.backends import typical_card
from tuner_kernels import backends
from tuner_kernels.runtime import dispatch


class Driver:
    launcher_cls = cuda.CudaLauncher

    def __init__(self):
        self.launches, self.stream, self.loaded = [], 7, itertools.count(1)
        self.utils = SimpleNamespace(
            launch=lambda *args: self.launches.append(args),
            load_binary=lambda *_: (1, next(self.loaded), 32, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 232448},
            build_signature_metadata=tuple,
            fill_tma_descriptor=_tensor_map,
            fill_tma_descriptor_tiled=_tensor_map,
        )

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return self.stream


def _tensor_map(*fields):
    return fields


def install():
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    # Triton 3.6 builds a C launcher for each kernel. Later versions have one, and take these names from its module.
    cuda.compile_module_from_src, cuda.library_dirs = lambda **_: driver.utils, list
    cuda.PyKernelArg = dict
    card = typical_card("cuda:90")
    backends.BACKENDS["cpu"] = SimpleNamespace(describe=lambda index: card)
    dispatch.INTERPRETED = True
    return driver
