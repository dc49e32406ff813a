"""Call counts: storing, migrating and merging them, and where a search gets them."""

import pytest

from tests.db.raw import contents, sql, to_released_schema
from tests.support import store_winner
from tuner import api
from tuner.capture.tuning import command_name
from tuner.workloads import hf_model
from tuner.workloads.sources import Sources, gather
from tuner_db import ShapeCalls, Store, StoreError, Workload, merge


def workload(count, name="python train.py", device="Card A"):
    return Workload("program", name, device, [ShapeCalls("gemm", {"m": 1}, count, [{"B": 1}])])


def record(db, *workloads):
    with Store(db, create=True) as store:
        for each in workloads:
            store.record_workload(each)
    return db


def stored(db):
    with Store(db) as store:
        return store.workloads()


def test_a_workload_replaces_the_one_of_its_name_and_device(db):
    others = [workload(2, name=",".join(str(n * n) for n in range(2000))), workload(3, device="Card B")]
    assert stored(record(db, workload(1), *others, workload(2**40))) == [workload(2**40), *reversed(others)]
    with Store(db) as store:
        assert store.workloads(1) == [workload(2**40)]


@pytest.mark.parametrize("released", [True, False])
def test_a_reader_leaves_an_older_database_as_it_is_and_a_writer_migrates_it(db, released):
    store_winner(db, {"m": 1}, {"B": 1})
    with Store(db) as store:
        studies = store.studies()
    if released:
        to_released_schema(db)
    else:
        sql(db, "DROP TABLE workloads", "UPDATE tuner_version SET version_num = '0006'")
    before = contents(db)
    assert (stored(db), contents(db)) == ([], before)
    assert stored(record(db, workload(5))) == [workload(5)]
    with Store(db) as store:
        assert store.studies() == studies


@pytest.mark.service
def test_a_role_that_could_search_before_the_migration_can_store_workloads_after_it(postgres):
    to_released_schema(db := record(postgres.new_database()))
    sql(db, """CREATE ROLE "A b" LOGIN PASSWORD 'x'""", 'GRANT ALL ON ALL TABLES IN SCHEMA public TO "A b"')
    guest = f"postgresql://A%20b:x@{db.partition('@')[2]}"
    assert stored(record(guest, workload(1))) == []
    record(db)
    assert stored(record(guest, workload(2))) == [workload(2)]


def test_a_merge_keeps_the_later_counts_in_any_order(new_db, tmp_path):
    early = record(str(tmp_path / "early.db"), workload(9), workload(1, device="Card B"))
    late = record(new_db(), workload(2))
    for sources in ([early, late], [late, early]):
        target = new_db()
        assert "added 2 workload(s)" in merge(target, sources).summary
        assert stored(target) == [workload(2), workload(1, device="Card B")]
    assert merge(target, [early, late]).summary == "nothing new"
    assert stored(record(target, workload(3))) == [workload(3), workload(1, device="Card B")]
    sql(early, """UPDATE workloads SET calls = '[{"kernel": "gemm"}]'""")
    with pytest.raises(StoreError, match="a call count lacks a field"):
        merge(target, [early])


def test_each_source_keeps_its_own_counts(tmp_path, monkeypatch):
    (file := tmp_path / "calls.csv").write_text("m,n,k,count\n16,16,16,5\n16,16,16,2\n")
    monkeypatch.setattr(hf_model, "load_config", lambda _: {})
    monkeypatch.setattr(hf_model, "read", lambda *_: ([("gemm", {"m": 16, "n": 16, "k": 16}, 32)], []))
    (entry,) = gather(Sources("gemm", ["16x16x16"], [file], "llama", tp=2, tokens=[1, 16]))
    assert entry.count == 40
    assert entry.workloads == {
        ("file", f"{file} --kernel gemm"): 7,
        ("model", "llama --tp 2 --tokens 1,16 --kernel gemm"): 32,
    }


@pytest.mark.service
def test_a_search_stores_the_counts_of_a_file_that_has_them(tmp_path):
    (counted := tmp_path / "a.csv").write_text("kernel,m,n,k,count\ngemm,16,16,16,5\n")
    (plain := tmp_path / "b.csv").write_text("kernel,m,n,k\ngemm,16,16,16\n")
    (result,) = api.search(shapes=[counted, plain], device="cpu", trials=1, db=(db := str(tmp_path / "t.db")))
    assert stored(db) == [Workload("file", str(counted), result.device, [ShapeCalls("gemm", result.study.shape, 5)])]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/venv/bin/python -u jobs/train.py --token secret x.py", "python train.py"),
        ("python -m pkg.train --token secret", "python -m pkg.train"),
        ("torchrun --nproc-per-node 2 train.py", "torchrun train.py"),
        ("./serve --key=secret.py -m secret", "serve"),
        ("python -c secret.py", "python"),
    ],
)
def test_a_programs_name_holds_none_of_its_arguments(command, name):
    assert command_name(command.split()) == name
