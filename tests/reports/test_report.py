"""The data behind the page, the tables, and comparisons."""

import csv
import dataclasses
import io
import shlex

import pytest

from tests.reports.support import HOSTILE, fill, hostile, rated, tiles, timed
from tests.support import DOUBLE, NO_RULES, SETUP, store_winner, tuner, tuner_json
from tests.tuner.test_search import FAULTY, SMALL
from tuner import templates
from tuner.dashboard import render_report
from tuner.search.scheduler import begin_study
from tuner.workloads import shapes
from tuner_db import Outcome, PeerTimes, ShapeCalls, Store, Trial
from tuner_kernels.version import template_version
from tuner_reports import Served, details, reproduce, summary, workloads
from tuner_reports.page_data import page_data


@pytest.fixture
def db(tmp_path):
    return fill(tmp_path / "t.db")


def rows(db, *options):
    result = tuner("report", "--db", db, "--format", "csv", *options)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_the_summary_has_the_rebenchmarks_times_the_fastest_peer_and_the_marks(db):
    fields = "device", "marks", "best_us", "gain", "peer", "peer_ratio", "failed"
    assert [tuple(row[name] for name in fields) for row in rows(db)] == [
        ("cpu", "interpreter", "900", "2.0", "", "", "0"),
        ("Card A", "", "10", "2.0", "oneDNN", "0.8", "1"),
        ("Card A", "", "40", "none", "", "", "0"),
        ("Card B", "", "5", "none", "", "", "0"),
        ("Card B", "stale", "30", "none", "", "", "0"),
    ]


def test_a_peers_ratio_follows_from_the_times_beside_it(db):
    (row,) = [row for row in rows(db) if row["peer"]]
    assert [row[name] for name in ("best_us", "peer_us", "raced_us", "peer_ratio")] == ["10", "7.2", "9", "0.8"]


def test_a_copy_is_not_the_fastest_peer(db):
    with Store(str(db)) as store:
        store.record_peer_times(
            1, PeerTimes(store.study(1).best, {"copy": timed(4), "eager": timed(12), "oneDNN": timed(8)})
        )
        assert [peer["name"] for peer in summary.row(store.study(1))["peers"]] == ["oneDNN", "eager", "copy"]


@pytest.mark.parametrize("other", ["copy", "tuner, bf16 cache", "tuner, two calls"])
@pytest.mark.parametrize("baselines", [{"cuDNN": timed(8)}, {}])
def test_neither_a_copy_nor_our_own_kernel_is_a_baseline(db, other, baselines):
    with Store(str(db)) as store:
        store.record_peer_times(1, PeerTimes(store.study(1).best, {other: timed(4)} | baselines))
        found = workloads.row(ShapeCalls("gemm", {"m": 64}, 1), store.study(1))["baseline"]
    assert [row["peer"] for row in rows(db) if row["peer"]] == ([found["name"]] if found else []) == list(baselines)


def test_peer_times_of_an_earlier_winner_are_not_shown(db):
    with Store(str(db)) as store:
        store.record_peer_times(1, PeerTimes(timed(20, {"OLD": 1}), {"oneDNN": timed(8)}))
        assert summary.row(store.study(1))["peers"] == []


@pytest.mark.parametrize(("more", "ceiling"), [({"tflops_8bit": 500}, 500), ({"tflops_8bit": 0}, 250), ({}, 250)])
def test_an_fp8_shape_is_judged_against_the_8bit_ceiling_where_there_is_one(tmp_path, more, ceiling):
    with Store(str(rated(tmp_path / "t.db", more))) as store:
        bf16, fp8 = store.study(1), store.study(2)
    assert (bf16.peak_dtype, bf16.limits) == ("bf16", {"tflops": 250, "gb_per_s": 1000})
    assert (fp8.peak_dtype == "8-bit", fp8.limits) == (ceiling == 500, {"tflops": ceiling, "gb_per_s": 1000})
    assert summary.row(fp8)["rates"]["share"] == 300 / ceiling


def test_ceilings_hold_for_every_kernel_on_their_device_and_no_other(tmp_path):
    store_winner(rated(tmp_path / "t.db", {}), {"m": 1}, {"B": 1}, device="Card B")
    with Store(str(tmp_path / "t.db")) as store:
        found = {(s.setup.kernel, s.setup.device): bool(s.limits) for s in summary.with_ceilings(store.studies())}
    assert found == {("gemm", "Card A"): True, ("other", "Card A"): True, ("gemm", "Card B"): False}


