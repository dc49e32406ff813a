"""The child that holds the server's templates, and reads requests with them."""

import contextlib
import hashlib
import pickle
import resource
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner import templates
from tuner.errors import BadInput, unknown_name
from tuner.serve import vetting
from tuner_db import canonical
from tuner_kernels import Template
from tuner_kernels.backends import BACKENDS
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.version import template_version

_SPARE_BYTES = 2**30


class Reader:
    def __init__(self, registered: Sequence[str], offered: Mapping[str, str]) -> None:
        """`offered` is what `open` gave before an edit. One of those that no longer loads stops only itself."""
        before = set(sys.modules)
        self._templates: dict[str, Template] = dict(TEMPLATES)
        self._specs = {name: name for name in TEMPLATES}
        self._files: dict[str, Path] = {}
        self._broken: dict[str, str] = {}
        for name, spec in offered.items() or (("", spec) for spec in registered):
            try:
                self._register(spec)
            except BadInput as error:
                if not offered:
                    raise
                self._broken[name], self._specs[name] = f"the server cannot load {name}: {error}", spec
        folders = {path.parent for path in self._files.values()}
        imported = (getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - before)
        helpers = (Path(file) for file in imported if file and folders & set(Path(file).parents))
        self._digests = {path: _digest(path) for path in (*self._files.values(), *helpers)}
        self._versions: dict[str, str] = {}

    def open(self) -> dict[str, str]:
        """Each kernel's name, with what `--kernel` takes for it. From here on, memory is limited."""
        with contextlib.suppress(OSError, ValueError):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + _SPARE_BYTES,) * 2)
        return self._specs

    def edited(self) -> bool:
        return any(_digest(path) != digest for path, digest in self._digests.items())

    def lacks(self, names: Sequence[str]) -> bool:
        """Whether one of these failed to load, and so may have been mended in a file that is not watched."""
        return any(name.lower() == broken.lower() for name in names for broken in self._broken)

    def version(self, name: str) -> str:
        """With the file's own text, since a wider space leaves the fingerprint as it was."""
        if name not in self._versions:
            file = self._files.get(name)
            versions = {template_version(self._template(name), backend) for backend in BACKENDS}
            self._versions[name] = "".join(sorted(versions)) + (self._digests[file] if file else "")
        return self._versions[name]

    def key(self, kernel: str, text: str) -> tuple[str, dict[str, Any]]:
        template = self._template(kernel)
        shape = _shape(template, text)
        return template.name, {name: value for name, value in shape.items() if not template.keys[name].sample}

    def entries(
        self, given: Sequence[Mapping[str, Any]], settings: Mapping[str, Sequence[str]], hardware: bytes
    ) -> list[dict[str, Any]]:
        """The distinct shapes in full, in the order first seen."""
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for entry in given:
            template = self._template(entry["kernel"])
            shape = _shape(template, entry["shape"])
            vetting.check_settings(template, shape, pickle.loads(hardware), settings)
            fresh = {"kernel": template.name, "shape": shape, "count": 0}
            found.setdefault((template.name, canonical(shape)), fresh)["count"] += entry["count"]
        return list(found.values())

    def _template(self, name: str) -> Template:
        for broken, error in self._broken.items():
            if broken.lower() == name.lower():
                raise BadInput(error)
        for template in self._templates.values():
            if template.name.lower() == name.lower():
                return template
        if ":" in name or "/" in name or name.endswith(".py"):
            raise BadInput(f"a server runs no file that a request names: choose from {', '.join(self._templates)}")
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


def _shape(template: Template, given: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        return vetting.shape(template, given)
    except (MemoryError, OverflowError) as error:
        raise BadInput(f"a shape of {template.name} is too large to read: use a smaller one") from error


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""
