"""Observes the launch that is checked."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tuner.backends.base import Device
from tuner.backends.triton_hooks import main_launch
from tuner_kernels.template import Config

_OPTIONS = ("num_warps", "num_stages")


class Watch:
    """Follows one `launch`: tells its compiling from its running, and notes what reached Triton."""

    def __init__(self, enter: Callable[[str], None]) -> None:
        self._enter = enter
        self._seen: set[int] = set()
        self._names: set[str] = set()
        self._launches: list[tuple[dict[str, Any], Any]] = []
        self.compile_s = 0.0

    def __call__(self, kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        # Only a kernel's first launch restarts the deadline, or an endless loop of launches would never meet it.
        if id(kernel) not in self._seen:
            self._seen.add(id(kernel))
            self._names |= {*kernel.arg_names, *kwargs}
            self._enter("compile")
            start = time.perf_counter()
            compiled = run(warmup=True)
            # Reading `run` loads the binary, which on some backends is when native code is made.
            getattr(compiled, "run", None)
            self.compile_s += time.perf_counter() - start
            self._launches.append((kwargs, compiled))
            self._enter("run")
        return run()

    def facts(self, config: Config, host_knobs: Sequence[str], device: Device) -> dict[str, Any]:
        """Which knobs are the host's, and the main kernel's usage and compile options."""
        unseen = config.keys() - self._names if self._launches else set()
        facts: dict[str, Any] = {"host": sorted(unseen | (config.keys() & set(host_knobs)))}
        kwargs, compiled = main_launch(self._launches, config)
        if compiled is None:
            return facts | {"options": {name: kwargs[name] for name in _OPTIONS if name in kwargs}}
        loaded = device.kernel_metadata(compiled)
        options = {name: getattr(compiled.metadata, name) for name in _OPTIONS} | loaded.get("options", {})
        return facts | loaded | {"shared": compiled.metadata.shared, "options": options}
