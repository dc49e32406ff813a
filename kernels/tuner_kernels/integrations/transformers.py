"""Registers the attention ops with Hugging Face transformers, which is optional and imported only on that call."""

import re

# transformers takes a name that matches this for one of its own implementations, or looks for it on the Hub.
_RESERVED = re.compile(r"flash|sdpa|flex_attention|^eager$|^$|[/|]")


def register_with_transformers(name: str = "tuner") -> None:
    """Register the attention ops with transformers, for models that are loaded with `attn_implementation=name`."""
    if _RESERVED.search(name):
        raise ValueError(f'transformers gives the name {name!r} a meaning of its own: use another, such as "tuner"')
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from tuner_kernels.integrations import transformers_attention, transformers_mask
    except ImportError as error:
        raise ImportError(
            f"transformers is missing or too old ({error}): run `pip install -U transformers`", name="transformers"
        ) from error
    AttentionInterface.register(name, transformers_attention.attention_forward)
    AttentionMaskInterface.register(name, transformers_mask.create_mask)
