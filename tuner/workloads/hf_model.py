"""Derives the attention and GEMM shapes of a transformer's forward pass from its Hugging Face config.

Projections are fused as inference servers fuse them: q with k and v, and the gate with the up projection.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.files import check_depth
from tuner.workloads.input_file import InputFile
from tuner_kernels.attention.shapes import MAX_HEAD_SIZE
from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Shape

# The default token counts. Up to 16 tokens fit one tile. Above that, with steps larger than 2x, nearest-shape
# fallback gives poor configs for the counts in between.
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

_CONFIG = "config.json"
_DEFAULT_CONTEXT = 4096
_MAX_DECODE_BATCH = 256
_MAX_CACHED_TOKENS = 2**18  # per batch, so that the search's copies of the KV cache fit in device memory
_MAX_LAYERS = 1000

# Older families' names for a field.
_SYNONYMS = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "max_position_embeddings": ("n_positions",),
    "hidden_activation": ("hidden_act", "activation_function", "activation"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "attention_bias": ("use_bias", "enable_bias", "bias"),
    "mlp_bias": ("use_bias", "enable_bias", "bias"),
    "qkv_bias": ("use_qkv_bias",),
    "dtype": ("torch_dtype",),
}
_GPT2_STYLE = {"attention_bias": True, "mlp_bias": True, "gated": False, "hidden_activation": "gelu"}
_ENCODER = _GPT2_STYLE | {"is_causal": False}
_GEMMA = {"gated": True, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA_3 = _GEMMA | {"sliding_window_pattern": 6}
# Defaults by model_type: values that the family's code hard-codes, or that its configs may omit.
_FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "ministral", "phi3", "olmo", "olmo2", "olmoe", "cohere")},
    **{name: {} for name in ("granite", "granitemoe", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "smollm3")},
    **{name: {} for name in ("deepseek_v2", "deepseek_v3")},
    **{name: {"qkv_bias": True} for name in ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")},
    **dict.fromkeys(("gpt_bigcode", "gpt_neox", "opt", "starcoder2", "bloom"), _GPT2_STYLE),
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), _ENCODER),
    "gpt2": _GPT2_STYLE | {"layout": "nn"},
    "phi": _GPT2_STYLE | {"head_bias": True},
    "falcon": {"gated": False, "hidden_activation": "gelu"},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"attn_output_gate": True, "full_attention_interval": 4},
    "glm4_moe": {"out_bias": False},
    "gpt_oss": {"attention_bias": True, "mlp_bias": True, "router_bias": True},
    "llama4": {"n_shared_experts": 1},
    "cohere2": {"sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA_3 | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "swiglu": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


class Call(NamedTuple):
    """A kernel and shape, and how many times a forward pass calls it."""

    kernel: str
    shape: Shape  # keys that are left out take their defaults
    times: int


def load_config(spec: str) -> dict[str, Any]:
    """Reads the config that `--model` names: a config.json, its folder, or a Hub ID."""
    file = InputFile(_config_path(spec))
    try:
        found = json.loads(file.text)
    except json.JSONDecodeError as error:
        raise file.error(error.lineno, f"not valid JSON ({error.msg}): give a model's {_CONFIG}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file.path} is nested too deeply, or has too long a number: give a {_CONFIG}") from error
    check_depth(found, str(file.path))
    if not isinstance(found, dict):
        raise BadInput(f"{file.path} is not a model's {_CONFIG}: give a list of shapes to --shapes")
    return found


def _config_path(spec: str) -> Path:
    path = Path(os.path.expanduser(spec))
    if os.path.isdir(path):
        return path / _CONFIG
    # A mistyped path must not be sent to the Hub.
    like_hub_id = path.suffix.lower() != ".json" and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec, re.ASCII)
    if os.path.exists(path) or not like_hub_id:
        return path
    try:
        import huggingface_hub
    except ImportError as error:
        raise BadInput(
            f"{spec} is no file or folder, and a Hub ID needs huggingface_hub: "
            "run `pip install 'triton-tuner[transformers]'`"
        ) from error
    try:
        return Path(huggingface_hub.hf_hub_download(spec, _CONFIG))
    except Exception as error:
        raise BadInput(
            f"{spec} is no file or folder, and the Hub did not give its {_CONFIG} ({type(error).__name__}): "
            "check the name and the connection, and for a gated model run `hf auth login`"
        ) from error


def calls(
    config: Mapping[str, Any], tp: int = 1, tokens: Sequence[int] = TOKENS, context: int | None = None
) -> tuple[list[Call], list[str]]:
    """Returns one tensor-parallel rank's calls in a forward pass of each token count, and notes on what is left out.

    `context` is the KV cache's length for decoding. Raises ValueError for a bad config.
    """
    notes: list[str] = []
    model = _Model(_normalize_config(config, notes), tp, notes)
    depth, overrides = model.size("num_hidden_layers"), model.mapping("per_layer_config")
    if depth > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {depth}: give at most {_MAX_LAYERS}")
    if not all(isinstance(fields, dict) for fields in overrides.values()):
        raise ValueError("per_layer_config must give an object for each layer: fix it")
    own = {int(index): fields for index, fields in overrides.items()}
    layers = [_Model(model.fields | own.get(index, {}), tp, notes) for index in range(depth)]
    counts: Counter[tuple[str, tuple[tuple[str, Any], ...]]] = Counter()
    for m in tokens:
        made = [call for index, layer in enumerate(layers) for call in layer.layer(index, m, context)]
        for kernel, shape, times in (*made, *model.head(m)):
            counts[kernel, tuple(shape.items())] += times
    return [Call(kernel, dict(shape), times) for (kernel, shape), times in counts.items()], list(dict.fromkeys(notes))


def _normalize_config(config: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """Returns the language model's config fields under their current names, with its family's defaults filled in."""
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(name), dict):
            shared = ("model_type", "dtype", "torch_dtype", "quantization_config")
            config = {key: config.get(key) for key in shared} | {k: v for k, v in inner.items() if v is not None}
            notes.append(f"only the language model, in {name}, is read")
    fields = {name: value for name, value in config.items() if value is not None}
    for name, others in _SYNONYMS.items():
        if found := [fields[each] for each in (name, *others) if each in fields]:
            fields[name] = found[0]
    if fields.get("is_encoder_decoder"):
        raise ValueError("encoder-decoder models are not supported: list its shapes in a file for --shapes")
    if "layer_types" not in fields and any(name.startswith(("mamba", "ssm")) for name in fields):
        raise ValueError("the config does not say which layers attend: add layer_types, or use --shapes")
    family = str(fields.get("model_type", "llama")).removesuffix("_text")
    if family not in _FAMILIES:
        notes.append(f"model_type {family} is read as if it were built like Llama: check what `tuner shapes` shows")
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        fields["num_key_value_heads"] = 1
    return _FAMILIES.get(family, _GEMMA if family.startswith("gemma") else {}) | fields


class _Model:
    """Computes one tensor-parallel rank's kernel calls from config fields. In its methods, `m` is the token count."""

    def __init__(self, fields: dict[str, Any], tp: int, notes: list[str]) -> None:
        self.fields, self._tp, self._notes = fields, tp, notes
        for name in ("dtype", "layout", "attn_logit_softcapping"):
            if isinstance(fields.get(name), list | dict):
                raise ValueError(f"{name} is {fields[name]!r}: give one value")
        self._hidden, self._dtype = self.size("hidden_size"), fields.get("dtype", "bf16")
        self._causal = fields.get("is_causal", True) and fields.get("use_bidirectional_attention") is not True
        self._weights = {"layout": fields.get("layout", "nt")} | self._quantisation_keys()

    def size(self, name: str, default: int | None = None) -> int:
        """Returns a field that must be a positive integer. If the default is 0, then 0 is allowed too."""
        value = self.fields.get(name, default)
        if value is None:
            raise ValueError(f"the config lacks {name}: add it, or give a transformer's config.json")
        if type(value) not in (int, float) or not (value >= (default != 0) and value % 1 == 0):
            raise ValueError(f"{name} is {value!r}: give a positive whole number")
        return int(value)

    def mapping(self, name: str) -> dict[str, Any]:
        """Returns a field that must be a JSON object, or an empty dict if it is absent."""
        if not isinstance(value := self.fields.get(name, {}), dict):
            raise ValueError(f"{name} is {value!r}: give an object")
        return value

    def layer(self, index: int, m: int, context: int | None) -> Iterator[Call]:
        """Yields the calls of one transformer layer."""
        if (kind := self._layer_type(index)) in _ATTENTION_LAYERS:
            heads = self._heads()
            yield from self._projections(m, **heads)
            yield from self._attention(heads, kind == "sliding_attention", m, context)
        else:
            self._notes.append(f"{kind} layers are left out, but for their MLPs")
        yield from self._feed_forward(index, m)

    def head(self, m: int) -> Iterator[Call]:
        """Yields the output head's GEMM. Encoders have none."""
        if self._causal:
            yield self._unquantised_linear(m, cdiv(self.size("vocab_size"), self._tp), "head_bias")

    def _indices(self, name: str, default: list[int]) -> list[int]:
        if not isinstance(value := self.fields.get(name, default), list):
            raise ValueError(f"{name} is {value!r}: give a list of layers")
        return value

    def _layer_type(self, index: int) -> str:
        fields = self.fields
        if "layer_types" in fields:
            if not isinstance(kinds := fields["layer_types"], list) or index >= len(kinds):
                raise ValueError("layer_types does not list num_hidden_layers layers: fix one of them")
            return str(kinds[index])
        if (index + 1) % self.size("full_attention_interval", 1):
            return "linear_attention"
        if "use_sliding_window" in fields:
            sliding = fields["use_sliding_window"] and index >= self.size("max_window_layers", 0)
        else:
            period = self.size("sliding_window_pattern", 0)
            sliding = not period or (index + 1) % period
        return "sliding_attention" if sliding else "full_attention"

    def _heads(self) -> dict[str, int]:
        """Returns this rank's head counts and head sizes, as attention shape keys."""
        total = self.size("num_attention_heads")
        h = self._shard("num_attention_heads", total)
        if "kv_lora_rank" in self.fields:
            d = self.size("qk_nope_head_dim") + self.size("qk_rope_head_dim")
            return {"h": h, "hkv": h, "d": d, "dv": self.size("v_head_dim")}
        if "head_dim" not in self.fields and self._hidden % total:
            raise ValueError(f"hidden_size={self._hidden} is not a multiple of {total} heads: add head_dim")
        d, hkv = self.size("head_dim", self._hidden // total), self.size("num_key_value_heads", total)
        # With fewer KV heads than ranks, several ranks hold a copy of each.
        hkv = 1 if self._tp % hkv == 0 else self._shard("num_key_value_heads", hkv)
        return {"h": h, "hkv": hkv, "d": d, "dv": self.size("v_head_dim", d)}

    def _projections(self, m: int, h: int, hkv: int, d: int, dv: int) -> Iterator[Call]:
        fields, bias = self.fields, self.fields.get("attention_bias")
        if "kv_lora_rank" in fields:
            # Latent attention. Every rank computes the full latents, and expands them to its own heads.
            q_rank, kv_rank, rope = (
                self.size("q_lora_rank", 0),
                self.size("kv_lora_rank"),
                self.size("qk_rope_head_dim"),
            )
            yield self._linear(m, q_rank + kv_rank + rope, self._hidden, bias)
            yield self._linear(m, h * d, q_rank or self._hidden)
            yield self._linear(m, h * (d - rope + dv), kv_rank)
        else:
            width = h * d * (2 if fields.get("attn_output_gate") else 1) + hkv * (d + dv)
            yield self._linear(m, width, self._hidden, fields.get("qkv_bias", bias))
        yield self._linear(m, self._hidden, h * dv, fields.get("out_bias", bias))

    def _attention(self, heads: Shape, sliding: bool, m: int, context: int | None) -> Iterator[Call]:
        if max(heads["d"], heads["dv"]) > MAX_HEAD_SIZE:
            self._notes.append(f"attention with a head size over {MAX_HEAD_SIZE} is left out")
            return
        window = self.size("sliding_window", 0) if sliding and self.fields.get("use_sliding_window", True) else 0
        shape = heads | {
            "window": window,
            "softcap": self.fields.get("attn_logit_softcapping", 0),
            "dtype": self._dtype,
        }
        longest = self.size("max_position_embeddings", max(m, _DEFAULT_CONTEXT))
        if m > 1 or not self._causal:
            # Tokens beyond the maximum sequence length are split into several sequences.
            b = cdiv(m, longest)
            yield Call("attn", shape | {"b": b, "s": m // b, "causal": int(self._causal)}, 1)
        if self._causal and m <= _MAX_DECODE_BATCH:
            yield Call(
                "attn-decode",
                shape | {"b": m, "sk": context or min(longest, _DEFAULT_CONTEXT, _MAX_CACHED_TOKENS // m)},
                1,
            )

    def _feed_forward(self, index: int, m: int) -> Iterator[Call]:
        fields, experts = self.fields, self.size("num_experts", 0)
        routed = (
            experts > 1
            and index >= self.size("first_k_dense_replace", 0)
            and (index + 1) % self.size("decoder_sparse_step", 1) == 0
            and index not in self._indices("mlp_only_layers", [])
            and index in self._indices("moe_layers", [index])
        )
        if not routed:
            # Only families without a gated MLP may omit its width.
            usual = 4 * self._hidden if fields.get("gated") is False else None
            name = "intermediate_size_mlp" if "intermediate_size_mlp" in fields else "intermediate_size"
            yield from self._mlp(m, name, self.size(name, usual))
            return
        name = "moe_intermediate_size" if "moe_intermediate_size" in fields else "intermediate_size"
        # Assume that tokens are routed evenly over the experts.
        routes = m * self.size("num_experts_per_tok")
        yield self._unquantised_linear(m, experts, "router_bias")
        yield from self._mlp(cdiv(routes, experts), name, self.size(name), min(routes, experts))
        shared_width = self.size("shared_expert_intermediate_size", 0)
        if shared := shared_width or self.size("n_shared_experts", 0) * self.size(name):
            yield from self._mlp(m, "the shared experts' width", shared)

    def _mlp(self, m: int, name: str, total: int, times: int = 1) -> Iterator[Call]:
        width, bias = self._shard(name, total), self.fields.get("mlp_bias")
        act = _ACTIVATIONS.get(str(self.fields.get("hidden_activation", "silu")), "none")
        if not self.fields.get("gated", act == "silu"):
            yield self._linear(m, width, self._hidden, bias, act, times)
        elif act == "silu":
            yield self._linear(m, width, self._hidden, bias, "swiglu", times)
        else:
            # Only SwiGLU can be fused, so for other gates the GEMM outputs both halves.
            yield self._linear(m, 2 * width, self._hidden, bias, times=times)
        yield self._linear(m, self._hidden, width, bias, times=times)

    def _linear(self, m: int, n: int, k: int, bias: Any = False, act: str = "none", times: int = 1) -> Call:
        shape = {"m": m, "n": n, "k": k, "bias": int(bool(bias)), "act": act, "dtype": self._dtype}
        return Call("gemm", shape | self._weights, times)

    def _unquantised_linear(self, m: int, n: int, bias: str) -> Call:
        """Returns the GEMM of a router or the output head, which stay unquantised."""
        shape = {"m": m, "n": n, "k": self._hidden, "bias": int(bool(self.fields.get(bias))), "dtype": self._dtype}
        return Call("gemm", shape, 1)

    def _shard(self, name: str, total: int) -> int:
        """Returns one rank's share of a size."""
        if total % self._tp:
            raise ValueError(f"{name} is {total}, which {self._tp} ranks cannot share: choose a --tp that divides it")
        return total // self._tp

    def _quantisation_keys(self) -> Shape:
        """Returns the GEMM shape keys for W8A8 quantisation, if `fused_gemm` supports its scales."""
        if not (scheme := self.mapping("quantization_config")):
            return {}
        method = scheme.get("quant_method")
        if method in ("fp8", "fbgemm_fp8") and not scheme.get("weight_block_size"):
            return {"dtype": "fp8", "scales": "tensor" if method == "fp8" else "row", "out": self._dtype}
        match list(groups.values()) if isinstance(groups := scheme.get("config_groups"), dict) else []:
            case [{"weights": {"num_bits": 8} as weights, "input_activations": {"num_bits": 8} as inputs}]:
                strategies = {str(weights.get("strategy")), str(inputs.get("strategy"))}
                if strategies <= {"tensor", "channel", "token"}:
                    scales = "tensor" if strategies == {"tensor"} else "row"
                    return {
                        "dtype": "int8" if weights.get("type") == "int" else "fp8",
                        "scales": scales,
                        "out": self._dtype,
                    }
        self._notes.append(f"no kernel takes this {method} quantisation, so the shapes are in {self._dtype}")
        return {}
