"""Sharing binaries between shapes, and compiling ahead."""

import dataclasses
import functools
import threading
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from types import SimpleNamespace

from tests.support import python, wait_until
from tests.tuner.scripted import Server
from tests.tuner.test_loop import HARDWARE, LARGE, SMALL, configs
from tuner.benchmark import compile_pool
from tuner.benchmark.compile_pool import CompileCache, CompilePool
from tuner.search.loop import initial_configs
from tuner.search.options import Budget, SearchOptions
from tuner.search.plan import KernelPlan
from tuner.search.precompile import Lookahead, precompile_kernels
from tuner_db import Outcome

A, B, ODD = {"n": 16}, {"n": 32}, {"n": 17}


class Pool:
    """Stands in for our compile pool. A compile waits for `go`.

    Triton specialises an integer argument on whether 16 divides it. The last test here asks Triton itself.
    """

    def __init__(self, size=4):
        self.size, self.compiled, self.go = size, [], threading.Event()
        self.demand = compile_pool.Demand()
        self.go.set()

    def call(self, work):
        space = configs(LARGE)
        return space.candidates, initial_configs(space, Budget(trials=5))

    def try_config(self, work, *, timeout_s, prepare, needed):
        prepared = []
        prepare(SimpleNamespace(load=str, prepare=lambda target, shape, environment: prepared.append(shape)))
        (shape,) = prepared

        def compile(config, shared_limit):
            self.compiled.append((shape, config))
            self.go.wait()
            return Outcome("timeout" if config["A"] < 0 else "ok", "compile", compile_s=1.0)

        return work(SimpleNamespace(compile=compile, cache_keys=lambda config: (str(shape["n"] % 16 == 0),)))


def cache_on(pool):
    return CompileCache(pool, "kernel", SimpleNamespace(hardware=HARDWARE, target=None, compile_environment={}), 60)


def test_a_binary_is_compiled_once_for_all_like_shapes_and_charged_once():
    cache = cache_on(pool := Pool())
    assert [cache.compile(shape, {"A": 1}).compile_s for shape in (A, B, ODD)] == [1, 0, 1]
    assert [shape for shape, _ in pool.compiled] == [A, ODD]


def test_only_other_searches_working_binaries_count_as_precompiled():
    cache = cache_on(pool := Pool())
    for value in (1, -1):
        cache.compile(A, {"A": value})
    assert [cache.precompiled(shape) for shape in (A, B, ODD)] == [[], [{"A": 1}], []]
    cache.compile(B, {"A": -1})
    assert len(pool.compiled) == 3


def test_precompiling_leaves_a_worker_free_and_ends_when_the_shapes_search_starts():
    cache = cache_on(pool := Pool(4))
    pool.go.clear()
    ahead = threading.Thread(target=cache.precompile, args=(B, [{"A": n} for n in range(9)]))
    ahead.start()
    wait_until(lambda: len(pool.compiled) == 3)
    cache.start_shape(B)
    assert cache.precompiled(B) == []
    pool.go.set()
    ahead.join()
    wait_until(lambda: len(cache.precompiled(B)) == 3)
    assert cache.compile(B, {"A": 0}).compile_s == 1
    assert len(pool.compiled) == 3


def test_only_shapes_that_were_never_searched_are_compiled_ahead():
    cache, space = cache_on(pool := Pool()), configs(LARGE)
    ahead = Lookahead(cache, [(shape, space) for shape in (A, B, ODD)], HARDWARE, {}, Budget(trials=5), [A, B])
    ahead.start(0)
    wait_until(lambda: len(pool.compiled) == 5)
    assert all(shape == ODD for shape, _ in pool.compiled)
    assert (ODD, space.default) in pool.compiled
    assert ahead.start(1).legal == space.legal
    assert initial_configs(ahead.start(2), Budget()) == initial_configs(space, Budget(trials=5))


