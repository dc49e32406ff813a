"""Turns a whole model's calls into those of one tensor-parallel rank, split as Megatron-LM and vLLM split them.

A GEMM that reads the hidden state is split by columns, and the GEMM that then writes the hidden state by rows.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.errors import BadInput
from tuner.workloads.meta_model.recorder import Call
from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Shape

# Every rank computes the whole of these: routers, and the projections to latent attention's low-rank vectors.
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.(layer|proj|wg|classifier))?$")
_LATENT = re.compile(r"\.(q_a_proj|kv_a_proj\w*|indexer|compressor)(\.|$)")


def is_router(call: Call) -> bool:
    """Return whether a GEMM scores the experts."""
    return bool(_ROUTER.search(call.module))


def shard(calls: Sequence[Call], config: Any, tp: int, ep: int) -> Iterator[Call]:
    """Yield one rank's calls in a forward pass. `config` is the language model's."""
    attention = {call.layer: call.shape for call in calls if call.kernel.startswith("attn")}
    split = False  # whether each rank holds only its part of the last GEMM's output
    for call in calls:
        shape = call.shape
        change: Shape = {}
        if call.kernel == "moe":
            change = shard_experts(shape, "i", tp, ep) | {"ep": ep}
        elif call.kernel == "grouped-gemm":
            change = shard_experts(shape, "k" if call.module.endswith("down_proj") else "n", tp, ep)
        elif call.kernel != "gemm":
            change = {"h": _share("num_attention_heads", shape["h"], tp), "hkv": _kv_heads(shape["hkv"], tp)}
        elif not call.layer:
            if shape["n"] == getattr(config, "vocab_size", None):
                change = {"n": cdiv(shape["n"], tp)}
        elif is_router(call) or all(_LATENT.search(name) for name, _ in call.parts):
            pass
        elif split and not call.same_input and shape["n"] == config.hidden_size:
            change, split = {"k": _share(f"the input width of {call.module}", shape["k"], tp)}, False
        else:
            heads = attention.get(call.layer) or _heads(config)
            change, split = {"n": sum(_columns(name, n, heads, tp) for name, n in call.parts)}, True
        yield call._replace(shape=shape | change)


def shard_experts(shape: Shape, width: str, tp: int, ep: int) -> Shape:
    """Return the number of experts on one rank, and their width there. `width` names the shape key that holds it.

    The experts are divided among `ep` ranks, and each expert's width among `tp / ep`.
    """
    if tp % ep and ep % tp:
        raise BadInput(f"neither of --tp {tp} and --ep {ep} is a multiple of the other: change one")
    return {
        "experts": _share("the number of experts", shape["experts"], ep, "--ep"),
        width: _share("the experts' width", shape[width], max(tp // ep, 1)),
    }


def _columns(module: str, n: int, heads: Shape, tp: int) -> int:
    """Return one rank's share of a module's n columns, which is more than 1/tp if they include copied KV heads."""
    h, hkv, d, dv = (heads[name] for name in ("h", "hkv", "d", "dv"))
    if _LATENT.search(module):
        return n
    if hkv < tp and re.search("attn|attention", module):
        for per_head in (d + dv, d, dv):
            if n >= hkv * per_head and (n - hkv * per_head) % (h * d) == 0:
                return _share("num_attention_heads", n - hkv * per_head, tp) + _kv_heads(hkv, tp) * per_head
    return _share(f"the output width of {module}", n, tp)


def _heads(config: Any) -> Shape:
    """Return the heads of a layer whose attention is not ours."""
    h = getattr(config, "num_attention_heads", None) or 1
    d = getattr(config, "head_dim", None) or config.hidden_size // h
    return {"h": h, "hkv": getattr(config, "num_key_value_heads", None) or h, "d": d, "dv": d}


def _kv_heads(total: int, tp: int) -> int:
    """With fewer KV heads than ranks, several ranks hold a copy of each."""
    return 1 if tp % total == 0 else _share("num_key_value_heads", total, tp)


def _share(name: str, total: int, ranks: int, option: str = "--tp") -> int:
    if total % ranks:
        raise BadInput(f"{name} is {total}, which {ranks} ranks cannot share: choose a {option} that divides it")
    return total // ranks
