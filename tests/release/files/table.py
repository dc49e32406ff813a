"""Pinned Triton configs, written by `tuner export`. Export again to change them.

`us` is the measured time in microseconds, and `gain` the default config's time over it.
`host` holds the knobs that the launcher reads and the kernel does not declare.
`near` lists the sizes along which the config was checked on other shapes.
"""

import triton

# Interpreter times say nothing about a GPU: they only show that these configs are correct.
FORMAT = 1

SETUPS = [
    {'kernel': 'attn', 'template': '89448211d54a5d96', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'b': 1, 'causal': 0, 'window': 0, 'softcap': 0.0, 'dtype': 'bf16'}, 'same_as': {'hkv': 'h', 'sq': 's', 'sk': 's', 'dv': 'd'}},
    {'kernel': 'attn-decode', 'template': 'cdc2b0c6c66ac7d3', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'b': 1, 'sq': 1, 'page': 0, 'window': 0, 'softcap': 0.0, 'dtype': 'bf16'}, 'same_as': {'hkv': 'h', 'dv': 'd'}},
    {'kernel': 'attn-sparse', 'template': '821d3c49e6c27659', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'b': 1, 'block': 64, 'rotary': 0, 'dtype': 'bf16'}, 'same_as': {'hkv': 'h', 'sq': 's', 'sk': 's'}},
    {'kernel': 'attn-varlen', 'template': '0e36cb892f83d691', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'mask': 'none', 'window': 0, 'softcap': 0.0, 'page': 0, 'dtype': 'bf16'}, 'same_as': {'hkv': 'h', 'dv': 'd'}},
    {'kernel': 'gemm', 'template': '6c44416ddf9c7895', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'b': 1, 'layout': 'nt', 'bias': 0, 'act': 'none', 'residual': 0, 'pre': 'none', 'scales': 'none', 'dtype': 'bf16'}, 'same_as': {'out': 'dtype'}},
    {'kernel': 'scale', 'template': 'b2ffe5c1b516f2a8', 'device': 'cpu', 'variant': "Triton's interpreter", 'driver': 'none', 'triton': '3.9.0', 'timing': 'interpreter', 'timer': 'host clock', 'defaults': {'factor': 2.0}, 'same_as': {}},
]

