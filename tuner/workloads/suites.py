"""The benchmark suites of `tuner bench`."""

import itertools
import json
import math
import random
from pathlib import Path
from typing import NamedTuple

_RANDOM_SHAPES = 16
_MAX_TOKENS, _MAX_BATCH = 16384, 32


class _Model(NamedTuple):
    """The sizes in a public model's config."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int


_MODELS = {
    "BERT-large": _Model(1024, 4096, 16, 16, 64),
    "Gemma-2-9B": _Model(3584, 14336, 16, 8, 256),
    "Gemma-3-4B": _Model(2560, 10240, 8, 4, 256),
    "gpt-oss-20b": _Model(2880, 2880, 64, 8, 64),
    "Llama-2-13B": _Model(5120, 13824, 40, 40, 128),
    "Llama-3-8B": _Model(4096, 14336, 32, 8, 128),
    "Llama-3-70B": _Model(8192, 28672, 64, 8, 128),
    "Llama-3.2-1B": _Model(2048, 8192, 32, 8, 64),
    "Mistral-Nemo": _Model(5120, 14336, 32, 8, 128),
    "Qwen2.5-0.5B": _Model(896, 4864, 14, 2, 64),
    "Qwen2.5-7B": _Model(3584, 18944, 28, 4, 128),
    "Qwen3-32B": _Model(5120, 25600, 64, 8, 128),
}


def _varlen() -> list[str]:
    # These lengths were drawn as in the batched attention benchmark of Intel's XPU backend for Triton, with its seed.
    cases = json.loads(Path(__file__).with_name("segment_lengths.json").read_text())
    return [
        f"h=8,d=64,dtype=fp16,mask={mask},{cv},lengths={'/'.join(map(str, lengths))}"
        for mask in ("causal", "tags-upper")
        for cv, lengths in cases.items()
    ]


def _token_counts(rng: random.Random) -> list[int]:
    """Draws one count from each of 16 ranges that grow as cubes, so that every seed has both small and large ones."""
    edges = [_MAX_TOKENS * step**3 // _RANDOM_SHAPES**3 for step in range(_RANDOM_SHAPES + 1)]
    return [rng.randint(low + 1, high) for low, high in itertools.pairwise(edges)]


def _random_gemms(seed: int) -> list[str]:
    """Draws projections of public models: the fused QKV, the attention's output, and the MLP's up and down."""
    rng, shapes = random.Random(seed), []
    for tokens in _token_counts(rng):
        hidden, intermediate, heads, kv_heads, head_size = rng.choice(list(_MODELS.values()))
        qkv, attended = (heads + 2 * kv_heads) * head_size, heads * head_size
        n, k = rng.choice([(qkv, hidden), (hidden, attended), (intermediate, hidden), (hidden, intermediate)])
        shapes.append(f"{tokens}x{n}x{k},bias={rng.randrange(2)}")
    return shapes


def _random_attentions(seed: int) -> list[str]:
    """Draws prefills of public models. Half have head size 128, the commonest, and half are causal."""
    rng, shapes = random.Random(seed), []
    kinds = rng.sample(list(itertools.product((64, 128, 128, 256), (0, 1))) * 2, _RANDOM_SHAPES)
    # SDPA's cuDNN backend refuses a single key, and every shape should have it as a peer.
    lengths = [max(tokens, 2) for tokens in _token_counts(rng)]
    for tokens, (head_size, causal) in zip(lengths, kinds, strict=True):
        model = rng.choice([each for each in _MODELS.values() if each.head_size == head_size])
        batch = math.floor(min(_MAX_TOKENS // tokens, _MAX_BATCH) ** rng.random() + 0.5)
        shapes.append(f"b={batch},h={model.heads},hkv={model.kv_heads},s={tokens},d={head_size},causal={causal}")
    return shapes


def random_suites(seed: int) -> dict[str, tuple[str, list[str]]]:
    """Returns the suites whose shapes a seed draws. They are never shipped, so that no default is fitted to them."""
    return {"gemm-random": ("gemm", _random_gemms(seed)), "attn-random": ("attn", _random_attentions(seed))}


def suites() -> dict[str, tuple[str, list[str]]]:
    """Returns each fixed suite's template name and shapes, by suite name."""
    dense = itertools.product(("b=2,s=512", "b=16,s=1024", "b=2,s=8192"), (64, 128), (0, 1))
    attn = [f"{sizes},h=16,d={d},causal={causal}" for sizes, d, causal in dense]
    decode = list(itertools.product(("b=1,sk=32768", "b=8,sk=8192", "b=64,sk=4096"), (0, 16, 256)))
    sparse = ("s=2048", "s=8192", "sq=1,sk=8192")
    gemms = (
        "16x4096x4096", "64x14336x4096", "256x4096x4096", "512x4096x14336",
        "1024x1024x1024", "2048x6144x4096", "4096x4096x4096", "16384x3072x768",
    )  # fmt: skip
    gated = ("16x14336x4096", "512x14336x4096", "4096x14336x4096", "11793x512x512", "33699x1024x512")
    # The layers of Qwen3-30B-A3B, of Mixtral-8x7B on one of 2 ranks, and of DeepSeek-V3 on one of 8.
    layers = ("2048x768x128x8", "4096x7168x8x2", "7168x256x256x8,dtype=fp8,scales=block")
    return {
        "attn": ("attn", attn),
        "attn-bwd": ("attn-bwd", attn),
        "varlen": ("attn-varlen", _varlen()),
        "decode": ("attn-decode", [f"{sizes},h=32,hkv=8,d=128,page={page}" for sizes, page in decode]),
        "decode-fp8": ("attn-decode", [f"{sizes},h=32,hkv=8,d=128,page={page},dtype=fp8" for sizes, page in decode]),
        "sparse": ("attn-sparse", [f"{sizes},b=4,h=32,hkv=8,d=128,blocks=128" for sizes in sparse]),
        "gemm": ("gemm", [f"{sizes},bias=1,act=gelu_tanh" for sizes in gemms]),
        "swiglu": ("gemm", [f"{sizes},bias=1,act=swiglu" for sizes in gated]),
        "gemm-fp8": ("gemm", [f"{sizes},dtype=fp8,scales=row" for sizes in gemms]),
        "gemm-block": ("gemm", [f"{sizes},dtype=fp8,scales=block" for sizes in gemms]),
        "moe": ("moe", [f"{tokens}x{layer}" for layer in layers for tokens in (1, 16, 128, 1024, 8192)]),
    }
