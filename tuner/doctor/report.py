"""The doctor's report: the versions in use, each stage's result, and how to fix what failed."""

import os
import platform
import textwrap
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

# Intel's Triton has had two names, and installs the same module as `triton`.
_PACKAGES = ("triton-tuner", "torch", "triton", "triton-xpu", "pytorch-triton-xpu", "intel-sycl-rt", "intel-pti")
# Only these are shown, since any other variable may hold a secret.
_VARIABLES = (
    "ZE_AFFINITY_MASK",
    "ONEAPI_DEVICE_SELECTOR",
    "ZE_FLAT_DEVICE_HIERARCHY",
    "PTI_COLLECTION_MODE",
    "TRITON_XPU_GEN_NATIVE_CODE",
    "CUDA_VISIBLE_DEVICES",
)
_REPORT_IT = "Please report this as a bug, with this output."
_FIXES = {
    "driver": "Install the GPU's driver and torch's build for it (docs/xpu.md for Intel). Check that your user may "
    "open the device (the `render` group for Intel), and that no variable above hides it.",
    "headers": "Install a C++ compiler and Python's headers (g++, python3-dev). For Intel, also install the Level Zero "
    "headers (libze-dev), and use the Triton that came with torch: if `triton` is listed above beside `triton-xpu`, "
    "uninstall both and reinstall torch.",
    "ocloc": "Install the ocloc of your driver's release (intel-ocloc). Searches work without it, but build native "
    "code one config at a time. TRITON_XPU_GEN_NATIVE_CODE=0 skips this stage.",
    "profiler timer": "Use --timer events. Close any other profiler, and for Intel leave PTI_COLLECTION_MODE unset.",
    "events timer": "Use --timer profiler, or update the driver and torch.",
    "compile pool": f"See whether the stage 'check' names a compiler error, and free some disk space. {_REPORT_IT}",
    "check": f"Update the driver, and use the Triton that came with torch. {_REPORT_IT}",
    "cache hit": f"Unset TRITON_ALWAYS_COMPILE. Searches work, but compile every config twice. {_REPORT_IT}",
    "GRF modes": f"Search only the mode that works, as in --set grf_mode=256. {_REPORT_IT}",
    "export": _REPORT_IT,
    "lookup": _REPORT_IT,
}
_NAME_WIDTH = 16
_MAX_DETAIL = 2000


@dataclass(frozen=True)
class StageResult:
    """How one stage ended."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    seconds: float = 0.0
    failed_stage: str | None = None  # this stage if it failed, or the one whose failure kept it from running

    def as_json(self) -> dict[str, Any]:
        """Returns the result as `--json` lists it, with the fix if the stage failed."""
        # Errors quote paths, and a home folder names its user.
        detail = self.detail.strip().replace(f"{Path.home()}/", "~/")
        if len(detail) > _MAX_DETAIL:
            detail = f"{detail[: _MAX_DETAIL // 2]}\n...\n{detail[-_MAX_DETAIL // 2 :]}"
        fix = _FIXES[self.name] if self.status == "failed" else None
        seconds = round(self.seconds, 1)
        return {"name": self.name, "status": self.status, "detail": detail, "fix": fix, "seconds": seconds}

    def as_text(self) -> str:
        """Returns the result's lines in the printed report."""
        shown = self.as_json()
        head = f"{self.status:<9}{self.name:<{_NAME_WIDTH}}"
        body = shown["detail"] + (f"\nFix: {shown['fix']}" if shown["fix"] else "")
        return head + textwrap.indent(body, " " * len(head)).lstrip()


def system() -> dict[str, dict[str, str]]:
    """Returns the versions in use, and the variables that choose or configure a device."""
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {
        "versions": {"os": platform.platform(), "python": platform.python_version(), **installed},
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def system_text() -> str:
    """Returns `system()` as the first lines of the printed report."""
    found = system()
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return "\n".join([versions, *(f"{name}={value}" for name, value in found["variables"].items())])
