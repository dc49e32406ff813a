"""A whole `tuner replay`: the real search loop, with a landscape in place of the device."""

import dataclasses
import functools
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
from tuner.errors import BadInput
from tuner.replay import landscape
from tuner.replay.landscape import Row
from tuner.search import leads, loop, space
from tuner.search.budget import EFFORTS, Budget
from tuner.search.candidates import Candidates
from tuner.workloads import shapes
from tuner_db import Outcome, Setup, Store, Study, canonical
from tuner_kernels import Hardware, Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_ROUNDS = 7
_NO_RULES: dict[str, Any] = {"defaults": {}, "same_as": {}}


@dataclass(frozen=True)
class Request:
    file: Path
    trials: int | None = None
    seeds: int = 10
    kernel: str | None = None
    target: str = "cuda:90"
    warm: bool = False
    effort: str | None = None
    sampler: str = "guided"


class Recording:
    """One shape of a landscape, as a track. It shows a row only to a search that tries it."""

    width = 1

    def __init__(self, shape: Shape, rows: list[Row], cost: Callable[[Config, Shape], float]) -> None:
        self._times = {canonical(row.config): row.us for row in rows}
        configs = [row.config for row in rows]
        knobs = {name: space.ordered([config[name] for config in configs]) for name in configs[0]}
        candidates = Candidates.of(knobs, configs, [cost(config, shape) for config in configs])
        self.space = space.SearchSpace(knobs, {}, [], False, self._has, cost, lambda: candidates)
        self.shape, self.best_us = shape, math.inf

    def regret(self, study: Study) -> float:
        """A search that found nothing is charged the slowest time."""
        times = [us for us in self._times.values() if us]
        return min(trial.outcome.us or max(times) for trial in study.trials) / min(times)

    def built(self) -> list[Config]:
        return []

    def submit(self, config: Config) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(self.recheck(config))
        return future

    def recheck(self, config: Config) -> Outcome:
        us = self._times[canonical(config)]
        return Outcome("ok" if us else "invalid", "run", us=us)

    def race(self, configs: Sequence[Config]) -> list[list[float]]:
        return [[self._times[canonical(config)] or math.inf] * _ROUNDS for config in configs]

    def abandon(self) -> None:
        pass

    def _has(self, config: Config) -> bool:
        return canonical(config) in self._times


def run(request: Request, progress: Callable[[int, int], None]) -> dict[str, Any]:
    recordings = _recordings(request)
    regrets: dict[str, list[float]] = {text: [] for text in recordings}
    trials: dict[str, list[int]] = {text: [] for text in recordings}
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/replay.db", create=True) as store:
        for seed in range(request.seeds):
            search = functools.partial(_search, store, request, seed)
            studies = {text: search(recording, None) for text, recording in recordings.items()}
            for text, recording in recordings.items():
                others = [study for other, study in studies.items() if other != text]
                study = search(recording, others) if request.warm else studies[text]
                regrets[text].append(recording.regret(study))
                trials[text].append(len(study.trials))
            progress(seed + 1, request.seeds)

    def summary(texts: Sequence[str]) -> dict[str, float]:
        found = [regret for text in texts for regret in regrets[text]]
        spent = statistics.fmean(count for text in texts for count in trials[text])
        return {"regret": statistics.geometric_mean(found), "p90": float(np.percentile(found, 90)), "trials": spent}

    return summary(list(recordings)) | {"shapes": [{"shape": text} | summary([text]) for text in recordings]}


def _search(store: Store, request: Request, seed: int, recording: Recording, others: list[Study] | None) -> Study:
    # The store tells searches apart by setup. To each other they are all one device's.
    setup = Setup("replay", "", "recorded", "", "", "", "device", "")
    stored_as = dataclasses.replace(setup, variant=f"seed {seed}, {'cold' if others is None else 'warm'}")
    study_id = store.begin_study(stored_as, _NO_RULES, recording.shape)
    # A landscape names no default, so the sampler's own first choice stands in.
    candidates = recording.space.candidates
    costs = candidates.costs if request.sampler == "guided" else np.ones(len(candidates))
    first = random.Random(seed).choice(candidates.points[costs == costs.min()].tolist())
    configs = dataclasses.replace(recording.space, default=candidates.config(first))

    name = request.effort or (None if request.trials else "normal")
    effort = EFFORTS[name] if name else None
    budget = Budget(request.trials or math.inf, seed=seed, effort=effort, sampler=request.sampler)
    earlier = [dataclasses.replace(study, setup=setup) for study in others or ()]
    loop.search(store, study_id, configs, recording, budget, leads.gather(setup, recording.shape, configs, earlier))
    return store.study(study_id)


def _recordings(request: Request) -> dict[str, Recording]:
    hardware, recorded = typical_card(request.target), landscape.read(request.file)
    template = templates.load(request.kernel) if request.kernel else None
    cost = _lent_cost(template, hardware) if template else lambda config, shape: 1.0
    recordings: dict[str, Recording] = {}
    for text, rows in recorded.items():
        if not any(row.us for row in rows):
            raise BadInput(f"shape {text} has no ok row in {request.file}, and so no optimum: drop it")
        shape = shapes.parse(template, text) if template else _free_shape(text)
        if twin := next((other for other, each in recordings.items() if each.shape == shape), None):
            raise BadInput(f"{twin} and {text} are one shape in {request.file}: spell them alike")
        recordings[text] = Recording(shape, rows, cost)
    return recordings


def _lent_cost(template: Template, hardware: Hardware) -> Callable[[Config, Shape], float]:
    """Knobs that the landscape lacks take the values of whichever of the template's picks suits the config best."""
    picks: dict[str, list[Config]] = {}
    told: set[str] = set()

    def cost(config: Config, shape: Shape) -> float:
        if (key := canonical(shape)) not in picks:
            own = space.build(template, shape, hardware, {})
            picks[key] = own.picks or [own.default]
        given = {name.lower(): value for name, value in config.items()}
        filled = [{name: given.get(name.lower(), value) for name, value in pick.items()} for pick in picks[key]]
        if strange := given.keys() - map(str.lower, filled[0]) - told:
            told.update(strange)
            log.warning("The cost model of %s knows no knob %s.", template.name, ", ".join(sorted(strange)))
        distinct = {tuple(each.values()): each for each in filled}.values()
        return min(space.cost_of(template, hardware, each, shape) for each in distinct)

    return cost


def _free_shape(text: str) -> Shape:
    pairs = [part.partition("=") for part in text.split(",")]
    return {name.strip(): landscape.value_of(value.strip()) for name, _, value in pairs}
