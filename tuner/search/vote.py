"""Finds the reference of a kernel that has none: a config whose output most of the kernel's configs agree with."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tuner.benchmark.consensus import DISAGREES, ConsensusTemplate, kernel_arguments
from tuner.benchmark.interface import Benchmarker, DeviceSession
from tuner.search.options import Budget, Progress
from tuner.search.space import SearchSpace, distinct
from tuner_db import Outcome, Trial
from tuner_kernels.template import Config, Shape

# However low the limits on trials and time are, this many configs vote if the kernel has them.
MIN_VOTERS = 2
# The vote ends after this many, since each restarts the worker, and some kernels crash with every config.
_MAX_CRASHES = 3
_NOTHING_TO_COMPARE = (
    "on the captured inputs it changes nothing, or writes only zeros, so its configs cannot be checked. Capture a run "
    "whose first launch has real data."
)


@dataclass(frozen=True)
class Majority:
    """The result of a vote. With neither a reference nor a dispute, no config ran."""

    reference: Config | None = None
    trials: list[tuple[Config, Outcome]] = field(default_factory=list)  # those of dissenters are `wrong`
    dispute: str = ""  # why no config can be the reference


def voters(space: SearchSpace, limit: int | None = None) -> list[Config]:
    """Return the configs that vote, in order: the default, and then the template's picks."""
    everyone = distinct([space.default, *space.picks])
    return everyone[: max(limit, MIN_VOTERS)] if limit else everyone


def resumed(trials: Sequence[Trial], space: SearchSpace, budget: Budget, max_voters: int | None) -> Majority | None:
    """Return the majority that a study's stored trials found, or None if the vote must be held again."""
    stored = [trial.config for trial in trials]
    # More voters may overturn the result. Under a time limit, though, a new vote might get no further than the last.
    has_new_voters = budget.deadline == math.inf and any(each not in stored for each in voters(space, max_voters))
    if budget.retry == "all" or has_new_voters:
        return None
    for trial in trials:
        if trial.outcome.status == "ok" and trial.outcome.kernel_metadata.get("check") == budget.check_version:
            return Majority(trial.config)
    return None


def run(
    session: DeviceSession,
    template: ConsensusTemplate,
    shape: Shape,
    space: SearchSpace,
    budget: Budget,
    max_voters: int | None = None,
    progress: Progress = lambda *_: None,
) -> Majority:
    """Run the voters against one candidate after another, until over half of those that work agree with one."""
    first, everyone = voters(space, max_voters), voters(space)
    is_listed = functools.partial(template.is_listed, shape)
    majority = _vote(session, shape, first, is_listed, budget, progress)
    if majority.reference is None and len(first) < len(everyone):
        return _vote(session, shape, everyone, is_listed, budget, progress)
    return majority


def _vote(
    session: DeviceSession,
    shape: Shape,
    configs: list[Config],
    is_listed: Callable[[Config], bool],
    budget: Budget,
    progress: Progress,
) -> Majority:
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
        agreeing = [config for config, outcome in trials if outcome.status == "ok"]
        dissenting = [config for config, outcome in trials if outcome.message.startswith(DISAGREES)]
        if _is_majority(agreeing, dissenting):
            if any(outcome.kernel_metadata.get("only_zeros") for _, outcome in trials):
                return Majority(dispute=_NOTHING_TO_COMPARE)
            # A resumed search takes the first correct trial as its reference.
            return Majority(candidate, sorted(trials, key=lambda trial: trial[0] != candidate) + failed)
        failed += [trial for trial in trials if trial[0] not in agreeing + dissenting]
        if dissenting:
            message = next(outcome.message for config, outcome in trials if config == dissenting[0])
            argument = message.removeprefix(DISAGREES).partition(":")[0].strip()
            dispute = (
                f"no majority of its {len(agreeing + dissenting)} configs agrees on {argument}. That happens when a "
                "workspace's layout follows a knob, or the result is random."
            )
        remaining = [config for config in dissenting if config in candidates]
        if 2 * len(remaining) <= len(agreeing + dissenting):
            break
        # Configs that the program never runs must not outvote all of its own, whose result it may rely on.
        candidates = list(filter(is_listed, remaining))
    return Majority(None, [] if dispute else failed, dispute)


def _is_majority(agreeing: Sequence[Config], dissenting: Sequence[Config]) -> bool:
    """Return whether over half of the configs agree, and over half of the block sizes too.

    Configs that differ only in warps or stages share any fault of their block size, so their number proves little.
    """
    agreed, others = set(map(kernel_arguments, agreeing)), set(map(kernel_arguments, dissenting))
    return len(agreeing) > len(dissenting) and len(agreed) > len(others - agreed)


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
