"""The page, in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from tests.reports.support import HOSTILE, fill, hostile, rated, timed
from tests.support import NO_RULES, SETUP, store_winner, tuner
from tuner_db import Outcome, Rebenchmark, Store

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
EXAMPLE = Path(__file__).parents[2] / "reports" / "example.db"

pytestmark = [pytest.mark.service, pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def opened(browser, tmp_path):
    page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or errors.append(request.url))

    def open_report(db, *options):
        assert tuner("report", "--db", db, "--out", tmp_path / "r.html", *options).exit_code == 0
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_report
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()
    assert errors == []


def cells(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{table} tbody tr").all()]


def trace(page, chart, name=None):
    (found,) = [each for each in page.evaluate(f"byId('{chart}').data") if name in (None, each.get("name"))]
    return found


def test_it_leads_with_the_answer_and_follows_the_selection(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"))
    assert "sped up 1 of 3 shapes: 1.26x" in page.inner_text("#answer")
    assert "0.80x the speed of oneDNN, on 1 shape" in page.inner_text("#answer")
    page.get_by_role("button", name="Best (µs)").click()
    assert [row[3].split()[0] for row in cells(page, "summary")] == ["5.00", "10.00", "30.00", "40.00", "900.0"]

    page.select_option("#kernel", "attn")
    assert all("interpreter" in page.inner_text(part) for part in ("#answer", "#summary", "#title", "#notes"))
    assert "[interpreter]" in page.text_content("#by-trial")
    assert not page.is_visible("#peak")
    page.select_option("#kernel", "gemm")
    page.select_option("#device", "Card B")
    assert [row[0] for row in cells(page, "summary")] == ["gemm m=64", "gemm m=64stale"]
    assert page.inner_text("#verdict") == "5.00 µs: nothing beat the default in the re-benchmark."
    assert not page.is_visible("#vendor-note")
    page.select_option("#device", "Card A")
    assert cells(page, "summary") == [
        ["gemm m=64", "20.00 ±1.0%", "10.00 ±1.0%", "2.00x", "oneDNN 7.20 ±1.0%", "9.00 ±1.0%", "0.80x", "50%", "4"],
        ["gemm m=128", "41.00 ±5.0%", "40.00 ±5.0%", "none", "", "", "", "", "2"],
    ]
    assert trace(page, "gains", "the default")["marker"]["symbol"] == ["circle", "circle-open"]
    point = trace(page, "roofline", "gemm on Card A")
    assert (point["x"], point["y"]) == ([1000], [100])
    assert "separate run" in page.inner_text("#speedup")
    page.select_option("#shape", label="gemm m=64")
    assert page.inner_text("#verdict") == (
        "10.00 µs: 2.00x the default (20.00 µs). "
        "Timed beside the vendor kernels it took 9.00 µs: 0.80x oneDNN (7.20 µs), 3.00x eager (27.00 µs)."
    )
    page.select_option("#shape", label="gemm m=128")
    assert page.inner_text("#verdict") == "40.00 µs: tied with the default (41.00 µs)."


def test_a_shape_shows_its_search_its_knobs_and_its_failures(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"))
    page.locator("#causes").get_by_role("button", name="gemm m=64").click()
    assert page.inner_text("#pinned pre").splitlines() == [
        "triton.Config({'BLOCK_M': 64, 'BLOCK_N': 64, 'grf_mode': '256'}, num_warps=4, num_stages=3)",
        "# Host-side knobs: {'SPLITS': 1}",
    ]
    assert trace(page, "by-trial", "best so far")["y"] == [20, 20, 15, 10]
    assert trace(page, "spent")["y"] == [8, 1, 2]
    importance = trace(page, "importance")
    assert dict(zip(importance["y"], importance["x"], strict=True)) == {
        "BLOCK_M=64": 100, "BLOCK_N=64": 100, "grf_mode=256": 50
    }  # fmt: skip
    assert trace(page, "tiles")["text"] == [["20.00", ""], ["", "10.00"]]
    assert trace(page, "parallel", "winner")["y"] == [1, 1, 1, 0, None]
    assert trace(page, "spills", "trial")["x"] == [0, 512, 0]
    assert [trace(page, chart)[axis] for chart in ("grf", "screened-grf") for axis in "xy"] == [[15], [10], [4096], [0]]
    assert "compile-only" in page.inner_text("#screened h2")

    page.click("#failures summary")
    assert page.locator("#failures pre").all_inner_texts() == [
        "output is off by 0.5",
        "tuner run --kernel gemm --shape m=64 --config BLOCK_M=32,BLOCK_N=64,grf_mode=256,SPLITS=1 --seed 3",
    ]
    page.click("#failures button")
    page.wait_for_selector("#failures button:text('Copied')")


def test_an_fp8_shape_gets_its_own_roofline(opened, tmp_path):
    page = opened(rated(tmp_path / "t.db", {"tflops_8bit": 500}))
    assert [row[-2] for row in cells(page, "summary")] == ["120%", "60%", "120%"]
    assert all("can pass 100%" in page.inner_text(part) for part in ("#speedup", "#peak"))
    colours = set()
    for roof, tflops in (("Card A", 250), ("Card A, 8-bit", 500)):
        line = trace(page, "roofline", f"{roof}: {tflops} TFLOP/s, 1,000 GB/s")
        assert max(line["y"]) == tflops
        assert trace(page, "roofline", f"gemm on {roof}")["marker"]["color"] == line["line"]["color"]
        colours.add(line["line"]["color"])
    assert len(colours) == 2
    page.select_option("#shape", label="gemm dtype=fp8")
    assert page.inner_text("#rates") == "300.0 TFLOP/s and 100 GB/s: 60% of the measured compute peak."

    page = opened(rated(tmp_path / "none.db", {"tflops_8bit": 0}))
    assert [row[-2] for row in cells(page, "summary")] == ["120%"] * 3
    assert "8-bit" not in page.text_content("#roofline")


def test_very_slow_trials_do_not_flatten_the_convergence(opened, tmp_path):
    study = store_winner(tmp_path / "t.db", {"m": 1}, {"B": 1}, us=10, default={"B": 2})
    with Store(str(tmp_path / "t.db")) as store:
        store.record(study, {"B": 3}, Outcome("ok", "run", us=500))
    page = opened(tmp_path / "t.db")
    assert trace(page, "by-trial", "trial")["y"] == [9, 18]
    assert page.inner_text("#off-top") == "Not drawn: 1 trial over 18.00 µs."


def test_a_narrow_axis_repeats_no_label(opened, tmp_path):
    study = store_winner(tmp_path / "t.db", {"m": 1}, {"B": 1}, default={"B": 2})
    with Store(str(tmp_path / "t.db")) as store:
        store.record_rebenchmark(study, Rebenchmark([timed(10, {"B": 1}, 0), timed(10.3, {"B": 2}, 0.01)], {"B": 2}, 0))
    labels = opened(tmp_path / "t.db").locator("#gains .xtick").all_text_contents()
    assert len(labels) == len(set(labels)) > 4


def test_the_example_database_opens_with_its_headline(opened, tmp_path):
    # Opening a database may write to it.
    page = opened(shutil.copy(EXAMPLE, tmp_path))
    assert page.inner_text("#answer") == (
        "Tuning sped up 30 of 55 shapes: 1.03x the speed of the default configs (geomean of all; at most 1.31x). "
        "The winners run at 1.12x the speed of the fastest vendor or torch kernel: ahead on 33, behind on 16."
    )
    assert page.evaluate("byId('summary').scrollWidth <= byId('summary').clientWidth")
    assert page.locator("#roofline .nsewdrag").bounding_box()["height"] > 250
    page.select_option("#kernel", "gemm")
    assert len(set(page.locator("#gains .ytick").all_text_contents())) == 21
    page.select_option("#kernel", "attn")
    assert "0.93x the speed of cuDNN" in page.inner_text("#answer")
    page.select_option("#shape", label="attn b=2,h=16,sq=8192,sk=8192,d=64,causal=1")
    assert all(text in page.inner_text("#verdict") for text in ("638.1 µs: 1.05x the default", "1.05x cuDNN"))


def test_a_comparison_comes_first(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"), "--compare", "Card B", "Card A")
    assert "From Card B to Card A: 1 regression" in page.locator("section:visible").first.inner_text()
    assert "On one side only: 1 shape." in page.inner_text("#changed-answer")
    assert cells(page, "changes")[0][:6] == [
        "slower",
        "gemm m=64",
        "Card B to Card A",
        "5.00 ±1.0%",
        "10.00 ±1.0%",
        "+100.0%",
    ]


def test_stored_text_stays_text(opened, tmp_path):
    page = opened(hostile(tmp_path / "t.db"))
    assert all(
        HOSTILE in page.text_content(part) for part in ("#title", "#causes", "#failures", "#roofline", "#parallel")
    )
    assert page.locator("main img, main a").count() == 0


def test_an_empty_or_all_failed_database_says_what_to_do(opened, tmp_path):
    with Store(str(tmp_path / "t.db"), create=True) as store:
        assert "Run tuner search" in opened(tmp_path / "t.db").inner_text("#answer")
        store.record(store.begin_study(SETUP, NO_RULES, {"m": 1}), {"B": 1}, Outcome("invalid", "compile", "no"))
    page = opened(tmp_path / "t.db")
    assert "No config was correct" in page.inner_text("#answer")
    assert "tuner run --kernel gemm" in page.text_content("#failures")
