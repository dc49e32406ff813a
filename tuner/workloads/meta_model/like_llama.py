"""Rewrites a config that transformers cannot build, for the class nearest to Llama that has the features it names."""

from typing import Any

# Other families' names for a field.
_SYNONYMS = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "max_position_embeddings": ("n_positions",),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "attention_bias": ("use_bias", "enable_bias", "bias"),
    "mlp_bias": ("use_bias", "enable_bias", "bias"),
}
_ACTIVATIONS = ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class MissingField(ValueError):
    """The config lacks a field that every Llama-like model has."""


def with_usual_names(config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are not null, also under Llama's names."""
    fields = {name: value for name, value in config.items() if value is not None}
    for name, others in _SYNONYMS.items():
        if found := [fields[each] for each in (name, *others) if each in fields]:
            fields[name] = found[0]
    return fields


def rewrite(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config for Llama, or for its relative with sliding windows, experts or latent attention."""
    fields = with_usual_names(config)

    def size(name: str, default: int | None = None) -> int:
        """Return a field that must be a positive integer. If the default is 0, then 0 is allowed too."""
        if (value := fields.get(name, default)) is None:
            raise MissingField(f"the config lacks {name}: add it, or give a transformer's config.json")
        if type(value) not in (int, float) or not (value >= (default != 0) and value % 1 == 0):
            raise ValueError(f"{name} is {value!r}: give a positive whole number")
        return int(value)

    hidden, depth, heads = size("hidden_size"), size("num_hidden_layers"), size("num_attention_heads")
    if "layer_types" not in fields and any(name.startswith(("mamba", "ssm")) for name in fields):
        raise ValueError("the config does not say which layers attend: add layer_types, or use --shapes")
    multi_query = fields.get("multi_query") and not fields.get("new_decoder_architecture")
    new: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": 1 if multi_query else size("num_key_value_heads", heads),
        "intermediate_size": size("intermediate_size", fields.get("moe_intermediate_size")),
        "vocab_size": size("vocab_size", 32000),
        "max_position_embeddings": size("max_position_embeddings", 2**31),
        "hidden_act": fields["hidden_act"] if fields.get("hidden_act") in _ACTIVATIONS else "silu",
        "attention_bias": bool(fields.get("attention_bias")),
        "mlp_bias": bool(fields.get("mlp_bias")),
        "is_causal": fields.get("is_causal", True) and fields.get("use_bidirectional_attention") is not True,
    }
    experts = size("num_experts", 0)
    if experts > 1:
        width = size("moe_intermediate_size", new["intermediate_size"])
        shared = size("shared_expert_intermediate_size", 0) or size("n_shared_experts", 0) * width
        new |= {"moe_intermediate_size": width, "num_experts_per_tok": size("num_experts_per_tok")}
        routing = {"n_routed_experts": experts, "n_shared_experts": shared // width, "n_group": 1, "topk_group": 1}
        new |= routing | {"first_k_dense_replace": size("first_k_dense_replace", 0)}
    if "kv_lora_rank" in fields:
        latent = {name: size(name) for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")}
        latent_attention = {"q_lora_rank": size("q_lora_rank", 0) or None, "num_key_value_heads": heads, **latent}
        return {"first_k_dense_replace": depth} | new | latent_attention | {"model_type": "deepseek_v3"}
    if "head_dim" not in fields and hidden % heads:
        raise ValueError(f"hidden_size={hidden} is not a multiple of {heads} heads: add head_dim")
    new["head_dim"] = size("head_dim", hidden // heads)
    window = size("sliding_window", 0) if fields.get("use_sliding_window", True) else 0
    # Llama's class refuses a hidden size that the heads do not divide.
    if experts <= 1 and not window and hidden % heads == 0:
        return new
    if "layer_types" in fields:
        if not isinstance(kinds := fields["layer_types"], list) or len(kinds) < depth:
            raise ValueError("layer_types does not list num_hidden_layers layers: fix one of them")
        sliding = [kind == "sliding_attention" for kind in kinds[:depth]]
    else:
        first, period = size("max_window_layers", 0), size("sliding_window_pattern", 0) or depth + 1
        sliding = [index >= first and (index + 1) % period > 0 for index in range(depth)]
    new["layer_types"] = ["sliding_attention" if window and each else "full_attention" for each in sliding]
    return new | {"model_type": "dots1" if experts > 1 else "ministral", "sliding_window": window or 2**31}
