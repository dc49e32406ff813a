"""The page, in headless Chromium."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.reports.support import HOSTILE, called, fill, hostile, rated, timed
from tests.support import NO_RULES, ROOT, SETUP, store_winner, tuner
from tuner_db import Outcome, Rebenchmark, Store

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
EXAMPLE = Path(__file__).parents[2] / "reports" / "example.db"
# The test answers requests for it inside the browser, so nothing is sent.
SERVED = "http://tuner.test/"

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
    page.on("request", lambda request: request.url.startswith(("file:", SERVED)) or errors.append(request.url))

    def open_report(db, *options, fragment=""):
        assert tuner("report", "--db", db, "--out", tmp_path / "r.html", *options).exit_code == 0
        # Otherwise the browser would only change the fragment of the report that it already has.
        page.goto("about:blank")
        page.goto((tmp_path / "r.html").as_uri() + fragment)
        return page

    yield open_report
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()
    assert errors == []


@pytest.fixture
def no_charts(monkeypatch):
    """Leaves plotly out of the page. It takes most of the time of each load."""
    script = "const Plotly = { purge() {}, newPlot(chart) { chart.on = () => {} } }"
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: script)


def cells(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{table} tbody tr").all()]


def trace(page, chart, name=None):
    (found,) = [each for each in page.evaluate(f"byId('{chart}').data") if name in (None, each.get("name"))]
    return found


def test_it_leads_with_the_answer_and_follows_the_selection(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"))
    assert page.locator("#answer p").all_inner_texts() == [
        "On Card A, tuning sped up 1 of 2 shapes: 1.41x the speed of the default configs (geomean of all; at most "
        "2.00x). The winners run at 0.80x the speed of oneDNN, on 1 shape.",
        "On Card B, no config beat the default beyond the noise, on 1 shape.",
    ]
    page.get_by_role("button", name="Best (µs)").click()
    assert [row[3].split()[0] for row in cells(page, "summary")] == ["5.00", "10.00", "30.00", "40.00", "900.0"]

    page.select_option("#kernel", "attn")
    assert all("interpreter" in page.inner_text(part) for part in ("#answer", "#summary", "#title", "#notes"))
    assert page.inner_text("#answer") == "On cpu, tuning found a correct config for 1 shape. interpreter"
    assert "[interpreter]" in page.text_content("#by-trial")
    assert not page.is_visible("#peak")
    page.select_option("#kernel", "gemm")
    page.select_option("#device", "Card B")
    assert [row[0] for row in cells(page, "summary")] == ["gemm m=64", "gemm m=64stale"]
    assert page.inner_text("#verdict") == "5.00 µs: the default won, with no other config in the re-benchmark."
    assert not page.is_visible("#baseline-note")
    page.select_option("#device", "Card A")
    assert cells(page, "summary") == [
        ["gemm m=64", "20.00 ±1.0%", "10.00 ±1.0%", "2.00x", "oneDNN 7.20 ±1.0%", "9.00 ±1.0%", "0.80x", "50%", "4"],
        ["gemm m=128", "41.00 ±5.0%", "40.00 ±5.0%", "none", "", "", "", "", "2"],
    ]
    assert trace(page, "gains", "the default")["marker"]["symbol"] == ["circle", "circle-open"]
    point = trace(page, "roofline", "gemm on Card A, bf16")
    assert (point["x"], point["y"]) == ([1000], [100])
    assert "separate run" in page.inner_text("#speedup")
    page.select_option("#shape", label="gemm m=64")
    assert page.inner_text("#verdict") == (
        "10.00 µs: 2.00x the default (20.00 µs). "
        "Timed beside the baselines it took 9.00 µs: 0.80x oneDNN (7.20 µs), 3.00x eager (27.00 µs)."
    )
    page.select_option("#shape", label="gemm m=128")
    assert page.inner_text("#verdict") == "40.00 µs: tied with the default (41.00 µs)."


def test_a_shape_shows_its_search_its_knobs_and_its_failures(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"))
    page.locator("#causes").get_by_role("link", name="gemm m=64").click()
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
    assert trace(page, "tiles")["text"] == [["20.00", ""], ["", "★ 10.00"]]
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
    for roof, tflops in (("Card A, bf16", 250), ("Card A, 8-bit", 500)):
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
    assert "tuning saved 7.07 ms (2.6%) over 2,374 kernel calls" in page.locator("section:visible").first.inner_text()
    assert page.inner_text("#answer") == (
        "On NVIDIA H100 80GB HBM3, tuning sped up 106 of 178 shapes: 1.06x the speed of the default configs (geomean "
        "of all; at most 1.96x). The winners run at 1.13x the speed of the fastest baseline, on 173 shapes: ahead on "
        "121, behind on 24."
    )
    assert "tuner, bf16 cache" not in page.text_content("#summary")
    for width in (1024, 1366):
        page.set_viewport_size({"width": width, "height": 768})
        assert page.evaluate("byId('summary').scrollWidth <= byId('summary').clientWidth")
    assert page.locator("#roofline .nsewdrag").bounding_box()["height"] > 250
    page.select_option("#kernel", "moe")
    assert len(set(page.locator("#gains .ytick").all_text_contents())) == 15
    assert "1.31x the speed of compiled" in page.inner_text("#answer")
    page.select_option("#kernel", "attn")
    page.select_option("#shape", label="attn b=2,h=16,sq=8192,sk=8192,d=64,causal=1")
    assert all(text in page.inner_text("#verdict") for text in ("589.2 µs: 1.15x the default", "1.15x cuDNN"))


@pytest.mark.usefixtures("no_charts")
def test_a_comparison_comes_first(opened, tmp_path):
    page = opened(fill(tmp_path / "t.db"), "--compare", "Card B", "Card A")
    assert page.locator("section:visible").first.inner_text().startswith("From Card B to Card A: 1 slower, 1 new.")
    assert cells(page, "changes")[0][:6] == [
        "slower",
        "gemm m=64",
        "Card B to Card A",
        "5.00 ±1.0%",
        "10.00 ±1.0%",
        "+100.0%",
    ]
    assert "Card B" not in page.inner_text("#answer")


@pytest.mark.usefixtures("no_charts")
def test_two_databases_are_compared_by_device_and_their_rows_open_either_side(opened, tmp_path):
    old, new = tmp_path / "old.db", tmp_path / "new.db"
    with Store(str(old), create=True) as store:
        store.record(store.begin_study(SETUP, NO_RULES, {"m": 1}), {"B": 1}, Outcome("wrong", "run"))
    store_winner(old, {"m": 2}, {"B": 2})
    store_winner(old, {"m": 3}, {"B": 3}, device="Card B")
    store_winner(new, {"m": 3}, {"B": 4}, us=20, device="Card B")
    store_winner(new, {"m": 1}, {"B": 5}, default={"B": 6})
    page = opened(fill(tmp_path / "unrelated.db"), "--compare", old, new)
    assert page.inner_text("#changed-answer").endswith(": 1 slower, 1 missing, 1 fixed.")
    assert page.inner_text("#answer").startswith("On Card A, tuning sped up 1 of 1 shape: 2.00x")
    for name, config in (("gemm m=2", 2), ("gemm m=3", 4), ("10.00", 3)):
        page.locator("#changes").get_by_role("link", name=name).first.click()
        assert f"'B': {config}" in page.inner_text("#pinned")
    page.reload()
    assert shown(page) == ("gemm", "All", "gemm m=3 [before]", "gemm m=3 on Card Bbefore", 3)
    page.select_option("#device", "Card A")
    assert page.inner_text("#changed-answer").endswith("(Card A): 1 missing, 1 fixed.")


def shown(page):
    """Returns what the three menus name, the shape's title, and the knob B in the Copy box."""
    menus = page.eval_on_selector_all("header select", "all => all.map((menu) => menu.selectedOptions[0].text)")
    return *menus, page.text_content("#title"), int(re.search(r"'B': (\d+)", page.inner_text("#pinned"))[1])


