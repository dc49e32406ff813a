"""The profiler timer, its probe, and how the choice of timer reaches the commands."""

import json
import runpy
import statistics

import pytest
import torch
import triton
import triton.language as tl

from tests.support import DOUBLE, python, search_on, tuner, tuner_json
from tests.tuner import fake_xpu
from tests.tuner.fake_xpu import HostXpu, ScriptedXpu
from tuner import backends
from tuner.backends import probe, profiler
from tuner.benchmark.benchmark_worker import BenchmarkWorker
from tuner.benchmark.local import SharedWorkers, open_session
from tuner.errors import TimerError, TunerError
from tuner.tables.validate import validate_rows
from tuner.tables.verify import VerifyOptions, verify_table
from tuner_db import Store
from tuner_kernels import Template


@pytest.fixture
def card(monkeypatch):
    card = fake_xpu.Card()
    card.install(monkeypatch)
    monkeypatch.setattr(fake_xpu, "CARD", card, raising=False)
    monkeypatch.setenv("TRITON_XPU_GEN_NATIVE_CODE", "0")
    return card


def opened(timer=None):
    (device := HostXpu(0, timer)).open()
    return device


def nothing(*_):
    return nothing


def launch_on_card(config, x):
    fake_xpu.CARD.torch_op(50.0)
    fake_xpu.CARD.work(100.0 * config["COST"])
    return x + 1


scripted = Template(
    name="scripted",
    shape={"n": int},
    space={"COST": [10, 20]},
    default={"COST": 20},
    inputs=lambda shape, device: (torch.ones(shape["n"], device=device),),
    launch=launch_on_card,
    reference=lambda x: x + 1,
)
SCRIPTED = f"{__file__}:scripted"


@triton.jit
def add_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(out_ptr + i, i < n) + tl.load(x_ptr + i, i < n), i < n)


def add_to_zeros(config, x):
    out = torch.zeros(len(x), device=x.device)
    add_kernel[(triton.cdiv(len(x), config["BLOCK"]),)](x, out, len(x), **config)
    return out


zeroing = Template(
    name="zeroing",
    shape={"n": int},
    space={"BLOCK": [256, 1024], "num_warps": [4, 8]},
    default={"BLOCK": 256, "num_warps": 4},
    inputs=lambda shape, device: (torch.randn(shape["n"], device=device),),
    launch=add_to_zeros,
    reference=lambda x: x.clone(),
)


@pytest.mark.parametrize(("user_annotations", "expected"), [(False, [5.0]), (True, [5.0, 12.0])])
def test_a_user_scope_misses_triton_kernels_or_counts_torch_ops_twice(card, user_annotations, expected):
    """Why the span is no `record_function`. An H100 showed the first case, and kineto's source gives the second."""

    def kernels(event):
        return [kernel.duration for kernel in event.kernels] + [us for c in event.cpu_children for us in kernels(c)]

    card.user_annotations = user_annotations
    with torch.autograd.profiler.profile(use_device="xpu", use_kineto=True) as session:
        with torch.profiler.record_function("span"):
            card.torch_op(5.0)
            card.work(7.0)
        torch.xpu.synchronize()
    (span,) = (e for e in session.function_events if e.name == "span" and e.device_type.name == "CPU")
    assert sorted(kernels(span)) == expected


@pytest.mark.parametrize("user_annotations", [False, True])
def test_triton_kernels_and_torch_ops_count_once_and_the_reset_not_at_all(card, user_annotations):
    def call():
        with torch.profiler.record_function("the user's own scope"):
            card.torch_op(5.0)
            card.clock_us += 1000
            card.work(7.0)

    card.user_annotations = user_annotations
    assert opened("profiler").time(call, 3, lambda: (card.work(90.0), card.torch_op(90.0))) == [12.0] * 3


@pytest.mark.parametrize(
    ("intervals", "us"),
    [([(0, 5000), (9000, 10000)], 6), ([(4000, 7000), (0, 5000)], 7), ([(0, 9000), (1000, 2000), (3000, 4000)], 9)],
)
def test_overlap_counts_once_and_gaps_do_not_count(intervals, us):
    assert profiler.busy_us(intervals) == us


