"""Capturing one Python call: `api.tune`, and what a capture records."""

import sys
import weakref
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tuner_kernels
from tests.support import tuner
from tuner import api
from tuner.backends import typical_card
from tuner.capture import folder, recorder
from tuner.capture.template import CapturedKernel
from tuner.search import space, vote
from tuner_db import Store


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def add(x, y, kernel=add_kernel, **knobs):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, out, len(x), **knobs)
    return out


def autotuned(*configs):
    return triton.autotune(list(configs), key=["n"])(triton.jit(add_kernel.fn))


def captured(call, **options):
    folder.create(Path("capture"), folder.CaptureOptions(**options))
    with recorder.recording(Path("capture")):
        call()
    return folder.read_launches(Path("capture"))


def space_of(launch, target, **options):
    template = CapturedKernel(launch.kernel, [launch.folder], **options).load()
    return space.build(template, template.shapes[0], typical_card(target), {})


@pytest.mark.service
def test_tune_searches_a_space_pins_the_winner_and_checks_a_reference(device):
    x = torch.randn(4096, device=device)
    arguments = lambda: add(x, x, BLOCK=32), {"BLOCK": [1024, 2048]}
    with pytest.raises(api.TunerError, match="does not match the reference"):
        api.tune(*arguments, reference=3 * x)
    add(x, x, BLOCK=32)
    exact = tuner_kernels.stats()["exact"]

    (result,) = api.tune(*arguments, reference=lambda: 2 * x, out="table.py")
    assert (result.measured, result.trials.ok) == (0, 3)
    assert device.type != "cpu" or result.best.config["BLOCK"] > 32
    assert torch.equal(add(x, x, BLOCK=32), 2 * x)
    assert tuner_kernels.stats()["exact"] == exact + 2 and Path("table.py").exists()
    with Store("tuner.db") as store:
        (workload,) = store.workloads()
    assert workload.name.startswith("<lambda> in test_call.py, line ")
    assert [(each.count, each.own_configs) for each in workload.calls] == [(1, [result.default.config])]


