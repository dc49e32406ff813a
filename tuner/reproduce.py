"""A whole `tuner run`: compiles, checks and times one config, as a search would, and stores nothing."""

import functools
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from tuner import templates
from tuner.backends import choose_target
from tuner.backends.base import Device
from tuner.errors import BadInput, unknown_name
from tuner.measure.bench import alone
from tuner.measure.pool import Pool
from tuner.screen.screener import Screener
from tuner.search import limits, space
from tuner.workloads import shapes
from tuner_db import Outcome, summarize_error
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    kernel: str
    shape: str
    config: str = ""
    dump_ir: Path | None = None
    target: str = "cuda:90"
    timeout_s: float = 60.0
    seed: int = 0


def run(request: Request, device: Device) -> tuple[Config, Outcome]:
    template, given = templates.load(request.kernel), _knobs(request.config)
    shape = shapes.parse(template, request.shape)
    if interpreted := device.timing == "interpreter":
        limits.check_interpretable(template, shape)
    with alone(request.kernel, device, request.timeout_s, trials=1, environment=_dumping(request.dump_ir)) as bench:
        hardware = bench.info.hardware
        limits.check_fits(template, shape, hardware.name, bench.info.memory_bytes)
        configs = space.build(template, shape, hardware, {})
        config, names = dict(configs.default), {name.lower(): name for name in configs.knobs}
        for name, text in given.items():
            if (knob := names.get(name.lower())) is None:
                raise unknown_name("knob", name, configs.knobs)
            config[knob] = space.parse_value(knob, text, configs.knobs[knob])
        config = space.stored(config, hardware)
        if not configs.allows(config):
            log.warning("The template does not allow this config here, so a search would not try it.")
        outcome = bench.track(shape, request.seed).submit(config).result()
        if interpreted and request.dump_ir:
            _compile_for_target(request, shape, config)
    return config, outcome


def _knobs(text: str) -> dict[str, str]:
    try:
        if text.lstrip().startswith("{"):
            return {name: str(value) for name, value in json.loads(text).items()}
        return dict(re.split(r"\s*=\s*", part.strip(), maxsplit=1) for part in text.split(",") if part.strip())
    except ValueError as error:
        raise BadInput(f"cannot read config {text!r}: write KNOB=value pairs with commas between, or JSON") from error


def _dumping(folder: Path | None) -> dict[str, str]:
    """The environment in which a worker writes each kernel's IR into the folder."""
    if folder is None:
        return {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder {folder} ({error.strerror}): choose another --dump-ir") from error
    # A kernel that comes from the cache is not dumped.
    return {"TRITON_KERNEL_DUMP": "1", "TRITON_ALWAYS_COMPILE": "1", "TRITON_DUMP_DIR": str(folder.absolute())}


def _compile_for_target(request: Request, shape: Shape, config: Config) -> None:
    log.warning("The interpreter makes no IR, so the config is compiled for %s as well.", request.target)
    make_server = functools.partial(Screener, request.kernel, shape, choose_target(request.target))
    with Pool(make_server, {"TRITON_INTERPRET": "0"} | _dumping(request.dump_ir), 1) as pool:
        if message := pool.attempt("screen", config, timeout_s=request.timeout_s).message:
            log.warning("For %s: %s", request.target, summarize_error(message))
