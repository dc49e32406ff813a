"""A small database with one of everything that a report shows."""

import dataclasses

from tests.support import NO_RULES, SETUP, store_winner
from tuner_db import Finalist, Outcome, PeerTimes, Rebenchmark, Screened, Screening, ShapeCalls, Store, Workload

HOSTILE = "=</script><img src=x onerror=alert(1)>|<a href='//x'>&amp;"


def timed(us, config=None, spread=0.01):
    return Finalist(config or {}, us, us * (1 - spread), us * (1 + spread))


def tiles(m, n, grf="256"):
    return {"BLOCK_M": m, "BLOCK_N": n, "grf_mode": grf, "SPLITS": 1}


def fill(db):
    times = [(tiles(32, 32), 20.0), (tiles(32, 64), None), (tiles(64, 64, "128"), 15.0), (tiles(64, 64), 10.0)]
    with Store(str(db), create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {"m": 64})
        for config, us in times:
            metadata = {"spills": 512 * (config["grf_mode"] == "128"), "host": ["SPLITS"], "seed": 3}
            result = ("ok", "run", "", us) if us else ("wrong", "run", "output is off by 0.5")
            store.record(
                study, config, Outcome(*result, compile_s=2, check_s=0.25, time_s=0.5, kernel_metadata=metadata)
            )
        winner = timed(10, tiles(64, 64))
        store.record_rebenchmark(study, Rebenchmark([winner, timed(20, tiles(32, 32))], tiles(32, 32), 0))
        store.record_peer_times(study, PeerTimes(timed(9, winner.config), {"oneDNN": timed(7.2), "eager": timed(27)}))
        store.record_work(study, {"flops": 1e9, "bytes": 1e6})
        store.record_ceilings(SETUP, {"tflops": 200, "gb_per_s": 1000})
        for grf, spills in (("128", 4096), ("256", 0)):
            screened = Screened(tiles(64, 64, grf), {"shared": 1024, "spills": spills}, "")
            store.record_screened(Screening("gemm", "abc", "xpu:pvc", "ocloc", {"m": 64}), screened)
        noisy = store.begin_study(SETUP, NO_RULES, {"m": 128})
        for block in (1, 2):
            store.record(noisy, {"B": block}, Outcome("ok", "run", us=40))
        store.record_rebenchmark(
            noisy, Rebenchmark([timed(40, {"B": 1}, 0.05), timed(41, {"B": 2}, 0.05)], {"B": 2}, 0)
        )
    store_winner(db, {"m": 64}, {"B": 1}, us=30, device="Card B", triton="3.5.0")
    store_winner(db, {"m": 64}, {"B": 1}, us=5, device="Card B")
    store_winner(db, {"s": 8}, {"B": 1}, us=900, default={"B": 2}, kernel="attn", device="cpu", timing="interpreter")
    return db


def called(db):
    """Adds workloads to the database of `fill`. The program's fastest own config is not the default."""
    own = [tiles(32, 32), tiles(32, 64), tiles(64, 64, "128")]
    calls = [ShapeCalls("gemm", {"m": 64}, 1000, own), ShapeCalls("gemm", {"m": 128}, 100), ShapeCalls("norm", {}, 7)]
    with Store(str(db)) as store:
        store.record_workload(Workload("model", "llama", "cpu", [ShapeCalls("attn", {"s": 8}, 32)]))
        store.record_workload(Workload("program", "python train.py", "Card B", [ShapeCalls("gemm", {"m": 64}, 3)]))
        store.record_workload(Workload("program", "python train.py", "Card A", calls))
    return db


def rated(db, ceilings):
    """A bf16 and an fp8 GEMM, and another kernel that has no ceilings of its own. Each runs at 300 TFLOP/s."""
    for kernel, dtype in (("gemm", "bf16"), ("gemm", "fp8"), ("other", "bf16")):
        study = store_winner(db, {"dtype": dtype}, {"B": 1}, us=10, kernel=kernel)
        with Store(str(db)) as store:
            store.record_work(study, {"flops": 3e9, "bytes": 1e6})
            store.record_ceilings(SETUP, {"tflops": 250, "gb_per_s": 1000} | ceilings)
    return db


def hostile(db):
    setup = dataclasses.replace(SETUP, kernel=HOSTILE, device=HOSTILE, driver=HOSTILE)
    study = store_winner(db, {HOSTILE: HOSTILE}, {HOSTILE: HOSTILE}, default={HOSTILE: 1}, **dataclasses.asdict(setup))
    with Store(str(db)) as store:
        store.record(study, {HOSTILE: 2}, Outcome("crash", "run", HOSTILE))
        store.record_work(study, {"flops": 1, "bytes": 1})
        store.record_workload(Workload("file", HOSTILE, HOSTILE, [ShapeCalls(HOSTILE, {HOSTILE: HOSTILE}, 2)]))
    return db
