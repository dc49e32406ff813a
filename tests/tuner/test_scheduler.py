"""Several devices on one host."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import search_on, store_winner, tuner, wait_until
from tests.tuner import fake_xpu, timed_devices
from tests.tuner.test_validate_and_verify import card  # noqa: F401
from tests.tuner.timed_devices import Card
from tuner import backends
from tuner.benchmark.interface import PeakRates
from tuner.benchmark.local import LocalSession
from tuner.errors import BadInput, TunerError
from tuner.search.options import no_progress
from tuner.search.scheduler import ShapeQueue
from tuner_db import Store

PLAIN = f"{timed_devices.__file__}:plain"


def search(cards, sizes=range(1, 5), progress=no_progress, **options):
    return search_on(cards, PLAIN, [f"n={n}" for n in sizes], progress, **{"trials": 3} | options)


@pytest.fixture(autouse=True)
def in_this_process(card):  # noqa: F811
    pass


def test_devices_of_one_model_share_the_shapes_and_each_shape_stays_on_one(tmp_path):
    both = threading.Barrier(2, timeout=60)
    cards = [Card(index, 1, log=tmp_path / "log") for index in (0, 1)]
    found = search(cards, progress=lambda label: (both.wait(), no_progress(label))[1])
    assert [(each.study.shape["n"], each.measured) for each in found] == [(n, 3) for n in (1, 2, 3, 4)]
    timed = {tuple(line.split()) for line in (tmp_path / "log").read_text().splitlines()}
    assert sorted(size for _, size in timed) == list("1234")
    assert {label for label, _ in timed} == {"card:0", "card:1"}


def test_a_search_reads_the_trials_of_only_the_closest_config_shapes(monkeypatch):
    read, study = set(), Store.study
    (first,) = search([Card(0, 1)], sizes=[1])
    for size in range(2, 12):
        store_winner("tuner.db", {"n": size}, first.best.config, **vars(first.study.setup))
    monkeypatch.setattr(Store, "study", lambda *args: (found := study(*args), read.add(found.shape["n"]))[0])
    search([Card(0, 1)], sizes=[12])
    assert read == set(range(6, 13))


def test_a_shape_that_ends_before_the_first_has_the_ceilings_too(monkeypatch):
    one_ended, search_shape = threading.Event(), ShapeQueue._search

    def noted(*args):
        result = search_shape(*args)
        one_ended.set()
        return result

    def late(session):
        assert one_ended.wait(60)
        return PeakRates(tflops=80, gb_per_s=400)

    monkeypatch.setattr(ShapeQueue, "_search", noted)
    monkeypatch.setattr(LocalSession, "measure_peak_rates", late)
    found = search([Card(0, 1), Card(1, 1)], [1, 2], peers=True)
    assert [each.study.limits for each in found] == [{"tflops": 80, "gb_per_s": 400}] * 2


def test_different_models_each_search_every_shape():
    found = search([Card(0, 1), Card(1, 2, model="Card B")], [1, 2])
    assert [(each.study.setup.device, each.study.best.us) for each in found] == [("Card A", 1)] * 2 + [
        ("Card B", 2)
    ] * 2


def test_a_device_of_the_same_model_with_another_driver_is_left_out(caplog):
    found = search([Card(0, 1), Card(1, 1, driver="2")])
    assert len({each.study.setup for each in found}) == 1
    assert not any(each.study.stale for each in found)
    assert "differs from others of its model: driver" in caplog.text


def test_a_second_search_waits_for_the_device_and_says_so_or_uses_another(caplog):
    begun, go = threading.Event(), threading.Event()

    def hold(label):
        begun.set()
        go.wait(60)
        return no_progress(label)

    with ThreadPoolExecutor() as threads:
        first = threads.submit(search, [Card(0, 1)], [1], hold)
        assert begun.wait(60)
        assert len(search([Card(0, 1), Card(1, 1)], [2, 3])) == 2
        caplog.clear()
        second = threads.submit(search, [Card(0, 1)], [4])
        wait_until(lambda: "Waiting for card:0" in caplog.text)
        assert not second.done()
        go.set()
        assert [each.result(60)[0].measured for each in (first, second)] == [3, 3]


def test_one_devices_error_ends_the_search():
    class Broken(Card):
        def open(self):
            raise TunerError("no driver")

    with pytest.raises(TunerError, match="no driver"):
        search([Card(0, 1), Broken(1, 1)], trials=1000)


def test_device_lists(monkeypatch):
    fake_xpu.Card().install(monkeypatch)
    for text, labels in (("xpu:all", "01"), ("XPU:1, xpu:0,xpu:1", "10"), ("cpu,cpu", "uu")):
        assert "".join(device.label[-1] for device in backends.choose_devices(text)) == labels
    for text, words in (("xpu:0,cpu", "mixes kinds"), ("xpu:0,xpu:2", "no device xpu:2"), ("xpu:0,", "unknown device")):
        with pytest.raises(BadInput, match=words):
            backends.choose_devices(text)


@pytest.mark.service
@pytest.mark.parametrize(
    ("options", "words"), [(["local"], "a host and a port"), (["auto", "--device", "cuda:1"], "Ray chooses")]
)
def test_bad_ray_requests(options, words):
    result = tuner("search", "--kernel", "gemm", "--shape", "8x8x8", "--ray", *options)
    assert (result.exit_code, words in result.stderr) == (2, True)
