"""The search loop, against a scripted benchmarker."""

import dataclasses
import math
import random
import statistics
import sys
import time
from concurrent.futures import Future

import pytest

from tests.support import NO_RULES, SETUP
from tuner.errors import BadInput, TunerError
from tuner.search import loop, space
from tuner.search.options import Budget
from tuner.search.rebenchmark import rebenchmark
from tuner.search.warm_start import WarmStart
from tuner.template_checks import guard
from tuner_db import Outcome, Store, Trial, canonical
from tuner_kernels import Hardware, Template

HARDWARE = Hardware("cuda", "Card A", "90", 100, 200_000, 32)
SMALL = {"A": [1, 2, 3, 4], "B": [1, 2, 3]}
LARGE = {"A": [*range(1, 9)], "B": [*range(1, 7)], "C": [*range(1, 6)], "D": [1, 2, 3, 4], "E": ["x", "y"]}


def configs(knobs, settings=None, **fields):
    default = {name: values[0] for name, values in knobs.items()}
    functions = dict.fromkeys(("inputs", "launch", "reference"), print)
    template = Template(**{"name": "t", "shape": {}, "space": knobs, "default": default} | functions | fields)
    return space.build(guard(template), {}, HARDWARE, settings or {})


def bowl(config):
    return 10 + (config["A"] - 3) ** 2 + (config["B"] - 2) ** 2


class ScriptedBenchmarker:
    """Stands in for our own Benchmarker, and models no device. `script` gives a config's true time, or its Outcome."""

    def __init__(self, script=bowl, noise=0.0, seed=0, max_in_flight=1):
        self.script, self.noise, self.rng, self.max_in_flight = script, noise, random.Random(seed), max_in_flight
        self.tried, self.timings = [], 0

    def precompiled(self):
        return []

    def submit(self, config, best_us):
        self.tried.append(config)
        future = Future()
        future.set_result(self.recheck(config))
        return future

    def stress_test(self, config):
        return Outcome("ok", "run")

    def recheck(self, config, best_us=0.0):
        result = self.script(config)
        return result if isinstance(result, Outcome) else Outcome("ok", "run", us=self.sample(config))

    def sample(self, config):
        return self.script(config) * self.rng.gauss(1, self.noise)

    def time_interleaved(self, finalists):
        self.timings += 1
        return [[statistics.median(self.sample(c) for _ in range(5)) for _ in range(7)] for c in finalists]

    def cancel_pending(self):
        pass


@pytest.fixture
def search(tmp_path):
    with Store(str(tmp_path / "t.db"), create=True) as store:

        def run(knobs, benchmarker, shape=0, warm_start=None, **budget):
            study = store.begin_study(SETUP, NO_RULES, {"n": shape})
            built = configs(knobs) if isinstance(knobs, dict) else knobs
            assert loop.search_shape(
                store, study, built, benchmarker, Budget(**budget), warm_start or WarmStart()
            ) == len(benchmarker.tried)
            return store.study(study)

        yield run


@pytest.mark.parametrize(("knobs", "expected"), [(LARGE, 100), (SMALL, 12)])
def test_never_repeats_a_config(search, knobs, expected):
    benchmarker = ScriptedBenchmarker(max_in_flight=8)
    study = search(knobs, benchmarker, trials=100)
    assert (
        len({canonical(config) for config in benchmarker.tried})
        == len(benchmarker.tried)
        == len(study.trials)
        == expected
    )
    assert study.best.us == 10


@pytest.mark.parametrize("trials", [12, 100])
def test_a_winner_stays_when_the_template_gains_a_knob(search, trials):
    search(SMALL, ScriptedBenchmarker(), trials=12)
    benchmarker = ScriptedBenchmarker(lambda config: bowl(config) + config["C"])
    study = search(SMALL | {"C": [0, 1]}, benchmarker, trials=trials)
    assert study.best.config == benchmarker.tried[1] == {"A": 3, "B": 2, "C": 0}
    assert benchmarker.tried.count(study.best.config) == 1


