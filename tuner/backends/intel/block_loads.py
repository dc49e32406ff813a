"""Finds out, from the LLVM IR of Intel's Triton, whether a kernel's main loops use 2D block loads.

A main loop is an innermost loop around a DPAS, the matrix instruction. The attribute that Triton's own IR puts on a
load is not enough: the lowering can still fall back to ordinary loads.
"""

import enum
import re
from collections.abc import Iterable

# Triton XPU 3.3 calls OpenCL built-ins. Later versions call SPIR-V's, or IGC's intrinsics where SPIR-V has none.
_DPAS = re.compile(r"@\S*(_matrix_mad_k|SubgroupMatrixMultiplyAccumulate|GenISA\.sub\.group\.b?dpas)")
_BLOCK_LOAD = re.compile(r"@\S*(_2d_block_read_|Subgroup2DBlockLoad|GenISA\.LSC2DBlockRead)")
_GLOBAL_MEMORY, _SHARED_MEMORY = "ptr addrspace(1)", "ptr addrspace(3)"
_NAME = re.compile(r"%[\w.$-]+")

Graph = dict[str, set[str]]


class _Origin(enum.IntEnum):
    """Where in a loop a value comes from. A value computed from several takes their highest origin."""

    NONE = 0
    ORDINARY_LOAD = 1
    BLOCK_LOAD = 2
    DPAS = 3


def uses_block_loads(llir: str) -> bool:
    """Returns whether every main loop loads DPAS operands with 2D block loads, and none with ordinary loads.

    Operands that are loaded before the loop, or computed by an earlier DPAS, are ignored.
    """
    functions = re.findall(r"^define .*?\n(.*?)^\}", llir, re.MULTILINE | re.DOTALL)
    found = [_operand_origins(loop) for function in functions for loop in _main_loops(function)]
    return bool(found) and all(_Origin.BLOCK_LOAD in each and _Origin.ORDINARY_LOAD not in each for each in found)


def _main_loops(function: str) -> list[list[str]]:
    """Returns the instructions of each main loop, or of the whole function if its DPAS are in no loop."""
    parts = re.split(r"^([\w.$-]+):.*$", function, flags=re.MULTILINE)
    blocks = {label: text for label, text in zip(["", *parts[1::2]], parts[::2], strict=True) if text.strip()}
    successors = {label: set(re.findall(r"label %([\w.$-]+)", text)) for label, text in blocks.items()}
    loops = _natural_loops(successors)
    dpas_blocks = [label for label, text in blocks.items() if _DPAS.search(text)]
    around = ([loop for loop in loops if label in loop] for label in dpas_blocks)
    innermost = {min(each, key=len) for each in around if each}
    if dpas_blocks and not innermost:
        innermost = {frozenset(blocks)}
    return [[line for label in blocks if label in loop for line in blocks[label].splitlines()] for loop in innermost]


def _natural_loops(successors: Graph) -> list[frozenset[str]]:
    """Returns the blocks of each loop. The graph's first block is its entry."""
    predecessors: Graph = {label: set() for label in successors}
    for label, targets in successors.items():
        for target in targets:
            predecessors[target].add(label)
    entry, loops = next(iter(successors)), []
    for header, sources in predecessors.items():
        # A back edge comes from a block that can be reached only through the header.
        if len(sources) > 1 and (latches := sources - _reachable(successors, [entry], avoiding=header)):
            loops.append(frozenset(_reachable(predecessors, latches, avoiding=header) | {header}))
    return loops


def _reachable(graph: Graph, starts: Iterable[str], avoiding: str) -> set[str]:
    seen, pending = {avoiding}, list(starts)
    while pending:
        if (label := pending.pop()) not in seen:
            seen.add(label)
            pending += graph[label]
    return seen - {avoiding}


def _operand_origins(loop: list[str]) -> set[_Origin]:
    """Returns the origins of the operands of the loop's DPAS."""
    origins: dict[str, _Origin] = {}
    operands: set[_Origin] = set()
    shared = _Origin.NONE
    # Four passes follow a value across an iteration, through shared memory, and across another iteration.
    for _ in range(4):
        operands, in_shared_memory = set(), set()
        for line in loop:
            names = _NAME.findall(line)
            result = names.pop(0) if re.match(r"\s*%\S+ = ", line) else None
            inputs = [origins.get(name, _Origin.NONE) for name in names]
            origin = max(inputs, default=_Origin.NONE)
            accesses_memory = re.search(r"\b(load|store|call) ", line)
            if _DPAS.search(line):
                operands.update(inputs)
                origin = _Origin.DPAS
            elif _BLOCK_LOAD.search(line):
                # The built-ins write through their last argument.
                result, origin = result or names[-1], _Origin.BLOCK_LOAD
            elif accesses_memory and _GLOBAL_MEMORY in line:
                origin = _Origin.ORDINARY_LOAD
            elif accesses_memory and _SHARED_MEMORY in line:
                if result is None:
                    in_shared_memory.add(origin)
                origin = shared
            if result:
                origins[result] = origin
        # Addresses are not tracked, so once an ordinary load is stored to shared memory, any read may return it.
        shared = max(in_shared_memory, key=lambda each: (each == _Origin.ORDINARY_LOAD, each), default=_Origin.NONE)
    return operands