def test_the_first_shapes_seeds_compile_while_it_is_listed_and_count_as_its_own():
    cache, space = cache_on(pool := Pool()), configs(SMALL, picks=lambda shape, hardware: [{"A": 2}, {"A": 3}])

    def list_candidates():
        wait_until(lambda: len(pool.compiled) == 2 and not pool.demand._count)
        return space.candidates

    tasks = [(A, dataclasses.replace(space, list_candidates=list_candidates))]
    Lookahead(cache, tasks, HARDWARE, {}, Budget(trials=2), []).start(0)
    assert sorted(config["A"] for _, config in pool.compiled) == [1, 2]
    assert (len(cache.precompiled(A)), len(cache.precompiled(B))) == (0, 2)


def test_a_later_kernels_first_shape_is_compiled_ahead_unless_the_kernel_was_searched():
    cache = cache_on(pool := Pool())
    session = SimpleNamespace(info=SimpleNamespace(hardware=HARDWARE), precompiler_of=lambda spec: cache)
    plans = [
        KernelPlan("old", SimpleNamespace(name="old"), [ODD], [1]),
        KernelPlan("new", SimpleNamespace(name="new"), [A, B], [0.1, 0.9]),
    ]
    precompile_kernels(session, plans, SearchOptions(time_s=60), Budget(trials=5), searched={"old"})
    wait_until(lambda: len(pool.compiled) == 5 and not pool.demand._count)
    assert [shape for shape, _ in pool.compiled] == [B] * 5
    assert not cache.precompiled(B)


def test_a_compile_that_nobody_wants_gives_its_worker_up(monkeypatch):
    monkeypatch.setattr(compile_pool, "_GRACE_S", 0.05)
    wanted, pid, hang = [True], lambda server: server.pid(), lambda server: server.job("hang")
    with CompilePool(functools.partial(Server, 0), {}, 1) as workers:
        first = workers.call(pid)
        hung = workers.threads.submit(workers.try_config, hang, timeout_s=600, needed=lambda: wanted[0])
        wait_until(lambda: workers._busy)
        waiting = workers.threads.submit(workers.call, pid)
        assert not wait([hung, waiting], 0.3, FIRST_COMPLETED).done
        wanted[0] = False
        assert waiting.result(60) != first
        assert isinstance(hung.exception(60), CancelledError)


def test_triton_itself_says_which_shapes_share_a_binary(tmp_path):
    code = """
from triton.backends.compiler import GPUTarget
from tuner.workloads import shapes
from tuner.benchmark.compile_worker import CompileWorker
from tuner.backends import typical_card
from tuner_kernels.registry import TEMPLATES

compiler, gemm, keys = CompileWorker("gemm"), TEMPLATES["gemm"], []
config = gemm.default_for(shapes.parse(gemm, "256x256x256"), typical_card("cuda:90"))
for text in ("256x256x256", "4096x512x64", "1x256x256", "256x1x256", "256x256x256,act=relu", "256x256x256,dtype=fp16"):
    compiler.prepare(GPUTarget("cuda", 90, 32), shapes.parse(gemm, text))
    keys.append(compiler.cache_keys(config))
print(*(keys.index(key) for key in keys))
"""
    assert python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).split() == list("000345")
    assert not list(tmp_path.glob("*/*.cubin"))


def test_a_kernel_has_one_cache_key_whichever_kernels_ran_before():
    code = """
from tuner_kernels.attention.kernels.decode import decode_attention_kernel as decode
from tuner_kernels.attention.kernels.prefill import dense_attention_kernel as dense
from tuner_kernels.common.operands import launcher

for kernel in {}:
    launcher(kernel, 1, None)
    key = kernel.cache_key
print(dense.cache_key, decode.cache_key)
"""
    first, second = (python(code.format(order), TRITON_INTERPRET="0") for order in ("dense, decode", "decode, dense"))
    assert first.strip() and first == second
