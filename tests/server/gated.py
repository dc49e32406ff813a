"""A template whose search a test can hold halfway."""

import os
import time
from pathlib import Path

import torch

from tuner_kernels import Template

seen = {}  # the configs launched so far, for each size


def launch(config, x):
    """Fails on the second config, and holds the third until $GATE_FOLDER has a file named after the size."""
    configs = seen.setdefault(len(x), [])
    if config not in configs:
        configs.append(config)
    if configs.index(config) == 1:
        raise RuntimeError("</script><img src=x onerror=alert(1)>")
    while len(configs) > 2 and not Path(os.environ["GATE_FOLDER"], str(len(x))).exists():
        time.sleep(0.05)
    return x + 2


gated = Template(
    name="gated",
    shape={"n": int},
    space={"N": range(4)},
    default={"N": 0},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),),
    launch=launch,
    reference=lambda x: x + 2,
)
