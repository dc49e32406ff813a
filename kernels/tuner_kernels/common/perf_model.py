"""An analytical model of a tiled kernel's run time, in clocks, on which the kernels' cost models are built.

It only has to rank configs roughly: a search learns the model's error from its measurements.
"""

import math
from typing import NamedTuple

from tuner_kernels.backends import BACKENDS
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Footprint, Hardware
from tuner_kernels.template import Config

# Round figures for one core, checked only on Hopper.
LAUNCH_CLOCKS = 5000
_DRAM_LATENCY_CLOCKS = 1400
_BARRIER_CLOCKS = 100  # the fixed cost of one iteration
_L2_BYTES_PER_CLOCK = 64
_SMEM_BYTES_PER_CLOCK = 128  # from shared memory or the L1 cache
_VECTOR_OPS_PER_CLOCK = 128
_OVERHEAD_REGS = 40  # of each thread, for addresses, masks and operands


class KernelWork(NamedTuple):
    """The work of one launch of a kernel that has a main loop and an epilogue."""

    programs: int
    iterations: float  # of the main loop, in each program
    tiles: Footprint
    dtype: str
    mma_flops: int  # in one iteration
    vector_ops: float  # everything else in one iteration
    epilogue_ops: int  # once in each program, stores included
    dram_bytes: float  # of the whole launch
    persistent_programs: int = 0  # on each core, if the kernel is persistent
    warp_specialized: bool = False  # whether some of a program's warps do vector work during the others' MMAs


def estimate_clocks(work: KernelWork, config: Config, hardware: Hardware) -> float:
    """Estimate a launch's time in clocks. It is infinite if the tiles do not fit in shared memory."""
    core, tiles = BACKENDS[hardware.backend].core(config, hardware), work.tiles
    warps, prefetched_stages = config["num_warps"], config["num_stages"] - 1
    threads = warps * core.warp_size

    # Occupancy: how many programs share a core, as limited by registers and shared memory.
    smem_bytes = core.smem_buffers * tiles.stage_bytes + tiles.resident_bytes if core.smem_buffers else 0
    if smem_bytes > hardware.shared_bytes:
        return math.inf
    regs_needed = tiles.accumulators / threads + _OVERHEAD_REGS
    regs_per_thread = min(max(regs_needed, core.min_regs_per_thread), core.max_regs_per_thread)
    programs_per_core = cdiv(work.programs, hardware.cores)
    launched = min(programs_per_core, work.persistent_programs or programs_per_core)
    limit_by_regs = core.registers // (threads * regs_per_thread)
    occupancy = max(min(launched, limit_by_regs, hardware.shared_bytes // max(smem_bytes, 1)), 1)

    # The clocks that one iteration takes in each unit.
    flops_per_clock = (
        2 * _VECTOR_OPS_PER_CLOCK if work.dtype == "fp32" else core.flops_per_clock * 2 / itemsize(work.dtype)
    )
    # Warp groups divide the output tile in two dimensions, and each reads its own rows of A and columns of B.
    operand_reads = tiles.stage_bytes * math.sqrt(max(warps / core.warps_per_mma, 1)) / _SMEM_BYTES_PER_CLOCK
    mma = max(work.mma_flops / flops_per_clock, operand_reads)
    # A spilled register is stored and reloaded in every iteration, and the MMAs wait for it.
    mma += 8 * max(regs_needed - regs_per_thread, 0) * threads / _L2_BYTES_PER_CLOCK
    vector = work.vector_ops / _VECTOR_OPS_PER_CLOCK
    loads = tiles.stage_bytes / _L2_BYTES_PER_CLOCK
    epilogue = work.epilogue_ops / _VECTOR_OPS_PER_CLOCK

    # The latency of one iteration, for a program that has the core to itself.
    compute = (max(mma, vector) if work.warp_specialized else mma + vector) + _BARRIER_CLOCKS
    if prefetched_stages > 0:
        latency = max(compute, (_DRAM_LATENCY_CLOCKS + loads) / prefetched_stages)
    else:
        latency = compute + _DRAM_LATENCY_CLOCKS + loads
    # The 3-norm is a little over the slowest unit's time, since units that overlap still slow each other.
    busy = work.iterations * math.cbrt(mma**3 + vector**3 + loads**3) + epilogue
    # A persistent program hides its next tile's first load behind the epilogue.
    first_load = _DRAM_LATENCY_CLOCKS * (not work.persistent_programs)
    stalled = max(work.iterations * latency + epilogue + first_load - busy, 0)
    # Programs that share a core hide each other's stalls.
    core_clocks = programs_per_core * busy + cdiv(programs_per_core, int(occupancy)) * stalled / occupancy
    dram_clocks = work.dram_bytes / (core.dram_bytes_per_clock * hardware.cores)
    return LAUNCH_CLOCKS + math.hypot(core_clocks, dram_clocks)