def test_learns_where_the_fast_configs_are(search):
    benchmarker = ScriptedBenchmarker()
    search(LARGE, benchmarker, trials=60)
    times = sorted(map(bowl, benchmarker.tried[-30:]))
    everything = sorted(map(bowl, configs(LARGE).legal))
    assert times[15] <= everything[len(everything) // 4]


def test_order_is_default_then_hints_then_picks_and_only_legal_configs(search):
    picks = [{"A": 4, "B": 4}, {"A": 2, "B": 3}, {"A": 4, "B": 1}]
    built = configs(SMALL, legal=lambda c, s, h: c["A"] * c["B"] != 6, picks=lambda s, h: picks)
    benchmarker = ScriptedBenchmarker()
    search(built, benchmarker, warm_start=WarmStart([{"OLD": 1}, {"A": 2, "B": 2}]))
    assert benchmarker.tried[:3] == [{"A": 1, "B": 1}, {"A": 2, "B": 2}, {"A": 4, "B": 1}]
    assert sorted(map(canonical, benchmarker.tried)) == sorted(map(canonical, built.legal))
    assert len(benchmarker.tried) == 10


def test_the_seed_fixes_the_proposals(search):
    benchmarkers = [ScriptedBenchmarker() for _ in range(3)]
    for shape, (benchmarker, seed) in enumerate(zip(benchmarkers, (1, 1, 2), strict=True)):
        search(LARGE, benchmarker, shape, trials=15, seed=seed)
    assert benchmarkers[0].tried == benchmarkers[1].tried != benchmarkers[2].tried


def test_resuming_counts_stored_trials_and_keeps_an_up_to_date_rebenchmark(search):
    first, second, third = ScriptedBenchmarker(), ScriptedBenchmarker(), ScriptedBenchmarker()
    search(SMALL, first, trials=5)
    search(SMALL, second, trials=8)
    study = search(SMALL, third, trials=8)
    assert (len(second.tried), len(third.tried), len(study.trials)) == (3, 0, 8)
    assert (second.timings, third.timings) == (1, 0)


def test_a_space_can_be_widened_and_narrowed_between_runs(search):
    search(configs(SMALL, {"a": ["2"]}), ScriptedBenchmarker())
    study = search(configs(SMALL, {"A": ["2", "9"], "B": ["1"]}), benchmarker := ScriptedBenchmarker())
    assert benchmarker.tried == [{"A": 9, "B": 1}]
    assert len(study.trials) == 5


def test_a_new_default_is_measured_even_with_the_budget_spent(search):
    search(configs(SMALL, {"A": ["1"]}), ScriptedBenchmarker(), trials=2)
    study = search(configs(SMALL, default={"A": 3, "B": 2}), ScriptedBenchmarker(), trials=2)
    assert study.best == study.default
    assert study.best.config == {"A": 3, "B": 2}


@pytest.mark.parametrize(
    ("budget", "again"),
    [({"timeout_s": 2}, 0), ({"timeout_s": 3}, 3), ({"retry": "failed"}, 6), ({"retry": "all"}, 12)],
)
def test_retries(search, budget, again):
    failures = {2: Outcome("timeout", "compile", timeout_s=2), 3: Outcome("crash", "run")}
    search(SMALL, ScriptedBenchmarker(lambda config: failures.get(config["A"], 5)))
    study = search(SMALL, benchmarker := ScriptedBenchmarker(), **budget)
    assert len(benchmarker.tried) == again
    assert study.counts["ok"] == min(6 + again, 12)


def test_a_changed_check_judges_stored_trials_again(search):
    search(
        SMALL,
        ScriptedBenchmarker(lambda config: Outcome("wrong", "run", kernel_metadata={"check": "old"})),
        check_version="old",
    )
    assert search(SMALL, ScriptedBenchmarker(), check_version="old").best is None
    assert search(SMALL, ScriptedBenchmarker(), check_version="fixed").counts["ok"] == 12


def test_failures_of_the_xpu_timer_that_saw_no_kernel_are_measured_again(search):
    message = "RuntimeError: the device keeps giving times that are missing or not positive"
    assert search(SMALL, ScriptedBenchmarker(lambda config: Outcome("invalid", "run", message))).best is None
    assert search(SMALL, ScriptedBenchmarker()).counts["ok"] == 12


def test_a_winner_that_is_no_longer_legal_is_replaced(search):
    search(SMALL, ScriptedBenchmarker())
    assert search(configs(SMALL, legal=lambda c, s, h: c["A"] < 3), ScriptedBenchmarker()).best.config == {
        "A": 2,
        "B": 2,
    }


def test_a_trial_that_another_search_stores_during_the_rebenchmark_competes_next_time(search, tmp_path):
    class Overtaken(ScriptedBenchmarker):
        def time_interleaved(self, finalists):
            with Store(str(tmp_path / "t.db")) as other:
                other.record(1, {"A": 3, "B": 2}, Outcome("ok", "run", us=10))
            return super().time_interleaved(finalists)

    search(SMALL, Overtaken(), trials=1)
    assert search(SMALL, ScriptedBenchmarker(), trials=1).best.config == {"A": 3, "B": 2}


def test_a_faster_trial_that_a_merge_brings_competes_next_time(search, tmp_path):
    held = search(SMALL, ScriptedBenchmarker(), trials=1).rebenchmark
    with Store(str(tmp_path / "t.db")) as store:
        store.record(1, {"A": 3, "B": 2}, Outcome("ok", "run", us=10))
        store.record_rebenchmark(1, dataclasses.replace(held, seen_until=time.time() + 1))
    assert search(SMALL, ScriptedBenchmarker(), trials=1).best.config == {"A": 3, "B": 2}


def test_with_no_time_left_only_the_default_is_measured(search):
    study = search(LARGE, ScriptedBenchmarker(max_in_flight=4), deadline=time.monotonic())
    assert [trial.config for trial in study.trials] == [study.best.config] == [configs(LARGE).default]


def test_the_deadline_does_not_wait_for_a_slow_compile(tmp_path):
    class Stuck(ScriptedBenchmarker):
        def submit(self, config, best_us):
            return Future() if self.tried else super().submit(config, best_us)

    with Store(str(tmp_path / "t.db"), create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {})
        budget = Budget(deadline=time.monotonic() + 0.2)
        assert loop.search_shape(store, study, configs(SMALL), Stuck(), budget, WarmStart()) == 1
        assert store.study(study).best


def test_noise_alone_never_replaces_the_default():
    entries = [{"A": n} for n in range(12)]
    for seed in range(300):
        benchmarker = ScriptedBenchmarker(lambda config: 10, noise=0.02, seed=seed)
        trials = [Trial(config, benchmarker.recheck(config), 0) for config in entries]
        assert rebenchmark(benchmarker, trials, entries[0], print)[0].config == entries[0]


def test_no_gain_is_claimed_from_noise_and_a_real_one_is_found(search):
    assert search(SMALL, ScriptedBenchmarker(lambda config: 10, noise=0.02)).gain == 1
    study = search(
        SMALL, ScriptedBenchmarker(lambda config: 9.4 if config == {"A": 4, "B": 3} else 10, noise=0.02), shape=1
    )
    assert study.best.config == {"A": 4, "B": 3}


def test_a_gain_in_doubt_gets_more_rounds():
    entries, wins, timings = [{"A": 0}, {"A": 1}], 0, set()
    for seed in range(40):
        benchmarker = ScriptedBenchmarker(lambda config: 10 - 0.4 * config["A"], noise=0.025, seed=seed)
        trials = [Trial(config, Outcome("ok", "run", us=10), 0) for config in entries]
        wins += rebenchmark(benchmarker, trials, entries[0], print)[0].config == entries[1]
        timings.add(benchmarker.timings)
    assert timings == {1, 2}
    assert wins > 30


@pytest.mark.parametrize(("gain", "low", "high"), [(0, 0, 0), (0.05, 130, 200)])
def test_a_power_limited_cards_dips_neither_hide_a_gain_nor_make_one(gain, low, high):
    class Dipping(ScriptedBenchmarker):
        """Slows one round in four, as docs/measuring.md reports of a power-limited card."""

        def time_interleaved(self, finalists):
            return [[self.sample(config) * self.dip() for _ in range(7)] for config in finalists]

        def dip(self):
            return self.rng.uniform(1.04, 1.18) if self.rng.random() < 0.25 else 1

    entries = [{"A": 0}, {"A": 1}]
    trials = [Trial(config, Outcome("ok", "run", us=10), 0) for config in entries]
    benchmarkers = [
        Dipping(lambda config: 10 * (1 - gain * config["A"]), noise=0.012, seed=seed) for seed in range(200)
    ]
    assert (
        low
        <= sum(rebenchmark(benchmarker, trials, entries[0], print)[0].config["A"] for benchmarker in benchmarkers)
        <= high
    )


def test_the_reported_time_is_the_rebenchmarks(search):
    class Lucky(ScriptedBenchmarker):
        def recheck(self, config, best_us=0.0):
            return Outcome("ok", "run", us=9.0 if config["A"] == 4 else bowl(config))

    best = search(SMALL, Lucky()).best
    assert (best.config, best.us) == ({"A": 3, "B": 2}, 10)


@pytest.mark.parametrize("stage", ["recheck", "timing", "stress test"])
def test_a_leader_that_fails_in_the_rebenchmark_is_recorded_and_replaced(search, stage):
    leader, failure = {"A": 3, "B": 2}, Outcome("wrong", "run", "only sometimes")

    class Flaky(ScriptedBenchmarker):
        def stress_test(self, config):
            return failure if stage == "stress test" and config == leader else super().stress_test(config)

        def recheck(self, config, best_us=0.0):
            again = stage == "recheck" and len(self.tried) == 12 and config == leader != self.tried[-1]
            return failure if again else super().recheck(config)

        def time_interleaved(self, finalists):
            return failure if stage == "timing" and leader in finalists else super().time_interleaved(finalists)

    study = search(configs(SMALL, picks=lambda s, h: [leader]), Flaky())
    assert study.trial(leader).outcome.status == "wrong"
    assert study.best.us == 11


def test_a_rebenchmark_that_keeps_failing_ends_the_job(search):
    class Crowded(ScriptedBenchmarker):
        def time_interleaved(self, finalists):
            return Outcome("crash", "run", "lost") if len(finalists) > 1 else super().time_interleaved(finalists)

    with pytest.raises(TunerError, match="re-benchmark failed"):
        search(SMALL, Crowded())


def test_an_enormous_space_is_sampled(monkeypatch):
    monkeypatch.setattr(space, "MAX_CONFIGS", 500)
    built = configs({name: [*range(10)] for name in "ABCDEFGHIJ"})
    assert built.sampled
    assert len(built.legal) == 500 < math.prod(map(len, built.knobs.values()))


def test_a_huge_space_with_few_legal_configs_is_searched_from_its_default(monkeypatch):
    monkeypatch.setattr(space, "MAX_CONFIGS", 60_000)
    knobs = {f"K{index}": list(range(10)) for index in range(12)}
    legal = configs(knobs, legal=lambda config, *_: sum(config.values()) <= 3).legal
    assert len(legal) == len(set(map(canonical, legal))) == math.comb(12 + 3, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"settings": {"AA": ["1"]}}, "did you mean A"),
        ({"settings": {"A": ["big"]}}, "cannot be 'big'"),
        ({"default": {"A": 1}}, "lacks B"),
        ({"legal": lambda *_: False}, "no config"),
        ({"legal": lambda c, *_: c["A"] > 1}, "default"),
        ({"legal": lambda c, *_: c["Z"]}, "KeyError"),
        ({"legal": lambda *_: sys.exit(0)}, "SystemExit"),
        ({"space": lambda *_: sys.exit(0)}, "SystemExit"),
        ({"space": {"A": [1, 1.0, True], "B": [1]}}, "equal values of different types"),
        ({"space": {"A": [(1, 2)], "B": [1]}}, "list of numbers"),
    ],
)
def test_bad_spaces(arguments, words):
    with pytest.raises(BadInput, match=words):
        configs(SMALL, **arguments)


