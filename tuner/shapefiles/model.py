"""Finds a Hugging Face model's config: a file, a folder, or a name on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

from tuner.errors import BadInput
from tuner.shapefiles.source import Source

_CONFIG = "config.json"


def config(spec: str) -> dict[str, Any]:
    source = Source(_path(spec))
    try:
        found = json.loads(source.text)
    except json.JSONDecodeError as error:
        raise source.error(error.lineno, f"not valid JSON ({error.msg}): give a model's {_CONFIG}") from error
    if not isinstance(found, dict):
        raise BadInput(f"{source.path} is not a model's {_CONFIG}: give a list of shapes to --shapes")
    return found


def _path(spec: str) -> Path:
    path = Path(spec).expanduser()
    if path.is_dir():
        return path / _CONFIG
    # A mistyped path must not be sent to the Hub.
    if path.exists() or path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec, re.ASCII):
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
