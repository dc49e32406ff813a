"""Loads a template in the main process and in each worker, from a spec that can be sent to them.

A spec is a built-in's name, `FILE.py:NAME`, or a `TemplateSource`, as for a Template object from a notebook.
"""

import abc
import importlib
import importlib.util
import os
import pickle
import sys
import types
from pathlib import Path
from typing import Any, TypeAlias

from tuner.errors import BadInput, describe_error, unknown_name
from tuner.pickling import KernelPickler, register_sources
from tuner.template_checks import guard
from tuner_kernels import Template
from tuner_kernels.integrations.vllm.template import vllm_moe
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.version import RESERVED_NAMES, BuiltinTemplate, has_builtin_launch

# The templates that a name stands for: those of our ops, and those that launch another library's kernel.
BUILT_IN: dict[str, Template] = TEMPLATES | {vllm_moe.name: vllm_moe}


class TemplateSource(abc.ABC):
    """A picklable object from which a worker can build a template. Its `str` is the template's name."""

    @abc.abstractmethod
    def load(self) -> Template:
        """Return the template."""


class PickledTemplate(TemplateSource):
    """A Template object in a form that workers can load without running the script or the cell that defined it."""

    def __init__(self, template: Template) -> None:
        self._template: Template | None = template
        self._name = template.name
        pickler = KernelPickler()
        try:
            self._pickled, self._sources = pickler.dumps(template), pickler.sources
        except Exception as error:
            raise BadInput(
                f"template {template.name} cannot be sent to the workers ({describe_error(error)}): keep such objects "
                "out of the globals that its functions use, or pass it as FILE.py:NAME"
            ) from error

    def load(self) -> Template:
        """Return the template, which in a worker is unpickled on first use."""
        if self._template is None:
            register_sources(self._sources)
            self._template = pickle.loads(self._pickled)
        return guard(self._template)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_template": None}

    def __str__(self) -> str:
        return self._name


TemplateSpec: TypeAlias = str | TemplateSource


def spec_of(kernel: str | Template | TemplateSource) -> TemplateSpec:
    """Return the spec for what a user passed as `kernel`."""
    if isinstance(kernel, Template):
        _check_name(kernel)
        return kernel.name if BUILT_IN.get(kernel.name) is kernel else PickledTemplate(kernel)
    if not isinstance(kernel, str | TemplateSource):
        raise BadInput(f"kernel is a {type(kernel).__name__}: give a built-in's name, FILE.py:NAME, or a Template")
    return kernel


def load(spec: TemplateSpec) -> Template:
    """Return the template that a spec names. A file is run again on each call, and a user's template is guarded."""
    if not isinstance(spec, str):
        return spec.load()
    file, colon, name = spec.rpartition(":")
    if not colon and not spec.endswith(".py"):
        if spec.lower() not in BUILT_IN:
            raise unknown_name("kernel", spec, [*BUILT_IN, "FILE.py:NAME"])
        return _with_its_library(BUILT_IN[spec.lower()])
    path = Path(os.path.expanduser(file if colon else spec))
    found = {key: value for key, value in vars(_import_file(path)).items() if isinstance(value, Template)}
    if not found:
        raise BadInput(f"{path} defines no Template: see docs/templates.md")
    if not colon:
        raise BadInput(f"{spec} names no template: write {spec}:{next(iter(found))}")
    if name not in found:
        raise unknown_name(f"template in {path}", name, found)
    _check_name(found[name])
    return guard(found[name])


def _with_its_library(template: Template) -> Template:
    """Return a built-in template, or raise BadInput if it launches the kernel of a library that is missing."""
    if isinstance(template, BuiltinTemplate) and template.external_version:
        try:
            template.external_version()
        except ImportError as error:
            raise BadInput(str(error)) from error
    return template


def is_built_in(template: Template) -> bool:
    """Return whether a template has a built-in's name and launches its kernel."""
    return template.name in BUILT_IN and BUILT_IN[template.name].launch is template.launch


def _check_name(template: Template) -> None:
    # Rows of the same name are told apart by version: a user's has a source hash, and a built-in's has a number.
    # That fails for the reserved names, whose versions are hashes too, and for a renamed copy of a built-in.
    ambiguous = template.name in RESERVED_NAMES or has_builtin_launch(template)
    if ambiguous and template.name in BUILT_IN and not is_built_in(template):
        raise BadInput(
            f"{template.name!r} is a built-in kernel, whose ops would run these configs: rename the template"
        )


def _import_file(path: Path) -> types.ModuleType:
    if not os.path.isfile(path) or path.suffix != ".py":
        raise BadInput(f"there is no Python file at {path}: give --kernel as FILE.py:NAME")
    path = path.resolve()
    # As for a script, the modules beside it can be imported. They must not shadow what the tuner imports later.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"tuner_template_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled from the text: a cached .pyc can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path} cannot be imported ({describe_error(error)}): fix the file") from error
    return module
