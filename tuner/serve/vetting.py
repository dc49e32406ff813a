"""Lets no text of a client's own choosing reach a template, which might open it as a file or run it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.errors import BadInput
from tuner.search import space
from tuner.workloads import shapes
from tuner_kernels import Hardware, Key, Template
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Shape

_DTYPES = ("bf16", "fp16", "fp32")


def shape(template: Template, given: str | Mapping[str, Any]) -> Shape:
    keys = {name.lower(): (name, key) for name, key in shapes.accepted(template).items()}
    # Before the shape is completed, because that is when a template reads a file.
    for name, value in shapes.pairs(template, given) if isinstance(given, str) else given.items():
        if name.lower() in keys:
            _check_value(template, *keys[name.lower()], value)
    return shapes.parse(template, given) if isinstance(given, str) else shapes.complete(template, given)


def check_settings(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> None:
    if not settings:
        return
    known = space.build(template, shape, hardware, {}).knobs
    for given, texts in settings.items():
        # The search itself refuses an unknown knob, and a GRF mode that the device lacks.
        for name in (name for name in known if name.lower() == given.lower() and name != launch_options.GRF_MODE):
            for text in texts:
                value = space.parse_value(name, text, known[name])
                if isinstance(value, str) and value not in known[name]:
                    listed = ", ".join(map(str, known[name]))
                    raise BadInput(f"a server takes no new text for knob {name}: choose from {listed}")


def _check_value(template: Template, name: str, key: Key, given: Any) -> None:
    if key.type is not str or key.choices:
        return
    value = shapes.value_of(name, key, given)
    own = [key.default, (template.example or {}).get(name), *(_DTYPES if name in ("dtype", "out") else ())]
    if value in own or (key.sample and re.fullmatch(r"[0-9]+(/[0-9]+)*", value)):
        return
    mend = (
        "list numbers, as in 150/0/70" if key.sample else "have its operator list the key's `choices` in the template"
    )
    raise BadInput(f"a server takes no file or free text for {name}: {mend}")
