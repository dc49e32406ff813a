"""Adds `tl.make_tensor_descriptor` to Triton XPU 3.3. It runs in the offline toolchain, and imports nothing of ours.

Descriptors become block pointers, as they do in a compiler pass of Intel's Triton 3.4 to 3.7.1.
"""

import hashlib
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.backends import backends

_MAKE = re.compile(
    r"(?P<name>%\w+) = tt\.make_tensor_ptr (?P<base>%\w+), \[(?P<shape>.*?)\], \[(?P<strides>.*?)\], "
    r"\[(?P<offsets>.*?)\] \{order = array<i32: (?P<order>.*?)>\} : <tensor<(?P<block>[\dx]+)x(?P<dtype>\w+)>>"
)
_ADVANCE = re.compile(r"(%\w+) = tt\.advance (%\w+), \[(.*?)\] : <tensor<\w+>>")
_LOAD = re.compile(r"(%\w+) = tt\.load (%\w+) (\{boundaryCheck = array<i32: 0, 1>.*?\}) :")
_TRANSPOSE = re.compile(r"tt\.trans (%\w+) \{order = array<i32: 1, 0>\} : tensor<\w+> -> (tensor<\w+>)")
_ARGUMENT = re.compile(r"(%\w+): (?:i\d+|!tt\.ptr<\w+>) \{tt\.divisibility = (\d+)")
_CONSTANT = re.compile(r"= arith\.constant (-?\d+) : i\d+")
_ARITHMETIC = re.compile(r"= arith\.(muli|addi|extsi) (%\w+)(?:, (%\w+))?")
_ADD_POINTER = re.compile(r"= tt\.addptr (%\w+), (%\w+) : !tt\.ptr<[a-z]+(\d+)")
_PER_AXIS = "shape", "strides", "offsets", "order"
_ONE = re.compile(r"%c1_i64\w*")
_ZERO = re.compile(r"(%c0_i32\w*(, )?)+")


def install() -> None:
    """Patches this process's Triton."""
    tl.make_tensor_descriptor = _make_tensor_descriptor
    tl.tensor.load = tl.load_tensor_descriptor = _load
    tl.tensor.store = tl.store_tensor_descriptor = _store
    tl.tensor.block_shape = property(lambda self: tl.tuple(list(map(tl.constexpr, self.type.element_ty.shape))))

    backend = backends["intel"].compiler
    make_ttir, backend_hash = backend.make_ttir, backend.hash

    def make_ttir_with_descriptors(module: Any, metadata: Any, options: Any) -> Any:
        module = make_ttir(module, metadata, options)
        if "tt.make_tensor_ptr" not in (text := str(module)):
            return module
        module = make_ttir(_parse(_fuse_transposes(_fold_advances(text)), module.context), metadata, options)
        ttir = _mark_block_loads(str(module))
        # 3.3's pipeliner takes a function's argument for a loop's and crashes, unless the body has a block of its own.
        return _parse(re.sub(r"tt\.func public .*\n", r"\g<0>cf.br ^body\n^body:\n", ttir), module.context)

    backend.make_ttir = staticmethod(make_ttir_with_descriptors)
    # Triton's cache must not serve what another version of this file compiled.
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    backend.hash = lambda self: backend_hash(self) + digest


class _DescriptorType(tl.pointer_type):
    """A block pointer's type, except that a value's `dtype` is that of its elements."""

    @property
    def scalar(self) -> Any:
        return self.element_ty.element_ty


@tl.core.builtin
def _make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: Any = "zero", _builder: Any = None
) -> Any:
    if padding_option != "zero":
        raise ValueError("the offline toolchain pads descriptors only with zeros: install Intel's Triton")
    rank = len(shape)
    order = list(reversed(range(rank)))
    pointer = tl.make_block_ptr(base, [*shape], [*strides], [0] * rank, [*block_shape], order, _builder=_builder)
    return tl.tensor(pointer.handle, _DescriptorType(pointer.type.element_ty))


@tl.core.builtin
def _load(descriptor: Any, offsets: Any, _builder: Any = None) -> Any:
    pointer, axes = _pointer_at(descriptor, offsets, _builder), tuple(range(len(offsets)))
    return tl.load(pointer, boundary_check=axes, padding_option="zero", _builder=_builder)


@tl.core.builtin
def _store(descriptor: Any, offsets: Any, value: Any, _builder: Any = None) -> Any:
    pointer, axes = _pointer_at(descriptor, offsets, _builder), tuple(range(len(offsets)))
    value = tl.cast(value, descriptor.dtype, _builder=_builder)
    return tl.store(pointer, value, boundary_check=axes, _builder=_builder)


def _pointer_at(descriptor: Any, offsets: Any, builder: Any) -> Any:
    pointer = tl.tensor(descriptor.handle, tl.pointer_type(descriptor.type.element_ty))
    offsets = [tl.cast(tl.semantic.to_tensor(x, builder), tl.int32, _builder=builder) for x in offsets]
    return tl.advance(pointer, offsets, _builder=builder)


