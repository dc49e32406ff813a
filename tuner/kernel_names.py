"""Finds the stored results that `--kernel` names, for the commands that read them."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tuner.errors import BadInput, unknown_name
from tuner_db import Store

if TYPE_CHECKING:
    from tuner_kernels import Template

log = logging.getLogger(__name__)

Kernel: TypeAlias = "str | Template"


def stored_kernels(store: Store, kernels: Sequence[Kernel]) -> dict[str, Kernel]:
    """Return each kernel by the name under which its results are stored. Raise BadInput if one has none.

    Where a kernel is given both by name and as a template, the template is kept.
    """
    known = store.kernels()
    found: dict[str, Kernel] = {}
    for kernel in kernels:
        name = kernel if isinstance(kernel, str) and kernel in known else _template_name(kernel, known)
        if not (stored := _in_any_case(name, known)):
            raise BadInput(f"{store.database.dialect.name}: {unknown_name('kernel', name, known)}")
        if isinstance(kernel, str) and not is_file(kernel):
            found.setdefault(stored, stored)
        elif found.get(stored, stored) in (stored, kernel):
            found[stored] = kernel
        else:
            raise BadInput(f"two of the given templates are named {stored}: give only the one that was searched")
    return found


def is_file(kernel: str) -> bool:
    """Return whether a `--kernel` value is meant as FILE.py:NAME, and not as a kernel's name."""
    return ":" in kernel or kernel.endswith(".py")


def name_in_file(kernel: str) -> str:
    """Return the `Template.name` of FILE.py:NAME. This runs the file, and so imports torch."""
    from tuner import templates

    return templates.load(kernel).name


def _template_name(kernel: Kernel, known: Sequence[str]) -> str:
    if not isinstance(kernel, str):
        return getattr(kernel, "name", repr(kernel))
    if not is_file(kernel):
        return kernel
    try:
        return name_in_file(kernel)
    except (BadInput, ImportError) as error:
        # Results are often read on a machine that lacks the file, or what it imports.
        if not (stored := _in_any_case(kernel.rpartition(":")[2], known)):
            raise
        log.warning("Using the stored results of %s, since %s cannot be loaded: %s", stored, kernel, error)
        return stored


def _in_any_case(name: str, known: Sequence[str]) -> str | None:
    return name if name in known else next((each for each in known if each.lower() == name.lower()), None)
