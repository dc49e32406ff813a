import copy
import threading
import types

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import tuner_kernels
from tests.kernels.pinning_support import add_block, autotuned, block_of, first_wins, write_table
from tuner_kernels import pin_all, stats
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.runtime import identity, interception, lookup
from tuner_kernels.runtime.launch_key import LaunchKeys

pytestmark = [pytest.mark.skipif(not INTERPRETED, reason="uses CPU tensors"), pytest.mark.filterwarnings("error:The ")]


@pytest.fixture
def pin(tmp_path):
    def pin(kernel, *rows, on_miss="autotune", **setup):
        pin_all(write_table(tmp_path / "t.json", kernel, rows, **setup), on_miss=on_miss)

    return pin


def test_a_row_runs_the_librarys_own_config(pin):
    seen = []
    kernel = autotuned(hook=lambda args: seen.append((args["n"], args["BLOCK"])))
    pin(kernel, (40, 32), (50, 64))
    assert [block_of(kernel, n) for n in (40, 50, 40)] == [32, 64, 32]
    assert kernel.best_config is kernel.configs[1]
    assert seen == [(40, 32), (50, 64), (40, 32)]
    assert kernel.cache[50, "torch.float32", "torch.float32"] is kernel.configs[2]
    assert stats() == {"exact": 3, "near": 0, "default": 0}


def test_a_row_may_be_outside_the_list(pin):
    seen = []
    kernel = autotuned(hook=seen.append)
    pin(kernel, (40, {"BLOCK": 128, "num_warps": 8, "grf_mode": "256", "maxnreg": None}))
    assert block_of(kernel, 40) == 128
    assert (seen[0]["num_warps"], "grf_mode" in seen[0]) == (8, False)
    assert [config.kwargs["BLOCK"] for config in kernel.configs] == [16, 32, 64]


def test_tables_added_and_dropped_later_take_effect(tmp_path):
    pin_all()
    assert interception.installed().plain is None
    kernel = autotuned(do_bench=first_wins)
    tuner_kernels.use_table(write_table(tmp_path / "a.json", kernel, [(40, 32)]))
    tuner_kernels.use_table(write_table(tmp_path / "b.json", kernel, [(40, 64)]))
    found = [block_of(kernel, 40)]
    for name in ("b.json", "a.json"):
        lookup.drop_table(tmp_path / name)
        found.append(block_of(kernel, 40))
    assert found == [64, 32, 16]


def test_a_miss_autotunes_on_the_interpreter_and_is_not_logged(pin, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / "misses"))
    kernel = autotuned(do_bench=None, restore_value=["out"])
    pin(kernel, (40, 32))
    assert block_of(kernel, 40, dtype=torch.float16) == kernel.best_config.kwargs["BLOCK"]
    assert len(kernel.configs_timings) == 3
    assert stats() == {"exact": 0, "near": 0, "default": 1}
    assert not (tmp_path / "misses").exists()


def test_a_miss_is_tuned_once_and_then_follows_the_autotuners_cache(pin):
    seen, timed = [], []
    kernel = autotuned(hook=lambda args: seen.append(args["BLOCK"]), do_bench=lambda *_, **__: timed.append(1) or [1.0])
    pin(kernel, (40, 32))
    assert [block_of(kernel, n) for n in (50, 40, 50)] == [16, 32, 16]
    assert (seen, len(timed), kernel.best_config) == ([16, 32, 16], 3, kernel.configs[0])
    kernel.cache[50, "torch.float32", "torch.float32"] = kernel.configs[2]
    assert block_of(kernel, 50) == 64
    kernel.cache.clear()
    assert (block_of(kernel, 50), len(timed)) == (16, 6)


def test_a_miss_whose_key_is_a_tensor_is_tuned_for_each_tensor_as_without_pinning():
    kernel = autotuned(key=["x"], reset_to_zero=["out"], do_bench=first_wins)
    pin_all()
    assert ([block_of(kernel, 8, start=1) for _ in range(2)], len(kernel.cache)) == ([16, 16], 2)


def test_a_librarys_own_run_sees_every_miss(pin, monkeypatch):
    calls, run = [], Autotuner.run
    monkeypatch.setattr(Autotuner, "run", lambda self, *args, **kwargs: calls.append(1) or run(self, *args, **kwargs))
    pin(kernel := autotuned(do_bench=first_wins), (40, 32))
    assert ([block_of(kernel, 50) for _ in range(3)], len(calls)) == ([16] * 3, 3)


def test_error_names_the_kernel_and_key_but_spares_a_single_config(pin):
    kernel = autotuned()
    pin(kernel, (40, 32), on_miss="error")
    with pytest.raises(LookupError, match=r"pinning_support.add_block with n=41, dtypes=fp32/fp32"):
        block_of(kernel, 41)
    lookup.forget()
    assert block_of(autotuned([16]), 41) == 16
    assert stats()["default"] == 0
    with pytest.raises(ValueError, match="on_miss is 'near'"):
        pin_all(on_miss="near")


