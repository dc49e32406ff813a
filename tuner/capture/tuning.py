"""Captures a command, and searches and exports a capture. Only the functions that search import torch."""

import dataclasses
import itertools
import logging
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tuner import program
from tuner.capture import folder as captures
from tuner.capture.folder import CaptureOptions, Launch
from tuner.errors import BadInput, TunerError
from tuner.results import ExportResult, SearchResult, search_error
from tuner.search.options import ProgressFactory, SearchOptions
from tuner.tables.export import build_table, export_table, write_table
from tuner_db import canonical, format_kv, summarize_error

if TYPE_CHECKING:
    from tuner.benchmark.interface import Executor
    from tuner.capture.template import CapturedKernel

log = logging.getLogger(__name__)

_GRACE_S = 10


def run_command(
    command: Sequence[str],
    folder: Path,
    options: CaptureOptions,
    environment: Mapping[str, str] = {},
    quiet_stdout: bool = False,
) -> int:
    """Run a program once, capturing its launches. Return its exit status, which is 128 + N after signal N."""
    program.check_command(command)
    captures.create(folder, dataclasses.replace(options, program=command_name(command)))
    variables = program.environment_calling("tuner.capture.recorder:start") | dict(environment)
    # torch.compile would take the launches into its own graph and autotuner.
    variables |= {captures.FOLDER_VARIABLE: str(folder.absolute()), "TORCHDYNAMO_DISABLE": "1"}
    child = subprocess.Popen(command, env=variables, stdout=sys.__stderr__ if quiet_stdout else None)
    try:
        status = child.wait()
    finally:
        if child.poll() is None:
            child.send_signal(signal.SIGTERM)
            try:
                child.wait(_GRACE_S)
            except subprocess.TimeoutExpired:
                child.kill()
    return 128 - status if status < 0 else status


def command_name(command: Sequence[str]) -> str:
    """Return a program's name for reports, such as `python train.py`. Other arguments may be secret, so it has none."""
    name = Path(command[0]).name
    for previous, word in itertools.pairwise(command):
        if previous == "-m" and name.startswith("python"):
            return f"{name} -m {word}"
        if word.endswith(".py") and not word.startswith("-") and previous != "-c":
            return f"{name} {Path(word).name}"
    return name


def function_name(call: Callable[[], object]) -> str:
    """Return a function's name for reports, such as `step in train.py`. Lambdas are told apart by their line."""
    if not (code := getattr(call, "__code__", None)):
        return type(call).__name__
    line = f", line {code.co_firstlineno}" if code.co_name == "<lambda>" else ""
    return f"{code.co_name} in {Path(code.co_filename).name}{line}"


def read(folder: Path) -> list[Launch]:
    """Return a capture's launches, and warn of those that could not be recorded."""
    launches = captures.read_launches(folder)
    for line in captures.skipped_launches(folder):
        log.warning("Not captured: %s.", " ".join(line.split()))
    return launches


def kernels_to_verify(folder: Path) -> list["CapturedKernel"]:
    """Return the spec of each kernel in a capture, with every config that a search could have chosen."""
    from tuner.capture.template import CapturedKernel, by_kernel

    return [
        CapturedKernel(name, [each.folder for each in group], {}, widen=True, any_recorded=True)
        for name, group in by_kernel(read(folder)).items()
    ]


def widens(widen: bool | None, executor: "Executor") -> bool:
    """Return whether to widen. By default that is only on XPU, since libraries write their lists for NVIDIA."""
    return executor.backend == "xpu" if widen is None else widen


def search(
    folder: Path,
    patterns: Sequence[str],
    widen: bool,
    options: SearchOptions,
    executor: "Executor",
    db: str,
    progress: ProgressFactory,
) -> list[SearchResult]:
    """Search the kernels of a capture whose names match. A key whose configs have no majority gets no result."""
    from tuner.capture.template import CapturedKernel, by_kernel, shape_of
    from tuner.search import plan, scheduler
    from tuner.workloads.sources import Entry, WorkloadName

    groups = by_kernel(read(folder))
    recorded = captures.read_options(folder)
    settings = options.settings or recorded.settings
    set_knobs = {name.lower() for name in settings}
    groups = {name: group for name, group in groups.items() if captures.matches(name, patterns)}
    known = {"grf_mode"}.union(*map(_knob_names, groups.values()))
    if groups and (unknown := set_knobs - known):
        raise BadInput(
            f"no captured kernel has a knob named {', '.join(name for name in settings if name.lower() in unknown)}. "
            "An argument of a kernel with no autotuner is one only if --set named it in the capture, and the grid is "
            "a function"
        )
    wanted = {
        name: group for name, group in groups.items() if widen or group[0].autotuned or set_knobs & _knob_names(group)
    }
    if not wanted:
        advice = "check any --kernel" + ("" if widen else ", or add --widen to tune kernels that have none")
        raise BadInput(f"no kernel with an autotuner was captured: {advice}")

    only = [f"--kernel {each}" for each in dict.fromkeys([*recorded.patterns, *patterns])]
    workload: WorkloadName = "program", " ".join([recorded.program or folder.name, *only])
    entries = []
    for name, group in wanted.items():
        spec = CapturedKernel(name, [launch.folder for launch in group], settings, widen)
        template = spec.load()
        for launch in group:
            try:
                if executor.timing == "interpreter":
                    plan.check_interpretable(template, shape_of(launch))
                count = max(launch.calls, 1)
                entries.append(Entry(spec, template, shape_of(launch), count, Counter({workload: count})))
            except BadInput as error:
                log.warning("Left out %s: %s.", name, error)
    if not entries:
        raise BadInput("every captured launch is too large for Triton's interpreter: use a GPU, or smaller inputs")
    results = scheduler.run_search(entries, dataclasses.replace(options, settings={}), executor, db, progress)
    _warn_of_wrong_configs(results, wanted)
    return results


def export(
    out: Path, results: Sequence[SearchResult], db: str, allow_interpreter: bool, max_configs: int | None = None
) -> ExportResult:
    """Write the table of the kernels that were searched. It is empty if every one was left to its own autotuner."""
    if results and not any(result.best for result in results):
        raise TunerError(search_error(results))
    if not results:
        write_table(out, build_table([]))
        return ExportResult(out, rows=0, unchecked=0)
    kernels = sorted({result.kernel for result in results})
    return export_table(
        out, db, kernels=kernels, device="none", max_configs=max_configs, allow_interpreter=allow_interpreter
    )


def _knob_names(launches: Sequence[Launch]) -> set[str]:
    return {name.lower() for launch in launches for config in launch.listed for name in config}


def _warn_of_wrong_configs(results: Sequence[SearchResult], groups: Mapping[str, Sequence[Launch]]) -> None:
    from tuner.capture.configs import is_among

    for result in results:
        launch = next(each for each in groups[result.kernel] if canonical(each.shape) == canonical(result.shape))
        for trial in result.study.trials:
            if trial.outcome.status == "wrong" and is_among(trial.config, launch.listed):
                log.warning(
                    "WARNING: %s %s gives a wrong result with %s, which the program may be running today: %s.",
                    result.kernel,
                    format_kv(result.shape),
                    format_kv({name: value for name, value in trial.config.items() if value is not None}),
                    summarize_error(trial.outcome.message),
                )
