"""Refuses shapes that a device cannot take, before any time is spent on them."""

from tuner.errors import BadInput
from tuner.measure.compiler import meta_inputs
from tuner.measure.problem import tensors_in
from tuner_db import format_kv
from tuner_kernels import Template
from tuner_kernels.template import Shape

# Past these, one launch in the interpreter takes minutes.
_INTERPRETER_ELEMENTS = 2**21
_INTERPRETER_FLOPS = 2**30


def check_interpretable(template: Template, shape: Shape) -> None:
    elements, _ = _size(template, shape)
    if elements > _INTERPRETER_ELEMENTS or (template.flops and template.flops(shape) > _INTERPRETER_FLOPS):
        example = f", such as {format_kv(template.example)}" if template.example else ""
        raise BadInput(
            f"{_named(template, shape)} is too large for Triton's interpreter: use a GPU, or a smaller shape{example}"
        )


def check_fits(template: Template, shape: Shape, device: str, memory_bytes: int) -> None:
    # The inputs are kept twice, so that they can be restored.
    _, input_bytes = _size(template, shape)
    needed = input_bytes + max(input_bytes, template.bytes(shape) if template.bytes else 0)
    if needed > memory_bytes:
        raise BadInput(
            f"{_named(template, shape)} cannot fit {device}: tuning it needs over {needed / 2**30:,.1f} GiB, "
            f"and the device has {memory_bytes / 2**30:,.1f}; use a smaller shape"
        )


def _named(template: Template, shape: Shape) -> str:
    return format_kv({name: value for name, value in shape.items() if not template.keys[name].sample})


def _size(template: Template, shape: Shape) -> tuple[int, int]:
    """The inputs' elements and bytes, or zeros for a template that cannot make them without a device."""
    try:
        inputs = tensors_in(meta_inputs(template.inputs, shape))
    except Exception as error:
        if "overflow" in str(error).lower():
            raise BadInput(f"{_named(template, shape)} cannot fit any device: use a smaller shape") from error
        return 0, 0
    return sum(x.numel() for x in inputs), sum(x.numel() * x.element_size() for x in inputs)
