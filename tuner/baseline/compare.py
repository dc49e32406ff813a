"""Compiles a baseline's configs again, to compare the results with it or to update it.

The database is not used: a built-in's stored results are keyed by a version that an edit to its kernel may not change.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuner import screen, templates
from tuner.backends import choose_target
from tuner.baseline import file
from tuner.errors import BadInput, TunerError
from tuner.search import space
from tuner.search.options import ProgressFactory
from tuner.workloads import shapes
from tuner_db import canonical, format_kv, summarize_error
from tuner_kernels.template import Config

log = logging.getLogger(__name__)

FAILING = ("failed", "worse", "missing")
# In display order.
VERDICTS = (*FAILING, "better", "same", "skipped")
_FEATURES = {"matrix_unit": "matrix instructions", "block_loads": "block loads"}

Row = dict[str, Any]  # a config's result, as `file.Entry.configs` holds it


@dataclass(frozen=True)
class Selection:
    """A baseline, and the values of --kernel, --shape and --target, which choose among its entries."""

    path: Path
    kernel: str | None = None
    shape: str | None = None
    target: str | None = None

    def choose(self, entries: list[file.Entry]) -> list[file.Entry]:
        """Returns the entries that match."""
        if self.target:
            entries = [entry for entry in entries if entry.target == self.target.lower()]
        if self.kernel:
            entries = [entry for entry in entries if entry.kernel == file.stored_kernel(self.kernel, self.path)]
        if self.shape:
            if not self.kernel:
                raise BadInput("--shape is a shape of one kernel: add --kernel")
            template = templates.load(self.kernel)
            shape = shapes.parse(template, self.shape)
            entries = [entry for entry in entries if shapes.complete(template, entry.shape) == shape]
        return entries


class _Current:
    """An entry's kernel, shape and target, with today's template and compiler."""

    def __init__(self, entry: file.Entry, path: Path) -> None:
        self.entry, self._kernel = entry, file.kernel_spec(entry, path)
        try:
            template, self.target = templates.load(self._kernel), choose_target(entry.target)
            self._shape = shapes.complete(template, entry.shape)
            self.space = space.build(template, self._shape, self.target.hardware, {})
        except BadInput as error:
            raise BadInput(f"cannot screen {entry.title} of {path}: {error}") from error

    def completed(self, config: Config) -> Config:
        """Returns a stored config with any knob that was added since at its default value."""
        return self.space.default | config

    def compile(self, configs: list[Config], timeout_s: float, progress: ProgressFactory) -> dict[str, Row]:
        """Compiles the default and those of the configs that are still legal. Returns the results by config."""
        legal = space.distinct([self.space.default, *filter(self.space.allows, map(self.completed, configs))])
        update = progress(f"{self.entry.kernel} for {self.entry.target}")
        rows = {}
        with screen.compile_pool(self._kernel, self._shape, self.target, len(legal)) as pool:
            for screened in screen.compile_configs(pool, legal, timeout_s, update):
                error = summarize_error(screened.error)
                rows[canonical(screened.config)] = screen.as_row(replace(screened, error=error))
        return rows

    def updated(self, configs: list[Config], timeout_s: float, progress: ProgressFactory) -> file.Entry:
        """Returns the entry with today's results for these configs."""
        rows = list(self.compile(configs, timeout_s, progress).values())
        if all(row["error"] for row in rows):
            raise TunerError(f"no config of {self.entry.title} compiled, so nothing was written: {rows[0]['error']}")
        return replace(
            self.entry, shape=self._shape, compiler=self.target.compiler, default=self.space.default, configs=rows
        )


def compare(selection: Selection, slack: float, timeout_s: float, progress: ProgressFactory) -> list[dict[str, Any]]:
    """Returns each chosen entry with a verdict on each config. `slack` is the share by which spills may grow."""
    found = []
    for current in _chosen(selection, _read(selection.path)):
        entry, compiler = current.entry, current.target.compiler
        if compiler != entry.compiler:
            text = "The baseline of %s is from another compiler (%s, and now %s), which may explain any change."
            log.warning(text, entry.title, entry.compiler, compiler)
        rows = current.compile([row["config"] for row in entry.configs], timeout_s, progress)
        results = [_result(old, rows.get(canonical(current.completed(old["config"]))), slack) for old in entry.configs]
        if current.completed(entry.default) != current.space.default:
            results += _default_results(entry, rows[canonical(current.space.default)], slack)
        results.sort(key=lambda result: VERDICTS.index(result["verdict"]))
        head = {"kernel": entry.kernel, "shape": entry.shape, "target": entry.target}
        found.append(head | {"baseline_compiler": entry.compiler, "compiler": compiler, "results": results})
    return found


