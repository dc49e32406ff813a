"""The benchmark suites of `tuner bench`."""

import itertools
import json
from pathlib import Path


def _varlen() -> list[str]:
    # These lengths were drawn as in the batched attention benchmark of Intel's XPU backend for Triton, with its seed.
    cases = json.loads(Path(__file__).with_name("segment_lengths.json").read_text())
    return [
        f"h=8,d=64,dtype=fp16,mask={mask},{cv},lengths={'/'.join(map(str, lengths))}"
        for mask in ("causal", "tags-upper")
        for cv, lengths in cases.items()
    ]


def suites() -> dict[str, tuple[str, list[str]]]:
    """Returns each suite's template name and shapes, by suite name."""
    dense = itertools.product(("b=2,s=512", "b=16,s=1024", "b=2,s=8192"), (64, 128), (0, 1))
    decode = itertools.product(("b=1,sk=32768", "b=8,sk=8192", "b=64,sk=4096"), (0, 16, 256))
    sparse = ("s=2048", "s=8192", "sq=1,sk=8192")
    gemms = (
        "16x4096x4096", "64x14336x4096", "256x4096x4096", "512x4096x14336",
        "1024x1024x1024", "2048x6144x4096", "4096x4096x4096", "16384x3072x768",
    )  # fmt: skip
    gated = ("16x14336x4096", "512x14336x4096", "4096x14336x4096", "11793x512x512", "33699x1024x512")
    return {
        "attn": ("attn", [f"{sizes},h=16,d={d},causal={causal}" for sizes, d, causal in dense]),
        "varlen": ("attn-varlen", _varlen()),
        "decode": ("attn-decode", [f"{sizes},h=32,hkv=8,d=128,page={page}" for sizes, page in decode]),
        "sparse": ("attn-sparse", [f"{sizes},b=4,h=32,hkv=8,d=128,blocks=128" for sizes in sparse]),
        "gemm": ("gemm", [f"{sizes},bias=1,act=gelu_tanh" for sizes in gemms]),
        "swiglu": ("gemm", [f"{sizes},bias=1,act=swiglu" for sizes in gated]),
        "gemm-fp8": ("gemm", [f"{sizes},dtype=fp8,scales=row" for sizes in gemms]),
    }
