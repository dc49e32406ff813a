"""Reads a config's `quantization_config`: whether weights and activations have 8 bits, and in which layers."""

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any

from tuner.errors import BadInput
from tuner.workloads.meta_model.recorder import Call
from tuner.workloads.meta_model.tensor_parallel import is_router
from tuner_kernels.gemm.launch import columns_per_output
from tuner_kernels.gemm.scales import BLOCK

# ModelOpt's `quant_algo`, as a dtype and scales.
_ALGORITHMS = {
    "FP8": ("fp8", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "row"),
    "W8A8_SQ_PER_CHANNEL": ("int8", "row"),
}
_EXCLUSIONS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


def scheme_of(nested: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the quantisation settings of a config and those nested in it, or {} if its weights are not quantised."""
    scheme: Any = next((each["quantization_config"] for each in nested if each.get("quantization_config")), {})
    if not isinstance(scheme, dict):
        raise BadInput(f"quantization_config is {scheme!r:.100}: give an object")
    if isinstance(inner := scheme.get("quantization"), dict):
        scheme = inner
    # A ModelOpt scheme with a null algorithm quantises only the KV cache.
    if not scheme or scheme.get("quant_algo", "") is None:
        return {}
    # DeepSeek-V4 has this field beside the scheme, and later models within it.
    return {"expert_dtype": nested[-1].get("expert_dtype")} | scheme


def name_of(scheme: dict[str, Any]) -> str:
    """Return what messages call a scheme, as in "this awq quantisation"."""
    return str(scheme.get("quant_algo") or scheme.get("quant_method") or "kind of")[:100]


def other_expert_dtype(scheme: dict[str, Any]) -> str | None:
    """Return the experts' dtype, such as fp4, if a scheme gives them one of their own that is not fp8."""
    name = str(scheme.get("store_dtype") or scheme.get("expert_dtype") or "fp8")[:100]
    return None if name.lower() == "fp8" else name


def quantiser(scheme: dict[str, Any], dtype: str, notes: list[str]) -> Callable[[Call], list[Call]]:
    """Return a function that gives a call's counterparts in the quantised model. Routers and the head keep `dtype`."""
    found, expert_dtype = dtype_and_scales(scheme), other_expert_dtype(scheme)
    if scheme and not found:
        notes.append(f"no kernel takes this {name_of(scheme)} quantisation, so the shapes are in {dtype}")
    elif found and found[1] != "block":
        notes.append(f"`accelerate` leaves these quantised layers alone: the {found[0]} shapes serve calls of the ops")
    if found and expert_dtype:
        notes.append(f"no kernel takes {expert_dtype} experts, so their shapes are in {dtype}")
    kernels = ("gemm", "moe") if found and found[0] == "fp8" and not expert_dtype else ("gemm",)
    patterns = [str(each) for name in _EXCLUSIONS if isinstance(scheme.get(name), list) for each in scheme[name]]
    excluded = functools.cache(lambda module: any(_matches(pattern, module) for pattern in patterns))

    def quantised(call: Call) -> list[Call]:
        if not found or not call.layer or call.kernel not in kernels:
            return [call]
        by_block = found[1] == "block" and call.kernel == "gemm"
        return [
            each
            if is_router(each) or excluded(f"{each.layer}.{each.module}")
            else each._replace(shape=each.shape | {"dtype": found[0], "scales": found[1]})
            for each in (_unfused(call) if by_block else [call])
        ]

    return quantised


def _unfused(call: Call) -> list[Call]:
    """Return a GEMM for each Linear module of a call, as `accelerate` runs block-scaled ones."""
    columns = columns_per_output(call.shape["act"])
    return [
        Call(
            "gemm",
            call.shape | {"n": n * columns, "act": "none"},
            call.layer,
            ((name, n * columns),),
            call.same_input or at > 0,
        )
        for at, (name, n) in enumerate(call.parts)
    ]


def dtype_and_scales(scheme: dict[str, Any]) -> tuple[str, str] | None:
    """Return the `gemm` shape's dtype and scales, if `fused_gemm` supports the scheme."""
    if algorithm := scheme.get("quant_algo"):
        return _ALGORITHMS.get(str(algorithm).upper())
    method = scheme.get("quant_method")
    if method == "fp8" and scheme.get("weight_block_size") == [BLOCK, BLOCK]:
        return "fp8", "block"
    if method in ("fp8", "fbgemm_fp8") and not scheme.get("weight_block_size"):
        return "fp8", "tensor" if method == "fp8" else "row"
    match list(groups.values()) if isinstance(groups := scheme.get("config_groups"), dict) else []:
        case [{"weights": {"num_bits": 8} as weights, "input_activations": {"num_bits": 8} as inputs}]:
            strategies = {str(weights.get("strategy")), str(inputs.get("strategy"))}
            blocks = weights.get("block_structure"), inputs.get("group_size"), weights.get("type")
            if strategies == {"block", "group"} and blocks == ([BLOCK, BLOCK], BLOCK, "float"):
                return "fp8", "block"
            if strategies <= {"tensor", "channel", "token"}:
                dtype = "int8" if weights.get("type") == "int" else "fp8"
                return dtype, "tensor" if strategies == {"tensor"} else "row"
    return None


def _matches(pattern: str, module: str) -> bool:
    """Return whether a glob, or `re:` and a regular expression, names the module or one around it."""
    if pattern.startswith("re:"):
        try:
            return bool(re.match(pattern[3:], module))
        except re.error as error:
            raise BadInput(f"quantization_config has {pattern!r:.100}, which is not valid ({error}): fix it") from error
    # A checkpoint's names may have other prefixes than transformers' modules.
    tail = re.sub(r"^((model|language_model)\.)+", "", pattern)
    return fnmatch.fnmatchcase(f".{module}.", f"*.{tail}.*")
