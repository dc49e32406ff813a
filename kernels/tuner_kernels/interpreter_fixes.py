"""Mends Triton 3.6's interpreter, which cannot run a loop with a run-time bound under numpy 2.4 or later."""

from typing import Any

import triton

from tuner_kernels.jit.math import INTERPRETED


def apply() -> None:
    if not (INTERPRETED and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
