"""The records that `Store` writes and reads.

A `Setup` (kernel, device, software versions) has one `Study` per shape. A study has one `Trial` per config, and once
its search has ended, a `Rebenchmark` that names the winner. A `StudySummary` is a study without its trials.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypedDict, get_args

from tuner_db.formatting import format_kv, summarize_error

Status = Literal["ok", "wrong", "invalid", "crash", "timeout"]
STATUSES: tuple[Status, ...] = get_args(Status)

Config = dict[str, Any]
WorkloadKind = Literal["program", "model", "file"]

# Triton's defaults. They are needed only for interpreter results, since a compiled kernel reports its own values.
_DEFAULT_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}
_MAX_SAMPLE_TEXT = 20
_MAX_FAILURES = 5
_PEAK_FIELDS = {"bf16": "tflops", "8-bit": "tflops_8bit", "fp32": "tflops_fp32", "tf32": "tflops_tf32"}


@dataclass(frozen=True)
class Setup:
    """The kernel version, device and software that a result was measured with. Times compare only within one setup."""

    kernel: str
    template: str  # the template's version
    device: str  # the device's model name
    variant: str  # tells apart devices with the same model name
    driver: str
    triton: str
    timing: str  # "device" or "interpreter"
    timer: str  # the timing method

    @property
    def interpreted(self) -> bool:
        """Whether the times come from Triton's interpreter, and so say nothing about a GPU."""
        return self.timing == "interpreter"


class KernelMetadata(TypedDict, total=False):
    """What is known about a config's kernel besides its time. It is stored as JSON, in the `facts` columns.

    A key is absent if the config failed before that step, or if the backend does not report it.
    """

    # From the launch.
    host: list[str]  # the knobs that host code uses, which do not belong in a triton.Config
    options: dict[str, Any]  # the launch options that it was compiled with, such as num_warps and num_stages

    # From the compiler.
    regs: int  # registers per thread
    spills: int  # bytes spilled per thread
    shared: int  # bytes of shared memory
    matrix_unit: bool  # whether it uses matrix instructions (tensor cores, MFMA or DPAS); screening only
    block_loads: bool | None  # whether it uses Intel's 2D block loads, or None on other vendors; screening only

    # From the accuracy check.
    check: str  # the version of the template's inputs, reference and tolerance
    seed: int  # the seed of the inputs
    stress_tested: bool  # whether it has passed the check of many launches, which only winners get
    only_zeros: bool  # whether the config that a captured kernel was compared with wrote nothing but zeros

    # From export, which checks a winning config on the shapes around its own.
    near: list[str] | None  # the size keys along which nearest-shape fallback may use this config
    near_fault: str  # how it failed on a nearby shape, or "" if it passed


@dataclass(frozen=True)
class Outcome:
    """The result of compiling, checking and timing one config."""

    status: Status
    phase: str  # where it ended: "compile" or "run"
    message: str = ""
    us: float | None = None
    timeout_s: float | None = None  # the limit that a timeout exceeded
    # Seconds spent in each step.
    compile_s: float = 0.0
    check_s: float = 0.0
    time_s: float = 0.0
    kernel_metadata: KernelMetadata = field(default_factory=lambda: KernelMetadata())

    @property
    def cause(self) -> str:
        """The error's summary with numbers replaced by `#`, so that similar failures can be grouped."""
        return _cause(self.message)


def _cause(message: str) -> str:
    return re.sub(r"-?\d[\d.e+-]*", "#", summarize_error(message))


@dataclass(frozen=True)
class Trial:
    """One config that was tried on one shape, and its outcome."""

    config: Config
    outcome: Outcome
    finished_at: float  # Unix time

    @property
    def stress_tested(self) -> bool:
        """Whether the config has passed the check of many launches. No winner of an earlier release has had it."""
        return self.outcome.kernel_metadata.get("stress_tested", False)

    @property
    def host_knobs(self) -> Config:
        """The part of the config that host code uses, such as the number of splits."""
        host = self.outcome.kernel_metadata.get("host", ())
        return {name: self.config[name] for name in sorted(host) if name in self.config}

    @property
    def device_knobs(self) -> Config:
        """The part of the config that is passed to the Triton kernel."""
        host = self.outcome.kernel_metadata.get("host", ())
        return {name: value for name, value in self.config.items() if name not in host}

    @property
    def pinned(self) -> Config:
        """The device knobs plus the launch options that were used: the contents of an exported `triton.Config`.

        The options are explicit because `triton.Config`'s defaults can differ from those of a plain launch.
        """
        knobs = self.device_knobs
        options = {name: knobs.get(name, value) for name, value in _DEFAULT_LAUNCH_OPTIONS.items()}
        options |= self.outcome.kernel_metadata.get("options", {})
        return {name: value for name, value in sorted(knobs.items()) if name not in options} | options


