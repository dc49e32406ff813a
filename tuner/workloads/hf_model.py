"""Reads a Hugging Face config, and gets its model's shapes from `meta_model` in a child process.

A config can ask for any amount of time and memory, and building one can reach for the Hub. A child can be denied both.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tuner.errors import BadInput, TunerError
from tuner.files import check_depth
from tuner.workloads.input_file import InputFile
from tuner_kernels.template import Shape

# The default token counts. Up to 16 tokens fit one tile. Above that, with steps larger than 2x, nearest-shape
# fallback gives poor configs for the counts in between.
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
MAX_GIB = 2
NO_ENCODER_DECODER = "encoder-decoder models are not supported: list its shapes in a file for --shapes"

Counted: TypeAlias = tuple[str, Shape, int]  # a kernel, a shape, and its number of calls

_CONFIG = "config.json"
_MODELOPT_CONFIG = "hf_quant_config.json"
_MAX_LAYERS = 1000
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_SECONDS, _SECONDS_PER_TOKEN_COUNT = 120, 2
# The child uses no network and no GPU. Each thread would reserve memory that counts against its limit.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def read(
    config: dict[str, Any], tp: int, tokens: Sequence[int], context: int | None, ep: int = 1, train: bool = False
) -> tuple[list[Counted], list[str]]:
    """Returns one rank's shapes for each token count, and notes on what is left out.

    `context` is the KV cache's capacity, or in training the sequence length, from which the token counts follow if
    none is given. Raises BadInput for a bad config.
    """
    if any(fields.get("is_encoder_decoder") for fields in with_nested(config)):
        raise BadInput(NO_ENCODER_DECODER)
    _check_layer_counts(config)
    seconds = _SECONDS + _SECONDS_PER_TOKEN_COUNT * len(tokens)
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "tuner.workloads.meta_model"],
            input=json.dumps([config, tp, list(tokens), context, ep, bool(train)]),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **_ENVIRONMENT},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise BadInput(
            f"tracing the model took over {seconds} s: check its sizes, or lower --tokens and --context"
        ) from error
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise TunerError(f"could not build the model ({last_line}): check that transformers is installed and works")
    if isinstance(result := json.loads(child.stdout), str):
        raise BadInput(result)
    return result


def _check_layer_counts(config: dict[str, Any]) -> None:
    for name, value in config.items():
        if isinstance(value, dict):
            _check_layer_counts(value)
        elif name in _LAYER_COUNTS and isinstance(value, int | float) and value > _MAX_LAYERS:
            raise BadInput(f"{name} is {value}: give at most {_MAX_LAYERS}")


def with_nested(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config, and then each one that is nested in it on the way to its language model."""
    yield config
    if inner := next((config[name] for name in _NESTED_CONFIGS if isinstance(config.get(name), dict)), None):
        yield from with_nested(inner)


def dtype_of(nested: list[dict[str, Any]]) -> Any:
    """Returns the dtype that the innermost of these configs states, or None if none states one."""
    given = [each[name] for each in nested for name in ("torch_dtype", "dtype") if each.get(name)]
    return given[-1] if given else None


def load_config(spec: str) -> dict[str, Any]:
    """Reads the config that `--model` names: a config.json, its folder, or a Hub ID.

    ModelOpt saves its quantisation in a file beside the config. That is returned as the `quantization_config`.
    """
    path = _config_path(spec)
    config = _read_object(path)
    if not config.get("quantization_config") and os.path.isfile(beside := path.with_name(_MODELOPT_CONFIG)):
        config["quantization_config"] = _read_object(beside)
    return config


def _read_object(path: Path) -> dict[str, Any]:
    file = InputFile(path)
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
    import huggingface_hub

    try:
        path = Path(huggingface_hub.hf_hub_download(spec, _CONFIG))
        # Most models have no such file. One that does gets it in the same folder of the cache.
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(spec, _MODELOPT_CONFIG)
    except Exception as error:
        raise BadInput(
            f"{spec} is no file or folder, and the Hub did not give its {_CONFIG} ({type(error).__name__}): "
            "check the name and the connection, and for a gated model run `hf auth login`"
        ) from error
    return path
