"""`pin_all`, which makes every Triton kernel in the process take its config from the tables."""

import functools
import os
from collections.abc import Callable
from typing import Any

from triton.runtime import Autotuner

from tuner_kernels.runtime import interception, lookup, pinned_tracing
from tuner_kernels.runtime.captured_rows import captured_kernels
from tuner_kernels.runtime.pinned_launch import launcher_of

ON_MISS = ("autotune", "nearest", "error")

_on_miss = ON_MISS[0]
_captured: frozenset[str] = frozenset()


def pin_all(table: str | os.PathLike[str] | None = None, *, on_miss: str = "autotune") -> None:
    """Launch every Triton kernel in this process with the config that `tuner tune` found for it, without autotuning.

    `table` is added as by `use_table`. An autotuned launch that has no row is autotuned as usual, runs the `nearest`
    row's config, or raises LookupError, as `on_miss` says.
    """
    global _on_miss
    if on_miss not in ON_MISS:
        raise ValueError(f"on_miss is {on_miss!r}: use 'autotune', 'nearest' or 'error'")
    if table is not None:
        lookup.use_table(table)
    with lookup.choices_lock:
        _on_miss = on_miss
        lookup.clear_choices()
        # A program that is being captured stays so, since capturing must see its launches.
        if is_pinning() or not any(interception.installed()):
            _install()


def start() -> None:
    """Start pinning in a process of `tuner pin`, which passes its options in the environment."""
    pin_all(on_miss=os.environ.get("TUNER_ON_MISS", ON_MISS[0]))


def is_pinning() -> bool:
    """Return whether launches go through the tables now."""
    return interception.installed().autotuned is _run_autotuned


def unpin() -> None:
    """Undo `pin_all`. An autotuner keeps the configs that it has cached."""
    if is_pinning():
        interception.install(interception.Handlers())
        pinned_tracing.tag_compile_caches(None)


def _install() -> None:
    global _captured
    _captured = captured_kernels()
    interception.install(interception.Handlers(_run_autotuned, _run_plain if _captured else None))
    _hook_warmup()
    pinned_tracing.hook_torch(_policy)
    pinned_tracing.tag_compile_caches(_on_miss)


def _policy() -> str | None:
    return _on_miss if is_pinning() else None


@functools.cache
def _hook_warmup() -> None:
    original = Autotuner.warmup

    def warmup(self: Any, *args: Any, **kwargs: Any) -> Any:
        pinned = is_pinning() and not interception.is_left_alone(self)
        return (pinned and launcher_of(self).warm_up(args, kwargs, _on_miss)) or original(self, *args, **kwargs)

    Autotuner.warmup = warmup


def _follow_tables() -> None:
    if is_pinning():
        _install()


def _run_autotuned(kernel: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return launcher_of(kernel).run_autotuned(run, args, kwargs, _on_miss)


def _run_plain(kernel: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (launcher := launcher_of(kernel)).rows.name in _captured:
        return launcher.run_plain(run, args, kwargs)
    return run(kernel, *args, **kwargs)


lookup.table_listeners.append(_follow_tables)