def _fold_advances(ttir: str) -> str:
    """Gives each access a block pointer of its own, so that each can take the layout that its user needs."""
    lines, pointers = ttir.splitlines(), dict[str, dict[str, str]]()
    for index, line in enumerate(lines):
        if (advance := _ADVANCE.search(line)) and advance[2] in pointers:
            moved = pointers[advance[2]] | {"name": advance[1], "offsets": advance[3]}
            lines[index] = line.replace(advance[0], _make_pointer(moved))
        # Sibling regions reuse names.
        pointers.pop(_result(line), None)
        if (made := _MAKE.search(line)) and _ZERO.fullmatch(made["offsets"]):
            pointers[made["name"]] = made.groupdict()
    return "\n".join(lines)


def _fuse_transposes(ttir: str) -> str:
    """Turns a load and its transpose into a column-major load, as newer versions of Intel's Triton do."""
    lines, pointers = ttir.splitlines(), dict[str, dict[str, str]]()
    loads: dict[str, tuple[int, dict[str, str], str]] = {}
    for index, line in enumerate(lines):
        if (transpose := _TRANSPOSE.search(line)) and transpose[1] in loads:
            at, pointer, attributes = loads[transpose[1]]
            swapped = {key: ", ".join(pointer[key].split(", ")[::-1]) for key in _PER_AXIS}
            swapped |= {"name": f"%columns{index}", "block": "x".join(pointer["block"].split("x")[::-1])}
            tile, tile_type = f"%transposed{index}", transpose[2]
            # The old load goes as dead code if nothing else uses it, and the transpose that moves nothing is folded.
            lines[at] += f"\n{_make_pointer(pointer | swapped)}"
            lines[at] += f"\n{tile} = tt.load {swapped['name']} {attributes} : !tt.ptr<{tile_type}>"
            identity = f"tt.trans {tile} {{order = array<i32: 0, 1>}} : {tile_type} -> {tile_type}"
            lines[index] = line.replace(transpose[0], identity)
        pointers.pop(_result(line), None)
        loads.pop(_result(line), None)
        if made := _MAKE.search(line):
            pointers[made["name"]] = made.groupdict()
        elif (load := _LOAD.search(line)) and load[2] in pointers:
            loads[load[1]] = index, pointers[load[2]], load[3]
    return "\n".join(lines)


def _mark_block_loads(ttir: str) -> str:
    """Decides which loads are aligned for 2D block loads by the rule of Intel's Triton 3.6, the oldest that we support.

    Unlike 3.3, it follows products and sums to prove the pitch a multiple of 16 bytes, and it also wants proof that
    the base and the width are multiples of 4 bytes. See `isDivisible` and MaterializeBlockPointer.cpp there.
    """
    lines, layouts = ttir.splitlines(), dict[str, str]()
    divisors = {name: int(divisor) for name, divisor in _ARGUMENT.findall(ttir)}
    for index, line in enumerate(lines):
        name = _result(line)
        divisors[name] = _divisor(line, divisors)
        layouts.pop(name, None)
        if (load := _LOAD.search(line)) and load[2] in layouts:
            lines[index] = line.replace(load[3], f'{load[3][:-1]}, triton_intel_gpu.block_io = "{layouts[load[2]]}"}}')
        if not (made := _MAKE.search(line)) or len(strides := made["strides"].split(", ")) != 2:
            continue
        if (axis := next((axis for axis in (0, 1) if _ONE.fullmatch(strides[axis])), None)) is None:
            continue
        pitch, width = strides[1 - axis], made["shape"].split(", ")[axis]
        bits = int(re.findall(r"\d+", made["dtype"])[0])
        if divisors.get(made["base"], 1) % 4 or divisors.get(width, 1) * bits % 32:
            # 3.3 looks only at the pitch, so that is hidden behind an operation that it does not follow.
            strides[1 - axis] = hidden = f"%pitch{index}"
            pointer = _make_pointer(made.groupdict() | {"strides": ", ".join(strides)})
            lines[index] = f"{hidden} = math.absi {pitch} : i64\n{line.replace(made[0], pointer)}"
        # Neither version uses block loads for column-major 8-bit data.
        elif divisors.get(pitch, 1) * bits % 128 == 0 and (axis == 1 or bits > 8):
            layouts[name] = "row_major" if axis == 1 else "column_major"
    return "\n".join(lines)


def _divisor(line: str, divisors: dict[str, int]) -> int:
    """A number that the line's result is known to be a multiple of. For a pointer it counts bytes."""
    if constant := _CONSTANT.search(line):
        return int(constant[1])
    if added := _ADD_POINTER.search(line):
        return math.gcd(divisors.get(added[1], 1), divisors.get(added[2], 1) * max(int(added[3]) // 8, 1))
    if not (operation := _ARITHMETIC.search(line)):
        return 1
    known = [divisors.get(operand, 1) for operand in operation.groups()[1:] if operand]
    return math.lcm(*known) if operation[1] == "muli" else math.gcd(*known)


def _result(line: str) -> str:
    return line.partition(" = ")[0].strip()


def _make_pointer(fields: dict[str, str]) -> str:
    return (
        "{name} = tt.make_tensor_ptr {base}, [{shape}], [{strides}], [{offsets}] "
        "{{order = array<i32: {order}>}} : <tensor<{block}x{dtype}>>"
    ).format_map(fields)


def _parse(ttir: str, context: Any) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:
        file.write(ttir)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return module
