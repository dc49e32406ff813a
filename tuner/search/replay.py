"""`tuner replay`: runs the real search loop against recorded times, to measure the sampler with no GPU."""

import dataclasses
import functools
import itertools
import logging
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuner import templates
from tuner.backends import typical_card
from tuner.benchmark.interface import PeerRounds, RoundTimes
from tuner.errors import BadInput
from tuner.search import landscape, loop, space, warm_start
from tuner.search.landscape import Row
from tuner.search.options import EFFORTS, Budget
from tuner.search.space import Candidates
from tuner.workloads import shapes
from tuner_db import Outcome, Setup, Store, Study, canonical
from tuner_kernels import Hardware, Template
from tuner_kernels.template import Config, Shape
from tuner_kernels.version import knob_rules_of

log = logging.getLogger(__name__)

_ROUNDS = 7
_NO_RULES: dict[str, Any] = {"defaults": {}, "same_as": {}}


@dataclass(frozen=True)
class ReplayOptions:
    """The options of `tuner replay`."""

    file: Path
    trials: int | None = None
    seeds: int = 10
    kernel: str | None = None
    target: str = "cuda:90"
    warm: bool = False
    effort: str | None = None
    sampler: str = "guided"


class RecordedBenchmarker:
    """The `Benchmarker` for one shape of a landscape. A search learns a config's time only by trying it."""

    max_in_flight = 1

    def __init__(self, shape: Shape, rows: list[Row], cost: Callable[[Config, Shape], float]) -> None:
        self._times = {canonical(row.config): row.us for row in rows}
        configs = [row.config for row in rows]
        knobs = {name: space.ordered([config[name] for config in configs]) for name in configs[0]}
        candidates = Candidates.of(knobs, configs, [cost(config, shape) for config in configs])
        self.space = space.SearchSpace(knobs, {}, [], False, self._has, cost, lambda: candidates)
        self.shape = shape

    def regret(self, study: Study) -> float:
        """Return the best time that a search found over the optimum. If it found none, the slowest time counts."""
        times = [us for us in self._times.values() if us]
        return min(trial.outcome.us or max(times) for trial in study.trials) / min(times)

    def precompiled(self) -> list[Config]:
        return []

    def submit(self, config: Config, best_us: float = math.inf) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(self.recheck(config))
        return future

    def stress_test(self, config: Config) -> Outcome:
        return Outcome("ok", "run")

    def recheck(self, config: Config, best_us: float = 0.0) -> Outcome:
        us = self._times[canonical(config)]
        return Outcome("ok" if us else "invalid", "run", us=us)

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes:
        return [[self._times[canonical(config)] or math.inf] * _ROUNDS for config in configs]

    def time_with_peers(self, config: Config) -> PeerRounds:
        return PeerRounds(self.time_interleaved([config])[0], peers={}, errors={})

    def cancel_pending(self) -> None:
        pass

    def _has(self, config: Config) -> bool:
        return canonical(config) in self._times


def run(options: ReplayOptions, progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Search each recorded shape once for each seed, and return the regrets as `tuner replay --json` prints them."""
    recordings = _recordings(options)
    regrets: dict[str, list[float]] = {text: [] for text in recordings}
    trials: dict[str, list[int]] = {text: [] for text in recordings}
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/replay.db", create=True) as store:
        for seed in range(options.seeds):
            search = functools.partial(_search, store, options, seed)
            studies = {text: search(recording, None) for text, recording in recordings.items()}
            for text, recording in recordings.items():
                others = [study for other, study in studies.items() if other != text]
                study = search(recording, others) if options.warm else studies[text]
                regrets[text].append(recording.regret(study))
                trials[text].append(len(study.trials))
            progress(seed + 1, options.seeds)

    def summary(texts: Sequence[str]) -> dict[str, float]:
        found = [regret for text in texts for regret in regrets[text]]
        spent = statistics.fmean(count for text in texts for count in trials[text])
        return {"regret": statistics.geometric_mean(found), "p90": float(np.percentile(found, 90)), "trials": spent}

    return summary(list(recordings)) | {"shapes": [{"shape": text} | summary([text]) for text in recordings]}


def _search(
    store: Store, options: ReplayOptions, seed: int, recording: RecordedBenchmarker, others: list[Study] | None
) -> Study:
    # Each search is stored under a setup of its own, but the warm start must see them all as one device's.
    setup = Setup("replay", "", "recorded", "", "", "", "device", "")
    stored_as = dataclasses.replace(setup, variant=f"seed {seed}, {'cold' if others is None else 'warm'}")
    study_id = store.begin_study(stored_as, _NO_RULES, recording.shape)
    # A landscape names no default, so the sampler's own first choice stands in.
    candidates = recording.space.candidates
    costs = candidates.costs if options.sampler == "guided" else np.ones(len(candidates))
    first = random.Random(seed).choice(candidates.points[costs == costs.min()].tolist())
    configs = dataclasses.replace(recording.space, default=candidates.config(first))

    name = options.effort or (None if options.trials else "normal")
    effort = EFFORTS[name] if name else None
    budget = Budget(options.trials or math.inf, seed=seed, effort=effort, sampler=options.sampler)
    earlier = [dataclasses.replace(study, setup=setup) for study in others or ()]
    hints = warm_start.gather(setup, recording.shape, configs, earlier)
    loop.search_shape(store, study_id, configs, recording, budget, hints)
    return store.study(study_id)


def _recordings(options: ReplayOptions) -> dict[str, RecordedBenchmarker]:
    hardware, recorded = typical_card(options.target), landscape.read(options.file)
    template = templates.load(options.kernel) if options.kernel else None
    cost = _cost_model(template, hardware) if template else lambda config, shape: 1.0
    recordings: dict[str, RecordedBenchmarker] = {}
    for text, rows in recorded.items():
        if not any(row.us for row in rows):
            raise BadInput(f"shape {text} has no ok row in {options.file}, and so no optimum: drop it")
        shape = shapes.parse(template, text) if template else _parse_without_template(text)
        if duplicate := next((other for other, each in recordings.items() if each.shape == shape), None):
            raise BadInput(f"{duplicate} and {text} are one shape in {options.file}: spell them alike")
        recordings[text] = RecordedBenchmarker(shape, rows, cost)
    return recordings


def _cost_model(template: Template, hardware: Hardware) -> Callable[[Config, Shape], float]:
    """Adapt a template's cost model to a landscape. Knobs that it lacks take the values of the cheapest pick."""
    picks: dict[str, list[Config]] = {}
    warned: set[str] = set()

    def cost(config: Config, shape: Shape) -> float:
        if (key := canonical(shape)) not in picks:
            own = space.build(template, shape, hardware, {})
            # A landscape that does not name an experimental knob was not measured with it.
            picks[key] = [*itertools.filterfalse(knob_rules_of(template).experimental_knob, own.picks)] or [own.default]
        given = {name.lower(): value for name, value in config.items()}
        filled = [{name: given.get(name.lower(), value) for name, value in pick.items()} for pick in picks[key]]
        if unknown := given.keys() - map(str.lower, filled[0]) - warned:
            warned.update(unknown)
            log.warning("The cost model of %s knows no knob %s.", template.name, ", ".join(sorted(unknown)))
        distinct = {tuple(each.values()): each for each in filled}.values()
        return min(space.cost_of(template, hardware, each, shape) for each in distinct)

    return cost


def _parse_without_template(text: str) -> Shape:
    pairs = [part.partition("=") for part in text.split(",")]
    return {name.strip(): landscape.value_of(value.strip()) for name, _, value in pairs}