def small_blocks(configs, args, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= args["n"] and config.num_warps < 16]


def test_nearest_has_no_limit_and_skips_what_pruning_rejects(pin):
    kernel = autotuned(do_bench=first_wins, prune_configs_by={"early_config_prune": small_blocks})
    pin(kernel, (64, 64), (10**6, 32), on_miss="nearest")
    assert [block_of(kernel, n) for n in (700, 60)] == [64, 32]
    assert block_of(kernel, 700, dtype=torch.float16) == 16
    assert stats() == {"exact": 0, "near": 2, "default": 1}


@pytest.mark.parametrize("knobs", [{"BLOCK": 64}, {"BLOCK": 128}, {"BLOCK": 32, "num_warps": 16}])
def test_a_row_that_pruning_rejects_is_a_miss(pin, knobs):
    kernel = autotuned(prune_configs_by={"early_config_prune": small_blocks})
    pin(kernel, (40, knobs), on_miss="error")
    with pytest.raises(LookupError, match="pruning rejects"):
        block_of(kernel, 40)


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize(
    ("prune", "block"), [(lambda *_, **__: [triton.Config({"BLOCK": 8})], 8), (lambda all, *_, **__: all[:1], 16)]
)
def test_pruning_may_build_configs_or_pick_by_position(pin, prune, block, warps):
    kernel = autotuned(prune_configs_by={"early_config_prune": prune})
    pin(kernel, (40, {"BLOCK": block, "num_warps": warps}), on_miss="error")
    assert (block_of(kernel, 40), kernel.best_config.num_warps) == (block, warps)


def test_a_config_that_does_not_fit_gives_way_to_autotuning(pin):
    def at_most_32(*args, BLOCK, **kwargs):
        if BLOCK > 32:
            raise triton.OutOfResources(BLOCK, 32, "shared memory")
        return run(*args, BLOCK=BLOCK, **kwargs)

    kernel = autotuned(do_bench=first_wins)
    run, kernel.fn.run = kernel.fn.run, at_most_32
    pin(kernel, (40, 64), on_miss="nearest")
    assert [block_of(kernel, 50), block_of(kernel, 50)] == [16, 16]
    with pytest.warns(UserWarning, match="n=40.*cannot run here"):
        assert block_of(kernel, 40) == 16
    assert stats() == {"exact": 0, "near": 0, "default": 3}


@pytest.mark.parametrize("prune", [None, {"early_config_prune": lambda configs, *_, **__: configs[:1]}])
def test_reset_to_zero_acts_as_it_does_unpinned(pin, prune):
    theirs, ours = (autotuned(reset_to_zero=["out"], do_bench=first_wins, prune_configs_by=prune) for _ in range(2))
    expected = [block_of(theirs, 40, start=100) for _ in range(2)]
    found = []
    for _ in range(2):
        pin(ours, (40, 16))
        found.append(block_of(ours, 40, start=100))
    assert found == expected
    assert stats()["exact"] == 2


@pytest.mark.parametrize("suffix", ["", "@12345678"])
def test_a_changed_kernel_warns_once_and_is_not_pinned(pin, suffix):
    kernel = autotuned(do_bench=first_wins)
    pin(kernel, (40, 32), template="old", name=identity.kernel_name(kernel) + suffix)
    with pytest.warns(UserWarning, match="add_block, whose source or configs have changed") as caught:
        assert [block_of(kernel, n) for n in (40, 41)] == [16, 16]
    assert len(caught) == 1


def test_a_shared_name_is_told_apart_by_version(pin):
    kernel = autotuned()
    pin(kernel, (40, 32), name=identity.unique_name(identity.kernel_name(kernel), identity.kernel_version(kernel)))
    assert block_of(kernel, 40) == 32


@pytest.mark.parametrize(
    ("knobs", "setup", "message", "block"),
    [
        (32, {"triton": "2.0"}, "triton 2.0, not", 32),
        (32, {"model": "Other"}, "is for Other", 16),
        (24, {}, "BLOCK is 24: use a power of two", 16),
        ({"BLOCK": 32, "TILE": 2}, {}, "no such knob", 16),
        ({}, {}, "it has no BLOCK", 16),
    ],
)
def test_warnings(pin, knobs, setup, message, block):
    kernel = autotuned(do_bench=first_wins)
    pin(kernel, (40, knobs), **setup)
    with pytest.warns(UserWarning, match=message):
        assert block_of(kernel, 40) == block


def test_an_alias_uses_another_devices_rows(pin, monkeypatch):
    monkeypatch.setenv("TUNER_ALIASES", "cpu=Other")
    pin(kernel := autotuned(), (40, 32), model="Other")
    assert block_of(kernel, 40) == 32


@pytest.mark.parametrize("calls_base", [True, False])
def test_subclasses_beneath_heuristics(pin, calls_base):
    class Extending(Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class Replacing(Autotuner):
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs, BLOCK=16)

    base = autotuned()
    kernel = (Extending if calls_base else Replacing)(base.fn, base.arg_names, base.configs, ["n"], None, None)
    pin(kernel, (40, 32))
    out = torch.zeros(40)
    triton.heuristics({"n": lambda args: len(args["x"])})(kernel)[(2,)](torch.zeros(40), out)
    assert (out[-1], stats()["exact"]) == (32, 1)


