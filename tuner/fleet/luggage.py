"""A user's template, packed to travel to hosts that share no files with this one."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from tuner import templates
from tuner_kernels.fingerprint import digest


@dataclass(frozen=True)
class Luggage:
    spec: str  # a built-in's name, or FILE.py:NAME with the file among `sources`
    sources: dict[str, bytes] = field(default_factory=dict)

    def unpack(self, folder: Path) -> str:
        """The template's spec on this host."""
        for name, source in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source)
        return f"{folder}/{self.spec}" if self.sources else self.spec


def pack(spec: str) -> Luggage:
    """The template's file, and the modules beside it that it imports."""
    file, _, name = spec.rpartition(":")
    if not file:
        return Luggage(spec)
    # Walking its functions also imports what they import only when called.
    digest(tuple(vars(templates.load(spec)).values()))
    path = Path(file).expanduser().resolve()
    files = {path.name}
    for module_name, module in list(sys.modules.items()):
        stem = module_name.replace(".", "/")
        own = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        files |= {each for each in (f"{stem}.py", f"{stem}/__init__.py") if own == str(path.parent / each)}
    return Luggage(f"{path.name}:{name}", {each: (path.parent / each).read_bytes() for each in files})