@pytest.mark.parametrize("pause_s", [0, 60])
@pytest.mark.parametrize("place", range(5))
def test_a_card_that_starts_slow_does_not_decide_the_winner(search, monkeypatch, place, pause_s):
    knobs, now = {"A": [*range(12)]}, [0.0]
    monkeypatch.setattr("tuner_db.store.time.time", lambda: now[0])

    class SlowAtFirst(ScriptedBenchmarker):
        """28% slow for its first 150 ms of work, and again after a pause. A trial takes 35 ms."""

        busy_s = 0.0

        def submit(self, config, best_us):
            if pause_s and len(self.tried) == 6:
                self.busy_s, now[0] = 0.0, now[0] + pause_s
            return super().submit(config, best_us)

        def recheck(self, config, best_us=0.0):
            slowdown = 1.28 if self.busy_s < 0.15 else 1
            self.busy_s, now[0] = self.busy_s + 0.035, now[0] + 0.035
            return Outcome("ok", "run", us=slowdown * self.script(config))

    best = place + 6 * bool(pause_s)
    card = SlowAtFirst(lambda config: 8790 * (0.95 if config["A"] == best else 1))
    study = search(configs(knobs, picks=lambda s, h: [{"A": a} for a in knobs["A"]]), card)
    assert study.best.config == {"A": best}
    assert study.trial({"A": best}).outcome.us == pytest.approx(0.95 * 8790)


