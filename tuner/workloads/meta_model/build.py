"""Builds the model that a config describes on the meta device, only ever with transformers' own classes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from tuner.errors import BadInput
from tuner.workloads.hf_model import NO_ENCODER_DECODER, with_nested
from tuner.workloads.meta_model import like_llama

_MAX_MODULES = 100_000
# These choose code to fetch or run, or a quantiser, and change no size.
_IGNORED = {"auto_map", "quantization_config", "attn_implementation", "experts_implementation", "dtype", "torch_dtype"}
_IGNORED |= {"_attn_implementation", "_attn_implementation_internal", "_experts_implementation", "use_mamba_kernels"}


def candidates(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield the configs to try in turn: as given, its nested language models, and the last of those made like Llama.

    Each comes with whether it is the model's own.
    """
    nested = list(with_nested(config))
    yield from ((fields, True) for fields in nested if _config_class(fields))
    yield like_llama.rewrite(nested[-1]), False


def build(fields: dict[str, Any], dtype: torch.dtype) -> Any:
    """Return the model, in evaluation mode."""
    config_class = _config_class(fields)
    given = _as_arguments(fields)
    # Configs that were written for remote code may use other names for a field than transformers' class does.
    own = {*dir(config_class), *config_class.attribute_map}
    renamed = like_llama.with_usual_names({name: value for name, value in given.items() if name not in own})
    given = {name: value for name, value in renamed.items() if name in own} | given
    config = config_class.from_dict(given | {"model_type": config_class.model_type})
    if config.is_encoder_decoder:
        raise BadInput(NO_ENCODER_DECODER)
    count = itertools.count()

    def limit_modules(*_: Any) -> None:
        if next(count) > _MAX_MODULES:
            raise BadInput(f"the model has over {_MAX_MODULES:,} modules: give fewer layers or experts")

    with nn.modules.module.register_module_module_registration_hook(limit_modules), torch.device("meta"):
        return _model_class(config)._from_config(config, dtype=dtype).eval()


def _config_class(fields: dict[str, Any]) -> Any:
    """Return transformers' class for the config's `model_type`, or else for its `architectures`, or None."""
    if isinstance(name := fields.get("model_type"), str) and name in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name]
    return next((each.config_class for each in _architectures(fields.get("architectures"))), None)


def _architectures(names: Any) -> Iterator[Any]:
    for name in names if isinstance(names, list) else ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            yield found


def _model_class(config: Any) -> Any:
    """Return the class that the config names. If it names none, that is the one that generates, or the bare encoder."""
    for named in _architectures(config.architectures):
        if named.config_class is type(config):
            return named
    mappings = [modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING]
    if type(config) in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        mappings = []
    for mapping in (*mappings, modeling_auto.MODEL_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model for {config.model_type}")


def _as_arguments(value: Any) -> Any:
    """Return a copy of a config's JSON without the ignored fields, and with its infinities decoded."""
    if isinstance(value, list):
        return [_as_arguments(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "__float__" in value:
        return float(value["__float__"])
    return {name: _as_arguments(each) for name, each in value.items() if name not in _IGNORED}