def two_cards(db):
    for device, m, config in (("Card A", 2, 1), ("Card A", 4, 2), ("Card B", 2, 3), ("Card B", 4, 4)):
        store_winner(db, {"m": m}, {"B": config}, us=50 - config, device=device)
    store_winner(db, {"s": 8}, {"B": 5}, kernel="attn")
    return db


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.usefixtures("no_charts")
def test_reload_back_and_forward_keep_the_menus_the_page_and_the_copy_box_in_agreement(opened, tmp_path, served):
    page = opened(two_cards(tmp_path / "t.db"))
    if served:
        page.route(SERVED, lambda route: route.fulfill(path=tmp_path / "r.html"))
        page.goto(SERVED)
    first = ("All", "All", "attn s=8", "attn s=8 on Card A", 5)
    second = ("All", "All", "gemm m=4 on Card A", "gemm m=4 on Card A", 2)
    third = ("All", "Card B", "gemm m=4", "gemm m=4 on Card B", 4)
    assert shown(page) == first
    page.select_option("#shape", label="gemm m=4 on Card A")
    page.select_option("#device", "Card B")
    assert page.url.endswith("#shape=gemm+m=4&on=Card+B&device=Card+B") and shown(page) == third

    page.get_by_role("button", name="Best (µs)").focus()
    for order, sort in ((["gemm m=4", "gemm m=2"], "best"), (["gemm m=2", "gemm m=4"], "-best")):
        page.keyboard.press("Enter")
        assert [row[0] for row in cells(page, "summary")] == order and page.url.endswith(f"&sort-summary={sort}")
    page.go_back()
    page.reload()
    assert shown(page) == third and cells(page, "summary")[0][0] == page.inner_text("#summary .chosen a") == "gemm m=4"

    page.goto("about:blank")
    for expected in (third, third, second, first):
        page.go_back()
        assert shown(page) == expected
    page.go_forward()
    assert shown(page) == second


