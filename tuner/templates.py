"""Finds a template: a built-in's name, or `file.py:name`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tuner.errors import BadInput, describe_error, unknown_name
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES


def load(spec: str) -> Template:
    file, colon, name = spec.rpartition(":")
    if not colon and not spec.endswith(".py"):
        if spec.lower() not in TEMPLATES:
            raise unknown_name("kernel", spec, [*TEMPLATES, "FILE.py:NAME"])
        return TEMPLATES[spec.lower()]
    path = Path(file if colon else spec).expanduser()
    found = {key: value for key, value in vars(_import(path)).items() if isinstance(value, Template)}
    if not found:
        raise BadInput(f"{path} defines no Template: see docs/templates.md")
    if not colon:
        raise BadInput(f"{spec} names no template: write {spec}:{next(iter(found))}")
    if name not in found:
        raise unknown_name(f"template in {path}", name, found)
    template = found[name]
    if TEMPLATES.get(template.name, template).launch is not template.launch:
        raise BadInput(
            f"{template.name!r} is a built-in kernel, whose ops would run these configs: rename the template"
        )
    return template


def _import(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise BadInput(f"there is no Python file at {path}: give --kernel as FILE.py:NAME")
    path = path.resolve()
    # As for a script, its neighbours can be imported; but they must not shadow what the tuner imports later.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"tuner_template_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled from the text: a cached .pyc can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path} cannot be imported ({describe_error(error)}): mend the file") from error
    return module
