"""`tuner export --format vllm`: writes the rows of `vllm-moe` as the files that VLLM_TUNED_CONFIG_FOLDER holds."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.errors import BadInput, TunerError
from tuner.files import check_depth, write_atomically
from tuner.tables.select import Selection
from tuner.workloads.vllm_batch_sizes import BATCH_SIZES, KERNEL
from tuner_db import format_kv

log = logging.getLogger(__name__)

# Lists the files that the tuner wrote, with their hashes and origins. vLLM's own format has no room for that.
MANIFEST = "tuner.json"

_MAX_FILE_BYTES = 2**24
_BACKEND_BY_VENDOR = {"Intel": "xpu", "AMD": "hip"}


def file_name(shape: dict[str, Any], device: str) -> str:
    """Return the name under which vLLM looks for a layer's configs on a device."""
    words = re.split(r"[\s/]+", device)
    # Every kind of H200 shares one name.
    name = "NVIDIA_H200" if "H200" in words else "_".join(words)
    dtype = ",dtype=fp8_w8a8" if shape["dtype"] == "fp8" else ""
    blocks = ",block_shape=[128,128]" if shape["scales"] == "block" else ""
    return f"E={shape['experts']},N={shape['i']},device_name={name}{dtype}{blocks}.json"


def check_folder(folder: Path) -> None:
    """Raise BadInput if the folder can be neither made nor written in."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        raise BadInput(
            f"cannot write in {folder} ({existing} is not a folder that you may write in): choose another --out"
        )


def write_folder(folder: Path, selected: Sequence[Selection]) -> list[str]:
    """Write a file for each layer and device, and return a line about each. Nothing is written if one would fail."""
    manifest, files = _read_manifest(folder), {}
    for name, rows in _by_file(selected).items():
        tuned = {row.study.key["tokens"]: row.trial.config for row in rows}
        # vLLM takes the nearest batch size however far it is, so a gap would get a config tuned for another size.
        untuned = {tokens: _own_config(rows[0], tokens) for tokens in BATCH_SIZES if tokens not in tuned}
        files[name] = {str(tokens): config for tokens, config in sorted((tuned | untuned).items())}
        digest = _digest(files[name])
        known = digest, manifest.get(name, {}).get("sha256")
        if os.path.lexists(path := folder / name) and _digest(_read_json(path)) not in known:
            raise BadInput(f"{path} exists, and is not as tuner wrote it: choose another --out, or move it away")
        setup = rows[0].study.setup
        origin = {"layer": _layer(rows[0]), "template": setup.template, "triton": setup.triton, "timing": setup.timing}
        manifest[name] = origin | {"tuned": sorted(tuned), "untuned": sorted(untuned), "sha256": digest}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make {folder} ({error.strerror}): choose another --out") from error
    for name, configs in files.items():
        write_atomically(folder / name, json.dumps(configs, indent=4) + "\n")
    # If this is not reached, the same export can run again, since it finds the content that it would write.
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    return [_describe(name, manifest[name]) for name in files]


def usable_rows(selected: Sequence[Selection]) -> list[Selection]:
    """Return the rows that can go into vLLM's files, and say why any other is left out."""
    safe = []
    for row in selected:
        if failure := row.trial.outcome.kernel_metadata.get("near_fault"):
            log.warning("Left out %s: vLLM would use it for nearby batch sizes, and it is %s", row.study.title, failure)
        else:
            safe.append(row)
    if not safe:
        raise TunerError("every row failed on nearby batch sizes: search again, with other values in --set")
    usable = []
    for name, rows in _by_file(safe).items():
        # A file's name leaves out h and top_k, and does not tell bf16 from fp16, or scales by row from one scale.
        latest = max(rows, key=lambda row: row.study.rebenchmarked_at)
        usable += [row for row in rows if _origin(row) == _origin(latest)]
        for other in dict.fromkeys(_origin(row) for row in rows if _origin(row) != _origin(latest)):
            log.warning(
                "Left out %s: vLLM gives it the file %s, which holds the last searched layer, %s. Use a --db and a "
                "folder for each.",
                *(other, name, _origin(latest)),
            )
    return usable


def _by_file(selected: Sequence[Selection]) -> dict[str, list[Selection]]:
    files = defaultdict(list)
    for row in selected:
        files[file_name(row.study.key, row.study.setup.device)].append(row)
    return files


def _layer(row: Selection) -> dict[str, Any]:
    return {name: value for name, value in row.study.key.items() if name != "tokens"}


def _origin(row: Selection) -> str:
    return f"{format_kv(_layer(row))} on {row.study.setup.device} ({row.study.setup.variant})"


def _own_config(row: Selection, tokens: int) -> dict[str, Any]:
    """Return the config that vLLM would run at this batch size of the row's layer, if there were no tuned file."""
    device = row.study.setup.device
    backend = next((backend for vendor, backend in _BACKEND_BY_VENDOR.items() if device.startswith(vendor)), "cuda")
    try:
        from tuner_kernels.integrations.vllm import installed

        return installed.chosen_config(row.study.key | {"tokens": tokens}, backend, device)
    except ImportError as error:
        layer = format_kv({name: value for name, value in row.study.shape.items() if name != "tokens"})
        raise TunerError(
            f"tokens={tokens} is not tuned on {device}, and vLLM's own config for it cannot be read here: export where "
            f"vLLM is installed, or run `tuner search --kernel {KERNEL} --shape {layer}`"
        ) from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest = _read_json(path) if os.path.lexists(path := folder / MANIFEST) else {}
    if not (
        isinstance(manifest, dict)
        and all(name.startswith("E=") and isinstance(entry, dict) for name, entry in manifest.items())
    ):
        raise BadInput(f"{path} exists, and is not the list of files that tuner wrote: choose another --out")
    return manifest


def _read_json(path: Path) -> Any:
    """Return a file's content, or None if it is not a JSON file of a likely size."""
    try:
        if not (path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES):
            return None
        check_depth(content := json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError, BadInput):
        return None
    return content


def _digest(content: Any) -> str:
    """Return a hash of a file's configs, which a change of layout or of line ends leaves as it is."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _describe(name: str, entry: dict[str, Any]) -> str:
    rest = f", and vLLM's own configs for {len(entry['untuned'])}" if entry["untuned"] else ""
    return f"{name}: {len(entry['tuned'])} tuned batch size(s){rest}"
