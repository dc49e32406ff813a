"""Chooses a shape's winner: the fastest configs and the default are checked on new inputs and timed side by side.

A trial's time is a quick estimate. Only the times from here are reported and exported. The winner must also pass a
stress test of many launches, or the next fastest takes its place.
"""

import dataclasses
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence

from tuner.backends.base import SHORT_KERNEL_US
from tuner.benchmark.interface import Benchmarker
from tuner.errors import TunerError
from tuner.search.options import Budget
from tuner.search.space import SearchSpace
from tuner.search.stopping import MIN_GAIN, already_converged
from tuner_db import Finalist, Outcome, PeerTimes, Rebenchmark, Store, Study, Trial, summarize_error
from tuner_kernels.template import Config

log = logging.getLogger(__name__)

MAX_FINALISTS = 5
# A config this much slower cannot win, and would let a power-limited GPU cool down between the others' runs.
_MAX_SLOWDOWN = 1.15
# A gain of this many times the noise is accepted at once. A smaller one gets a second set of rounds.
_CLEAR_MARGIN = 2
# The noise bound, in standard errors. It is high because the best of several configs is tested, on few rounds.
_STANDARD_ERRORS = 6
# The share of a config's rounds, from the fastest, that count as free of power throttling.
_UNTHROTTLED_SHARE = 0.7
# A card may run slowly when it starts, and again after a pause this long.
_IDLE_S = 2.0
# A trial that runs this much faster the second time was first timed on a slow card.
_SLOW_START = 1.05
# A slow card cannot explain a trial that is this much slower than the best.
_MAX_SLOW_START = 2.0


def choose_winner(
    store: Store, study: Study, space: SearchSpace, benchmarker: Benchmarker, budget: Budget, best_us: float
) -> None:
    """Re-benchmark a study's top configs and store the result, unless the stored one is up to date."""
    stored, effort = study.rebenchmark, budget.effort
    coverage = stored.coverage if stored else None
    hit_a_limit = time.monotonic() >= budget.deadline or len(study.trials) >= budget.trials
    if effort and not (hit_a_limit or already_converged(study, space, budget)):
        coverage = {"effort": effort.name, "knobs": space.knobs}
    if stored and _is_up_to_date(study, space):
        winner = study.trial(stored.finalists[0].config)
        # A winner from an earlier release has had no stress test.
        if winner and (winner.stress_tested or stress_test(store, study.id, benchmarker, winner.config).status == "ok"):
            if coverage != stored.coverage:
                store.record_rebenchmark(study.id, dataclasses.replace(stored, coverage=coverage))
            return
        study = store.study(study.id)
    trials = [trial for trial in study.trials if space.allows(trial.config)]
    trials, rechecked = _retime_slow_starts(store, study.id, benchmarker, trials)
    finalists = rebenchmark(
        benchmarker,
        trials,
        space.default,
        record_failure=lambda config, outcome: store.record(study.id, config, outcome),
        max_finalists=effort.finalists if effort and best_us > SHORT_KERNEL_US else MAX_FINALISTS,
        rechecked=rechecked,
    )
    if finalists:
        store.add_metadata(study.id, finalists[0].config, {"stress_tested": True})
        seen_until = study.trials[-1].finished_at
        store.record_rebenchmark(study.id, Rebenchmark(finalists, space.default, seen_until, coverage))


def rebenchmark(
    benchmarker: Benchmarker,
    trials: Sequence[Trial],
    default: Config,
    record_failure: Callable[[Config, Outcome], None],
    max_finalists: int = MAX_FINALISTS,
    rechecked: Sequence[Config] = (),
) -> list[Finalist]:
    """Return the finalists, winner first. If one fails, that is recorded and the next fastest takes its place.

    The configs in `rechecked` have passed on new inputs already.
    """
    correct = [(trial.outcome.us, trial.config) for trial in trials if trial.outcome.us is not None]
    waiting = sorted(correct, key=lambda entry: (entry[1] != default, entry[0]))
    finalists: list[tuple[float, Config]] = []

    def passes(config: Config, result: object) -> bool:
        if isinstance(result, Outcome) and result.status != "ok":
            record_failure(config, result)
            return False
        return True

    unexplained_failures = 0
    while True:
        while (
            waiting
            and len(finalists) < max_finalists
            and all(waiting[0][0] < _MAX_SLOWDOWN * us for us, _ in finalists)
        ):
            us, config = waiting.pop(0)
            if config in rechecked or passes(config, benchmarker.recheck(config)):
                finalists.append((us, config))
        if not finalists:
            return []
        configs = [config for _, config in finalists]
        result = _rank(benchmarker, configs, default)
        if not isinstance(result, Outcome):
            if passes(winner := result[0].config, benchmarker.stress_test(winner)):
                return result
            finalists = [(us, config) for us, config in finalists if config != winner]
            continue
        # Launches are asynchronous, so only running each config alone shows which one failed.
        finalists = [(us, config) for us, config in finalists if passes(config, benchmarker.time_interleaved([config]))]
        unexplained_failures += len(finalists) == len(configs)
        if unexplained_failures == 2:
            raise TunerError(f"the re-benchmark failed twice, though each finalist runs alone: {result.message}")


def stress_test(store: Store, study_id: int, benchmarker: Benchmarker, config: Config) -> Outcome:
    """Stress-test a stored trial's config, and store whether it passed."""
    if (outcome := benchmarker.stress_test(config)).status == "ok":
        store.add_metadata(study_id, config, {"stress_tested": True})
    else:
        store.record(study_id, config, outcome)
    return outcome