@pytest.mark.parametrize("fault", ["zero_records", "lost_records"])
def test_a_run_with_a_bad_record_is_taken_again(card, fault):
    timer = opened("profiler").gpu_timer
    # The flush's record, and that of the run's first kernel.
    setattr(card, fault, 2)
    assert timer.sample("profiler", lambda: (card.work(3.0), card.work(4.0)), 4, nothing) == [7.0] * 4
    setattr(card, fault, 10**6)
    with pytest.raises(TimerError, match="missing or not positive"):
        timer.sample("profiler", lambda: card.work(3.0), 4, nothing)


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [
        ("profiler", False, "Legacy XPU profiling"),
        ("zero_records", 10**6, "not positive"),
        ("lost_records", 10**6, "missing"),
    ],
)
def test_a_profiler_that_fails_the_probe_gives_way_to_events_unless_it_was_asked_for(card, fault, value, cause):
    setattr(card, fault, value)
    info = HostXpu(0).open()
    assert info.timer == "events"
    assert cause in info.warnings[0]
    with pytest.raises(TunerError, match=f"{cause}.*use --timer events"):
        opened("profiler")


@pytest.mark.parametrize(
    ("name", "wrong"), [("_group_by_run", lambda events: [[]] * 5), ("busy_us", lambda run: 2 * fake_xpu.PROBE_US)]
)
def test_the_probe_rejects_a_timer_that_misses_a_triton_kernel_or_counts_it_twice(card, monkeypatch, name, wrong):
    monkeypatch.setattr(profiler, name, wrong)
    assert HostXpu(0).open().timer == "events"


@pytest.mark.parametrize(("needed", "launches"), [([2] * 4, 4), ([8] * 4, 3 + 3), ([64, 2, 2, 2], 4 + 3)])
def test_a_short_run_starts_with_the_flushes_that_the_last_one_needed(card, needed, launches):
    timer, counts, needed = opened("events").gpu_timer, [], list(needed)

    def launch():
        counts.append(card.flushes - sum(counts))
        if counts[-1] < needed[0]:
            # The flushes ended before the host had launched.
            torch.xpu.synchronize()
        else:
            needed.pop(0)
        card.work(10.0)

    card.flushes = 0
    assert timer.sample("events", launch, 4, nothing) == pytest.approx([10.0] * 4)
    assert len(counts) == launches and counts[-1] <= 8


def test_a_sound_profiler_is_the_default_even_where_events_do_not_work(card):
    assert (HostXpu(0).open().timer, HostXpu(0).open().warnings) == ("profiler", ())
    assert HostXpu(0, "events").open().timer == "events"
    card.events = False
    info = HostXpu(0).open()
    assert info.timer == "profiler"
    assert "could not be checked" in info.warnings[0]


@pytest.mark.parametrize(
    ("timer", "fault", "value"),
    [("profiler", "lost_records", 10**6), ("profiler", "profiler", False), ("events", "events", False)],
)
def test_a_timer_that_fails_later_is_not_the_configs_fault(card, timer, fault, value):
    worker = BenchmarkWorker(SCRIPTED, HostXpu(0, timer))
    worker.prepare({"n": 4}, 0)
    assert worker.run_trial({"COST": 10}, 1e9).us == pytest.approx(1050)
    setattr(card, fault, value)
    for attempt in (lambda: worker.run_trial({"COST": 10}, 1e9), lambda: worker.time_interleaved([{"COST": 10}])):
        with pytest.raises(TimerError, match="other --timer"):
            attempt()
    card.lost = True
    assert worker.run_trial({"COST": 10}, 1e9).status == "crash"


