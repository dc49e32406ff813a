"""Races and stray writes make a config wrong, and no such config is exported or verified."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from tests.support import ROOT, search_on, tuner, tuner_json
from tests.tuner import unsound
from tuner import templates
from tuner.backends.interpreter import Interpreter
from tuner.backends.nvidia import CudaDevice
from tuner.benchmark import accuracy, launch_check, local, stray_writes
from tuner.benchmark.benchmark_worker import BenchmarkWorker
from tuner.errors import BadInput
from tuner_db import Store
from tuner_kernels.version import check_version

UNSOUND = ROOT / "tests" / "tuner" / "unsound.py"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def worker_for(device, monkeypatch):
    # The kernels' stray values hold the byte 0x40. A band of that byte would show fewer changed bytes.
    monkeypatch.setattr("tuner.benchmark.stray_writes._fill_bytes", itertools.cycle(range(0x38, 0x40)))

    def make(template, n=100):
        spec = template if isinstance(template, str) else templates.spec_of(template)
        worker = BenchmarkWorker(spec, Interpreter() if device.type == "cpu" else CudaDevice(0))
        worker.prepare({"n": n}, 0)
        return worker

    return make


def trial(worker, fault, n=100):
    worker.prepare({"n": n}, 0)
    return worker.run_trial({"FAULT": fault}, 0.0)


def statuses():
    with Store("tuner.db") as store:
        return {each.config["FAULT"]: each.outcome.status for each in store.study(1).trials}


@pytest.mark.parametrize(
    ("template", "unmasked", "before"),
    [
        (unsound.fresh, "112 bytes past the end of a new float32 tensor of shape [100]", "4 bytes before the start"),
        (unsound.zeroed, "past the end of a new", "before the start of a new"),
        (unsound.workspace, "past the end of a new", "before the start of a new"),
        (unsound.from_list, "past the end of a new", "before the start of a new"),
        (unsound.in_place, "past the end of input 0", "before the start of input 0"),
        (unsound.larger_input, "28 values of input 1 that the default config leaves alone", "scratch=[1]"),
        (unsound.in_object, "from offset 108 on", "from offset 7 on"),
        (unsound.raising_default, "28 values of input 1", "1 values of input 1"),
    ],
)
def test_a_stray_write_is_wrong_wherever_it_lands(worker_for, template, unmasked, before):
    worker = worker_for(template)
    for fault, words in (("unmasked", unmasked), ("before", before)):
        outcome = trial(worker, fault)
        assert outcome.status == "wrong" and words in outcome.message
    assert trial(worker, "none").status == "ok"


def test_a_scratch_input_may_be_written_anywhere_and_declaring_it_rechecks_stored_trials(worker_for):
    assert trial(worker_for(unsound.scratch_input), "unmasked").status == "ok"
    assert check_version(unsound.scratch_input) != check_version(unsound.larger_input)
    with pytest.raises(TypeError, match="positions of inputs"):
        dataclasses.replace(unsound.fresh, scratch=["buffer"])


def test_rounding_where_the_default_rewrote_the_same_value_is_no_stray_write(worker_for):
    def relu_in_place(config, x):
        return x.relu_().mul_(1 + 1e-6 * config["FAULT"])

    template = dataclasses.replace(unsound.template("relu", relu_in_place, [0, 1]), reference=torch.relu)
    assert trial(worker_for(template), 1).status == "ok"


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1.01), (torch.int32, 1.002)])
def test_a_small_stray_change_is_not_taken_for_rounding(worker_for, dtype, change):
    def launch(config, x):
        end = 100 + config["FAULT"]
        x[:end] = x[:end] * change
        return x[:100]

    template = dataclasses.replace(
        unsound.template("scale", launch, [0, 1]),
        inputs=lambda shape, device: (torch.full((256,), 600, dtype=dtype, device=device),),
        reference=lambda x: (x[:100] * change).to(x.dtype),
    )
    assert "1 values of input 0" in trial(worker_for(template), 1).message


def test_an_output_buffer_from_torch_empty_holds_no_earlier_answer(device):
    template = unsound.template("out", lambda config, x, out: out, [0], lambda at: (torch.empty(100, device=at),))
    assert accuracy.AccuracyCheck(template, {"n": 100}, device, 0, True).inputs[1].isnan().all()


def assert_passes(worker):
    for outcome in (trial(worker, 0), trial(worker, 1), worker.stress_test({"FAULT": 1}, 3)):
        assert (outcome.status, outcome.message) == ("ok", "")


def through_sparse_values(x):
    sparse = torch.ones_like(x).to_sparse()
    sparse.values().copy_(2 * x)
    return sparse.to_dense()


def freeing_a_storage(x):
    x.clone().untyped_storage().resize_(0)
    return 2 * x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "double",
    [
        pytest.param(lambda x: x.new_empty(1).resize_(100).copy_(2 * x), id="resize_"),
        pytest.param(lambda x: torch.mul(x, 2, out=x.new_empty(1)), id="out="),
        through_sparse_values,
        freeing_a_storage,
        pytest.param(
            lambda x: torch.func.jvp(lambda v: 2 * v + torch.ones_like(v), (x,), (x,))[1],
            marks=pytest.mark.service,
            id="jvp",
        ),
        pytest.param(
            lambda x: torch.compile(lambda v: 2 * v, backend="eager", fullgraph=True)(x),
            marks=pytest.mark.service,
            id="compile",
        ),
        pytest.param(
            lambda x: torch.cond(x.sum() < 1e9, lambda v: 2 * v, lambda v: 3 * v, (x,)),
            marks=pytest.mark.service,
            id="cond",
        ),
    ],
)
def test_guard_bands_do_not_break_a_correct_launch(worker_for, double):
    assert_passes(worker_for(unsound.template("correct", lambda config, x: double(x), [0, 1])))


@pytest.mark.service
def test_a_stray_write_inside_a_custom_op_is_wrong(worker_for):
    worker = worker_for(f"{UNSOUND}:in_custom_op")
    assert trial(worker, "none").status == "ok"
    assert "past the end" in trial(worker, "unmasked").message


@pytest.mark.filterwarnings("ignore")
def test_an_input_object_may_hold_anything_and_fill_a_tensor_on_first_use(worker_for):
    def make(device):
        layer = SimpleNamespace(ready=False, weight=torch.zeros(100, device=device), cycle={})
        layer.cycle["cycle"] = layer.cycle
        layer.others = [
            torch.nn.LazyLinear(4),
            torch.empty(4, device="meta"),
            torch.nested.nested_tensor([torch.ones(2, device=device), torch.ones(3, device=device)]),
            torch.zeros(4, dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2),
        ]
        return (layer,)

    def launch(config, x, layer):
        if not layer.ready:
            layer.weight.fill_(2)
            layer.ready = True
        return x * layer.weight

    assert_passes(worker_for(unsound.template("lazy", launch, [0, 1], make)))


def test_a_tensor_too_large_to_copy_goes_without_guard_bands(worker_for, monkeypatch):
    def no_room(like):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(stray_writes, "GuardBands", no_room)
    assert_passes(worker_for(unsound.template("huge", lambda config, x: 2 * x, [0, 1])))


@pytest.mark.parametrize(("kernel_s", "delays"), [(1e-5, 3), (1e-2, 0)])
def test_a_burst_is_delayed_only_if_the_kernel_is_faster_than_its_launch(monkeypatch, kernel_s, delays):
    state = SimpleNamespace(now=0.0, delays=0)

    def launch():
        state.now += 1e-3
        return 2 * check.inputs[0]

    card = Interpreter()
    card.synchronize = lambda: setattr(state, "now", state.now + kernel_s)
    card.delay_queue = lambda: setattr(state, "delays", state.delays + 1)
    monkeypatch.setattr(launch_check, "time", SimpleNamespace(perf_counter=lambda: state.now))
    check = accuracy.AccuracyCheck(unsound.fresh, {"n": 100}, torch.device("cpu"), 0, True)
    assert launch_check.LaunchChecker(check, card, bool).stress_test(launch, 33, 2**30, bool) is None
    assert state.delays == delays


def test_bits_are_compared_at_any_strides():
    column = torch.tensor([[float("nan"), 1.0]])[:, 0]
    assert stray_writes.same_bits(column, column.clone()) and not stray_writes.same_bits(column, column.nan_to_num())


def test_temporaries_are_freed_unless_their_guard_bands_were_written(device, monkeypatch):
    monkeypatch.setattr(stray_writes, "_RELEASE_COUNT", 4)
    with stray_writes.GuardedAllocations(device) as allocations:
        x = torch.ones(100, device=device)
        unsound.fresh.launch({"FAULT": "unmasked"}, x)
        for _ in range(40):
            x + 1
        unsound.double({"FAULT": "before"}, x, x)
    assert len(allocations.guards) < 10
    found = [message for guard in allocations.guards if (message := guard.overrun())]
    assert len(found) == 2 and "before the start" in found[0] and "past the end" in found[1]


@pytest.mark.service
def test_a_default_that_crashes_is_not_blamed_on_the_config_being_checked():
    search_on(Interpreter(), f"{UNSOUND}:aborting_default", ["n=100"])
    assert statuses() == {"aborts": "crash", "none": "ok", "unmasked": "wrong", "before": "wrong"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reference": lambda x: x[:0]}, "checks nothing"),
        ({"reference": lambda x: (x.abs() + 1e4).exp()}, "checks nothing"),
        ({"inputs": lambda shape, device: (torch.zeros(100, device=device),)}, "all zero"),
        ({"inputs": lambda shape, device: (torch.empty(100, device=device),)}, "all NaN"),
        ({"tolerance": 1.0}, "zeros would meet"),
        ({"tolerance": float("nan")}, "zeros would meet"),
    ],
)
def test_a_reference_that_checks_nothing_is_refused(worker_for, changes, words):
    with pytest.raises(BadInput, match=words):
        worker_for(dataclasses.replace(unsound.fresh, **changes))


def test_enough_launches_are_checked_to_find_one_failure_in_ten():
    launches = local._STRESS_LAUNCHES["device"]
    assert len(launches) > 1 and 0.9 ** sum(launches) < 1e-3


@pytest.mark.parametrize("spoil", ["output", "guard band", "input", "updated input", "row outside the sample"])
def test_the_stress_test_finds_a_fault_in_any_one_launch(worker_for, monkeypatch, spoil):
    count, bad = 0, None

    def launch(config, x, other):
        nonlocal count
        count += 1
        other[:50] += spoil == "updated input"
        out = 2 * x
        if count == bad and spoil == "guard band":
            return unsound.double({"FAULT": "unmasked"}, x, out)
        if count == bad:
            (other if "input" in spoil else out)[70] += 5
        return out

    monkeypatch.setattr(accuracy, "_HUGE_ELEMENTS", 1 if "sample" in spoil else 2**28)
    monkeypatch.setattr(accuracy, "_PART_ELEMENTS", 32)
    sample = {"sample": lambda x, other: ((x[:20], other), lambda out: out[:20])}
    template = unsound.template("once", launch, [0], lambda device: (torch.randn(100, device=device),), **sample)
    worker = worker_for(template)
    for at in (None, 2, 12, 13, 33):
        worker.prepare({"n": 100}, 0)
        bad = None
        assert worker.run_trial({"FAULT": 0}, 0.0).status == "ok"
        count, bad = 0, at
        assert worker.stress_test({"FAULT": 0}, 33).status == ("wrong" if at else "ok")
        assert at or count == 33


class Card(Interpreter):
    """A device on which config 0 of `racing` is the slowest. Like a GPU's, its timed launches are not checked."""

    timing = "device"

    def time(self, call, count, reset):
        return [max(super().time(call, 1, reset)[0] // 1000, 0.5) * 1000] * count


@pytest.mark.service
@pytest.mark.parametrize("card", [Interpreter(), Card()], ids=["interpreter", "device"])
def test_configs_that_fail_some_launches_never_ship(card):
    (result,) = search_on(card, f"{UNSOUND}:racing", ["n=100"], exhaustive=True)
    assert result.best.config == {"FAULT": 0}
    assert statuses() == {0: "ok"} | dict.fromkeys(range(1, 7), "wrong")


@pytest.mark.service
def test_verify_and_export_find_a_race_in_a_winner_that_had_no_stress_test(monkeypatch):
    kernel = "--kernel", f"{UNSOUND}:racing", "--device", "cpu"
    monkeypatch.setenv("RACE_RATE", "0")
    (result,) = tuner_json("search", *kernel, "--shape", "n=100", "--trials", 2)["results"]
    assert result["best"]["config"] != {"FAULT": 0}
    assert tuner("export", "--out", "table.json", "--allow-interpreter").exit_code == 0
    with Store("tuner.db") as store:
        store.add_metadata(1, result["best"]["config"], {"stress_tested": False})

    # With this seed the first launch is correct.
    monkeypatch.setenv("RACE_RATE", "0.5")
    verified = tuner("verify", "table.json", *kernel)
    assert verified.exit_code == 1 and "as in a race" in verified.stdout
    assert "stress test" in tuner("export", "--out", "table.json", "--allow-interpreter", "--device", "none").stderr
    assert "is wrong on racing" in tuner("export", "--out", "table.json", "--allow-interpreter", *kernel).stderr
    with open("table.json") as file:
        assert [row["config"]["FAULT"] for row in json.load(file)["rows"]] == [0]


def test_a_correct_bf16_kernel_passes(worker_for):
    outcome = trial(worker_for(unsound.bf16), "none")
    assert (outcome.status, outcome.message) == ("ok", "")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "n", "fault"), [("plain_add", 256 * 100, "plain add"), ("fresh", 100, "unmasked")])
def test_a_real_race_and_a_real_overrun_are_rejected(name, n, fault):
    kernel = "--kernel", f"{UNSOUND}:{name}", "--shape", f"n={n}"
    (result,) = tuner_json("search", *kernel, "--exhaustive")["results"]
    assert result["best"]["config"] == {"FAULT": "none"}
    assert statuses()[fault] == "wrong"
