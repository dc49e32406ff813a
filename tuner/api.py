"""The Python API. Each function does what the command of its name does, and its keywords mirror the command's options.

    from tuner import api

    [result] = api.search(kernel="gemm", shapes=["32x48x64"], device="cpu", trials=3, db="a.db")
    print(result.best.config, result.best.us)

Bad input raises `BadInput`, and any other failure `TunerError`. Warnings go to the "tuner" logger. `db` defaults to
$TUNER_DB, and then to tuner.db. Only the functions that use a device import torch.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tuner.benchmark.early_start import spare_workers
from tuner.errors import BadInput, ComparisonFailed, TunerError
from tuner.files import check_replaceable, write_atomically
from tuner.kernel_names import Kernel, stored_kernels
from tuner.results import ExportResult, SearchResult, TimedConfig, VerifyResult
from tuner.search.options import (
    ProgressFactory,
    Sampler,
    SearchOptions,
    check_choice,
    check_count,
    no_progress,
    parse_duration,
)
from tuner.workloads import vllm_batch_sizes
from tuner_db import Store, StoreError

if TYPE_CHECKING:
    from tuner.workloads.sources import Entry

__all__ = [
    "BadInput",
    "ComparisonFailed",
    "ExportResult",
    "SearchResult",
    "TimedConfig",
    "TunerError",
    "VerifyResult",
    "best",
    "export",
    "report",
    "search",
    "tune",
    "verify",
]

PathLike: TypeAlias = str | os.PathLike[str]
Kernels: TypeAlias = "Kernel | Iterable[Kernel] | None"
ShapeLike: TypeAlias = "PathLike | Mapping[str, Any] | Entry"

TABLE_SUFFIXES = (".py", ".json")
EXPORT_FORMATS = ("table", "vllm")
REPORT_FORMATS = ("html", "csv", "md", "json")
_MAX_ITEMS = 1_000_000


def search(
    kernel: Kernels = None,
    shapes: "ShapeLike | Iterable[ShapeLike]" = (),
    *,
    model: PathLike | None = None,
    tp: int | None = None,
    ep: int | None = None,
    tokens: Sequence[int] | None = None,
    context: int | None = None,
    train: bool = False,
    capture: PathLike | None = None,
    widen: bool | None = None,
    device: str = "auto",
    ray: str | None = None,
    timer: str | None = None,
    effort: str | None = None,
    trials: int | None = None,
    time: str | float | None = None,
    timeout: str | float = 60,
    exhaustive: bool = False,
    set: Mapping[str, Any] | None = None,
    retry: str | None = None,
    peers: bool = False,
    ratios: bool = False,
    sampler: Sampler = "guided",
    seed: int = 0,
    db: PathLike | None = None,
    progress: ProgressFactory = no_progress,
) -> list[SearchResult]:
    """Find each shape's fastest correct config, and store every trial. Calling it again resumes the search.

    Args:
        kernel: A built-in's name, "FILE.py:NAME", a `Template`, or several. By default, those of the model or files.
        shapes: Each is a text such as "64x64x64,bias=1", a dict of keys, or the path of a file of shapes.
        train: Take the model's shapes from a training step, with its backward pass, and not from inference.
        capture: A folder from `tuner capture`, in place of shapes. `kernel` then holds patterns of kernels' names.
        widen: For a capture, also search warps, stages and the GRF mode. By default, only on XPU.
        time: Seconds, or a text such as "5m", for all shapes together. `timeout` limits one compile and one run.
        set: Values that replace a knob's own, as in {"BLOCK_M": [64, 128]}.
        peers: Also time the baselines, such as cuBLAS, and the device's peak rates, for reports.
        ratios: Time the baselines once beside each new winner, for `accelerate`. A model's search always does.
        sampler: "guided" (our Gaussian process), "tpe", "random", or an instance of any Optuna sampler.
        progress: Called with each shape's label. It returns a function of (trials done, total, best microseconds).

    Returns:
        One result for each shape and model of device. Its `best` is None if no config was correct.
    """
    _check_progress(progress)
    options = SearchOptions(
        trials=trials,
        time_s=None if time is None else parse_duration(time),
        timeout_s=parse_duration(timeout),
        exhaustive=exhaustive,
        settings=_settings(set),
        retry=retry,
        seed=seed,
        effort=effort,
        sampler=sampler,
        peers=peers,
        ratios=ratios or model is not None,
    )
    counts = None if tokens is None else _as_list(tokens)
    for name, value in (("tp", tp), ("ep", ep), ("context", context), *(("tokens", count) for count in counts or ())):
        check_count(name, value)
    with spare_workers(str(device) if ray is None else None) as spare:
        from tuner.search import scheduler
        from tuner.workloads import sources

        executor = scheduler.choose_executor(str(device), ray, timer, spare)
        if capture is not None:
            from tuner.capture import tuning

            if _as_list(shapes) or model or tp or ep or tokens or context or train:
                raise BadInput("a capture has its own shapes: drop --shape, --shapes and --model")
            widen = tuning.widens(widen, executor)
            with _database(db) as location:
                patterns = list(map(str, _kernel_list(kernel)))
                return tuning.search(Path(capture), patterns, widen, options, executor, location, progress)
        if widen:
            raise BadInput("--widen is for a capture: add --capture, or widen a template's space with --set")
        given = sources.Sources.of(_kernel_list(kernel), _as_list(shapes), model, tp, counts, context, ep, train)
        entries = sources.gather(given)
        with _database(db) as location:
            return scheduler.run_search(entries, options, executor, location, progress)


def tune(
    call: Callable[[], Any],
    space: Mapping[str, Any] | None = None,
    reference: Any = None,
    *,
    out: PathLike | None = None,
    **options: Any,
) -> list[SearchResult]:
    """Tune the Triton kernels that a function launches, and pin the winners in this process.

    Args:
        call: A function of no arguments. It is run once to capture its launches, and again if there is a reference.
        space: Values that replace a knob's own, as `set` does in `search`.
        reference: What `call` must return with the winners, or a function of no arguments that gives it.
        out: Also write the table to this .py or .json file.
        options: Keywords of `search`, such as `widen`, `effort` and `db`.
    """
    import triton

    from tuner import backends
    from tuner.capture import call as calls
    from tuner.capture import folder, recorder, tuning

    if not callable(call):
        raise BadInput(f"call is a {type(call).__name__}: give a function, such as `lambda: my_launcher(x, w)`")
    if out is not None:
        check_replaceable(table_path(out), "table")
    interpreted = triton.knobs.runtime.interpret
    if not interpreted and backends.choose_device("auto").timing == "interpreter":
        raise BadInput("torch sees no GPU to run the call on: set TRITON_INTERPRET=1 before importing Triton")
    options = {"device": "cpu" if interpreted else "auto", "set": space} | options
    patterns = list(map(str, _kernel_list(options.get("kernel"))))
    with tempfile.TemporaryDirectory(prefix="tuner-") as scratch:
        captured, table = Path(scratch, "capture"), Path(scratch, "table.json")
        settings, name = _settings(options["set"]), tuning.function_name(call)
        folder.create(captured, folder.CaptureOptions(patterns, settings=settings, program=name))
        with recorder.recording(captured):
            call()
        results = search(capture=captured, **options)
        with _database(options.get("db")) as location:
            tuning.export(table, results, location, allow_interpreter=True)
            calls.pin_and_check(table, call, reference)
            if out is not None:
                tuning.export(Path(out), results, location, allow_interpreter=True)
    return results


def best(kernel: Kernels = None, *, db: PathLike | None = None) -> list[SearchResult]:
    """Return the stored result of every shape, of the given kernels or of all. Stale ones are included, and marked."""
    with _database(db) as location, Store(location) as store:
        studies = store.summaries(*stored_kernels(store, _kernel_list(kernel)))
        return [SearchResult.of(study, db=store.database.dialect.location) for study in studies]


def export(
    out: PathLike,
    *,
    format: str = "table",
    kernel: Kernels = None,
    max_configs: int | None = None,
    device: str = "auto",
    allow_interpreter: bool = False,
    db: PathLike | None = None,
    progress: ProgressFactory = no_progress,
) -> ExportResult:
    """Write the stored winners to a .py or .json table, after checking each on nearby shapes if there is a device.

    Args:
        format: "table", or "vllm" to write the rows of `vllm-moe` into the folder `out`, as vLLM's config files.
        kernel: Export only this kernel, or these. Rows of your own template are checked only if it is given here.
        max_configs: Keep this many configs of each template, those that lose least over all its shapes.
        device: Where rows are checked: "auto" (a GPU, if there is one), a device, or "none".
    """
    from tuner.tables.export import export_table

    check_choice("format", format, EXPORT_FORMATS)
    kernels = _kernel_list(kernel)
    if for_vllm := format == "vllm":
        if any(str(each).lower() != vllm_batch_sizes.KERNEL for each in kernels):
            raise BadInput(f"vLLM reads only the configs of {vllm_batch_sizes.KERNEL}: drop --kernel, or --format vllm")
        kernels = [vllm_batch_sizes.KERNEL]
    out = Path(out) if for_vllm else table_path(out)
    check_count("max_configs", max_configs)
    _check_progress(progress)
    with _database(db) as location:
        return export_table(
            out,
            location,
            kernels=kernels,
            device=str(device),
            must_check=str(device).lower() != "auto",
            max_configs=max_configs,
            allow_interpreter=allow_interpreter,
            for_vllm=for_vllm,
            progress=progress,
        )


def verify(
    table: PathLike,
    *,
    kernel: Kernels = (),
    capture: PathLike | None = None,
    device: str = "auto",
    timer: str | None = None,
    slack: float = 10,
    strict: bool = False,
    retune: bool = False,
    db: PathLike | None = None,
    progress: ProgressFactory = no_progress,
) -> list[VerifyResult]:
    """Check and time a table's rows again, as after an upgrade. A row that fails is returned, and not raised.

    Args:
        kernel: Your own templates, one or several. Rows of unknown templates are skipped.
        capture: A folder from `tuner capture`, which has the code and the inputs for the rows of its kernels.
        slack: The slowdown that is allowed, in percent.
        strict: Count a skipped row as failed.
        retune: Search the rows that fail again, and store the others in `db`, so that `export` writes a whole table.
    """
    _check_slack(slack)
    _check_progress(progress)
    with spare_workers(str(device)) as spare:
        from tuner import backends, templates
        from tuner.backends.base import TIMERS
        from tuner.tables.verify import VerifyOptions, verify_table

        check_choice("timer", timer, TIMERS)
        chosen, specs = backends.choose_device(str(device), timer), list(map(templates.spec_of, _kernel_list(kernel)))
        if capture is not None:
            from tuner.capture import tuning

            specs += tuning.kernels_to_verify(Path(capture))
        with _database(db) as location:
            options = VerifyOptions(location, specs, slack / 100, retune, strict)
            return verify_table(Path(table), options, chosen, progress, spare)


def report(
    out: PathLike | None = None,
    *,
    format: str | None = None,
    compare: PathLike | Sequence[PathLike] | None = None,
    fail_on: str | Iterable[str] | None = None,
    slack: float = 0,
    db: PathLike | None = None,
) -> str:
    """Return the dashboard as a self-contained HTML page, or its summary table, and write it to `out` if that is given.

    Args:
        format: "html", "csv", "md" or "json". It defaults to the suffix of `out`, and then to "html".
        compare: A device, a Triton version or a database to compare the results with; or two of them, before and after.
        fail_on: Verdicts, such as ["slower", "failed"]. If a shape has one, or no shape could be compared,
            `ComparisonFailed` is raised after `out` is written. "failed" also covers configs that are newly wrong,
            and "slower" a slowdown that is too noisy to judge.
        slack: The slowdown that `fail_on` allows, in percent.
    """
    from tuner import dashboard, report_gate

    check_choice("format", format, REPORT_FORMATS)
    if path := None if out is None else Path(out):
        allowed = (format,) if format else REPORT_FORMATS
        if (format := path.suffix.lower().removeprefix(".")) not in allowed:
            raise BadInput(f"{path} must end in .{' or .'.join(allowed)}")
        check_replaceable(path, "report")
    if len(sides := [str(side) for side in _as_list(compare or ())]) > 2:
        raise BadInput(f"compare has {len(sides)} items: give one, or two for before and after")
    before, after = [*sides, None, None][:2]
    verdicts = None if fail_on is None else report_gate.parse_verdicts(_as_list(fail_on))
    _check_slack(slack)
    if verdicts and not before:
        raise BadInput("--fail-on judges a comparison: add --compare OLD NEW")
    if slack and "slower" not in (verdicts or ()):
        raise BadInput("--slack is the slowdown that --fail-on allows: add --fail-on slower")
    with _database(db) as location:
        text = dashboard.render_report(location, format or "html", before, after)
        comparison = dashboard.read_comparison(location, before, after) if verdicts and before else None
    if path:
        write_atomically(path, text)
    if comparison and verdicts and (reason := report_gate.failure(comparison, verdicts, slack / 100)):
        raise ComparisonFailed(reason, text)
    return text


@contextlib.contextmanager
def _database(db: PathLike | None) -> Iterator[str]:
    """Give the database's location, and turn an error in using it into BadInput."""
    try:
        yield os.environ.get("TUNER_DB") or "tuner.db" if db is None else os.fspath(db)
    except StoreError as error:
        raise BadInput(str(error)) from error


