"""Finds the reference of a kernel that has none: a config whose output most of the kernel's configs agree with."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.benchmark.consensus import DISAGREES
from tuner.benchmark.interface import Benchmarker, DeviceSession
from tuner.search.options import Budget, Progress
from tuner.search.space import SearchSpace
from tuner_db import Outcome, Trial, canonical
from tuner_kernels.template import Config, Shape

# However low the limits on trials and time are, this many configs vote if the kernel has them.
MIN_VOTERS = 2
# Each costs a new worker. A kernel whose arguments hold addresses crashes with every config.
_MAX_CRASHES = 3


@dataclass(frozen=True)
class Majority:
    """The result of a vote. With neither a reference nor a dispute, no config ran."""

    reference: Config | None = None
    trials: list[tuple[Config, Outcome]] = field(default_factory=list)  # those of dissenters are `wrong`
    dispute: str = ""  # why there is no majority


def voters(space: SearchSpace) -> list[Config]:
    """Return the configs that vote, in order: the default, and then the template's picks."""
    return list({canonical(config): config for config in (space.default, *space.picks)}.values())


def resumed(trials: Sequence[Trial], budget: Budget) -> Majority | None:
    """Return the majority that a study's stored trials have found, if they have and are not to be run again."""
    for trial in () if budget.retry == "all" else trials:
        if trial.outcome.status == "ok" and trial.outcome.kernel_metadata.get("check") == budget.check_version:
            return Majority(trial.config)
    return None


def run(
    session: DeviceSession,
    shape: Shape,
    space: SearchSpace,
    budget: Budget,
    max_voters: int | None = None,
    progress: Progress = lambda *_: None,
) -> Majority:
    """Run the voters against one candidate after another, until over half of those that work agree with one."""
    everyone = voters(space)
    first = everyone[: max(max_voters, MIN_VOTERS)] if max_voters else everyone
    majority = _vote(session, shape, first, budget, progress)
    if majority.reference is None and len(first) < len(everyone):
        return _vote(session, shape, everyone, budget, progress)
    return majority


def _vote(session: DeviceSession, shape: Shape, configs: list[Config], budget: Budget, progress: Progress) -> Majority:
    failed: list[tuple[Config, Outcome]] = []
    candidates, dispute = list(configs), ""
    while candidates and sum(outcome.status in ("crash", "timeout") for _, outcome in failed) < _MAX_CRASHES:
        candidate = candidates.pop(0)
        # A crash must be known to be this config's own, before the others are compared with it.
        if (alone := session.benchmarker(shape, budget.seed).submit(candidate, 0.0).result()).status != "ok":
            failed.append((candidate, alone))
            continue
        working = [config for config in configs if all(config != each for each, _ in failed)]
        trials = _run_all(session.benchmarker(shape, budget.seed, candidate), working, budget.deadline, progress)
        agreeing = [trial for trial in trials if trial[1].status == "ok"]
        dissenting = [trial for trial in trials if trial[1].message.startswith(DISAGREES)]
        if len(agreeing) > len(dissenting):
            # A resumed search takes the first correct trial as its reference.
            return Majority(candidate, sorted(trials, key=lambda trial: trial[0] != candidate) + failed)
        failed += [trial for trial in trials if trial not in agreeing + dissenting]
        if dissenting:
            argument = dissenting[0][1].message.removeprefix(DISAGREES).partition(":")[0].strip()
            dispute = (
                f"no majority of its {len(agreeing + dissenting)} configs agrees on {argument}. That happens when a "
                "workspace's layout follows a knob, or the result is random."
            )
        candidates = [config for config, _ in dissenting if config in candidates]
        if 2 * len(candidates) <= len(agreeing + dissenting):
            break
    return Majority(None, [] if dispute else failed, dispute)


def _run_all(
    benchmarker: Benchmarker, configs: list[Config], deadline: float, progress: Progress
) -> list[tuple[Config, Outcome]]:
    """Run a trial of each config, or of as many as the time allows."""
    futures = [benchmarker.submit(config) for config in configs]
    trials: list[tuple[Config, Outcome]] = []
    best_us = math.inf
    for config, future in zip(configs, futures, strict=True):
        if len(trials) > MIN_VOTERS and time.monotonic() > deadline:
            benchmarker.cancel_pending()
            break
        trials.append((config, outcome := future.result()))
        best_us = min(best_us, outcome.us or math.inf)
        progress(len(trials), len(configs), best_us)
    return trials
