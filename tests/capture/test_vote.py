"""The vote among a captured kernel's configs, with a benchmark worker in this process."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tests.capture.test_call import captured
from tests.tuner.test_faults import OUT_OF_MEMORY
from tuner.backends.interpreter import Interpreter
from tuner.backends.nvidia import CudaDevice
from tuner.benchmark.benchmark_worker import BenchmarkWorker
from tuner.capture import snapshot
from tuner.capture.template import CapturedKernel
from tuner.errors import HostFault
from tuner.search import space, vote
from tuner.search.options import Budget


@triton.jit
def partial_sums_kernel(x, sums, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + i, i < n, 0)))


def majority_of(x, *blocks_and_warps, settings=(), widen=False, max_voters=None, **knobs):
    """Vote on the sums of x's blocks. Only the block sizes that cover all of x agree with each other."""
    kernel, settings = triton.jit(partial_sums_kernel.fn), dict(settings)
    if blocks_and_warps:
        kernel = triton.autotune([triton.Config({"BLOCK": b}, w) for b, w in blocks_and_warps], key=[])(kernel)
    run = kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)]
    (launch,) = captured(lambda: run(x, x.new_ones(2), len(x), **knobs), settings=settings)
    spec = CapturedKernel(launch.kernel, [launch.folder], settings, widen)
    worker, template = BenchmarkWorker(spec, Interpreter() if x.is_cpu else CudaDevice(0)), spec.load()

    def benchmarker(shape, seed, reference=None):
        def submit(config, best_us=0.0):
            worker.prepare(shape, seed, reference=reference)
            (future := Future()).set_result(worker.run_trial(config, best_us))
            return future

        return SimpleNamespace(submit=submit)

    (shape,) = template.shapes
    configs = space.build(template, shape, worker.describe()[1].hardware, {})
    return vote.run(SimpleNamespace(benchmarker=benchmarker), template, shape, configs, Budget(), max_voters)


@pytest.mark.parametrize(
    ("configs", "options"),
    [
        ([(32, 4), (64, 2), (64, 4)], {}),
        ([(32, 4), (64, 4)], {"widen": True}),
        ([(32, 4), (64, 4)], {"settings": {"num_warps": ["8"]}}),
        ([(32, 2), (32, 4), (64, 2), (64, 4)], {"max_voters": 3}),
    ],
)
def test_one_block_size_does_not_outvote_another_by_its_number_of_configs(device, configs, options):
    assert "no majority" in majority_of(torch.rand(64, device=device), *configs, **options).dispute


def test_only_a_config_that_the_program_may_run_can_be_the_reference(device):
    x = torch.rand(64, device=device)
    assert "no majority" in majority_of(x, BLOCK=32, settings={"BLOCK": ["64", "128"]}).dispute
    assert majority_of(x, (32, 4), (64, 4), (128, 4)).reference["BLOCK"] == 64


def test_configs_that_write_only_zeros_have_not_been_checked(device):
    assert "only zeros" in majority_of(torch.zeros(64, device=device), (64, 4), (128, 4)).dispute


def test_a_vote_reads_the_inputs_from_disk_once(device, monkeypatch):
    loads, load = [], snapshot.load_storages
    monkeypatch.setattr(snapshot, "load_storages", lambda launch, to: loads.append(to.type) or load(launch, to))
    assert majority_of(torch.rand(64, device=device), (64, 4), (128, 4)).reference
    assert loads.count(device.type) == 1


def test_memory_that_another_process_holds_stops_a_vote(device, monkeypatch):
    def load_storages(launch, to):
        raise torch.OutOfMemoryError(OUT_OF_MEMORY.format("2.00", "1.50"))

    monkeypatch.setattr(snapshot, "load_storages", load_storages)
    with pytest.raises(HostFault, match="another process"):
        majority_of(torch.rand(64, device=device), (64, 4), (128, 4))
