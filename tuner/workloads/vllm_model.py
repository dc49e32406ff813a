"""Reads the layer that vLLM's MoE kernel runs from a Hugging Face config, for `--kernel vllm-moe --model`.

The config's fields give all its sizes, so the model is not traced, and transformers need not know it.
"""

from typing import Any

from tuner.errors import BadInput
from tuner.workloads import hf_model
from tuner.workloads.meta_model import like_llama, quantisation, tensor_parallel
from tuner_kernels.template import Shape

# The fields that may give each shape key, after `like_llama` has added the usual names. The first one present counts.
_FIELDS = {
    "experts": ("num_experts",),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "moe_top_k"),
    "h": ("moe_latent_size", "moe_hidden_size", "hidden_size"),
    "i": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
}
_ADVICE = "give the layer to --shape"


def layer(config: dict[str, Any], tp: int, ep: int) -> Shape:
    """Return one rank's layer, without `tokens`."""
    nested = list(hf_model.with_nested(config))
    # DBRX keeps its experts' fields in an object of their own.
    inner = nested[-1].get("ffn_config")
    fields = like_llama.with_usual_names(nested[-1] | (inner if isinstance(inner, dict) else {}))
    if fields.get("num_experts", 0) in (0, 1):
        raise BadInput(f"it has no experts: give a mixture-of-experts model, or {_ADVICE}")
    shape: Shape = {key: _size(fields, names) for key, names in _FIELDS.items()}
    shape |= tensor_parallel.shard_experts(shape, "i", tp, ep) | _dtype_keys(nested) | {"ep": ep}
    if shape.get("scales") == "block" and shape["i"] % 128:
        raise BadInput(f"--tp {tp} leaves i={shape['i']}, which cuts its 128 x 128 blocks: lower it, or add --ep {tp}")
    return shape


def _size(fields: dict[str, Any], names: tuple[str, ...]) -> int:
    if not (name := next((name for name in names if name in fields), None)):
        raise BadInput(f"the config lacks {' or '.join(names)}: {_ADVICE}")
    value = fields[name]
    # Hunyuan lists a value for each layer.
    if isinstance(value, list) and value and all(each == value[0] for each in value):
        value = value[0]
    if type(value) not in (int, float) or not (value >= 1 and value % 1 == 0):
        raise BadInput(f"{name} is {value!r:.100}, and not one positive whole number: {_ADVICE}")
    return int(value)


def _dtype_keys(nested: list[dict[str, Any]]) -> Shape:
    if not (scheme := quantisation.scheme_of(nested)):
        # vLLM runs an fp32 checkpoint in 16 bits too.
        return {"dtype": "fp16" if hf_model.dtype_of(nested) == "float16" else "bf16"}
    found = quantisation.dtype_and_scales(scheme)
    if not found or found[0] != "fp8" or quantisation.other_expert_dtype(scheme):
        name = quantisation.other_expert_dtype(scheme) or quantisation.name_of(scheme)
        raise BadInput(f"vllm-moe cannot tune this {name} quantisation: give a bf16, fp16 or fp8 model")
    return {"dtype": "fp8", "scales": found[1]}