ROWS = [
    {'kernel': 'attn', 'device': 'cpu', 'shape': {'b': 1, 'h': 2, 'hkv': 2, 'sq': 32, 'sk': 32, 'd': 16, 'dv': 16, 'causal': 1, 'window': 0, 'softcap': 0.0, 'dtype': 'fp32'}, 'config': triton.Config({'BLOCK_M': 64, 'BLOCK_N': 64, 'LOADS': 'pointers', 'PEEL': 1}, num_warps=4, num_stages=2), 'host': {}, 'us': 54959.36, 'gain': 1.0, 'timing': 'interpreter', 'near': ['b', 'h', 'hkv', 'sq', 'sk'], 'sample': {}},
    {'kernel': 'attn-decode', 'device': 'cpu', 'shape': {'b': 1, 'h': 2, 'hkv': 2, 'sq': 1, 'sk': 32, 'd': 16, 'dv': 16, 'page': 0, 'window': 0, 'softcap': 0.0, 'dtype': 'fp32'}, 'config': triton.Config({'BLOCK_M': 64, 'BLOCK_N': 64, 'LOADS': 'pointers', 'PEEL': 1}, num_warps=4, num_stages=2), 'host': {'PACK': 1, 'SPLITS': 1}, 'us': 56798.15, 'gain': 1.0, 'timing': 'interpreter', 'near': ['b', 'h', 'hkv', 'sq', 'sk'], 'sample': {'fill': 1.0}},
    {'kernel': 'attn-sparse', 'device': 'cpu', 'shape': {'b': 1, 'h': 2, 'hkv': 2, 'sq': 32, 'sk': 32, 'd': 16, 'block': 16, 'density': 1.0, 'rotary': 0, 'dtype': 'fp32'}, 'config': triton.Config({'BLOCK_M': 16, 'BLOCK_N': 16, 'LOADS': 'pointers', 'PEEL': 1}, num_warps=4, num_stages=2), 'host': {'SPLITS': 1}, 'us': 192152.93, 'gain': 1.0, 'timing': 'interpreter', 'near': ['b', 'h', 'hkv', 'sq', 'sk'], 'sample': {'blocks': 2, 'layouts': 2, 'local': 16, 'stride': 8}},
    {'kernel': 'attn-varlen', 'device': 'cpu', 'shape': {'tokens': 32, 'seqs': 2, 'max': 20, 'h': 2, 'hkv': 2, 'd': 16, 'dv': 16, 'mask': 'causal', 'window': 0, 'softcap': 0.0, 'page': 0, 'dtype': 'fp32'}, 'config': triton.Config({'BLOCK_M': 64, 'BLOCK_N': 64, 'LOADS': 'pointers', 'PEEL': 1}, num_warps=4, num_stages=2), 'host': {}, 'us': 129037.69, 'gain': 1.0, 'timing': 'interpreter', 'near': ['tokens', 'seqs', 'max', 'h', 'hkv'], 'sample': {'cv': 0.0, 'groups': 0, 'lengths': '20/12'}},
    {'kernel': 'gemm', 'device': 'cpu', 'shape': {'m': 32, 'n': 48, 'k': 64, 'b': 1, 'layout': 'nt', 'bias': 1, 'act': 'relu', 'residual': 0, 'pre': 'none', 'scales': 'none', 'dtype': 'fp32', 'out': 'fp32'}, 'config': triton.Config({'BLOCK_K': 64, 'BLOCK_M': 64, 'BLOCK_N': 64, 'GROUP_M': 4, 'LOADS': 'pointers', 'SUBTILE': 1}, num_warps=4, num_stages=2), 'host': {'PERSISTENT': 0, 'SPLIT_K': 1}, 'us': 24861.53, 'gain': 1.0, 'timing': 'interpreter', 'near': ['m', 'n', 'k', 'b'], 'sample': {}},
    {'kernel': 'scale', 'device': 'cpu', 'shape': {'n': 1000, 'factor': 2.0}, 'config': triton.Config({'BLOCK': 512}, num_warps=4, num_stages=3), 'host': {'MODE': 'right'}, 'us': 3097.51, 'gain': 9.777, 'timing': 'interpreter', 'near': ['n'], 'sample': {}},
]

_INDEX = {}

def configs(kernel, device=None):
    """The kernel's distinct configs, for @triton.autotune. `device` may be left out if the table has only one."""
    found = []
    for row in _rows(kernel, device):
        if row["config"].all_kwargs() not in [config.all_kwargs() for config in found]:
            found.append(row["config"])
    if not found:
        known = sorted({(row["kernel"], row["device"]) for row in ROWS})
        raise KeyError(f"no configs for kernel {kernel!r} on device {device!r}: the table has {known}")
    return found


def lookup(kernel, device, /, **shape):
    """The config pinned for exactly this shape, or None. Keys that have a default may be left out."""
    if (kernel, device) not in _INDEX:
        if not (rows := _rows(kernel, device)):
            return None
        setup = next(s for s in SETUPS if (s["kernel"], s["device"]) == (kernel, rows[0]["device"]))
        by_shape = {frozenset((setup["defaults"] | row["shape"]).items()): row["config"] for row in rows}
        _INDEX[kernel, device] = setup, set(setup["same_as"].values()) - rows[0]["shape"].keys(), by_shape
    setup, shorthands, by_shape = _INDEX[kernel, device]
    given = setup["defaults"] | {name: _spelled(name, value) for name, value in shape.items()}
    for name, other in setup["same_as"].items():
        if other in given:
            given.setdefault(name, given[other])
    return by_shape.get(frozenset(item for item in given.items() if item[0] not in shorthands))


def _rows(kernel, device):
    rows = [row for row in ROWS if row["kernel"] == kernel and device in (None, row["device"])]
    devices = sorted({row["device"] for row in rows})
    if len(devices) > 1:
        raise ValueError(f"the table has {kernel!r} for several devices: name one of {devices}")
    return rows


def _spelled(name, value):
    if name not in ("dtype", "out"):
        return value
    text = str(value).lower().removeprefix("torch.")
    return {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}.get(text, text)
