"""A screening worker."""

import dataclasses
import functools
import time
from typing import Any

import triton
from triton.runtime.cache import triton_key

from tuner import templates
from tuner.backends.base import Target, Usage
from tuner.backends.triton_hooks import intercepted, main_launch
from tuner.benchmark.compile_worker import meta_inputs, shared_memory_error
from tuner.errors import BadInput, describe_error, describe_with_causes
from tuner_db import Outcome
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape
from tuner_kernels.version import template_version


class Screener:
    def __init__(self, kernel: str, shape: Shape, target: Target) -> None:
        self._template, self._target = templates.load(kernel), target
        self._version = template_version(self._template, target.hardware.backend)
        try:
            self._inputs = meta_inputs(self._template.inputs, shape)
        except Exception as error:
            raise BadInput(
                f"`inputs` fails on meta tensors ({describe_error(error)}): screening needs it to work"
            ) from error
        target.open()
        triton_key()

    def version(self) -> str:
        return self._version

    def screen(self, config: Config) -> Outcome:
        """The main kernel's usage is in the outcome's facts."""
        built: list[tuple[dict[str, Any], Usage]] = []

        def build(kernel: Any, kwargs: dict[str, Any], launch: functools.partial[Any]) -> None:
            built.append((kwargs, self._target.build(kernel, launch)))

        start = time.perf_counter()
        try:
            with intercepted(build):
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except Exception as error:
            return Outcome("invalid", "compile", describe_with_causes(error))
        if not built:
            return Outcome("invalid", "compile", "`launch` started no Triton kernel")
        problem = shared_memory_error(max(usage.shared for _, usage in built), self._target.hardware.shared_bytes)
        facts: Any = dataclasses.asdict(main_launch(built, config)[1])
        return Outcome(
            "invalid" if problem else "ok",
            "compile",
            problem,
            compile_s=time.perf_counter() - start,
            kernel_metadata=facts,
        )
