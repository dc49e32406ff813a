"""Pins the winners for one Python call in this process, and checks the call's result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tuner_kernels
from tuner.benchmark.accuracy import ExpectedOutput, tensors_in
from tuner.benchmark.consensus import agreement_limits
from tuner.errors import BadInput, TunerError
from tuner_kernels.runtime import lookup


def pin_and_check(table: Path, call: Callable[[], Any], reference: Any) -> None:
    """Pin a table. If the call's result then differs from the reference, drop the table again and raise TunerError."""
    tuner_kernels.pin_all(table)
    try:
        if reference is not None and (mismatch := _mismatch(call(), reference() if callable(reference) else reference)):
            raise TunerError(f"the call's result does not match the reference, so nothing was pinned: {mismatch}")
    except BaseException:
        lookup.drop_table(table)
        raise


def _mismatch(result: Any, expected: Any) -> str | None:
    outputs, wanted = tensors_in(result), tensors_in(expected)
    if not wanted or any(x.numel() and x.float().isnan().all() for x in wanted):
        raise BadInput("the reference has no tensor, or one that is all NaN, so it checks nothing: fix it")
    if len(outputs) != len(wanted):
        return f"the call returned {len(outputs)} tensors, and the reference {len(wanted)}"
    dtypes = [x.dtype for x in (*outputs, *wanted)]
    for index, (output, exact) in enumerate(zip(outputs, wanted, strict=True)):
        exact, limits = exact.detach().to(output.device), None
        if exact.is_floating_point() and output.is_floating_point():
            exact = exact if exact.dtype == torch.float64 else exact.float()
            limits = agreement_limits(output.dtype, dtypes)
        if mismatch := ExpectedOutput(exact, None, limits).mismatch(output.detach()):
            return f"output {index}: {mismatch}" if len(outputs) > 1 else mismatch
    return None