def test_tune_with_no_gpu_and_no_interpreter_says_what_to_set(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for gpu in (torch.cuda, torch.xpu):
        monkeypatch.setattr(gpu, "is_available", lambda: False)
    with pytest.raises(api.BadInput, match=r"no GPU .* set TRITON_INTERPRET=1"):
        api.tune(lambda: pytest.fail("the call ran"))


def test_arguments_keep_their_values_strides_and_aliasing(device):
    memory = torch.randn(64, device=device)
    before = memory.clone()
    (launch,) = captured(lambda: [add_kernel[(1,)](memory[8:], memory[16:], memory[32:], 16, 16) for _ in range(3)])
    assert (launch.calls, [storage.name for storage in launch.storages]) == (3, ["x"])

    template = CapturedKernel(launch.kernel, [launch.folder]).load()
    storage, load_call = template.inputs(template.shapes[0], device)
    assert torch.equal(storage, before)
    assert [load_call().arguments[name].storage_offset() for name in ("x", "y", "out")] == [8, 16, 32]
    template.launch(launch.listed[0], storage, load_call)
    assert torch.equal(storage, memory)


def test_only_the_librarys_configs_are_legal_until_they_are_widened(device):
    configs = (
        triton.Config({"BLOCK": 16}, 2),
        triton.Config({"BLOCK": 16}, 4),
        triton.Config({"BLOCK": 32}, 8, maxnreg=64),
    )
    x = torch.ones(32, device=device)
    (launch,) = captured(lambda: add(x, x, autotuned(*configs)))

    plain = space_of(launch, "cuda:90")
    assert len(plain.legal) == 3
    assert [(each["BLOCK"], each["maxnreg"]) for each in vote.voters(plain)] == [(16, None), (32, 64), (16, None)]
    assert len(space_of(launch, "cuda:90", widen=True).legal) == 2 * 6 * 6
    assert {each["grf_mode"] for each in space_of(launch, "xpu:pvc", widen=True).legal} == {"128", "256"}
    assert {each["num_warps"] for each in space_of(launch, "cuda:90", settings={"num_warps": ["16"]}).legal} == {2, 16}
    with pytest.raises(api.BadInput, match="needs the same --set"):
        space_of(launch, "cuda:90", settings={"BLOCK": ["64"]})
    with pytest.raises(api.BadInput, match="50,000 configs or more"):
        space_of(launch, "cuda:90", settings=dict.fromkeys(("BLOCK", "maxnreg"), tuple(map(str, range(1, 300)))))


def test_a_block_size_is_no_knob_if_the_grid_was_computed_outside(device):
    x = torch.ones(32, device=device)
    (launch,) = captured(lambda: add_kernel[(2,)](x, x, x, 32, 16), settings={"BLOCK": ["32"]})
    assert all("BLOCK" not in config for config in launch.recorded)
    with pytest.raises(api.BadInput, match="no captured kernel has a knob named BLOCK"):
        api.search(capture="capture", device="cpu")


def test_a_launch_that_cannot_be_saved_still_runs(device):
    x, file = torch.ones(32, device=device), (n for n in ())
    kernel = autotuned(*(triton.Config({"BLOCK": size}, pre_hook=lambda _: file) for size in (16, 32)))
    assert captured(lambda: torch.testing.assert_close(add(x, x, kernel), 2 * x)) == []
    (line,) = folder.skipped_launches(Path("capture"))
    assert "add_kernel" in line and "generator" in line


def test_a_captured_launch_keeps_no_tensor_in_memory(device):
    kernel, x = autotuned(*(triton.Config({"BLOCK": size}) for size in (16, 32))), torch.ones(32, device=device)
    outputs = []
    assert captured(lambda: outputs.append(weakref.ref(add(x, x, kernel))))
    assert outputs[0]() is None


def test_a_launch_with_an_empty_grid_gives_way_to_a_later_one(device):
    x = torch.ones(32, device=device)
    (launch,) = captured(lambda: [add(each, each, BLOCK=16) for each in (x[:0], x, x[:0])])
    assert (launch.calls, launch.nbytes) == (2, 2 * x.nbytes)


def test_our_own_ops_and_unselected_kernels_are_not_captured(device):
    x = torch.ones(16, 16, device=device)
    assert captured(lambda: (tuner_kernels.fused_gemm(x, x), add(x[0], x[0], BLOCK=16)), patterns=["gemm"]) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["capture", "--out", "capture"], "no command"),
        (["capture", "--out", "capture", "--", "train.py"], "python train.py"),
        (["capture", "--out", ".", "--", sys.executable], "is not a capture"),
        (["capture", "--out", "capture", "--max-size", "lots", "--", sys.executable], "not a size"),
        (["search", "--capture", "."], "is not a capture"),
        (["search", "--capture", ".", "--shape", "8x8x8"], "its own shapes"),
        (["search", "--capture", ".", "--server", "http://localhost:1"], "does not take one"),
        (["search", "--kernel", "gemm", "--shape", "8x8x8", "--widen"], "for a capture"),
        (["tune", "--out", "mine.py", "--", sys.executable], "not a table"),
        (["tune", "--out", "t.json", "--device", "cpu", "--", sys.executable], "--allow-interpreter"),
        (["tune", "--out", "t.json", "--effort", "quick", "--exhaustive", "--", sys.executable], "drop one"),
        (["tune", "--out", "t.json", "--server", "http://localhost:1", "--", sys.executable], "does not take one"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(arguments, words):
    Path("mine.py").write_text("print('mine')")
    result = tuner(*arguments)
    assert result.exit_code == 2 and words in result.stderr
    assert Path("mine.py").read_text() == "print('mine')"


def test_a_capture_that_others_can_change_or_that_is_damaged_is_refused(device):
    x = torch.ones(32, device=device)
    (launch,) = captured(lambda: add(x, x, BLOCK=32))
    Path("capture").chmod(0o777)
    assert "others can change it" in tuner("search", "--capture", "capture").stderr
    Path("capture").chmod(0o700)
    folder.storage_file(Path(launch.folder), 0).write_bytes(b"")
    assert "damaged" in tuner("search", "--capture", "capture").stderr
    options = Path("capture", folder.OPTIONS_FILE)
    options.write_text(options.read_text().replace("{", '{"unknown": 1, ', 1))
    assert "unknown" in (stderr := tuner("search", "--capture", "capture").stderr) and "damaged" in stderr
