"""The versions under which a template's results are stored. A result of another version is stale."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from tuner_kernels.fingerprint import digest, fingerprint
from tuner_kernels.runtime.knob_rules import BY_KERNEL, LAUNCH_OPTION_RULES, KnobRules
from tuner_kernels.template import Shape, Template

# Databases and tables store version 1 of these templates as a source hash. Each has three: for a GPU, for the
# interpreter, and for its accuracy check.
_VERSION_1 = {
    "attn": ("7796eebb54f66242", "89448211d54a5d96", "be033a1c6c241b52"),
    "attn-varlen": ("c8ab071ddca42f1f", "0e36cb892f83d691", "cb21fb92225d5fbc"),
    "attn-decode": ("527344b8ebc08dc2", "cdc2b0c6c66ac7d3", "45e46bece75e685b"),
    "attn-sparse": ("baab4283eb46b7c6", "821d3c49e6c27659", "61745035da5fe168"),
    "gemm": ("de17d436775e34e2", "6c44416ddf9c7895", "a2ae88d7c4a0383c"),
}
# A user's template cannot have these names. It may share a later built-in's, since the user may have had it first.
RESERVED_NAMES = frozenset(_VERSION_1)
_SOURCE_HASH = re.compile("[0-9a-f]{16}")


@dataclass(frozen=True, kw_only=True, eq=False)
class BuiltinTemplate(Template):
    """A template with explicit versions, so that a refactoring does not make its results stale."""

    # Raise it when the generated code or the launch changes on every backend, and then empty `revisions`.
    version: int
    # Raise a backend's entry when they change there alone.
    revisions: Mapping[str, int] = field(default_factory=dict)
    # Raise it when `inputs` or `reference` compute something else. Stored configs are then measured again.
    check_version: int = 1
    # For another library's kernel: returns that kernel's version, or raises ImportError if the library is missing.
    external_version: Callable[[], str] | None = None
    # The values that its knobs can ever take.
    knob_rules: KnobRules = LAUNCH_OPTION_RULES
    # The sizes that vary from one request to the next. The miss log groups shapes that differ little in these.
    length_keys: Sequence[str] = ()
    # For `warm_up`: returns a shape with one of those changed, if other keys must change with it.
    resized: Callable[[Shape, str, int], Shape] | None = None
    # For `warm_up`: like `launch`, but also with the op's common options that no shape key tells apart.
    launch_variants: Callable[..., None] | None = None
    # The name that it was first given, which a renamed copy keeps.
    original_name: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "original_name", self.original_name or self.name)
        BY_KERNEL.setdefault(self.original_name, self.knob_rules)


def has_builtin_launch(template: Template) -> TypeGuard[BuiltinTemplate]:
    """Return whether a template is a built-in, or a copy of one that still launches its kernel."""
    return isinstance(template, BuiltinTemplate) and _is_builtin(template.launch)


def is_builtin_result(kernel: str, version: str) -> bool:
    """Return whether results with this kernel name and version are a built-in's, and not a user's template's."""
    return kernel in RESERVED_NAMES or (kernel in BY_KERNEL and not _SOURCE_HASH.fullmatch(version))


def knob_rules_of(template: Template) -> KnobRules:
    """Return a built-in's rules for its knobs. Of a user's kernel, only Triton's launch options can be checked."""
    return template.knob_rules if has_builtin_launch(template) else LAUNCH_OPTION_RULES


def template_version(template: Template, backend: str) -> str:
    """Return a built-in's explicit version on that backend, or the source hash of a user's template."""
    if not has_builtin_launch(template):
        return fingerprint(template)
    if template.external_version:
        return f"{template.version}+{template.external_version()}"
    if revision := template.revisions.get(backend):
        return f"{template.version}.{revision}"
    if template.version == 1 and template.original_name in _VERSION_1:
        on_gpu, interpreted, _ = _VERSION_1[template.original_name]
        return interpreted if backend == "cpu" else on_gpu
    return str(template.version)


def check_version(template: Template) -> str:
    """Return the version of the template's accuracy check: its inputs, reference, tolerance and scratch inputs."""
    unchanged = _is_builtin(template.inputs) and _is_builtin(template.reference) and template.tolerance is None
    if not (isinstance(template, BuiltinTemplate) and unchanged) or template.scratch:
        return digest((template.inputs, template.reference, template.tolerance, *template.scratch))
    if template.check_version == 1 and template.original_name in _VERSION_1:
        return _VERSION_1[template.original_name][2]
    return str(template.check_version)


def _is_builtin(function: Callable[..., Any]) -> bool:
    """Return whether a function is from this package. A built-in that is copied with a user's function is hashed."""
    return getattr(function, "__module__", "").startswith("tuner_kernels.")