class TrialTime(NamedTuple):
    """A correct trial's config and time, without the rest of its outcome."""

    config: Config  # shared between studies, so it must not be changed
    device_key: str  # the canonical text of its `Trial.device_knobs`
    us: float


@dataclass(frozen=True)
class Failure:
    """The number of a study's trials that failed for one cause, with the message and config of the first of them."""

    count: int
    status: Status
    phase: str
    message: str
    config: Config


@dataclass(frozen=True)
class Totals:
    """What `tuner best` shows of all a study's trials."""

    counts: dict[Status, int]
    failures: list[Failure]  # the commonest few, commonest first
    first_config: Config | None

    @classmethod
    def of(cls, trials: Sequence[Sequence[Any]], config_of: Callable[[Any], Config]) -> Self:
        """Counts trials that are given in order, each as its status, phase, message and an argument for `config_of`."""
        counted = Counter(trial[0] for trial in trials)
        groups = defaultdict(list)
        for status, phase, message, reference in trials:
            if status != "ok":
                groups[status, phase, _cause(message)].append((message, reference))
        commonest = sorted(groups.items(), key=lambda entry: -len(entry[1]))[:_MAX_FAILURES]
        failures = [
            Failure(len(group), status, phase, group[0][0], config_of(group[0][1]))
            for (status, phase, _), group in commonest
        ]
        first_config = config_of(trials[0][3]) if trials else None
        return cls({status: counted[status] for status in STATUSES}, failures, first_config)


@dataclass(frozen=True)
class Finalist:
    """A re-benchmarked config: its median time, and the 95% confidence interval of that median."""

    config: Config
    us: float
    low_us: float
    high_us: float


@dataclass(frozen=True)
class Rebenchmark:
    """The result of timing a study's fastest configs and the default again, interleaved, to choose the winner."""

    finalists: list[Finalist]  # the winner first
    default: Config  # the template's default config at that time
    seen_until: float  # when the newest trial that it considered finished; later trials make it out of date
    # The "effort" level and the "knobs" (search space) of the last search that stopped early. A search that asks for
    # no more than this has nothing left to do.
    coverage: dict[str, Any] | None = None


@dataclass(frozen=True)
class PeerTimes:
    """The times of a study's winner and of the template's peers (vendor baselines), measured interleaved."""

    ours: Finalist
    peers: dict[str, Finalist]  # by name; their configs are empty


