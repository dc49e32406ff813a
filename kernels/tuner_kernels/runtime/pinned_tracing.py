"""Pins the launches that torch traces, under `torch.compile` or `torch.library.wrap_triton`.

Torch never calls such a kernel's `run`. It reads the autotuner's configs, and Inductor benchmarks them itself. So a
traced launch that has a row is given an autotuner with only that row's Config.
"""

import copy
import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.runtime import Autotuner

from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import identity, interception, lookup
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.launch_key import device_of
from tuner_kernels.runtime.launch_options import GRF_MODE
from tuner_kernels.runtime.pinned_launch import Launcher, PinnedChoice, launcher_of, overridden
from tuner_kernels.runtime.row_index import RowIndex

_SYMBOLS = (torch.SymInt, torch.SymBool, torch.SymFloat)
# Inductor passes none of these to the compiler. `num_ctas` in a launch and `grf_mode` in a Config are errors.
_UNSUPPORTED_OPTIONS = (GRF_MODE, "num_ctas", "maxnreg")
_TAG = "|tuner-tables:"


@functools.cache
def hook_torch(on_miss: Callable[[], str | None]) -> None:
    """Pin traced launches from now on, whenever `on_miss` returns the policy for misses and not None."""
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier

    original = TritonHOPifier.call_triton_kernel

    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        if (policy := on_miss()) and not interception.is_left_alone(variable.kernel):
            variable, args, kwargs = _pinned_launch(variable, args, kwargs, policy, in_dynamo=tx is not None)
        return original(self, variable, args, kwargs, tx)

    TritonHOPifier.call_triton_kernel = call_triton_kernel  # type: ignore[method-assign]


def tag_compile_caches(on_miss: str | None) -> None:
    """Make the tables part of the key of torch's compile caches, or with None take them out of it.

    Those caches know a `triton_op` only by its kernels' source, and would serve a graph that has other configs.
    """
    tag = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
    rows = [row for table in tables.users_tables() for row in table.rows if "." in row.kernel] if on_miss else []
    if rows:
        text = repr([on_miss, *((row.kernel, row.device, row.shape, row.knobs) for row in rows)])
        tag += _TAG + hashlib.sha256(text.encode()).hexdigest()[:16]
    torch.compiler.config.cache_key_tag = tag


def _pinned_launch(
    variable: Any, args: Sequence[Any], kwargs: dict[str, Any], on_miss: str, in_dynamo: bool
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """Return torch's stand-in for the kernel and the launch's arguments, changed to run the row if there is one."""
    kernel, launcher = variable.kernel, launcher_of(variable.kernel)
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    values = {name: _example(each) for name, each in given.items()} if in_dynamo else given
    choice = _choose(launcher, values, len(args), on_miss)
    if choice is None or choice.chosen is None:
        return variable, args, kwargs
    if isinstance(kernel, Autotuner):
        kernel.best_config = choice.chosen
        return type(variable)(_with_only(kernel, choice.chosen), None, variable.grid), args, kwargs
    knobs = {name: value for name, value in choice.config.items() if name not in _UNSUPPORTED_OPTIONS}
    if in_dynamo:
        from torch._dynamo.variables import ConstantVariable

        knobs = {name: ConstantVariable.create(value) for name, value in knobs.items()}
    return variable, *overridden(kernel, args, kwargs, knobs)


def _choose(launcher: Launcher, values: dict[str, Any], positional: int, on_miss: str) -> PinnedChoice | None:
    """Choose for the sizes that are being traced, and make torch trace again for any that would choose otherwise."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    kernel, hardware = launcher.kernel, hardware_of(device_of([*values.values()]))
    index, tunes = launcher.rows.index(hardware), len(getattr(kernel, "configs", ())) > 1
    if not index.rows() and not tunes:
        return None
    symbols = {name: values[name] for name in identity.key_names(kernel) if isinstance(values.get(name), _SYMBOLS)}
    # A size that depends on a tensor's contents has no value yet, and so matches no row.
    known = {name: symbol for name, symbol in symbols.items() if symbol.node.hint is not None}
    named = [*(values | {name: x.node.hint if name in known else "unknown" for name, x in symbols.items()}).items()]
    args, kwargs = tuple(value for _, value in named[:positional]), dict(named[positional:])
    with lookup.choices_lock:
        # These choices are cached apart, because a real launch has more to do the first time.
        key = ("traced", launcher.key(args, kwargs))
        choice: Any = lookup.choices.get(key) or lookup.remember(key, launcher.choose(hardware, args, kwargs, on_miss))
    choice.calls += 1
    if choice.chosen is None:
        _guard_against_rows(index, choice, known)
    else:
        for symbol in known.values():
            guard_scalar(symbol)
    return choice


def _guard_against_rows(index: RowIndex, choice: PinnedChoice, symbols: dict[str, Any]) -> None:
    """Keep a miss's sizes symbolic, so that one graph serves all misses. Each comparison here becomes a guard."""
    fixed = {name: value for name, value in choice.shape.items() if name not in symbols}
    for row in index.rows() if symbols else ():
        if fixed.items() <= row.shape.items() and all(isinstance(row.shape.get(name), int | float) for name in symbols):
            bool(functools.reduce(operator.and_, [symbol == row.shape[name] for name, symbol in symbols.items()]))


def _example(variable: Any) -> Any:
    """Return the constant, fake tensor or symbol that one of Dynamo's variables stands for."""
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    # A tensor descriptor counts as its tensor.
    variable = variable.get_tensor() if hasattr(variable, "get_tensor") else variable
    return variable.as_proxy().node.meta["example_value"] if hasattr(variable, "proxy") else None


def _with_only(autotuner: Any, config: triton.Config) -> Any:
    """Return a copy of the autotuner with one config. It is reused, since torch keeps every kernel that it sees."""
    copies = vars(autotuner).setdefault("_tuner_copies", {})
    if (key := str(config)) not in copies:
        if GRF_MODE in config.kwargs:
            config = copy.copy(config)
            config.kwargs = {name: value for name, value in config.kwargs.items() if name != GRF_MODE}
        single = copy.copy(autotuner)
        single.configs, single.cache, single.early_config_prune, single.perf_model = [config], {}, None, None
        interception.leave_alone(single)
        copies[key] = single
    return copies[key]