def test_a_librarys_own_wrapper_may_sit_beneath_the_autotuner(pin):
    def jit(function):
        kernel = triton.jit(function)
        return types.SimpleNamespace(fn=kernel, run=kernel.run, arg_names=kernel.arg_names)

    pin_all()
    pin(kernel := autotuned(jit=jit), (40, 32))
    assert block_of(kernel, 40) == 32


def test_a_library_may_replace_the_autotuners_run_and_copy_kernels(pin, monkeypatch):
    pin_all()
    monkeypatch.setattr(Autotuner, "run", lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, BLOCK=8))
    pin(kernel := autotuned(), (40, 32))
    assert [block_of(kernel, 40), block_of(kernel, 41), block_of(copy.copy(kernel), 40)] == [32, 8, 32]
    assert copy.deepcopy(vars(kernel)["_tuner_launcher"]) is None


def test_a_plain_kernels_row_overrides_its_arguments(pin):
    kernel = triton.jit(add_block)
    pin(kernel, ({"BLOCK": 16, "dtypes": "fp32/fp32"}, 64), on_miss="error")
    assert [block_of(kernel, 40, 16), block_of(kernel, 40, BLOCK=16, num_warps=1), block_of(kernel, 40, 8)] == [
        64,
        64,
        8,
    ]


def test_warmup_compiles_only_the_row(pin):
    kernel = autotuned()
    kernel.fn.warmup = lambda *args, BLOCK, **kwargs: BLOCK
    pin(kernel, (40, 128))
    assert kernel.warmup(torch.float32, torch.zeros(1), 40, grid=(1,)) == [128]
    assert kernel.warmup(torch.float32, torch.float32, 41, grid=(1,)) == [16, 32, 64]


def test_warmup_through_heuristics_resets_nothing(pin):
    pin(kernel := autotuned(reset_to_zero=["out"]), (40, 32))
    triton.heuristics({"n": lambda args: 40})(kernel).warmup(torch.float32, torch.float32, grid=(1,))
    assert kernel.best_config is kernel.configs[1]


def test_threads_share_a_kernel(pin):
    launched = []
    kernel = autotuned(do_bench=first_wins, prune_configs_by={"early_config_prune": small_blocks})
    # The interpreter itself cannot run in two threads.
    kernel.fn.run = lambda x, out, n, BLOCK, **_: launched.append((n, BLOCK))
    pin(kernel, *[(n, 32) for n in range(40, 80, 2)])
    threads = [threading.Thread(target=lambda: [block_of(kernel, n) for n in range(40, 80)]) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert sorted(launched) == sorted([(n, 16 if n % 2 else 32) for n in range(40, 80)] * 4)


def test_pin_all_leaves_a_capture_running():
    previous = interception.install(capture := interception.Handlers(lambda *launch: None))
    pin_all()
    assert interception.install(previous) == capture


def test_launch_keys_differ_wherever_shapes_do():
    kernel, x = autotuned(), torch.zeros(16, 16)
    tensors = [None, x, x.half(), (x, x), (x, x.half())]
    tensors += [TensorDescriptor.from_tensor(each, [16, 16]) for each in (x, x.half())]
    keys = [None, 1, True, 2, 1.5, "a", (1, 2), (1, 3), [1], [2], tl.float16, tl.float32, x, x.half()]
    launches = [((a, x), {"n": n}) for a in tensors for n in keys] + [((x, a, n), {}) for a in tensors for n in keys]
    key = LaunchKeys(kernel).key
    shapes = {key(*launch): repr(identity.launch_shape(kernel, *launch)) for launch in launches}
    assert all(shapes[key(*launch)] == repr(identity.launch_shape(kernel, *launch)) for launch in launches)


def test_a_changed_config_takes_values_that_are_stored_as_text_from_the_list():
    configs = [triton.Config({"A": 1, "B": 1, "T": tl.float16}), triton.Config({"A": 2, "B": 2, "T": tl.float32})]
    knobs = identity.knobs_of(configs[0]) | {"T": identity.knobs_of(configs[1])["T"]}
    assert identity.config_with(knobs, configs).kwargs == {"A": 1, "B": 1, "T": tl.float32}


def test_computed_keys(tmp_path):
    key = {"n": lambda args: args["x"].shape[0]}
    kernel = tuner_kernels.pinned("own", key=key, default={"BLOCK": 16})(triton.jit(add_block))
    tuner_kernels.use_table(write_table(tmp_path / "t.json", kernel.fn, [({"n": 40}, 32)], name="own"))
    assert [block_of(kernel, n) for n in (40, 41)] == [32, 16]
    with pytest.raises(TypeError, match="needs a name"):
        tuner_kernels.pinned("own", key=[len], default={})
