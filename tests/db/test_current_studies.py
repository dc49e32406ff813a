import pytest
import sqlalchemy as sa

from tests.support import store_winner
from tuner_db import Store
from tuner_db.schema import SetupRow


def test_a_shape_with_a_long_sample_is_found(db):
    rules, lengths = {"defaults": {}, "same_as": {}, "sample": ["lengths"]}, "/".join(["1000"] * 200)
    wanted = store_winner(db, {"m": 6, "lengths": lengths}, {"B": 1}, rules=rules)
    store_winner(db, {"m": 7, "lengths": lengths}, {"B": 1}, rules=rules)
    with Store(db) as store:
        assert store.current_study_ids("gemm", {"m": 6}) == [wanted]


@pytest.mark.parametrize("versions", [("3.5.0", "3.6.0"), ("3.6.0", "3.5.0")])
def test_of_setups_that_tie_the_one_found_is_not_stale(db, versions):
    for version in versions:
        store_winner(db, {"m": 6}, {"B": 1}, triton=version)
    with Store(db) as store:
        store.database.run(
            lambda connection: connection.execute(sa.update(SetupRow).values(searched_at=1.0)), write=True
        )
        (found,) = store.current_study_ids("gemm", {"m": 6})
    with Store(db) as store:
        assert not store.study(found).stale
