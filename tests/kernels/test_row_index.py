"""The index gives the rows that a scan of the whole table gives, in the same order."""

import math
import random
import threading

import pytest

from tests.kernels.test_lookup import served
from tuner_kernels import stats
from tuner_kernels.runtime import row_index
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row


def indexed(shapes_and_near, configs):
    shared, host = [{"id": n} for n in range(configs)], {}
    rows = [
        Row("k", "d", each, {}, shared[n % configs], host, 1, 1, near) for n, (each, near) in enumerate(shapes_and_near)
    ]
    return rows, RowIndex([(row.shape, row) for row in rows], lambda row: row.near)


def scan(rows, shape):
    """The rules of docs/tables.md, applied to every row."""
    rows = [row for row in {frozenset(row.shape.items()): row for row in rows}.values() if row.near]
    rows = [row for row in rows if all(row.shape[name] > 0 for name in row.near)]
    groups, found = list(dict.fromkeys(row.near for row in rows)), []
    for row in rows:
        if all(row.shape[name] == value for name, value in shape.items() if name not in row.near):
            wanted, point = ([math.log2(each[name]) for name in row.near] for each in (shape, row.shape))
            gaps = [b - a for a, b in zip(wanted, point, strict=True)]
            if round(math.dist(wanted, point), 9) <= 3 and max(map(abs, gaps)) <= 2 + 1e-9:
                distance = round(math.hypot(*(max(gap, -4 * gap) for gap in gaps)), 9)
                found.append(((distance, -sum(point), point, groups.index(row.near)), row))
    return [row for _, row in sorted(found, key=lambda each: each[0])]


def first_of_each_config(rows):
    first = {}
    for row in rows:
        first.setdefault(row.config["id"], row)
    return list(first.values())


@pytest.mark.parametrize("configs", [9, 301])
@pytest.mark.parametrize("seed", range(12))
def test_the_nearest_rows_are_those_of_a_scan(seed, configs, monkeypatch):
    monkeypatch.setattr(row_index, "_MASKED_CONFIGS", 7)
    rng = random.Random(seed)
    names = ("a", "b", "c", "d")[: 1 + seed % 4]
    # Sizes with equal ratios give ties, and rows right at the limits.
    sizes = [[1, 2, 3, 4, 6, 8, 12, 16, 24, 48], range(1, 200), range(10**9, 10**9 + 30)][seed % 3]
    nears = [names] * 6 + [names[:1], names[1:], names[::-1], ()]

    def shape():
        return {name: rng.choice(sizes) for name in names} | {"dtype": rng.choice("xxxy")}

    rows, index = indexed([(shape(), rng.choice(nears)) for _ in range(300)] + [(shape() | {"a": 0}, names)], configs)
    wanted = [shape() for _ in range(15)]
    expected = [first_of_each_config(scan(rows, each)) for each in wanted]
    assert any(expected)
    assert [first_of_each_config(index.nearest(each)) for each in wanted] == expected


def test_a_lookup_in_a_dense_table_looks_at_few_rows(monkeypatch):
    _, index = indexed([({"m": m, "n": n}, ("m", "n")) for m in range(100, 170) for n in range(100, 170)], 3)
    calls, distance = [], row_index._distance
    monkeypatch.setattr(row_index, "_distance", lambda *args: calls.append(args) or distance(*args))
    assert next(index.nearest({"m": 130, "n": 99})).shape == {"m": 130, "n": 100}
    assert len(calls) < 100
    assert len(list(index.nearest({"m": 130, "n": 99}))) == 3
    assert len(calls) < 200


def test_a_new_lookup_does_not_block_another_threads_cached_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / "misses.jsonl"))
    served("8x8x8")
    finished = []

    def nearest_while_another_thread_serves(self, shape):
        thread = threading.Thread(target=lambda: finished.append(([served("8x8x8") for _ in range(4)], stats())))
        thread.start()
        thread.join(10)
        assert finished
        return iter(())

    monkeypatch.setattr(RowIndex, "nearest", nearest_while_another_thread_serves)
    served("9x8x8")
    assert finished == [([8] * 4, {"exact": 0, "near": 0, "default": 5})]