@pytest.mark.usefixtures("no_charts")
def test_a_link_outlasts_new_results_and_never_opens_another_shape(opened, tmp_path):
    db = two_cards(tmp_path / "t.db")
    link = opened(db).locator("#summary a").last.get_attribute("href")
    assert link == "#kernel=gemm&shape=gemm+m=4&on=Card+B"
    store_winner(db, {"m": 1}, {"B": 6})
    store_winner(db, {"m": 4}, {"B": 7}, device="Card B", triton="3.7.0")
    page = opened(db, fragment=link)
    assert shown(page) == ("gemm", "All", "gemm m=4 on Card B", "gemm m=4 on Card B", 7)
    assert 0 < page.locator("#title").bounding_box()["y"] < 200
    page.select_option("#shape", label="gemm m=4 on Card B [stale]")
    page.reload()
    assert shown(page)[-1] == 4
    assert not page.is_visible("#absent")
    page.evaluate("location.hash = 'shape=gemm+m=4&on=Card+B&setup=before'")
    page.get_by_text("an earlier result of this shape").wait_for()
    page.evaluate("location.hash = 'shape=gemm+m=9&on=Card+B&device=Card+C'")
    page.get_by_text("device Card C").wait_for()
    assert page.get_by_role("alert").inner_text().endswith("device Card C; shape gemm m=9 on Card B.")
    assert not page.is_visible("#pinned") and page.input_value("#shape") == ""


@pytest.mark.parametrize("link", ["shape=gemm+m=64&on=Card+A&setup=abcdef", "shape=gemm+m=9", "screening=gone"])
@pytest.mark.usefixtures("no_charts")
def test_the_warning_of_a_broken_link_is_in_view(opened, tmp_path, link):
    def assert_in_view():
        page.get_by_role("alert").wait_for(timeout=5000)
        box = page.get_by_role("alert").bounding_box()
        assert 0 <= box["y"] < 200
        assert page.evaluate("([x, y]) => document.elementFromPoint(x + 5, y + 5).id", [box["x"], box["y"]]) == "absent"

    db = called(fill(tmp_path / "t.db"))
    page = opened(db, fragment=f"#{link}")
    assert_in_view()
    page = opened(db)
    page.evaluate(f"scrollTo(0, document.body.scrollHeight); location.hash = '{link}'")
    assert page.evaluate("scrollY") > 200
    assert_in_view()


