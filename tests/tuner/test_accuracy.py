import dataclasses

import pytest
import torch

from tuner.benchmark import accuracy
from tuner.benchmark.accuracy import AccuracyCheck, ExpectedOutput, nan_filled_allocations
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels.attention import reference
from tuner_kernels.registry import TEMPLATES

CPU = torch.device("cpu")


def problem_of(kernel, text, **changes):
    template = dataclasses.replace(TEMPLATES[kernel], **changes)
    return AccuracyCheck(template, shapes.parse(template, text), CPU, seed=0, float64=True)


def test_long_sums_pass_in_any_order_and_a_dropped_part_fails():
    check = problem_of("gemm", "64x64x32768,dtype=fp16")
    a, b = check.inputs[:2]
    for splits in (1, 4, 16):
        parts = [x.float() @ y.float() for x, y in zip(a.chunk(splits, 2), b.chunk(splits, 1), strict=True)]
        assert check.mismatch(sum(parts).half()) is None
    assert "off by more" in check.mismatch(sum(parts[:-1]).half())


def test_only_the_same_bits_as_a_correct_output_skip_the_comparison(monkeypatch):
    check, compared, compare = problem_of("gemm", "32x32x32,dtype=fp32"), [], ExpectedOutput.mismatch
    monkeypatch.setattr(ExpectedOutput, "mismatch", lambda *args: compared.append(1) or compare(*args))
    output = check.inputs[0] @ check.inputs[1]
    assert [check.mismatch(output), check.mismatch(output.clone()), len(compared)] == [None, None, 1]
    # A kernel may write each result into the same tensor.
    output[0, 5, 7] += 10
    assert all("off by more" in check.mismatch(output) for _ in range(2))
    output[0, 5, 7] -= 10
    assert check.mismatch(output) is None
    assert check.mismatch(output.view(torch.int32))


def test_a_reference_that_is_all_nan_is_refused():
    with pytest.raises(BadInput, match="all NaN"):
        problem_of("gemm", "8x8x8", reference=lambda a, b, fusion: a @ b * torch.nan)


def test_a_small_late_row_is_held_as_tightly_as_a_large_early_one():
    check = problem_of("attn", "h=1,s=2048,d=64,causal=1")
    q, k, v = (x.float() for x in check.inputs[:3])
    right, _ = reference.dense(q, k, v, check.inputs[3])
    skipping, _ = reference.dense(q[:, 64:], k[:, 64:], v[:, 64:], check.inputs[3])
    assert check.mismatch(right.bfloat16()) is None
    right[:, -16:] = skipping[:, -16:]
    assert check.mismatch(right.bfloat16())


def test_tf32_does_not_pass_for_fp32_unless_the_template_allows_it():
    for tolerance, passes in ((None, False), (1e-2, True)):
        check = problem_of("gemm", "64x64x256,dtype=fp32", tolerance=tolerance)
        a, b = (x.half().float() for x in check.inputs[:2])
        assert (check.mismatch(a @ b) is None) == passes


def test_a_small_bias_on_every_value_fails():
    exact = torch.randn(64, 64, dtype=torch.float64)
    assert "typical error" in ExpectedOutput(exact, exact.bfloat16()).mismatch((exact * 1.015).bfloat16())


@pytest.mark.parametrize(
    ("exact", "actual", "words"),
    [
        ([1.0, 2.0], [1.0, torch.nan], "unwritten"),
        ([1.0, -torch.inf], [1.0, torch.inf], "not finite"),
        ([1.0, -torch.inf], [1.0, -1e30], "not finite"),
        ([0.0, 0.0], [0.0, 1e-6], "off by more"),
        ([1.0, 2.0], [[1.0, 2.0]], "shape"),
        ([1, 2], [1, 3], r"at [1], is 3 for 2"),
    ],
)
def test_faults_are_named(exact, actual, words):
    expected = ExpectedOutput(torch.tensor(exact), torch.tensor(exact))
    assert expected.mismatch(torch.tensor(exact)) is None
    assert words in expected.mismatch(torch.tensor(actual))


@pytest.mark.parametrize(("kernel", "text"), [("gemm", "4000x16x16"), ("attn", "h=1,sq=4000,sk=16,d=16")])
def test_huge_shapes_check_sampled_rows_and_that_all_were_written(monkeypatch, kernel, text):
    monkeypatch.setattr(accuracy, "_HUGE_FLOPS", 1)
    check = problem_of(kernel, text)
    right = TEMPLATES[kernel].reference(*check.inputs)
    assert check._select_rows(right).shape[1] <= 512
    assert check.mismatch(right) is None
    assert check.mismatch(right.index_fill(1, torch.tensor([3999]), 9.0))
    assert all(check.mismatch(right.index_fill(1, torch.tensor([row]), torch.nan)) for row in range(2000, 2010))


def test_inputs_are_restored_and_safe_from_the_reference():
    check = problem_of("gemm", "8x8x8,dtype=fp32", reference=lambda a, *_: a.mul_(2))
    assert check.mismatch(check.inputs[0].mul_(2)) is None
    check.guarded_inputs.restore()
    assert check.mismatch(check.inputs[0].mul_(2)) is None


def test_fresh_outputs_are_poisoned():
    with nan_filled_allocations():
        assert torch.empty(100).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_value_hides_no_error(mask):
    scores = torch.randn(32, 32, dtype=torch.float64)
    hidden = torch.full_like(scores, mask).triu(1)
    expected = ExpectedOutput(scores + hidden, (scores + hidden).float())
    assert expected.mismatch((scores + hidden).float()) is None
    assert expected.mismatch((1.01 * scores + hidden).float())


def test_integers_may_round_as_torch_does_or_within_a_tolerance():
    exact, native = torch.tensor([-63, 100, 5]), torch.tensor([-64, 100, 5])
    assert ExpectedOutput(exact, native).mismatch(native) is None
    assert ExpectedOutput(exact, native).mismatch(exact + 1)
    assert ExpectedOutput(exact, native, tolerance=0.05).mismatch(exact + 1) is None
    assert ExpectedOutput(exact, native, tolerance=0.05).mismatch(exact + 20)


def test_a_narrower_output_does_not_buy_a_looser_limit():
    check = problem_of("gemm", "8x8x8,dtype=fp32")
    assert "narrower" in check.mismatch((check.inputs[0] @ check.inputs[1]).bfloat16())
