"""The one interface through which configs are measured.

An `Executor` opens a `DeviceSession` on each of its devices, and a session gives a `Benchmarker` for each shape:

    with executor.sessions(kernel, timeout_s, max_shapes=1) as groups, groups[0][0] as session:
        benchmarker = session.benchmarker(shape, seed=0)
        outcome = benchmarker.submit(config).result()

local.py implements it for this host's devices, ray.py for a cluster's, and search/replay.py for recorded times.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, Self, TypeVar

from tuner.backends.base import DeviceInfo
from tuner.templates import TemplateSpec
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape, Template

P = ParamSpec("P")
T = TypeVar("T")

# Each config's time in microseconds, round by round.
RoundTimes = list[list[float]]


class PeerRounds(NamedTuple):
    """The times of a config and of the template's peers, from the same rounds."""

    ours: list[float]
    peers: dict[str, list[float]]
    errors: dict[str, str]  # why a peer did not run


@dataclass(frozen=True)
class PeakRates:
    """The best rates that a device reaches with its vendor's libraries. They are stored as `ceilings`."""

    tflops: float  # of a large bf16 matmul
    gb_per_s: float  # of a large copy, counting reads and writes
    tflops_8bit: float = 0.0  # of an fp8 matmul, where torch has one for the device
    tflops_fp32: float = 0.0
    tflops_tf32: float = 0.0  # of an fp32 matmul that may round to TF32


class Benchmarker(Protocol):
    """Measures configs of one template on one shape and one device. A config's failure is returned, not raised."""

    @property
    def max_in_flight(self) -> int:
        """How many trials to keep submitted, so that no compile worker idles."""

    def precompiled(self) -> Sequence[Config]:
        """Return the configs that need no compile, because they were compiled for another shape or in advance."""

    def submit(self, config: Config, best_us: float = math.inf) -> Future[Outcome]:
        """Start a trial: compile the config, check its output, and time it.

        A config far slower than `best_us` is timed only once, so pass 0 where only correctness matters.
        """

    def cancel_pending(self) -> None:
        """Keep submitted trials that have not reached the device from running."""

    def recheck(self, config: Config, best_us: float = 0.0) -> Outcome:
        """Run a config's trial again, on other random inputs."""

    def stress_test(self, config: Config) -> Outcome:
        """Check a config on enough launches to find a race. The outcome has no time."""

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes | Outcome:
        """Time several configs in alternating rounds. Return their times, or the failure that stopped the rounds."""

    def time_with_peers(self, config: Config) -> PeerRounds:
        """Time a config and the template's peers in alternating rounds."""


class Precompiler(Protocol):
    """Does work for later shapes on idle compile workers."""

    def apply(self, function: Callable[Concatenate[Template, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function of the template in a worker, where it does not compete for this process's GIL."""

    def precompile(self, shape: Shape, configs: Iterable[Config], due: bool = False) -> None:
        """Compile configs in the background. Return once all have started, or the shape's search has.

        `due` configs count as the shape's own compiles, and not as precompiled, so its search stops no earlier.
        """


class DeviceSession(Protocol):
    """One template loaded on one device.

    Entering waits until the device is ready, and sets the attributes below. Leaving frees the device, and is safe from
    any thread at any time.
    """

    label: str
    setup: Setup
    info: DeviceInfo
    check_version: str

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    @property
    def precompiler(self) -> Precompiler | None:
        """None if there is no compile worker to spare."""

    def precompiler_of(self, kernel: TemplateSpec) -> Precompiler | None:
        """Return a precompiler for a kernel that a later session of the same executor will search."""

    def lock_device(self) -> float:
        """Wait until no other search uses the device, and hold it from then on. Return the seconds waited."""

    def benchmarker(self, shape: Shape, seed: int, reference: Config | None = None) -> Benchmarker:
        """Return a benchmarker for a shape. The seed fixes its random inputs.

        A `ConsensusTemplate` compares outputs with that of the config `reference`, and with none only finds overruns.
        """

    def measure_peak_rates(self) -> PeakRates:
        """Time a large matmul and a large copy on the device."""


class Executor(Protocol):
    """The devices that a search runs on."""

    @property
    def timing(self) -> str:
        """Either "device", or "interpreter" if kernels run in Triton's interpreter."""

    @property
    def backend(self) -> str:
        """The kind of device, as `--device` names it. It is "auto" for a cluster whose kind was not given."""

    def keeping_workers(
        self, first: TemplateSpec | None, timeout_s: float, max_trials: float
    ) -> AbstractContextManager["Executor"]:
        """Return an executor whose workers serve one kernel after another, to save their start-up for each.

        With no `first` kernel, the workers start without opening a device.
        """

    def sessions(
        self, kernel: TemplateSpec, timeout_s: float, max_shapes: int, max_trials: float = math.inf
    ) -> AbstractContextManager[Sequence[Sequence[DeviceSession]]]:
        """Start a session on each device, grouping those that are known to be of one model.

        `timeout_s` limits each compile and each run. The other limits only keep a small job from starting idle workers.
        """