@pytest.mark.usefixtures("no_charts")
def test_a_captured_program_shows_what_was_left_to_its_autotuner_and_no_command(opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, filter(None, sys.path))))
    program = sys.executable, ROOT / "tests/capture/census.py", "dissenters", "workspace_and_best_config"
    assert tuner("capture", "--out", "capture", "--", *program).exit_code == 0
    assert tuner("search", "--capture", "capture", "--db", "t.db").exit_code == 0
    page = opened("t.db")
    *_, finding, shape = page.inner_text("#ran-findings").splitlines()
    assert finding == "1 shape has no result, and is left to the program's own autotuner."
    assert shape.startswith("__main__.workspace_kernel n=128") and "no majority of its configs" in shape
    (marked,) = [row[0] for row in cells(page, "ran-shapes") if row[0].endswith("own autotuner")]
    assert "workspace_kernel" in marked
    failures = page.text_content("#failures")
    assert "2 wrong" in failures and "A captured kernel has no command" in failures and "tuner run" not in failures
    assert not page.locator("#failures button").count()


@pytest.mark.usefixtures("no_charts")
def test_a_program_leads_with_its_kernels_on_one_device(opened, tmp_path):
    page = opened(called(fill(tmp_path / "t.db")))
    assert page.locator("section:visible").first.get_attribute("id") == "ran"
    assert page.inner_text("#ran-answer") == (
        "python train.py on Card A: tuning saved 5.00 ms (26.3%) over 1,100 of 1,107 kernel calls, "
        "from 19.00 ms to 14.00 ms."
    )
    assert "for 2 of 3 shapes" in page.inner_text("#ran-note")
    assert page.inner_text("#ran-findings").splitlines() == [
        "1 config gave a wrong result, including 1 that may be in use today.",
        "gemm m=64: the program's own BLOCK_M=32,BLOCK_N=64,grf_mode=256,SPLITS=1",
        "A baseline is still ahead on 1 of the 1 shape timed beside one, by 2.00 ms in all.",
        "gemm m=64: oneDNN, by 2.00 ms over 1,000 calls",
    ]
    assert cells(page, "ran-kernels") == [
        ["gemm", "2", "1,100", "19.00 ms", "14.00 ms", "100%", "5.00 ms 26.3%", "2.00 ms 1 shape", "1"],
        ["norm", "1", "7", "", "", "no result", "", "", ""],
    ]
    page.select_option("#device", "Card B")
    assert page.inner_text("#ran-answer").endswith(
        "nothing beyond the noise. The total over 3 kernel calls is 15.00 µs."
    )
    page.select_option("#device", "")
    page.select_option("#workload", "llama on cpu")
    page.reload()
    assert "not added up" in page.inner_text("#ran-answer") and cells(page, "ran-shapes") == [
        ["attn s=8interpreter", "32"]
    ]


@pytest.mark.usefixtures("no_charts")
def test_a_default_that_was_kept_is_not_called_the_fastest(opened, tmp_path):
    for m, other in ((1, 9.95), (2, 10.5)):
        study = store_winner(tmp_path / "t.db", {"m": m}, {"B": 1}, default={"B": 2})
        with Store(str(tmp_path / "t.db")) as store:
            store.record_rebenchmark(study, Rebenchmark([timed(10, {"B": 2}), timed(other, {"B": 1})], {"B": 2}, 0))
    page = opened(tmp_path / "t.db")
    assert page.inner_text("#verdict").startswith("10.00 µs: the default was kept. Another config took 9.95 µs")
    page.select_option("#shape", label="gemm m=2")
    assert page.inner_text("#verdict") == "10.00 µs: nothing beat the default in the re-benchmark."


def test_stored_text_stays_text(opened, tmp_path):
    page = opened(hostile(tmp_path / "t.db"))
    assert all(
        HOSTILE in page.text_content(part)
        for part in ("#title", "#causes", "#failures", "#roofline", "#parallel", "#ran")
    )
    assert page.locator("main img, main a:not([href^='#'])").count() == 0
    page.get_by_role("link", name="Link to this shape").click()
    assert HOSTILE in page.inner_text("#title") and not page.is_visible("#absent")


@pytest.mark.usefixtures("no_charts")
def test_an_empty_or_all_failed_database_says_what_to_do(opened, tmp_path):
    with Store(str(tmp_path / "t.db"), create=True) as store:
        assert "Run tuner search" in opened(tmp_path / "t.db").inner_text("#answer")
        store.record(store.begin_study(SETUP, NO_RULES, {"m": 1}), {"B": 1}, Outcome("invalid", "compile", "no"))
    page = opened(tmp_path / "t.db")
    assert "No config was correct" in page.inner_text("#answer")
    assert "tuner run --kernel gemm" in page.text_content("#failures")
