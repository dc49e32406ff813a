"""Runs the SPIR-V that Intel's Triton makes for PVC on Intel's OpenCL CPU runtime, with builtins.cl linked in."""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np
import torch

from tuner.backends.intel.target import IntelTarget
from tuner.backends.triton_hooks import intercepted

# From the intel-opencl-rt wheel.
LIBRARY = Path(sys.prefix, "lib", "libintelocl.so")
# A process needs this from its start.
ENVIRONMENT = {
    # The wheel's own .icd file names a folder of the machine that built it.
    "OCL_ICD_VENDORS": str(LIBRARY),
    # The same x86 code on every machine.
    "CL_CONFIG_CPU_TARGET_ARCH": "core-avx2",
    # Nearly all the time goes to making that code, and these halve it.
    "CL_CONFIG_LLVM_OPTIONS": "-optimize-regalloc=false -enable-misched=false",
    "TRITON_DISABLE_LINE_INFO": "1",
    "TRITON_INTERPRET": "0",
}

# In the order of `broken_rule` in builtins.cl.
RULES = (
    "the width must be 64 to 2^24 bytes",
    "the width and the base must be multiples of 4 bytes",
    "the height must be 1 to 2^24 rows",
    "the pitch must be from the width to 2^24 bytes",
    "the pitch must be a multiple of 16 bytes",
    "x must be a multiple of 4 bytes",
)
_OPERATIONS = "read", "read_transpose", "read_transform", "write", "prefetch"
_REPORTED = "base % 64", "width", "height", "pitch", "x", "element size"
_SCALARS = {"i1": np.int8, "u1": np.int8, "i32": np.int32, "i64": np.int64, "u64": np.uint64, "fp32": np.float32}
# The last letter of a mangled name is the type that a lane's data comes in.
_DATA_BYTES = {"h": 1, "t": 2, "j": 4, "m": 8}

_GPU_BUILTIN = re.compile(rb"_Z(\d+intel_sub_group_(?:2d_block|\w+_matrix_mad)\w+)")
_OP_EXTENSION, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 16, 17
_KERNEL_ATTRIBUTES, _MAX_WORKGROUP_SIZE = 5892, 5893


class BrokenRule(Exception):
    """A 2D block access whose behaviour on the hardware is undefined."""


class CpuRuntime:
    """It lives in a worker, so that a kernel that crashes fails only its own test."""

    def __init__(self):
        import pyopencl

        self._cl = pyopencl
        self._context = pyopencl.Context(dev_type=pyopencl.device_type.CPU)
        self._queue = pyopencl.CommandQueue(self._context)
        # The CPU device shares this process's memory, so the stand-ins write here by address.
        self._report = np.zeros((len(RULES), 8), np.int64)
        self._programs = {}
        self._target = IntelTarget("pvc")
        self._target.open()

    def call(self, function, *args):
        """Calls `function`, and runs its launches. Returns its result, and the built-ins that those kernels call."""
        self._builtins = set()
        with intercepted(self._launch):
            return function(*args), self._builtins

    def _launch(self, kernel, kwargs, launch):
        compiled = self._target.compile(kernel, launch)
        spirv, metadata = compiled.asm["spv"], compiled.metadata
        names = {f"my{name.decode()}" for name in _GPU_BUILTIN.findall(spirv)}
        self._builtins |= set(map(_operation, names))
        if spirv not in self._programs:
            self._programs[spirv] = self._build(spirv, sorted(names))
        entry = self._cl.Kernel(self._programs[spirv], metadata.name)

        given = dict(zip(kernel.arg_names, launch.args[1:], strict=False)) | kwargs
        arguments = [x for name, kind in compiled.src.signature.items() for x in self._flatten(given.get(name), kind)]
        if entry.num_args > len(arguments):
            arguments.append(self._cl.LocalMemory(max(metadata.shared, 4)))
        for index, argument in enumerate(arguments):
            entry.set_arg(index, argument)
        grid = launch.keywords["grid"]
        x, y, z = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
        lanes = metadata.num_warps * metadata.threads_per_warp
        self._report[:] = 0
        self._cl.enqueue_nd_range_kernel(self._queue, entry, (x * lanes, y, z), (lanes, 1, 1)).wait()

        for rule, (broken, operation, *values) in zip(RULES, self._report, strict=True):
            if broken:
                access = ", ".join(f"{name} = {value}" for name, value in zip(_REPORTED, values, strict=True))
                raise BrokenRule(f"{metadata.name}: {rule}, and a 2D block {_OPERATIONS[operation]} has {access}")

    def _build(self, spirv, names):
        source = f"#define REPORT ((global long *){self._report.ctypes.data}ul)\n"
        source += "\n".join([Path(__file__).with_name("builtins.cl").read_text(), *map(_definition, names)])
        # pyopencl's public wrapper cannot compile SPIR-V without linking it.
        kernel = self._cl._cl._create_program_with_il(self._context, _portable(spirv))
        stand_ins = self._cl._cl._Program(self._context, source)
        kernel.compile(b"")
        stand_ins.compile(b"-cl-std=CL3.0")
        return self._cl._cl._Program.link(self._context, [kernel, stand_ins], b"")

    def _flatten(self, value, kind):
        if isinstance(kind, tuple):
            return [x for pair in zip(value, kind, strict=True) for x in self._flatten(*pair)]
        if isinstance(value, torch.Tensor):
            return [self._cl.SVM(np.ctypeslib.as_array((ctypes.c_ubyte * 1).from_address(value.data_ptr())))]
        return [] if kind == "constexpr" else [_SCALARS[kind](value)]


def _portable(spirv):
    """The same code, with the GPU's built-ins renamed, and without a work-group size hint that the runtime refuses."""
    # The new names have the old lengths, so that nothing moves.
    words = np.frombuffer(_GPU_BUILTIN.sub(rb"my\1", spirv), np.uint32).tolist()
    kept, at = words[:5], 5
    while at < len(words):
        length, opcode = divmod(words[at], 2**16)
        operands = words[at + 1 : at + length]
        if not (
            (opcode == _OP_CAPABILITY and operands[0] == _KERNEL_ATTRIBUTES)
            or (opcode == _OP_EXECUTION_MODE and operands[1] == _MAX_WORKGROUP_SIZE)
            or (opcode == _OP_EXTENSION and b"kernel_attributes" in np.uint32(operands).tobytes())
        ):
            kept += words[at : at + length]
        at += length
    return np.uint32(kept).tobytes()


def _operation(name):
    return "dpas" if "matrix_mad" in name else re.search(r"2d_block_(\D+)_\d", name)[1]


def _definition(name):
    """A built-in's stand-in, in OpenCL C."""
    if _operation(name) == "dpas":
        return f"DPAS_{re.search(r'sub_group_([^_]+)', name)[1]}({name})"
    bits, rows, cols, blocks = map(int, re.search(r"(\d+)b_(\d+)r(\d+)x(\d+)c", name).groups())
    size, operation = bits // 8, _operation(name).upper()
    parameter, data, pack = "", "0", 1
    if operation != "PREFETCH":
        parameter, data, pack = ", private uchar *data", "data", _DATA_BYTES[name[-1]] // size
    return f"""void {name}(global void *base, int width, int height, int pitch, int2 at{parameter}) {{
        block_io({operation}, {size}, {rows}, {cols}, {blocks}, {pack},
                 (ulong)base, width, height, pitch, at.x, at.y, {data});
    }}"""
