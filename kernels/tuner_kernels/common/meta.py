"""Makes a template's inputs quickly on the meta device, for compiling."""

from typing import Any

import torch


class SkipRandomFills(torch.overrides.TorchFunctionMode):
    """Skips filling meta tensors with random values, which would import torch's compiler and take seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.randn, torch.rand) and str(kwargs.get("device")) == "meta" and "generator" not in kwargs:
            func = torch.empty
        elif func in (torch.Tensor.normal_, torch.Tensor.uniform_) and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)
