"""Oversize and malformed input gets an answer or a one-line refusal."""

import json
import random
import sys

import numpy as np
import pytest
import torch

from tests.support import DOUBLE, ROOT, python, tuner
from tests.tuner.test_loop import configs
from tuner import api
from tuner.benchmark.compile_worker import meta_inputs
from tuner.errors import BadInput
from tuner.search import space
from tuner.workloads import json_format, shapes, sources
from tuner_kernels.attention.shapes import pattern_counts, pattern_masks
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES

CPU = torch.device("cpu")
MODEL = ROOT / "examples" / "llama-3-8b.json"


def refusal(*command):
    result = tuner(*command)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, len(line) < 5000) == (2, True), line[:500]
    return line


@pytest.mark.service
def test_extreme_shapes_are_answered_or_refused_under_caps_on_memory_and_time():
    code = "from tests.workloads.extreme_shapes import main; main()"
    answered, refused = map(int, python(code, PYTHONPATH=":".join(sys.path), OMP_NUM_THREADS="1").split())
    assert min(answered, refused) > 300


@pytest.mark.parametrize(
    ("kernel", "shape", "words"),
    [
        ("attn-varlen", "h=2,d=16,tokens=9,seqs=1000000000,cv=1", "seqs=1000000000 is too large: give at most 100,000"),
        ("attn-varlen", "h=2,d=16,tokens=9,seqs=3,cv=1e300", "is too large"),
        ("attn-varlen", "h=2,d=16,tokens=9,seqs=3,cv=inf", "is not valid"),
        ("attn-varlen", "h=2,d=16,tokens=9,seqs=3,cv=nan", "is not valid"),
        ("attn-varlen", "h=2,d=16,lengths=~no-such-user/x", "is not a file"),
        pytest.param("attn-varlen", "h=2,d=16,lengths=" + "x" * 9000, "is not a file", id="long name"),
        ("attn-sparse", "h=32,s=2097152,d=128", "at most 16,384 blocks"),
        ("gemm", f"m={2**53 + 1},n=1,k=1", "below 2^53"),
        pytest.param("gemm", "1" + " " * 2**20, "limit of 1,048,576 characters", id="long text"),
    ],
)
def test_a_shape_past_a_limit_is_refused(kernel, shape, words):
    assert words in refusal("shapes", "--kernel", kernel, "--shape", shape)


