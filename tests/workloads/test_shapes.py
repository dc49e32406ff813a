import pytest

from tests.support import DOUBLE
from tuner import templates
from tuner.errors import BadInput
from tuner.workloads import shapes

ATTN = {"b": 4, "h": 32, "hkv": 32, "sq": 4096, "sk": 4096, "d": 128, "dv": 128, "causal": 0}
ATTN |= {"window": 0, "softcap": 0.0, "dtype": "bf16"}


@pytest.mark.parametrize(
    "text",
    [
        "b=4,h=32,s=4096,d=128",
        " D = 128 , S=4096, H=32,b=4, ",
        "b=4 h=32 sq=4096 sk=4096 d=128 causal=False",
        "4x32x4096x128",
        "4 X 32 x 4096 x 128, dtype=torch.bfloat16",
        "b=4,h=32,s=4096.0,d=128,dtype=BFloat16,softcap=0",
    ],
)
def test_spellings_of_one_shape(text):
    assert shapes.parse(templates.load("attn"), text) == ATTN


@pytest.mark.parametrize(("text", "name"), [("half", "fp16"), ("torch.float16", "fp16"), ("FP32", "fp32")])
def test_dtype_spellings(text, name):
    assert shapes.parse(templates.load("gemm"), f"1x2x3,dtype={text}")["dtype"] == name


def test_a_users_sizes_have_a_short_form():
    assert shapes.parse(templates.load(DOUBLE), "1000") == {"n": 1000}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("h=2,s=8,d=16,casual=1", "did you mean causal"),
        ("h=6,hkv=4,s=8,d=16", "not a multiple of hkv"),
        ("h=2,s=0,d=16", "s=0 is not a size"),
        ("h=2,s=-8,d=16", "must be positive"),
        ("h=2,s=8.5,d=16", "whole number"),
        ("h=2,s=inf,d=16", "whole number"),
        ("h=2,d=16", "lacks s"),
        ("h=2,H=2,s=8,d=16", "twice"),
        ("h=2,s=8,sq=8,sk=8,d=16", "drop it"),
        ("h=2,s=8,d=512", "head size"),
        ("h=2,s=8,d=16,causal=2", "0 or 1"),
        ("h=2,s=8,d=16,window=-1", "too small"),
        ("h=2,s=8,d=16,dtype=fp64", "unknown dtype"),
        ("h=2,s=,d=16", "name=value"),
        ("2x8x16", "b x h x s x d"),
    ],
)
def test_bad_shapes_name_the_cause(text, words):
    with pytest.raises(BadInput, match=words):
        shapes.parse(templates.load("attn"), text)