@dataclass(frozen=True)
class StudySummary:
    """The result for one shape under one setup. Of its trials, it holds only those of the re-benchmark's finalists."""

    id: int
    setup: Setup
    shape: dict[str, Any]
    # Describes the shape keys for readers that do not load the template. "defaults" and "same_as" fill in omitted
    # keys, "sample" lists the keys that only describe test inputs, and "source" is the last search's --kernel.
    key_rules: dict[str, Any]
    stale: bool  # whether this kernel and device have since been searched under another setup
    known_trials: list[Trial]  # the finalists' trials, or in a `Study` all
    totals: Totals | None  # None if the reader did not ask for them
    rebenchmark: Rebenchmark | None
    work: dict[str, float] | None = None  # "flops" and "bytes" per call, if the template gives them
    ceilings: dict[str, float] | None = None  # the device's measured peak "gb_per_s", and TFLOP/s by dtype
    peer_times: PeerTimes | None = None

    def trial(self, config: Config) -> Trial | None:
        """Returns the trial of a config, or None if it is not among `known_trials`."""
        return next((trial for trial in self.known_trials if trial.config == config), None)

    @property
    def best(self) -> Finalist | None:
        """The re-benchmark's winner. None if there was no re-benchmark, or if the winner has failed since."""
        return self._valid_finalist(self.rebenchmark.finalists[0].config) if self.rebenchmark else None

    @property
    def default(self) -> Finalist | None:
        """The default config's time in the re-benchmark. None if it has none, or has failed since."""
        return self._valid_finalist(self.rebenchmark.default) if self.rebenchmark else None

    @property
    def rebenchmarked_at(self) -> float:
        """When the last trial that the re-benchmark saw ended, or 0 if there was no re-benchmark."""
        return self.rebenchmark.seen_until if self.rebenchmark else 0

    @property
    def gain(self) -> float | None:
        """The winner's speedup over the default."""
        best, default = self.best, self.default
        return default.us / best.us if best and default else None

    @property
    def counts(self) -> dict[Status, int]:
        """The number of trials with each status."""
        assert self.totals
        return self.totals.counts

    def rates(self, us: float) -> dict[str, float]:
        """Returns the "tflops" and "gb_per_s" of a call that takes `us` microseconds."""
        assert self.work
        return {"tflops": self.work["flops"] / us / 1e6, "gb_per_s": self.work["bytes"] / us / 1e3}

    @property
    def limits(self) -> dict[str, float] | None:
        """The device's peak "tflops" for this shape's dtype and its peak "gb_per_s", if they were measured."""
        tflops = (self.ceilings or {}).get(_PEAK_FIELDS.get(self.peak_dtype, ""))
        return {"tflops": tflops, "gb_per_s": self.ceilings["gb_per_s"]} if self.ceilings and tflops else None

    @property
    def peak_dtype(self) -> str:
        """The dtype whose compute peak applies. fp16 has that of bf16, as do 8 bits on a device with no fp8 matmul."""
        dtype = str((self.key_rules["defaults"] | self.shape).get("dtype", "bf16"))
        if dtype in ("fp8", "int8") and (self.ceilings or {}).get("tflops_8bit"):
            return "8-bit"
        return dtype if dtype in ("fp32", "tf32", "fp64") else "bf16"

    @property
    def key(self) -> dict[str, Any]:
        """The part of the shape that is known at run time, by which a table row is looked up."""
        return {name: value for name, value in self.shape.items() if name not in self.key_rules.get("sample", ())}

    @property
    def sample(self) -> dict[str, Any]:
        """The rest of the shape, which only describes the test inputs, such as a batch's sequence lengths."""
        key = self.key
        return {name: value for name, value in self.shape.items() if name not in key}

    @property
    def short_shape(self) -> dict[str, Any]:
        """The shape without the keys that have their default value, and with long sample values truncated."""
        same = {name: self.shape[other] for name, other in self.key_rules["same_as"].items() if other in self.shape}
        implied = self.key_rules["defaults"] | same
        explicit = {name: value for name, value in self.shape.items() if name not in implied or implied[name] != value}
        return {
            name: value if name in self.key or len(str(value)) <= _MAX_SAMPLE_TEXT else f"{value[:17]}..."
            for name, value in explicit.items()
        }

    @property
    def title(self) -> str:
        """The study's name in messages: `gemm m=64,n=64,k=64`."""
        return f"{self.setup.kernel} {format_kv(self.short_shape)}"

    @property
    def marks(self) -> list[str]:
        """The caveats to show beside its times: "interpreter" and "stale", where they apply."""
        return ["interpreter"] * self.setup.interpreted + ["stale"] * self.stale

    @property
    def tally(self) -> str:
        """The trial counts as text: `12 ok, 1 wrong`."""
        return ", ".join(f"{count} {status}" for status, count in self.counts.items() if count) or "none"

    def _valid_finalist(self, config: Config) -> Finalist | None:
        trial = self.trial(config)
        if not (self.rebenchmark and trial and trial.outcome.status == "ok"):
            return None
        return next((finalist for finalist in self.rebenchmark.finalists if finalist.config == config), None)


@dataclass(frozen=True)
class Study(StudySummary):
    """All stored results for one shape under one setup."""

    @property
    def trials(self) -> list[Trial]:
        """Every trial, in the order in which they finished."""
        return self.known_trials

    @property
    def failures(self) -> list[list[Trial]]:
        """The failed trials, grouped by status, phase and cause, with the largest group first."""
        groups = defaultdict(list)
        for trial in self.trials:
            if (outcome := trial.outcome).status != "ok":
                groups[outcome.status, outcome.phase, outcome.cause].append(trial)
        return sorted(groups.values(), key=lambda trials: -len(trials))


@dataclass(frozen=True)
class ShapeCalls:
    """How often a workload calls one shape of one kernel."""

    kernel: str
    shape: dict[str, Any]
    count: int
    # The configs that a captured program chooses from without tuning. Empty where that is the template's default.
    own_configs: list[Config] = field(default_factory=list)
    # A captured kernel's version, since two programs may have different kernels of one name. Empty for the current one.
    template: str = ""


@dataclass(frozen=True)
class Workload:
    """The calls of a captured program, a model or a file of shapes, as last searched on one model of device."""

    kind: WorkloadKind
    name: str
    device: str
    calls: list[ShapeCalls]


@dataclass(frozen=True)
class Screening:
    """Identifies one run of `tuner screen`, which compiles a shape's configs for a GPU that need not be present."""

    kernel: str
    template: str  # the template's version
    target: str  # such as "xpu:pvc"
    compiler: str
    shape: dict[str, Any]


@dataclass(frozen=True)
class Screened:
    """One config's result in a screening."""

    config: Config
    kernel_metadata: KernelMetadata  # the compiler's figures; empty if it did not compile
    error: str  # why it did not compile or does not fit the device, or ""