def failure(screenings: list[dict[str, Any]]) -> str | None:
    """Returns why the result of `compare` fails, or None if it passes."""
    verdicts = [result["verdict"] for each in screenings for result in each["results"]]
    if counts := ", ".join(f"{verdicts.count(name)} {name}" for name in FAILING if name in verdicts):
        return f"{counts} of {len(verdicts)} config(s): if that is intended, run this again with --update"
    if set(verdicts) <= {"skipped"}:
        return "nothing was compared, since the baseline has no config that compiled: add some with --update"
    return None


def add(path: Path, options: screen.ScreenOptions, progress: ProgressFactory) -> list[file.Entry]:
    """Screens a kernel and shape for a target, and writes that entry, in place of any earlier one. Returns it."""
    _check_writable(path)
    entries = file.read(path) if path.exists() else []
    replaced = Selection(path, options.kernel, options.shape, options.target).choose(entries)
    _, _, shape, configs = screen.plan(options)
    blank = file.Entry(file.stored_kernel(options.kernel, path), shape, options.target.lower(), "", {}, [])
    new = [_Current(blank, path).updated(configs, options.timeout_s, progress)]
    file.write(path, [entry for entry in entries if entry not in replaced] + new)
    return new


def update(selection: Selection, timeout_s: float, progress: ProgressFactory) -> list[file.Entry]:
    """Writes today's results for the chosen entries' configs, without those that are no longer legal. Returns them."""
    entries = _read(selection.path)
    _check_writable(selection.path)
    chosen = _chosen(selection, entries)
    new = [each.updated([row["config"] for row in each.entry.configs], timeout_s, progress) for each in chosen]
    replaced = [each.entry for each in chosen]
    file.write(selection.path, [entry for entry in entries if entry not in replaced] + new)
    return new


def _read(path: Path) -> list[file.Entry]:
    if not os.path.exists(path):
        raise BadInput(f"there is no baseline at {path}: write one with --kernel, --shape, --target and --update")
    return file.read(path)


def _chosen(selection: Selection, entries: list[file.Entry]) -> list[_Current]:
    if not entries:
        raise BadInput(f"{selection.path} has no screenings: add one with --kernel, --shape, --target and --update")
    if not (chosen := selection.choose(entries)):
        raise BadInput(f"{selection.path} has no such screening: add it with --kernel, --shape, --target and --update")
    # All are loaded before any is compiled, so that a mistake shows at once.
    return [_Current(entry, selection.path) for entry in chosen]


def _check_writable(path: Path) -> None:
    if not (os.path.isdir(folder := path.resolve().parent) and os.access(folder, os.W_OK | os.X_OK)):
        raise BadInput(f"cannot write {path} ({folder} is not a folder that you may write in): make it first")


def _default_results(entry: file.Entry, new_default: Row, slack: float) -> list[dict[str, Any]]:
    """Compares a new default config with the old one, since that is what runs on a shape that is not tuned."""
    results = [_result(old, new_default, slack) for old in entry.configs if old["config"] == entry.default]
    note = f"the new default, against {format_kv(entry.default)}"
    return [each | {"reason": "; ".join(filter(None, (each["reason"], note)))} for each in results]


def _result(old: Row, new: Row | None, slack: float) -> dict[str, Any]:
    verdict, reason = _verdict(old, new, slack)
    return {"config": (new or old)["config"], "verdict": verdict, "reason": reason, "before": old, "after": new}


def _verdict(old: Row, new: Row | None, slack: float) -> tuple[str, str]:
    if old["error"]:
        return ("better", "it now compiles and fits") if new and not new["error"] else ("skipped", old["error"])
    if new is None:
        return "missing", "the template no longer allows it"
    if new["error"]:
        return "failed", new["error"]
    kernels = [("", old, new), *_other_kernels(old, new)]
    for verdict in ("worse", "better"):
        if changes := [label + text for label, was, now in kernels for text in _changes(was, now, verdict, slack)]:
            return verdict, ", ".join(changes)
    return "same", ""


def _changes(old: Row, new: Row, verdict: str, slack: float) -> list[str]:
    """Returns the ways in which one kernel is "worse", or "better"."""
    word, low, high = ("lost", old, new) if verdict == "worse" else ("gained", new, old)
    changes = [f"{word} {text}" for name, text in _FEATURES.items() if low[name] and not high[name]]
    if high["spills"] > (1 + slack) * low["spills"]:
        changes.append(f"spills went from {old['spills']:,} to {new['spills']:,} B")
    return changes


def _other_kernels(old: Row, new: Row) -> Iterator[tuple[str, Row, Row]]:
    """Yields a label and the usage before and after, for each kernel that is now launched beside the main one."""
    before, after = (row.get(screen.OTHER_KERNELS, {}) for row in (old, new))
    # Kernels that are on one side only were renamed, and are paired in launch order. Any more are new.
    gone = (usage for name, usage in before.items() if name not in after)
    for name, usage in after.items():
        yield f"{name}: ", before.get(name) or next(gone, usage | {"spills": 0}), usage
