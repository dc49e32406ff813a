import contextlib

from tests.support import store_winner
from tuner_db import finding
from tuner_db.engine import Database


def test_a_shape_with_a_long_sample_is_found(db):
    rules, lengths = {"defaults": {}, "same_as": {}, "sample": ["lengths"]}, "/".join(["1000"] * 200)
    wanted = store_winner(db, {"m": 6, "lengths": lengths}, {"B": 1}, rules=rules)
    store_winner(db, {"m": 7, "lengths": lengths}, {"B": 1}, rules=rules)
    with contextlib.closing(Database(db, create=False)) as database:
        assert finding.current_studies(database, "gemm", {"m": 6}) == [wanted]