def compare_with_peers(store: Store, benchmarker: Benchmarker, study: Study) -> None:
    """Time a study's winner beside the template's peers, such as cuBLAS, and store the times."""
    if best := study.best:
        rounds = benchmarker.time_with_peers(best.config)
        for peer, reason in rounds.errors.items():
            log.warning("%s did not run on %s: %s", peer, study.title, summarize_error(reason))
        peers = [(name, summarize({}, times)) for name, times in rounds.peers.items()]
        # Names of the form "Peer/variant" are one peer, which counts at its fastest.
        fastest = {name.partition("/")[0]: peer for name, peer in sorted(peers, key=lambda entry: -entry[1].us)}
        store.record_peer_times(study.id, PeerTimes(summarize(best.config, rounds.ours), dict(sorted(fastest.items()))))


def summarize(config: Config, times: Sequence[float]) -> Finalist:
    """Return the median of a config's times, with its 95% confidence interval."""
    ordered, count = sorted(times), len(times)
    edge = max(int(count / 2 - 0.98 * math.sqrt(count)), 0)
    return Finalist(config, statistics.median(ordered), ordered[edge], ordered[-1 - edge])


def _retime_slow_starts(
    store: Store, study_id: int, benchmarker: Benchmarker, trials: Sequence[Trial]
) -> tuple[list[Trial], list[Config]]:
    """Time again the trials that may have run before the card reached its speed, and store the corrected times.

    It starts at the first trial, and again after each pause, and goes on until a trial is no faster than before.
    Returns the trials with their corrected times, and the configs that were checked again.
    """
    best_us = min((trial.outcome.us or math.inf for trial in trials), default=math.inf)
    updated, rechecked, suspect = [], [], True
    for previous, trial in itertools.pairwise([*trials[:1], *trials]):
        suspect |= trial.finished_at - previous.finished_at - trial.outcome.time_s - trial.outcome.check_s > _IDLE_S
        if suspect and (us := trial.outcome.us) and best_us < us < _MAX_SLOW_START * best_us:
            again = benchmarker.recheck(trial.config, best_us)
            if again.us is None:
                store.record(study_id, trial.config, again)
                continue
            rechecked.append(trial.config)
            if suspect := again.us * _SLOW_START < us:
                store.correct_time(study_id, trial.config, again.us)
                trial = dataclasses.replace(trial, outcome=dataclasses.replace(trial.outcome, us=again.us))
        updated.append(trial)
    return updated, rechecked


def _is_up_to_date(study: Study, space: SearchSpace) -> bool:
    """Return whether the stored re-benchmark saw every correct trial and this default, and its winner is legal."""
    stored, best = study.rebenchmark, study.best
    if not (stored and best and stored.default == space.default and space.allows(best.config)):
        return False
    correct = [trial for trial in study.trials if trial.outcome.us]
    # Merging databases can add trials that ended before the re-benchmark, and that it never saw.
    fastest = min((t for t in correct if space.allows(t.config)), key=lambda trial: trial.outcome.us or math.inf)
    included = any(finalist.config == fastest.config for finalist in stored.finalists)
    return included and all(trial.finished_at <= stored.seen_until for trial in correct)


def _rank(benchmarker: Benchmarker, configs: list[Config], default: Config) -> list[Finalist] | Outcome:
    """Time the configs and sort them. The default comes first unless another is faster beyond the noise."""
    times = benchmarker.time_interleaved(configs)
    if isinstance(times, Outcome):
        return times
    order = sorted(range(len(configs)), key=lambda index: statistics.median(times[index]))
    if default in configs:
        fastest, baseline = order[0], configs.index(default)
        gain, noise = _paired_gain(times[fastest], times[baseline])
        significant = gain > _CLEAR_MARGIN * noise
        if gain > MIN_GAIN and not significant:
            more = benchmarker.time_interleaved([configs[fastest], default])
            if isinstance(more, Outcome):
                return more
            times[fastest], times[baseline] = times[fastest] + more[0], times[baseline] + more[1]
            gain, noise = _paired_gain(times[fastest], times[baseline])
            significant = gain > noise or _faster_when_unthrottled(times[fastest], times[baseline])
        if gain <= MIN_GAIN or not significant:
            order.sort(key=lambda index: index != baseline)
    return [summarize(configs[index], times[index]) for index in order]


def _paired_gain(times: Sequence[float], default_times: Sequence[float]) -> tuple[float, float]:
    """Return the median log speed-up over the default, and its noise bound. Pairing by round cancels drift."""
    gains = [math.log(slow / fast) for fast, slow in zip(times, default_times, strict=True)]
    gain = statistics.median(gains)
    # The furthest ninth of the rounds is dropped, since a power-limited GPU throttles now and then.
    spread = statistics.stdev(sorted(gains, key=lambda each: abs(each - gain))[: len(gains) * 8 // 9])
    # A median's standard error is 1.2533 times a mean's.
    return gain, _STANDARD_ERRORS * 1.2533 * spread / math.sqrt(len(gains))


def _faster_when_unthrottled(times: Sequence[float], default_times: Sequence[float]) -> bool:
    """Compare only the two configs' fastest rounds.

    A power-limited GPU slows about one round in four, by up to a fifth, which spoils too many pairs for `_paired_gain`.
    """
    count = round(_UNTHROTTLED_SHARE * len(times))
    fast, slow = (sorted(each)[:count] for each in (times, default_times))
    error = math.sqrt((statistics.variance(fast) + statistics.variance(slow)) / count)
    return statistics.fmean(slow) - statistics.fmean(fast) > _STANDARD_ERRORS * error
