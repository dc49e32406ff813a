import contextlib
import dataclasses
from types import SimpleNamespace

import pytest

from tests.support import DOUBLE, SETUP, tuner, tuner_json
from tuner.benchmark import local
from tuner.search import loop, options, plan
from tuner_kernels.backends import interpreter

ATTN = '{"kernel": "attn", "shape": {"h": 1, "s": 64, "d": 32}, "count": 6}\n'


@pytest.fixture
def durations(tmp_path, monkeypatch):
    """The seconds that each search was given. No worker starts, and every search spends its time in full."""
    monkeypatch.chdir(tmp_path)
    clock, given = SimpleNamespace(now=0.0), []

    class Session(contextlib.nullcontext):
        def __init__(self, kernel, *_):
            super().__init__()
            self.info = SimpleNamespace(hardware=interpreter.describe(0), memory_bytes=2**30)
            self.setup, self.check_version = dataclasses.replace(SETUP, kernel=kernel), ""
            self.lock_device, self.benchmarker, self.precompiler = lambda: 0, lambda *_: None, None
            self.precompiler_of = lambda kernel: None

    def search(store, study, space, benchmarker, budget, *_):
        given.append(budget.deadline - clock.now)
        clock.now = budget.deadline
        return 0

    monkeypatch.setattr(local, "LocalSession", Session)
    monkeypatch.setattr(loop, "search_shape", search)
    for module in (options, plan):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return given


def search(tmp_path, text, *options):
    (tmp_path / "shapes").write_text(text)
    return tuner("search", "--device", "cpu", "--shapes", "shapes", "--time", 120, "--json", *options)


def test_time_is_shared_by_count_times_cost_across_kernels(tmp_path, durations):
    # In bytes, which bound all three: 6,144, 3 x 12,288, and 6 x 16,384.
    products = '{"kernel": "gemm", "shape": "32x32x32"}\n{"kernel": "gemm", "shape": "32x32x32,b=2", "count": 3}\n'
    result = search(tmp_path, products + ATTN)
    assert durations == pytest.approx([10 + 90 * weight / 23 for weight in (6, 1, 16)])
    assert result.stdout.index('"b": 1') < result.stdout.index('"b": 2')


def test_with_no_cost_the_counts_decide(tmp_path, durations):
    search(tmp_path, "n,count\n8,3\n4096,1\n", "--kernel", DOUBLE)
    assert durations == pytest.approx([15 + 90 * 3 / 4, 15 + 90 / 4])


@pytest.mark.parametrize(("shape", "options"), [("4096x4096x4096", ()), ("8x8x8", ("--set", "PEEL=0"))])
def test_every_kernel_is_checked_before_any_is_searched(tmp_path, durations, shape, options):
    result = search(tmp_path, f'{ATTN}{{"kernel": "gemm", "shape": "{shape}"}}', *options)
    assert (result.exit_code, durations) == (2, [])


@pytest.mark.service
def test_a_search_from_a_file(tmp_path):
    (tmp_path / "n.csv").write_text("N\n8\n100\n100\n")
    options = "--device", "cpu", "--trials", 1, "--time", 60, "--db", tmp_path / "t.db"
    found = tuner_json("search", "--kernel", DOUBLE, "--shapes", tmp_path / "n.csv", *options)["results"]
    assert [(each["shape"], each["trials"]["ok"]) for each in found] == [({"n": 8}, 1), ({"n": 100}, 1)]