def test_a_device_has_one_peak_for_each_dtype(tmp_path):
    measured = [
        ("old", "bf16", {"tflops": 900, "tflops_tf32": 300}),
        ("a", "fp16", {"tflops": 671}),
        ("b", "bf16", {"tflops": 728, "tflops_tf32": 0}),
        ("c", "tf32", {"tflops": 690}),
        ("d", "fp32", {"tflops": 690}),
    ]

    def peaks():
        with Store(str(db)) as store:
            found = summary.with_ceilings(store.summaries())
        return [study.limits and study.limits["tflops"] for study in found if not study.stale]

    for name, dtype, ceilings in measured:
        setup = dataclasses.replace(SETUP, kernel=name.replace("old", "a"), driver=name)
        store_winner(db := tmp_path / "t.db", {"dtype": dtype}, {"B": 1}, **vars(setup))
        with Store(str(db)) as store:
            store.record_ceilings(setup, ceilings | {"gb_per_s": 1000})
    assert peaks() == [728, 728, 300, None]
    with Store(str(db)) as store:
        store.record_ceilings(setup, {"tflops": 690, "tflops_fp32": 50, "gb_per_s": 1000})
    assert peaks() == [728, 728, 300, 50]


@pytest.mark.parametrize(
    ("own", "before"),
    [
        ([], 20),
        ([tiles(32, 32), tiles(64, 64, "128")], 15),
        ([tiles(32, 32), tiles(64, 64)], 10),
        ([tiles(32, 64), tiles(1, 1)], None),
    ],
)
def test_a_saving_is_counted_from_the_programs_fastest_correct_config(db, own, before):
    with Store(str(db)) as store:
        row = workloads.row(ShapeCalls("gemm", {"m": 64}, 5, own), store.study(1))
    assert (row["before"], row["after"]) == (before, 10)


@pytest.mark.parametrize(
    ("statuses", "reason"),
    [(["wrong", "wrong"], "no majority agrees"), (["ok", "wrong"], "its search has not finished")],
)
def test_a_captured_shape_with_no_winner_has_the_stored_reason(tmp_path, statuses, reason):
    with Store(str(tmp_path / "t.db"), create=True) as store:
        study_id = store.begin_study(SETUP, NO_RULES, {"m": 1})
        for block, status in enumerate(statuses):
            store.record(study_id, {"B": block}, Outcome(status, "run", "no majority agrees"))
        study = store.study(study_id)
    assert workloads.row(ShapeCalls("gemm", {"m": 1}, 5, template=SETUP.template), study)["untuned"] == reason
    assert workloads.row(ShapeCalls("gemm", {"m": 1}, 5), study)["untuned"] == ""


def test_two_programs_with_kernels_of_one_name_each_get_their_own_result(tmp_path):
    for version, block in (("a", 128), ("b", 512)):
        store_winner(tmp_path / "t.db", {"n": 1}, {"B": block}, template=version)
    with Store(str(tmp_path / "t.db")) as store:
        studies = store.studies()
    find = workloads.study_finder(studies)
    found = [find(SETUP.device, ShapeCalls(SETUP.kernel, {"n": 1}, 1, template=each)) for each in ("a", "b", "", "c")]
    assert [None if index is None else studies[index].best.config["B"] for index in found] == [128, 512, 512, None]


def test_shapes_with_the_same_title_have_their_own_links(tmp_path):
    for last in "12":
        store_winner(
            tmp_path / "t.db", {"lengths": "9/" * 20 + last}, {"B": 1}, rules=NO_RULES | {"sample": ["lengths"]}
        )
    with Store(str(tmp_path / "t.db")) as store:
        first, second = page_data(store.studies(), None, (), None, None)["studies"]
    assert first["shape"] == second["shape"] and first["link"] != second["link"]


def test_stored_text_is_no_formula_and_no_markup(tmp_path):
    db = hostile(tmp_path / "t.db")
    (row,) = rows(db)
    assert row["kernel"] == row["device"] == f"'{HOSTILE}"
    head, _, line = tuner("report", "--db", db, "--format", "md").stdout.splitlines()
    assert ("<" in line, line.replace("\\|", "").count("|")) == (False, head.count("|"))


def test_a_scripts_kernel_keeps_its_underscores_in_markdown(tmp_path):
    store_winner(db := str(tmp_path / "t.db"), {"m": 1}, {"B": 1}, kernel="__main__.add_kernel")
    assert r"| \_\_main\_\_.add_kernel |" in tuner("report", "--db", db, "--format", "md").stdout


def test_a_server_can_add_links_to_the_header(db):
    assert '<nav><a href="queue?a&amp;b">Jobs &lt;</a></nav>' in render_report(
        str(db), "html", served=Served({"Jobs <": "queue?a&b"}, "", lambda study: False)
    )


