"""What goes into the store and comes out of it."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tuner_db.texts import gist, spelled

Status = Literal["ok", "wrong", "invalid", "crash", "timeout"]
STATUSES: tuple[Status, ...] = get_args(Status)

Config = dict[str, Any]

# Only the interpreter leaves these open, as it ignores both.
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}


@dataclass(frozen=True)
class Setup:
    """All that a result belongs to, but for its shape."""

    kernel: str
    template: str  # hash of the source that `launch` reaches
    device: str  # the model's name
    variant: str  # what tells apart devices of one name
    driver: str
    triton: str
    timing: str  # "device" or "interpreter"
    timer: str  # how the times were taken

    @property
    def interpreted(self) -> bool:
        return self.timing == "interpreter"


@dataclass(frozen=True)
class Outcome:
    status: Status
    phase: str  # "compile" or "run"
    message: str = ""
    us: float | None = None
    timeout_s: float | None = None
    compile_s: float = 0.0
    check_s: float = 0.0
    time_s: float = 0.0
    # What the launch showed: warps, stages, shared memory, registers, spills, host-side knobs.
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def cause(self) -> str:
        return re.sub(r"-?\d[\d.e+-]*", "#", gist(self.message))


@dataclass(frozen=True)
class Trial:
    config: Config
    outcome: Outcome
    finished_at: float

    @property
    def host_knobs(self) -> Config:
        return {name: self.config[name] for name in sorted(self.outcome.facts.get("host", ())) if name in self.config}

    @property
    def device_knobs(self) -> Config:
        return {name: value for name, value in self.config.items() if name not in self.outcome.facts.get("host", ())}

    @property
    def pinned(self) -> Config:
        """What a triton.Config must hold to launch what was measured, which is not always what it would fill in."""
        knobs = self.device_knobs
        options = {name: knobs.get(name, value) for name, value in _LAUNCH_OPTIONS.items()}
        options |= self.outcome.facts.get("options", {})
        return {name: value for name, value in sorted(knobs.items()) if name not in options} | options


@dataclass(frozen=True)
class Finalist:
    config: Config
    us: float
    # The median's 95% interval.
    low_us: float
    high_us: float


@dataclass(frozen=True)
class Final:
    finalists: list[Finalist]  # the winner first
    default: Config
    seen_until: float  # when the last trial that it knew of ended
    # The "effort" and the "knobs" of the last search that ended because more trials were unlikely to pay.
    reach: dict[str, Any] | None = None


@dataclass(frozen=True)
class Race:
    """A config against the template's peers, timed side by side."""

    ours: Finalist
    peers: dict[str, Finalist]  # their configs are empty


@dataclass(frozen=True)
class Study:
    """One shape's search under one setup."""

    id: int
    setup: Setup
    shape: dict[str, Any]
    # How the template fills in keys that are left out ("defaults", "same_as"), and which only inputs need ("sample").
    # "source" is the template as the last search named it.
    key_rules: dict[str, Any]
    stale: bool
    trials: list[Trial]  # in the order in which they ended
    final: Final | None
    work: dict[str, float] | None = None  # "flops" and "bytes", where the template gives them
    ceilings: dict[str, float] | None = None  # the device's "tflops", "tflops_8bit" and "gb_per_s"
    race: Race | None = None

    def trial(self, config: Config) -> Trial | None:
        return next((trial for trial in self.trials if trial.config == config), None)

    def rates(self, us: float) -> dict[str, float]:
        """Of its work done in that time, under the names that `limits` has."""
        assert self.work
        return {"tflops": self.work["flops"] / us / 1e6, "gb_per_s": self.work["bytes"] / us / 1e3}

    @property
    def limits(self) -> dict[str, float] | None:
        """The ceilings that hold for its dtype."""
        if not self.ceilings:
            return None
        compute = "tflops_8bit" if self.has_8bit_ceiling else "tflops"
        return {"tflops": self.ceilings[compute], "gb_per_s": self.ceilings["gb_per_s"]}

    @property
    def has_8bit_ceiling(self) -> bool:
        return self.shape.get("dtype") in ("fp8", "int8") and bool((self.ceilings or {}).get("tflops_8bit"))

    @property
    def best(self) -> Finalist | None:
        """The final's winner, unless it has failed since."""
        return self._standing(self.final.finalists[0].config) if self.final else None

    @property
    def default(self) -> Finalist | None:
        return self._standing(self.final.default) if self.final else None

    @property
    def gain(self) -> float | None:
        best, default = self.best, self.default
        return default.us / best.us if best and default else None

    @property
    def counts(self) -> dict[Status, int]:
        counted = Counter(trial.outcome.status for trial in self.trials)
        return {status: counted[status] for status in STATUSES}

    @property
    def failures(self) -> list[list[Trial]]:
        """By cause, commonest first. Messages that differ only in their numbers are one cause."""
        groups = defaultdict(list)
        for trial in self.trials:
            if (outcome := trial.outcome).status != "ok":
                groups[outcome.status, outcome.phase, outcome.cause].append(trial)
        return sorted(groups.values(), key=lambda trials: -len(trials))

    @property
    def title(self) -> str:
        return f"{self.setup.kernel} {spelled(self.short_shape)}"

    @property
    def marks(self) -> list[str]:
        """What must be said wherever its times are shown."""
        return ["interpreter"] * self.setup.interpreted + ["stale"] * self.stale

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.counts.items() if count) or "none"

    @property
    def key(self) -> dict[str, Any]:
        """The part of the shape that the runtime can know."""
        return {name: value for name, value in self.shape.items() if name not in self.key_rules.get("sample", ())}

    @property
    def sample(self) -> dict[str, Any]:
        """The rest of the shape, which only inputs need."""
        key = self.key
        return {name: value for name, value in self.shape.items() if name not in key}

    @property
    def short_shape(self) -> dict[str, Any]:
        """The shape less what goes without saying, and with long text cut, for display."""
        same = {name: self.shape[other] for name, other in self.key_rules["same_as"].items() if other in self.shape}
        implied = self.key_rules["defaults"] | same
        told = {name: value for name, value in self.shape.items() if name not in implied or implied[name] != value}
        return {
            name: value if name in self.key or len(str(value)) <= 20 else f"{value[:17]}..."
            for name, value in told.items()
        }

    def _standing(self, config: Config) -> Finalist | None:
        trial = self.trial(config)
        if not (self.final and trial and trial.outcome.status == "ok"):
            return None
        return next((finalist for finalist in self.final.finalists if finalist.config == config), None)


@dataclass(frozen=True)
class Screening:
    """What compile facts belong to."""

    kernel: str
    template: str
    target: str  # "xpu:pvc"
    compiler: str
    shape: dict[str, Any]


@dataclass(frozen=True)
class Screened:
    config: Config
    facts: dict[str, Any]  # shared, regs, spills, matrix_unit and block_loads; empty if it did not compile
    error: str  # why it did not compile or does not fit
