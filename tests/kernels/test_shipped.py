"""The tables in the package."""

import dataclasses

import pytest
import triton

from tuner.backends import typical_card
from tuner.workloads import shapes
from tuner.workloads.hf_model import TOKENS
from tuner.workloads.suites import suites
from tuner_kernels import stats
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup, tracing
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.table_file import read

H100 = dataclasses.replace(typical_card("cuda:90"), name="NVIDIA H100 80GB HBM3")


@pytest.fixture(autouse=True)
def triton_of_the_table(monkeypatch):
    """The rows of the Hopper attention kernel serve only the Triton that they were measured with."""
    monkeypatch.setattr(triton, "__version__", "3.6.0")


def llama(tokens=TOKENS):
    """Llama-3-8B's GEMMs, its prefill of one sequence, and its decoding over a full cache."""
    weights = "n=6144,k=4096", "n=4096,k=4096", "n=14336,k=4096,act=swiglu", "n=4096,k=14336"
    heads = "h=32,hkv=8,d=128"
    texts = [("gemm", f"m={m},{weight}") for m in tokens for weight in weights]
    # A prefill needs only its last token's logits, so the output layer sees at most a decoding batch.
    texts += [("gemm", f"m={m},n=128256,k=4096") for m in tokens if m <= 256]
    texts += [("attn", f"b=1,s={s},{heads},causal=1") for s in tokens if s > 1]
    texts += [("attn-decode", f"b={b},sk={min(4096, 2**18 // b)},{heads}") for b in tokens if b <= 256]
    return [(TEMPLATES[kernel], shapes.parse(TEMPLATES[kernel], text)) for kernel, text in texts]


def served(calls):
    for template, shape in calls:
        tracing.config_for(template, {k: v for k, v in shape.items() if not template.keys[k].sample}, H100)
    return stats()


def test_every_row_has_been_checked_on_the_nearby_shapes_that_it_serves():
    rows = [row for path in tables.SHIPPED.glob("*.json") for row in read(path).rows]
    assert {row.kernel for row in rows} == {kernel for kernel, _ in suites().values()}
    assert all(row.near is not None for row in rows)


def test_an_h100_has_a_legal_row_for_llama_and_every_tuned_suite():
    calls = llama()
    for kernel, texts in suites().values():
        calls += [(TEMPLATES[kernel], shapes.parse(TEMPLATES[kernel], text)) for text in texts]
    assert served(calls) == {"exact": len(calls), "near": 0, "default": 0}


def test_an_h100_has_a_near_row_for_llama_at_other_token_counts():
    calls = llama([5, 23, 100, 777, 5000])
    assert served(calls) == {"exact": 0, "near": len(calls) - 1, "default": 1}
    # The cost model prefers the default's splits for a batch of 5 to those of the nearest row.
    [other] = (choice for choice in lookup.choices.values() if choice.served != "near")
    assert (other.kernel, other.shape["b"], other.served) == ("attn-decode", 5, "unsuited")
