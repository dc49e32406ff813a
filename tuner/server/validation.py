"""Validates the kernels, shapes and knob values in a request.

A template might open a text value as a file, or run it. So no text that a client chose freely may reach a template.
"""

import contextlib
import hashlib
import pickle
import re
import resource
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner import templates
from tuner.errors import BadInput, unknown_name
from tuner.search import space
from tuner.workloads import shapes
from tuner_db import canonical
from tuner_kernels import Hardware, Key, Template
from tuner_kernels.backends import BACKENDS
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime.launch_options import GRF_MODE
from tuner_kernels.template import Shape
from tuner_kernels.version import template_version

# How much memory validation may use, beyond what loading the templates took.
_MAX_EXTRA_BYTES = 2**30
_DTYPES = ("bf16", "fp16", "fp32")


class RequestValidator:
    """Holds the server's templates in a child process, and validates requests with them.

    At start-up it loads `registered`, the operator's --kernel values, and fails if any is broken. On a restart it loads
    `specs`, which an earlier `open` returned. A broken one of those fails only the requests that name it.
    """

    def __init__(self, registered: Sequence[str], specs: Mapping[str, str]) -> None:
        before = set(sys.modules)
        self._templates: dict[str, Template] = dict(TEMPLATES)
        self._specs = {name: name for name in TEMPLATES}
        self._files: dict[str, Path] = {}
        self._load_errors: dict[str, str] = {}
        for name, spec in specs.items() or (("", spec) for spec in registered):
            try:
                self._register(spec)
            except BadInput as error:
                if not specs:
                    raise
                self._load_errors[name], self._specs[name] = f"the server cannot load {name}: {error}", spec
        folders = {path.parent for path in self._files.values()}
        imported = (getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - before)
        helpers = (Path(file) for file in imported if file and folders & set(Path(file).parents))
        self._digests = {path: _digest(path) for path in (*self._files.values(), *helpers)}
        self._versions: dict[str, str] = {}

    def open(self) -> dict[str, str]:
        """Limits this process's memory, and returns each kernel's name with its --kernel value."""
        with contextlib.suppress(OSError, ValueError):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + _MAX_EXTRA_BYTES,) * 2)
        return self._specs

    def files_changed(self) -> bool:
        """Returns whether a template's file, or a module that it imports from its folder, has been edited."""
        return any(_digest(path) != digest for path, digest in self._digests.items())

    def failed_to_load(self, names: Sequence[str]) -> bool:
        """Returns whether any of these kernels failed to load."""
        return any(name.lower() == broken.lower() for name in names for broken in self._load_errors)

    def version(self, name: str) -> str:
        """Returns a kernel's version, with a hash of its file, since a wider space does not change the version."""
        if name not in self._versions:
            file = self._files.get(name)
            versions = {template_version(self._template(name), backend) for backend in BACKENDS}
            self._versions[name] = "".join(sorted(versions)) + (self._digests[file] if file else "")
        return self._versions[name]

    def lookup_key(self, kernel: str, text: str) -> tuple[str, dict[str, Any]]:
        """Returns the kernel's exact name, and the shape's keys without its sample settings."""
        template = self._template(kernel)
        shape = parse_shape(template, text)
        return template.name, {name: value for name, value in shape.items() if not template.keys[name].sample}

    def entries(
        self, given: Sequence[Mapping[str, Any]], settings: Mapping[str, Sequence[str]], hardware: bytes
    ) -> list[dict[str, Any]]:
        """Returns a job's distinct shapes in the order first seen, with defaults filled in and counts summed."""
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for entry in given:
            template = self._template(entry["kernel"])
            shape = parse_shape(template, entry["shape"])
            check_settings(template, shape, pickle.loads(hardware), settings)
            fresh = {"kernel": template.name, "shape": shape, "count": 0}
            found.setdefault((template.name, canonical(shape)), fresh)["count"] += entry["count"]
        return list(found.values())

    def _template(self, name: str) -> Template:
        for broken, error in self._load_errors.items():
            if broken.lower() == name.lower():
                raise BadInput(error)
        if name in self._templates:
            return self._templates[name]
        for template in self._templates.values():
            if template.name.lower() == name.lower():
                return template
        if ":" in name or "/" in name or name.endswith(".py"):
            raise BadInput(f"a server runs no file that a request names: choose from {', '.join(self._templates)}")
        if name.lower() in templates.BUILT_IN:
            raise BadInput(f"this server does not take {name}: search it on that machine, without --server")
        raise unknown_name("kernel", name, self._templates)

    def _register(self, spec: str) -> None:
        template = templates.load(spec)
        file, colon, variable = spec.rpartition(":")
        if not colon:
            return
        if any(name.lower() == template.name.lower() for name in self._files):
            raise BadInput(f"two templates are named {template.name}: rename one, or drop its --kernel")
        path = self._files[template.name] = Path(file).expanduser().resolve()
        self._templates[template.name], self._specs[template.name] = template, f"{path}:{variable}"


def parse_shape(template: Template, given: str | Mapping[str, Any]) -> Shape:
    """Returns a client's shape with its defaults filled in. Raises BadInput if it names a file or holds free text."""
    keys = {name.lower(): (name, key) for name, key in shapes.accepted(template).items()}
    try:
        # Check first, because completing a shape is what reads a file that it names.
        for name, value in shapes.pairs(template, given) if isinstance(given, str) else given.items():
            if name.lower() in keys:
                _check_value(template, *keys[name.lower()], value)
        return shapes.parse(template, given) if isinstance(given, str) else shapes.complete(template, given)
    except (MemoryError, OverflowError) as error:
        raise BadInput(f"a shape of {template.name} is too large to read: use a smaller one") from error


def check_settings(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> None:
    """Raises BadInput for an unknown knob in --set, or a text that the template does not list. New numbers pass."""
    if not settings:
        return
    known = space.build(template, shape, hardware, {}).knobs
    for name, values in space.parse_settings(template, settings, known, hardware).items():
        if any(isinstance(value, str) and value not in known[name] for value in values) and name != GRF_MODE:
            listed = ", ".join(map(str, known[name]))
            raise BadInput(f"a server takes no new text for knob {name}: choose from {listed}")


def _check_value(template: Template, name: str, key: Key, given: Any) -> None:
    if key.type is not str or key.choices:
        return
    value = shapes.value_of(name, key, given)
    allowed = [key.default, (template.example or {}).get(name), *(_DTYPES if name in ("dtype", "out") else ())]
    if value in allowed or (key.sample and re.fullmatch(r"[0-9]+(/[0-9]+)*", value)):
        return
    fix = "list numbers, as in 150/0/70" if key.sample else "have its operator list the key's `choices` in the template"
    raise BadInput(f"a server takes no file or free text for {name}: {fix}")


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""