def test_a_winner_from_a_release_with_no_stress_test_gets_one(search, tmp_path):
    class Racing(ScriptedBenchmarker):
        def stress_test(self, config):
            return Outcome("wrong" if config == winner else "ok", "run")

    winner = search(SMALL, ScriptedBenchmarker()).best.config
    assert search(SMALL, Racing()).best.config == winner
    with Store(str(tmp_path / "t.db")) as store:
        store.add_metadata(1, winner, {"stress_tested": False})
    assert search(SMALL, Racing()).best.config != winner


def test_a_full_disk_that_an_earlier_release_stored_is_measured_again(search):
    full = Outcome("invalid", "compile", "OSError: [Errno 28] No space left on device")
    assert search(SMALL, ScriptedBenchmarker(lambda config: full)).best is None
    assert search(SMALL, ScriptedBenchmarker()).counts["ok"] == 12


@pytest.mark.parametrize(
    ("message", "budget", "tried"),
    [
        ("NameError: name 'x' is not defined", {}, range(3, 16)),
        ("RuntimeError: unsupported", {"trials": 50}, [16]),
        ("RuntimeError: unsupported", {}, [40]),
        ("RuntimeError: A is {A}", {"trials": 50}, [40]),
    ],
)
def test_configs_that_all_fail_alike_end_the_search(search, message, budget, tried):
    benchmarker = ScriptedBenchmarker(lambda config: Outcome("invalid", "run", message.format(**config)))
    search({"A": [*range(20)], "B": [1, 2]}, benchmarker, **budget)
    assert len(benchmarker.tried) in tried


def test_a_mistake_behind_one_knobs_value_does_not_end_the_search(search):
    mistake = Outcome("invalid", "run", "NameError: name 'x' is not defined")
    built = configs(SMALL, picks=lambda s, h: [{"A": a, "B": 1} for a in (2, 3, 4)])
    assert search(built, ScriptedBenchmarker(lambda config: mistake if config["B"] == 1 else 5)).counts["ok"] == 8