def test_a_sparse_shapes_work_is_that_of_its_masks():
    rng, template = random.Random(0), TEMPLATES["attn-sparse"]
    for _ in range(40):
        sk, layouts = rng.randint(1, 200), rng.choice([1, 2, 3, 6])
        given = {"h": 6, "hkv": rng.choice([1, 2, 6]), "d": 16, "sk": sk, "sq": rng.randint(1, sk), "block": 16}
        s = shapes.complete(
            template, given | {"layouts": layouts, "local": rng.randint(1, 9), "stride": rng.randint(1, 9)}
        )
        masks, past = pattern_masks(s), sk - s["sq"]
        assert torch.equal(pattern_counts(s), masks.sum(2))
        position = np.arange(sk)
        seen = (masks.numpy()[:, position // 16][:, :, position // 16] & (position <= position[:, None]))[:, past:]
        assert template.flops(s) == 4 * 6 * 16 * seen.sum().item() / layouts
        cached = masks[:, past // 16 :, : -(-past // 16)].any(1).repeat(6 // layouts, 1)
        blocks = cached.unflatten(0, (s["hkv"], -1)).any(1).sum()
        assert template.bytes(s) == 2 * (s["sq"] * (6 + 2 * s["hkv"]) + blocks * 16) * 16 * 2


@pytest.mark.parametrize(
    ("kernel", "more"),
    [
        ("attn-sparse", {}),
        ("attn-decode", {"page": 16}),
        ("attn-varlen", {"page": 16}),
        ("attn-varlen", {"mask": "tags-upper"}),
    ],
)
def test_meta_inputs_have_the_sizes_and_dtypes_of_real_ones(kernel, more):
    template = TEMPLATES[kernel]
    shape = shapes.complete(template, template.example | more)
    real, meta = (
        torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), inputs)
        for inputs in (template.inputs(shape, CPU), meta_inputs(template.inputs, shape))
    )
    assert real == meta


@pytest.mark.parametrize("depth", [150, 900, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_json_is_refused_by_every_reader(tmp_path, depth, opening, closing):
    nested = opening * depth + "1" + closing * depth
    (file := tmp_path / "deep.json").write_text(f'{{"hidden_size": {nested}, "kernel": {nested}}}')
    assert "nested too deeply" in refusal("shapes", "--model", file)
    assert "nested too deeply" in refusal("shapes", "--shapes", file)
    assert "deep.json" in refusal("shapes", "--kernel", "attn-varlen", "--shape", f"h=2,d=16,lengths={file}")
    if depth > 1000:
        config = f'{{"BLOCK": {nested}}}'
        assert "cannot read config" in refusal("run", "--kernel", DOUBLE, "--shape", "8", "--config", config)


def test_files_and_lists_past_a_limit_are_refused(tmp_path, monkeypatch):
    def of_file(text, *command):
        (tmp_path / "f").write_text(text)
        return refusal(*(part.format(tmp_path / "f") for part in command))

    shape_file = "shapes", "--kernel", "gemm", "--shapes", "{}"
    assert "1,000 columns" in of_file("m,n,k" + ",x" * 1000 + "\n1,2,3", *shape_file)
    assert "1,000 columns" in of_file(json.dumps({f"x{i}": 1 for i in range(1001)}), *shape_file)
    monkeypatch.setattr(json_format, "MAX_LINES", 5)
    assert "5 rows" in of_file(json.dumps(["1x2x3"] * 6), *shape_file)
    lengths = "shapes", "--kernel", "attn-varlen", "--shape", "h=2,d=16,lengths={}"
    assert "100,000 lengths" in of_file("1\n" * 300_000, *lengths)
    assert "line 1" in of_file("9" * 5000, *lengths)
    assert "1,000,000 lines" in of_file("\n" * 1_000_001, "replay", "{}")
    assert "100 knobs" in of_file("shape,status,us," + ",".join(f"k{i}" for i in range(101)), "replay", "{}")
    assert "1,024 counts" in refusal("shapes", "--model", MODEL, "--tokens", ",".join(map(str, range(1, 1026))))
    monkeypatch.setattr(sources, "_MAX_TEXT_LENGTH", 100)
    assert "lengths and other text" in refusal(*lengths[:-1], "h=2,d=16,tokens=99,seqs=99")


@pytest.mark.parametrize(
    "options", [{"trials": 10**400}, {"tokens": range(1, 10**12)}, {"shapes": [{"m": 10**5000}]}, {"shapes": [{1: 1}]}]
)
def test_the_api_refuses_huge_values(tmp_path, options):
    with pytest.raises(BadInput):
        api.search(**{"kernel": "gemm", "shapes": "8x8x8", "device": "cpu", "db": tmp_path / "t.db"} | options)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"BLOCK_M": ["0"]}, "BLOCK_M is 0"),
        ({"BLOCK_M": ["9" * 30]}, "BLOCK_M cannot be"),
        ({"BLOCK_M": ["32"] * 10_001}, "10,000 values"),
    ],
)
def test_bad_knob_values_for_a_built_in_are_refused(settings, words):
    template = TEMPLATES["attn-sparse"]
    with pytest.raises(BadInput, match=words):
        space.build(template, shapes.complete(template, template.example), hardware_of(CPU), settings)


def test_a_files_notes_are_cut_short(tmp_path):
    (file := tmp_path / "f.jsonl").write_text("".join(f'{{"m": 1, "n": 1, "k": 1, "x{i}": 1}}\n' for i in range(150)))
    notes = tuner("shapes", "--kernel", "gemm", "--shapes", file).stderr.splitlines()
    assert (len(notes), notes[-1]) == (101, f"{file}, line 101 and 49 more: more notes are not shown")


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({f"K{i}": [1] for i in range(101)}, "100 knobs"),
        ({"A": range(150_000), "B": range(150_000)}, "200,000 values in all"),
        ({"num_warps": ["4"]}, "needs whole numbers"),
    ],
)
def test_a_space_past_a_limit_is_refused(knobs, words):
    with pytest.raises(BadInput, match=words):
        configs(knobs)
