"""An analytical estimate of a tiled kernel's time, in clocks. It only has to rank configs: a search corrects it."""

import math
from typing import NamedTuple

from tuner_kernels.backends import BACKENDS
from tuner_kernels.backends.footprint import Footprint
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config

# Round figures, checked only on Hopper, in clocks or for each clock of one core.
LAUNCH = 5000
_LATENCY = 1400  # of a load that misses the caches
_BARRIER = 100  # a step's fixed part
_CACHE_BYTES = 64  # from the last-level cache
_LOCAL_BYTES = 128  # from shared memory or the first-level cache
_LANES = 128  # of the vector units
_SPARE_REGISTERS = 40  # for addresses, masks and operands


class Loop(NamedTuple):
    """What one launch does."""

    programs: int
    steps: float  # of the main loop, in each program
    tiles: Footprint
    dtype: str
    flops: int  # of a step's products
    vector_ops: float  # of the rest of a step
    closing_ops: int  # once in each program, stores included
    traffic: float  # the bytes that must cross the memory bus
    resident: int = 0  # programs on each core, where they loop over all the work


def clocks(loop: Loop, config: Config, hardware: Hardware) -> float:
    """Infinite where the tiles cannot fit."""
    core, tiles = BACKENDS[hardware.backend].core(config, hardware), loop.tiles
    warps, ahead = config["num_warps"], config["num_stages"] - 1
    threads = warps * core.lanes
    needed = tiles.accumulators / threads + _SPARE_REGISTERS
    shared = core.buffers * tiles.stage_bytes + tiles.resident_bytes if core.buffers else 0
    if shared > hardware.shared_bytes:
        return math.inf
    held = min(max(needed, core.fewest_registers), core.most_registers)
    each = cdiv(loop.programs, hardware.cores)
    most = min(each, loop.resident or each)
    together = max(min(most, core.registers // (threads * held), hardware.shared_bytes // max(shared, 1)), 1)

    rate = 2 * _LANES if loop.dtype == "fp32" else core.flops * 2 / itemsize(loop.dtype)
    # Teams of warps tile the product, and each reads its own strip of both operands.
    products = max(loop.flops / rate, tiles.stage_bytes * math.sqrt(max(warps / core.team, 1)) / _LOCAL_BYTES)
    # A spilled register is stored and loaded again in every step, and the products wait for it.
    products += 8 * max(needed - held, 0) * threads / _CACHE_BYTES
    vector = loop.vector_ops / _LANES
    loads = tiles.stage_bytes / _CACHE_BYTES
    busy = products + vector + _BARRIER
    alone = max(busy, (_LATENCY + loads) / ahead) if ahead > 0 else busy + _LATENCY + loads
    closing = loop.closing_ops / _LANES
    # A little over the longest: units that work side by side still get in each other's way.
    bottleneck = loop.steps * math.cbrt(products**3 + vector**3 + loads**3) + closing
    # A resident program loads its next tile while it finishes the last.
    waiting = max(loop.steps * alone + closing + _LATENCY * (not loop.resident) - bottleneck, 0)
    # Programs that share a core fill each other's waits.
    working = each * bottleneck + cdiv(each, int(together)) * waiting / together
    return LAUNCH + math.hypot(working, loop.traffic / (core.memory_bytes * hardware.cores))
