"""The typed results of `tuner.api`. Their fields are those of the commands' JSON output."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tuner.errors import BadInput, TunerError, unknown_name
from tuner_db import Status, Store, StoreError, Study, StudySummary, format_kv, summarize_error

if TYPE_CHECKING:
    import optuna

INTERPRETER_NOTE = "Interpreter times say nothing about a GPU: they only show that these configs are correct."


@dataclass(frozen=True)
class TimedConfig:
    """A config, and its time in microseconds from the re-benchmark. `us` is None for a default that failed."""

    config: dict[str, Any]
    us: float | None


@dataclass(frozen=True)
class Versions:
    """The versions that a result was measured with. A search under other ones makes it stale."""

    template: str
    triton: str
    driver: str


class TrialCounts(dict[Status, int]):
    """How many of a shape's stored trials have each status, as `counts["ok"]` or `counts.ok`."""

    ok = property(lambda self: self["ok"])
    wrong = property(lambda self: self["wrong"])
    invalid = property(lambda self: self["invalid"])
    crash = property(lambda self: self["crash"])
    timeout = property(lambda self: self["timeout"])


@dataclass(frozen=True)
class SearchResult:
    """The state of one shape's search on one model of device."""

    kernel: str
    shape: dict[str, Any]
    sample: dict[str, Any]  # what else the measured inputs were made from
    device: str  # the model's name
    timing: str  # "device" or "interpreter"
    stale: bool
    versions: Versions
    best: TimedConfig | None  # None if no config is correct, or the search has not finished
    default: TimedConfig
    trials: TrialCounts
    measured: int | None  # the trials that this call ran; None in the results of `best`

    @classmethod
    def of(
        cls,
        study: StudySummary,
        default: dict[str, Any] | None = None,
        measured: int | None = None,
        db: str | None = None,
    ) -> Self:
        """Build the result of a stored study. `default` is the template's default config, where that is known.

        `db` is where to read the trials, if `study` is only a summary and they are asked for.
        """
        assert study.totals
        best, setup = study.best, study.setup
        if default is None:
            # A search starts with its default.
            default = study.rebenchmark.default if study.rebenchmark else study.totals.first_config
        result = cls(
            kernel=setup.kernel,
            shape=study.key,
            sample=study.sample,
            device=setup.device,
            timing=setup.timing,
            stale=study.stale,
            versions=Versions(setup.template, setup.triton, setup.driver),
            best=TimedConfig(best.config, best.us) if best else None,
            default=TimedConfig(default, study.default.us if study.default else None),  # type: ignore[arg-type]
            trials=TrialCounts(study.counts),
            measured=measured,
        )
        # Not a field, so that `repr`, `==` and `dataclasses.asdict` see only the public ones.
        vars(result).update(_summary=study, _db=db)
        return result

    @property
    def summary(self) -> StudySummary:
        """The stored study without its trials. It is internal, and may change between releases."""
        return vars(self)["_summary"]

    @functools.cached_property
    def study(self) -> Study:
        """The stored study with all its trials, which a result of `best` reads on first use. It is internal too."""
        if isinstance(summary := self.summary, Study):
            return summary
        try:
            with Store(vars(self)["_db"]) as store:
                # A file that has been replaced since may hold another shape under the same id.
                for each in store.summaries(self.kernel, counted=False):
                    if (each.setup, each.shape) == (summary.setup, summary.shape):
                        return store.study(each.id)
        except StoreError as error:
            raise BadInput(str(error)) from error
        raise BadInput(f"the database no longer holds the trials of {summary.title}: call `best` again")

    def with_study(self, study: Study) -> Self:
        """Return the result for a newer reading of the same study. It is internal too."""
        return self.of(study, self.default.config, self.measured)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--json` prints it."""
        fields = dataclasses.asdict(self) | {"trials": dict(self.trials)}
        return {name: value for name, value in fields.items() if name != "measured" or value is not None}

    def to_optuna(self) -> "optuna.Study":
        """Return the shape's trials as an in-memory Optuna study, for Optuna's plots and dashboard.

        Each knob is a categorical parameter, and a trial's value is its time in microseconds from the search. A
        trial that is not `ok` has the state FAIL. Every trial has the user attributes `status` and `message`.
        """
        from tuner.search.samplers import to_optuna_study

        return to_optuna_study(self.study)


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote."""

    path: Path
    rows: int
    unchecked: int  # rows that have not been checked on nearby shapes
    remarks: list[str] = field(default_factory=list)  # such as what `max_configs` cost


@dataclass(frozen=True)
class VerifyResult:
    """The verdict on one row of a table. Times are in microseconds, and None where nothing was timed."""

    kernel: str
    device: str
    shape: dict[str, Any]
    status: str  # "ok", "wrong", "regressed" or "skipped"
    reason: str
    us: float | None
    table_us: float | None
    default_us: float | None
    timing: str  # "device" or "interpreter"
    # What `us` was judged against: "default" and "table", where they apply. If neither, only correctness was checked.
    compared_with: list[str] = field(default_factory=list)
    strict: bool = False  # whether being skipped is a failure

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "regressed") or (self.strict and self.status == "skipped")

    def to_dict(self) -> dict[str, Any]:
        """Return the row as `verify --json` prints it. That output gives `timing` once, and not in each row."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in ("timing", "strict")}


def studies_of_one_setup(studies: list[StudySummary], device: str | None) -> list[StudySummary]:
    """Return the current studies on a device model. Raise BadInput unless they are of one kernel and one model."""
    current = [study for study in studies if any(study.counts.values()) and not study.stale]
    if not current:
        raise TunerError("there are no results yet: run `tuner search`")
    chosen = [study for study in current if device is None or study.setup.device.lower() == device.lower()]
    if not chosen:
        raise unknown_name("device", str(device), (study.setup.device for study in current))
    for option in ("kernel", "device"):
        if len(names := sorted({getattr(study.setup, option) for study in chosen})) > 1:
            raise BadInput(f"there are results for {' and '.join(names)}: choose one with --{option}")
    return chosen


def format_results(results: Sequence[SearchResult], heading: Callable[[str], str] = str) -> str:
    """Return the text that `tuner search` and `tuner best` print. `heading` styles each result's first line."""
    lines = []
    for study in (result.summary for result in results):
        lines.append(heading(f"{study.title} on {study.setup.device}") + "".join(f" [{mark}]" for mark in study.marks))
        lines += [f"  {label:<8} {text}" for label, text in _detail_lines(study)]
    if any(result.timing == "interpreter" for result in results):
        lines.append(INTERPRETER_NOTE)
    return "".join(f"{line}\n" for line in lines)


def search_error(results: Sequence[SearchResult]) -> str | None:
    """Return the message with which a search fails if a shape has no correct config, and otherwise None."""
    if not (failed := [result.summary for result in results if result.best is None]):
        return None
    causes = "; ".join(_failure_lines(failed[0])[:3])
    return f"no correct config for {', '.join(study.title for study in failed)}: {causes}"


def _failure_lines(study: StudySummary) -> list[str]:
    """Return one line for each of the commonest causes of failure, commonest first."""
    assert study.totals
    return [
        f"{each.count} {each.status} at {each.phase}: {summarize_error(each.message)} "
        f"(such as {format_kv(each.config)})"
        for each in study.totals.failures
    ]


def _detail_lines(study: StudySummary) -> Iterator[tuple[str, str]]:
    best, default = study.best, study.default
    if best is None:
        yield "best", "none yet: run the search again to finish it" if study.counts["ok"] else "no correct config"
    elif best == default:
        yield "best", f"{best.us:,.2f} us  {format_kv(best.config)}  (the default: nothing beat it beyond the noise)"
    else:
        gain = f"  ({study.gain:.2f}x the default)" if default else ""
        yield "best", f"{best.us:,.2f} us  {format_kv(best.config)}{gain}"
        yield "default", f"{default.us:,.2f} us  {format_kv(default.config)}" if default else "failed"
    yield "trials", study.tally
    for cause in _failure_lines(study):
        yield "", cause