def table_path(out: PathLike) -> Path:
    if Path(out).suffix.lower() not in TABLE_SUFFIXES:
        raise BadInput(f"{out} must end in {' or '.join(TABLE_SUFFIXES)}")
    return Path(out)


def _settings(values: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """Convert a dict of knobs' values to the texts that --set gives."""
    if not isinstance(values, Mapping | None):
        raise BadInput(f'set is {values!r}: give a dict, such as {{"BLOCK_M": [64, 128]}}')
    return {knob: [str(value) for value in _as_list(listed)] for knob, listed in (values or {}).items()}


def _check_slack(slack: object) -> None:
    if not (isinstance(slack, int | float) and slack >= 0):
        raise BadInput(f"slack is {slack!r}: give a percentage, 0 or more")


def _check_progress(progress: object) -> None:
    if not callable(progress):
        raise BadInput(f"progress is {progress!r}: give a function of a label, or leave it out")


def _kernel_list(kernel: Kernels) -> list[Kernel]:
    return [] if kernel is None else _as_list(kernel)


def _as_list(value: Any) -> list[Any]:
    """Accept one item in place of a list of them."""
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        return [value]
    if len(items := list(itertools.islice(value, _MAX_ITEMS + 1))) > _MAX_ITEMS:
        raise BadInput(f"a list of shapes or values is over the limit of {_MAX_ITEMS:,} items: give fewer")
    return items
