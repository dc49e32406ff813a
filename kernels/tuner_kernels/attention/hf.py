"""`register_with_transformers`. The modules that it loads are the only ones that import transformers."""

import re

# transformers gives a name with one of these to an implementation of its own, or looks for it on the Hub.
_RESERVED = re.compile(r"flash|sdpa|flex_attention|^eager$|^$|[/|]")


def register_with_transformers(name: str = "tuner") -> None:
    """Lets a transformers model run on our attention, given `attn_implementation=name`."""
    if _RESERVED.search(name):
        raise ValueError(f'transformers gives the name {name!r} a meaning of its own: use another, such as "tuner"')
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from tuner_kernels.attention import hf_layer, hf_mask
    except ImportError as error:
        raise ImportError(
            f"transformers is missing or too old ({error}): run `pip install -U transformers`", name="transformers"
        ) from error
    AttentionInterface.register(name, hf_layer.attend)
    AttentionMaskInterface.register(name, hf_mask.describe)