def test_a_pause_between_two_runs_is_not_search_time():
    trials = [Trial({}, Outcome("ok", "run", us=1, compile_s=2), at) for at in (100, 100.5, 9000)]
    assert details._seconds(trials) == [2, 2.5, 5.5]


def test_comparing_devices_versions_and_databases_puts_regressions_first(db, tmp_path):
    def verdicts(*sides, of=db):
        return [(row["verdict"], row["shape"], row["change_percent"]) for row in rows(of, "--compare", *sides)]

    assert verdicts("card b", "Card A") == [("slower", "m=64", "100.0"), ("new", "m=128", "")]
    assert ("faster", "m=64", "-83.3") in verdicts("3.5", "3.6")
    for m, us in ((1, 10), (2, 10), (3, 10), (4, 10), (5, 10), (6, 10)):
        store_winner(tmp_path / "old.db", {"m": m}, {"B": 1}, us=us)
    for m, us in ((1, 5), (2, 10.1), (3, 12), (4, 30)):
        store_winner(tmp_path / "new.db", {"m": m}, {"B": 1}, us=us)
    with Store(str(tmp_path / "new.db")) as store:
        store.record(store.begin_study(SETUP, NO_RULES, {"m": 5}), {"B": 1}, Outcome("wrong", "run"))
    found = verdicts(tmp_path / "old.db", of=tmp_path / "new.db")
    assert [f"{verdict} {shape}" for verdict, shape, _ in found] == [
        "failed m=5", "slower m=4", "slower m=3", "missing m=6", "same m=2", "faster m=1"
    ]  # fmt: skip
    assert verdicts(tmp_path / "old.db", tmp_path / "new.db", of=tmp_path / "unused.db") == found


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--out FILE.html"),
        (["--out", "r.txt"], "must end in .html or .csv or .md"),
        (["--out", "r.html", "--format", "csv"], "must end in .csv"),
        (["--format", "md", "--compare", "Card C"], "did you mean Card"),
        (["--format", "md", "stray"], "unexpected argument"),
    ],
)
def test_bad_requests(db, options, words):
    result = tuner("report", "--db", db, *options)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def command_for(db, spec, template, shape, backend="cuda"):
    """Returns the command and the reason for none, for a study that is stored as a search stores it."""
    setup = dataclasses.replace(SETUP, kernel=template.name, template=template_version(template, backend))
    with Store(str(db), create=True) as store:
        study = store.study(begin_study(store, setup, template, spec, shape))
    return reproduce.command(study, Trial({"B": 1}, Outcome("wrong", "run"), 0)), reproduce.why_no_command(study)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_every_built_in_kernel_has_a_command_with_its_shape(tmp_path, backend):
    for name, template in templates.BUILT_IN.items():
        if template.external_version:
            template = dataclasses.replace(template, external_version=lambda: "0123456789abcdef")
        shape = shapes.complete(template, template.example)
        command, reason = command_for(tmp_path / "t.db", name, template, shape, backend)
        words = shlex.split(command)
        assert (words[3], shapes.parse(template, words[5]), reason) == (name, shape, "")


def test_a_users_template_has_a_command_only_if_one_can_name_it_and_its_shape(tmp_path):
    db, template = tmp_path / "t.db", templates.load(DOUBLE)
    assert command_for(db, DOUBLE, template, {"n": 8}) == (f"tuner run --kernel {DOUBLE} --shape n=8 --config B=1", "")
    command, reason = command_for(db, templates.spec_of(template), template, {"n": 8})
    assert (command, "Python object" in reason) == ("", True)
    for text in ("a b", "a,b", ""):
        command, reason = command_for(db, DOUBLE, template, {"n": 8, "layout": text})
        assert (command, "--shape takes no" in reason) == ("", True)


@pytest.mark.service
def test_a_failures_command_reproduces_it(tmp_path):
    options = "--kernel", f"{FAULTY}:sound", "--shape", SMALL, "--device", "cpu", "--db", tmp_path / "t.db"
    tuner_json("search", *options, "--set", "FAULT=skips the last block", "--seed", 7, "--peers")
    with Store(str(tmp_path / "t.db")) as store:
        ((_, message, command),) = details.of_study(store.studies()[0])["failures"][0]["examples"]
    result = tuner(*shlex.split(command)[1:], "--dump-ir", tmp_path / "ir")
    assert (result.exit_code, message in result.stdout) == (1, True)
    assert {".ttir", ".ttgir", ".ptx"} <= {path.suffix for path in (tmp_path / "ir").rglob("matmul_kernel.*")}
