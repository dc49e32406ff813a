"""What guides a search: cost models, failures, other studies, built binaries and effort."""

import dataclasses
import math
from concurrent.futures import Future

import pytest

from tests.kernels.test_templates import CARDS
from tests.support import SETUP, tuner
from tests.tuner.test_loop import LARGE, ScriptedBenchmarker, bowl, configs, search  # noqa: F401
from tuner.errors import BadInput
from tuner.search import warm_start
from tuner.search.options import EFFORTS
from tuner.search.samplers import SAMPLERS
from tuner.workloads import shapes
from tuner_db import Outcome, canonical
from tuner_kernels.registry import TEMPLATES

TILES = {name: [16, 32, 64, 128, 256] for name in "ABC"} | {"STYLE": ["x", "y"]}
BEST = {"A": 256, "B": 16, "C": 128}
QUICK, NORMAL = EFFORTS["quick"], EFFORTS["normal"]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def valley(config, *_):
    return 10 + 2 * sum(abs(math.log2(config[name] / best)) for name, best in BEST.items())


@pytest.fixture
def run(search):  # noqa: F811
    return search


def test_a_cost_model_is_followed_at_once_and_a_wrong_one_is_overcome(run):
    assert run(configs(TILES, cost=valley), ScriptedBenchmarker(valley), trials=2).best.us == 10
    misled = configs(TILES, cost=lambda config, *_: valley(config | {"B": 1024 // config["B"]}))
    assert run(misled, ScriptedBenchmarker(valley), shape=1, trials=25).best.us == 10


def test_what_the_model_rules_out_is_tried_last_but_tried(run):
    space = configs({"A": [1, 2, 3], "B": [2]}, cost=lambda config, *_: math.inf if config["A"] == 2 else 1)
    run(space, benchmarker := ScriptedBenchmarker())
    assert [config["A"] for config in benchmarker.tried] == [1, 3, 2]
    assert (
        len(run(configs({"A": [1, 2], "B": [2]}, cost=lambda *_: math.inf), ScriptedBenchmarker(), shape=1).trials) == 2
    )


@pytest.mark.parametrize("cost", [lambda *_: 0, lambda *_: math.nan, lambda config, *_: config["Z"]])
def test_a_broken_cost_model_is_bad_input(cost):
    with pytest.raises(BadInput, match="`cost` of template t"):
        configs(TILES, cost=cost).list_candidates()


def test_failures_teach_where_the_limit_is(run):
    def area(config, *_):
        return config["A"] * config["B"] * config["C"]

    def limited(config):
        return Outcome("invalid", "compile") if area(config) > 2**20 else 1e3 / area(config) ** 0.1

    study = run(configs(TILES, cost=lambda config, *_: area(config) ** -0.1), ScriptedBenchmarker(limited), trials=20)
    assert area(study.best.config) == 2**20


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_covers_a_space_once_even_when_all_fail(run, sampler):
    benchmarker = ScriptedBenchmarker(lambda config: Outcome("crash", "run"), max_in_flight=3)
    run({"A": [0, 1, 2], "B": [None, 0.5, "x"], "C": [False, True]}, benchmarker, sampler=sampler)
    assert len(set(map(canonical, benchmarker.tried))) == 18


def test_a_large_space_is_searched_through_a_shortlist(run):
    knobs = TILES | {name: [1, 2, 4] for name in "DEF"}
    study = run(
        configs(knobs, cost=valley),
        ScriptedBenchmarker(lambda c: valley(c) + c["D"] / c["E"], max_in_flight=4),
        trials=30,
    )
    assert study.best.us <= 10.5


def test_a_like_shape_teaches_and_an_unlike_one_counts_for_less(run):
    space = configs(TILES)
    taught = run(space, ScriptedBenchmarker(valley), shape=1000, trials=60)
    found = warm_start.gather(SETUP, {"n": 1024}, space, [taught])
    assert run(space, ScriptedBenchmarker(valley), shape=1024, warm_start=found, trials=4).best.us == 10
    assert run(space, ScriptedBenchmarker(valley), shape=1023, trials=4).best.us > 10

    def like(shape, **setup):
        return dataclasses.replace(taught, shape={"n": shape}, setup=dataclasses.replace(SETUP, **setup))

    others = [like(1024, triton="3.5"), like(512), like(1024, device="Card B"), like(16)]
    ignored = [like(1024), like(1000, timing="interpreter")]
    assert [study for _, study in warm_start.similar_studies(SETUP, {"n": 1024}, ignored + others[::-1])] == others


def test_another_devices_winner_is_translated():
    theirs = {"A": 512, "B": 32, "STYLE": "descriptors", "grf_mode": "256"}
    assert warm_start.closest_config(theirs, configs(TILES)) == {"A": 256, "B": 32, "C": 16, "STYLE": "x"}


def test_effort_stops_early_and_is_not_spent_twice(run):
    def spent(effort, **settings):
        study = run(configs(TILES, settings, cost=valley), benchmarker := ScriptedBenchmarker(valley), effort=effort)
        assert study.best.us == 10
        return len(benchmarker.tried)

    assert QUICK.min_trials <= spent(QUICK) < QUICK.max_compiles
    assert spent(QUICK) == 0
    assert 0 < spent(NORMAL) < NORMAL.min_trials
    assert spent(NORMAL) == spent(QUICK) == 0


@pytest.mark.parametrize("all_precompiled", [False, True])
def test_a_search_in_which_all_configs_tie_ends_soon(run, all_precompiled):
    space = configs(TILES | {name: [1, 2, 4] for name in "DE"}, cost=lambda *_: 1)
    benchmarker = ScriptedBenchmarker(lambda config: 10, noise=0.001)
    compiled = [space.candidates.config(point) for point in space.candidates.points] if all_precompiled else []
    benchmarker.precompiled = lambda: compiled
    run(space, benchmarker, effort=NORMAL)
    assert len(benchmarker.tried) == (1 + NORMAL.min_trials // 2 if all_precompiled else NORMAL.min_trials)


def test_new_values_get_a_fresh_allowance(run):
    run(TILES, ScriptedBenchmarker(valley), trials=QUICK.max_compiles + 1)
    run(TILES, ScriptedBenchmarker(valley), effort=QUICK)
    wider = configs(TILES, {"A": ["512", "1024"]})
    assert run(wider, ScriptedBenchmarker(lambda config: 1 if config["A"] > 256 else 50), effort=QUICK).best.us == 1


def test_a_search_with_no_correct_config_spends_its_allowance_and_resumes(run):
    def failing():
        return ScriptedBenchmarker(lambda config: Outcome("invalid", "run"))

    assert [len(run(TILES, failing(), effort=QUICK).trials) for _ in range(2)] == [
        QUICK.max_compiles,
        2 * QUICK.max_compiles,
    ]


@pytest.mark.parametrize(("cost", "share"), [(valley, 4), (None, 2)])
def test_other_shapes_binaries_do_not_end_a_search_before_it_has_built_its_own(run, cost, share):
    benchmarker = ScriptedBenchmarker(valley)
    benchmarker.precompiled = lambda: [{"A": 16, "B": 256, "C": 16, "STYLE": "y"}]
    run(configs(TILES, cost=cost), benchmarker, effort=NORMAL)
    assert NORMAL.min_trials / share <= len(benchmarker.tried) < NORMAL.min_trials


def test_a_search_that_a_limit_cut_short_goes_on_next_time(run):
    run(TILES, ScriptedBenchmarker(valley), effort=QUICK, trials=3)
    assert len(run(TILES, ScriptedBenchmarker(valley), effort=QUICK).trials) >= QUICK.min_trials


def test_precompiled_configs_come_first_if_they_are_plausible(run):
    near = [BEST | {"C": size, "STYLE": style} for size in (64, 128, 256) for style in "xy"]
    hopeless = {"A": 16, "B": 256, "C": 16, "STYLE": "y"}
    benchmarker = ScriptedBenchmarker(valley)
    benchmarker.precompiled = lambda: [hopeless, *near]
    run(configs(TILES, cost=valley), benchmarker, effort=NORMAL)
    assert sorted(map(canonical, benchmarker.tried[1:7])) == sorted(map(canonical, near))
    assert hopeless not in benchmarker.tried
    assert len(benchmarker.tried) < NORMAL.min_trials / 2


def test_a_search_that_has_converged_leaves_a_slow_compile_behind(run):
    class Slow(ScriptedBenchmarker):
        def submit(self, config, best_us):
            if len(self.tried) == 3 and not hasattr(self, "stuck"):
                self.stuck = Future()
                return self.stuck
            return super().submit(config, best_us)

    assert run(LARGE, Slow(bowl, max_in_flight=2), effort=dataclasses.replace(QUICK, patience_s=0.01)).best


def test_effort_and_exhaustive_exclude_each_other():
    result = tuner("search", "--kernel", "gemm", "--shape", "8x8x8", "--effort", "quick", "--exhaustive")
    assert (result.exit_code, "drop one" in result.stderr) == (2, True)


@pytest.mark.parametrize("hardware", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        ("gemm", "4096x4096x4096"),
        ("attn", "4x32x4096x128,causal=1"),
        ("attn-varlen", "tokens=65536,seqs=32,cv=1,h=8,d=64"),
        ("attn-sparse", "b=4,h=32,s=4096,d=128"),
    ],
)
def test_built_in_cost_models_prefer_the_default_to_the_smallest_tiles(kernel, text, hardware):
    template = TEMPLATES[kernel]
    shape = shapes.parse(template, text)
    default, smallest = template.default_for(shape, hardware), template.picks(shape, hardware)[-1]
    assert 0 < template.cost(default, shape, hardware) <= template.cost(smallest, shape, hardware) < math.inf


@pytest.mark.parametrize("hardware", CARDS, ids=lambda card: card.name)
def test_built_in_cost_models_split_work_that_would_leave_cores_idle(hardware):
    for kernel, text, knob in (("gemm", "16x64x65536", "SPLIT_K"), ("attn-decode", "1x4x65536x128", "SPLITS")):
        template = TEMPLATES[kernel]
        shape = shapes.parse(template, text)
        one, many = (template.cost(template.default_for(shape, hardware) | {knob: n}, shape, hardware) for n in (1, 8))
        assert many < 0.75 * one
