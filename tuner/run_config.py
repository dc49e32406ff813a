"""`tuner run`: compiles, checks and times one config, as a search would, and stores nothing."""

import functools
import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tuner import templates
from tuner.backends import choose_target
from tuner.backends.base import Device
from tuner.benchmark.compile_pool import CompilePool
from tuner.benchmark.local import open_session
from tuner.errors import BadInput, unknown_name
from tuner.screen import ScreenWorker
from tuner.search import plan, space
from tuner.workloads import shapes
from tuner_db import Outcome, summarize_error
from tuner_kernels.template import Config, Shape
from tuner_kernels.version import knob_rules_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    """The options of `tuner run`."""

    kernel: str
    shape: str
    config: str = ""
    dump_ir: Path | None = None
    target: str = "cuda:90"
    timeout_s: float = 60.0
    seed: int = 0


def run(options: RunOptions, device: Device) -> tuple[Config, Outcome]:
    """Return the whole config, with the default's values for knobs that were left out, and its trial's outcome."""
    template, given = templates.load(options.kernel), _parse_config(options.config)
    shape = shapes.parse(template, options.shape)
    if interpreted := device.timing == "interpreter":
        plan.check_interpretable(template, shape)
    with open_session(options.kernel, device, options.timeout_s, 1, _dump_environment(options.dump_ir)) as session:
        hardware = session.info.hardware
        plan.check_fits(template, shape, hardware.name, session.info.memory_bytes)
        configs = space.build(template, shape, hardware, {})
        config, names = dict(configs.default), {name.lower(): name for name in configs.knobs}
        for name, text in given.items():
            if (knob := names.get(name.lower())) is None:
                raise unknown_name("knob", name, configs.knobs)
            config[knob] = space.parse_knob(template, knob, text, configs.knobs[knob])
        config = space.normalize(config, hardware)
        if problem := replace(knob_rules_of(template), complete=False).problem(config):
            raise BadInput(f"--config's {problem}")
        if not configs.allows(config):
            log.warning("The template does not allow this config here, so a search would not try it.")
        outcome = session.benchmarker(shape, options.seed).submit(config).result()
        if interpreted and options.dump_ir:
            _compile_for_target(options, shape, config)
    return config, outcome


def _parse_config(text: str) -> dict[str, str]:
    try:
        if text.lstrip().startswith("{"):
            return {name: str(value) for name, value in json.loads(text).items()}
        return dict(re.split(r"\s*=\s*", part.strip(), maxsplit=1) for part in text.split(",") if part.strip())
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"cannot read config {text!r:.200}: write KNOB=value pairs with commas between, or JSON"
        ) from error


def _dump_environment(folder: Path | None) -> dict[str, str]:
    """Return the environment in which a worker writes each kernel's IR into the folder."""
    if folder is None:
        return {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder {folder} ({error.strerror}): choose another --dump-ir") from error
    # A kernel that comes from the cache is not dumped.
    return {"TRITON_KERNEL_DUMP": "1", "TRITON_ALWAYS_COMPILE": "1", "TRITON_DUMP_DIR": str(folder.absolute())}


def _compile_for_target(options: RunOptions, shape: Shape, config: Config) -> None:
    log.warning("The interpreter makes no IR, so the config is compiled for %s as well.", options.target)
    factory = functools.partial(ScreenWorker, options.kernel, shape, choose_target(options.target))
    with CompilePool(factory, {"TRITON_INTERPRET": "0"} | _dump_environment(options.dump_ir), 1) as pool:
        if message := pool.try_config(lambda worker: worker.screen(config), timeout_s=options.timeout_s).message:
            log.warning("For %s: %s", options.target, summarize_error(message))