@pytest.mark.parametrize("command", ["search", "run"])
def test_the_interpreter_refuses_a_gpu_timer(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = tuner(command, "--kernel", DOUBLE, "--shape", "n=8", "--device", "cpu", "--timer", "profiler")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "--timer profiler needs a GPU" in result.stderr


def test_the_timer_reaches_every_chosen_device(card):
    for text in ("auto", "xpu:all", "xpu:0,xpu:1"):
        assert {device.timer for device in backends.choose_devices(text, "events")} == {"events"}


@pytest.fixture
def no_pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tuner.benchmark.local.max_workers", lambda reserved_cores: 0)


@pytest.mark.service
def test_a_failed_probe_stores_nothing_or_warns(no_pool, caplog):
    with pytest.raises(TunerError, match="cannot time with the profiler"):
        search_on(ScriptedXpu(0, "profiler", profiler=False), SCRIPTED, ["n=4"])
    with Store("tuner.db") as store:
        assert store.studies(None) == []
    device = ScriptedXpu(0, profiler=False)
    with open_session(SCRIPTED, device, 60) as session:
        assert "Timing with events, since the profiler failed" in caplog.text
        # The next worker's profiler works, and must not be used.
        device.faults = {}
        session._worker.interrupt()
        assert session._worker.call(lambda worker: worker.describe())[0].timer == "events"


@pytest.mark.service
def test_export_and_verify_take_the_timer_of_the_results(no_pool, tmp_path, caplog):
    (result,) = search_on(ScriptedXpu(0, "events"), SCRIPTED, ["n=4"])
    assert result.study.best.us == pytest.approx(1050)
    with SharedWorkers(60) as workers:
        validate_rows("tuner.db", SCRIPTED, ScriptedXpu(0), workers, None, nothing)
    assert tuner("export", "--out", "t.json", "--device", "none").exit_code == 0
    table = json.loads((path := tmp_path / "t.json").read_text())
    assert (table["setups"][0]["timer"], table["rows"][0]["near"]) == ("events", ["n"])

    table["rows"][0] |= {"us": 500, "near": []}
    path.write_text(json.dumps(table))
    options = VerifyOptions("tuner.db", [SCRIPTED])
    assert verify_table(path, options, ScriptedXpu(0), nothing)[0].status == "regressed"
    assert verify_table(path, options, ScriptedXpu(0, "profiler"), nothing)[0].status == "ok"
    assert "from another timer" in caplog.text


@pytest.mark.service
def test_the_probes_kernel_compiles(tmp_path):
    code = """
import torch
from triton.backends.compiler import GPUTarget
from tuner.backends import probe
from tuner.backends.triton_hooks import compile_for, intercepted

compile_for(GPUTarget("cuda", 90, 32))
with intercepted(lambda kernel, kwargs, run: print("st.global" in run(warmup=True).asm["ptx"])):
    probe.compile_and_launch(torch.empty(4096, dtype=torch.int32, device="meta"))
"""
    dump = {"TRITON_KERNEL_DUMP": "1", "TRITON_DUMP_DIR": str(tmp_path / "ir")}
    assert python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path), **dump) == "True\n"
    assert not (tmp_path / "ir").exists()


@pytest.mark.gpu
def test_a_real_profile_has_one_record_for_each_kernel_copy_and_fill(gpu):
    x = torch.zeros(2**22, dtype=torch.int32, device=gpu)

    def call():
        with torch.profiler.record_function("the user's own scope"):
            probe.launch(y := torch.zeros_like(x))
            probe.launch(y.copy_(x))

    call()
    runs = profiler.record_runs(gpu.type, call, 5, before=lambda: (x.zero_(), probe.launch(x)))
    assert statistics.mode(map(len, runs)) == max(map(len, runs)) == 4


@pytest.mark.gpu
def test_a_template_with_a_torch_op_is_searched_and_exported_with_the_profiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = f"{__file__}:zeroing"
    (result,) = tuner_json("search", "--kernel", spec, "--shape", "n=1000000", "--timer", "profiler")["results"]
    assert result["trials"]["ok"] == 4
    assert tuner("export", "--kernel", spec, "--out", "t.py").exit_code == 0
    table = runpy.run_path("t.py")
    assert (table["SETUPS"][0]["timer"], table["ROWS"][0]["near"]) == ("profiler", ["n"])
