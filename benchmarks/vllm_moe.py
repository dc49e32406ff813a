"""vLLM's MoE kernel on a GPU: how long it takes to tune, and our `fused_moe` against it. vLLM's source is enough.

scripts/vllm-source vllm-source
PYTHONPATH=vllm-source python benchmarks/vllm_moe.py tuning [--longer-on 1,32,512,4096]
PYTHONPATH=vllm-source python benchmarks/vllm_moe.py layer [--tune-vllm] [--db tuner.db]
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuner import api, backends
from tuner.benchmark import timing
from tuner.search.plan import roofline_cost
from tuner.workloads.sources import Sources, gather
from tuner.workloads.suites import suites
from tuner_kernels import fused_moe
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.operands import cdiv
from tuner_kernels.integrations.vllm import configs, installed
from tuner_kernels.integrations.vllm.launch import Product, Routing, product_launcher
from tuner_kernels.integrations.vllm.sorting import sort_pairs
from tuner_kernels.integrations.vllm.template import vllm_moe
from tuner_kernels.registry import TEMPLATES

QWEN3_30B = "h=2048,i=768,experts=128,top_k=8"
TIMES_AS_LONG = 10
# Of the two layers' results, as a share of their RMS. In fp8 each rounds its activations to 3 bits.
MAX_DIFFERENCE = {"none": 0.02, "block": 0.1}


def medians(device: Any, calls: Sequence[Callable[[], Any]]) -> list[float]:
    times = timing.time_interleaved(functools.partial(device.time, reset=lambda: None), calls, timing.PEERS)
    return list(map(statistics.median, times))


def timed_command(*args: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "tuner", *args], stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def tuning(options: argparse.Namespace, folder: str) -> None:
    """Time a layer's search from an empty Triton cache, and compare its winners with a longer search's."""
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/cache"
    where = "--db", f"{folder}/short.db", "--device", options.device
    search = "search", "--kernel", "vllm-moe", "--shape", options.shape, "--json", *options.search_options
    seconds, printed = timed_command(*search, *where)
    short = {each["shape"]["tokens"]: each for each in json.loads(printed)["results"]}
    print(f"search: {seconds:.0f} s for {len(short)} batch sizes, {sum(x['measured'] for x in short.values())} trials")
    export_seconds, _ = timed_command(
        "export", "--format", "vllm", "--out", f"{folder}/out", "--allow-interpreter", *where
    )
    print(f"export, with its checks: {export_seconds:.0f} s", flush=True)

    # The longer search keeps the binaries, and has a new database. These counts share its time evenly.
    entries = gather(Sources("vllm-moe", [options.shape], tokens=options.longer_on or list(short)))
    costs = [roofline_cost(vllm_moe, entry.shape) for entry in entries]
    entries = [dataclasses.replace(e, count=round(100 * max(costs) / c)) for e, c in zip(entries, costs, strict=True)]
    budget = TIMES_AS_LONG * seconds * len(entries) / len(short)
    found = api.search("vllm-moe", entries, time=budget, seed=1, device=options.device, db=f"{folder}/long.db")
    longer = {each.shape["tokens"]: each.best.config for each in found}
    print(f"longer search: {budget:.0f} s for {len(found)} batch sizes, {sum(x.measured for x in found)} trials")

    device, gains, losses = backends.choose_device(options.device), [], []
    device.open()
    for tokens, result in sorted(short.items()):
        inputs = vllm_moe.inputs(result["shape"] | result["sample"], torch.device(device.torch_device))
        compared = [result["best"]["config"], result["default"]["config"], *filter(None, [longer.get(tokens)])]
        us, untuned, *best = medians(device, [functools.partial(vllm_moe.launch, x, *inputs) for x in compared])
        gains.append(untuned / us)
        losses += [us / each for each in best]
        loss = f", {losses[-1] - 1:+.1%} time against the longer search" if best else ""
        print(f"tokens={tokens}: {us:.1f} us, {gains[-1]:.3f}x vLLM's own config{loss}")
    print(f"geomean on {result['device']}: {statistics.geometric_mean(gains):.3f}x vLLM's own configs")
    print(f"loss: {statistics.geometric_mean(losses) - 1:+.1%}, at worst {max(losses) - 1:+.1%}")


@triton.jit
def activation_kernel(X, Out, Scales, rows, n, GATED: tl.constexpr, ROWS: tl.constexpr):
    """Apply the SiLU gate if GATED. If there are Scales, quantise each 128 columns of a row to fp8."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    mask = (row < rows) & (column < n)
    if GATED:
        gate = tl.load(X + row * 2 * n + column, mask, 0.0).to(tl.float32)
        x = gate / (1 + tl.exp(-gate)) * tl.load(X + row * 2 * n + n + column, mask, 0.0).to(tl.float32)
    else:
        x = tl.load(X + row * n + column, mask, 0.0).to(tl.float32)
    if Scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10)[:, None] / 448
        tl.store(Scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < rows)
        x /= scale
    tl.store(Out + row * n + column, x.to(Out.dtype.element_ty), mask)


@triton.jit
def sum_kernel(X, Out, n, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Sum [tokens, TOP_K, n] over its middle dimension."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(X + (token * TOP_K + choice) * n + column, column < n, 0.0).to(tl.float32)
    tl.store(Out + token * n + column, total.to(Out.dtype.element_ty), column < n)


def activate(x: Tensor, gated: bool, quantised: bool) -> tuple[Tensor, Tensor | None]:
    rows, n = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty((rows, n), dtype=torch.float8_e4m3fn if quantised else x.dtype)
    scales = x.new_empty((rows, cdiv(n, 128)), dtype=torch.float32) if quantised else None
    activation_kernel[cdiv(rows, 8), cdiv(n, 128)](x, out, scales, rows, n, gated, 8)
    return out, scales


def vllm_layer(config: Any, x: Tensor, weights: Sequence[Tensor], scales: Sequence[Any], routing: Routing) -> Tensor:
    """Run vLLM's layer with its sort already done. Two small kernels take the place of its other compiled ops."""
    quantised = scales[0] is not None
    multiply = product_launcher(config, len(weights[0]), routing, "block" if quantised else "none")
    first = activate(x, gated=False, quantised=True) if quantised else (x, None)
    hidden = multiply(Product(*first, weights[0], scales[0], None), False).flatten(0, 1)
    y = multiply(Product(*activate(hidden, gated=True, quantised=quantised), weights[1], scales[1], None), True)
    out = torch.empty_like(x)
    sum_kernel[len(x), cdiv(x.shape[1], 1024)](y, out, x.shape[1], y.shape[1], 1024)
    return out


def layer(options: argparse.Namespace, folder: str) -> None:
    """Time our tuned `fused_moe` beside vLLM's layer, on the same inputs."""
    searched = {"device": options.device, "db": options.db or f"{folder}/tuner.db", "trials": options.trials}
    ours = api.search("moe", options.shape or suites()["moe"][1], **searched)
    shapes = [{name: each.shape[name] for name in vllm_moe.keys if name in each.shape} for each in ours]
    tuned = api.search("vllm-moe", shapes, **searched) if options.tune_vllm else []

    device, ratios = backends.choose_device(options.device), {}
    device.open()
    hardware = hardware_of(place := torch.device(device.torch_device))
    # vLLM ships the suite's layers for the H200, and only Mixtral's for the H100, which has the same cores.
    names = {hardware.name, *["NVIDIA H200"] * (hardware.arch == "90")}
    for result, shape in zip(ours, shapes, strict=True):
        x, *products, topk_weights, topk_ids, _ = TEMPLATES["moe"].inputs(result.shape | result.sample, place)
        weights, topk_ids = [each.b.mT.contiguous() for each in products], topk_ids.int()
        scales = [None if each.scale is None else each.scale.mT.contiguous() for each in products]
        tiles = {rows: sort_pairs(topk_ids, shape["experts"], rows) for rows in configs.BLOCK_ROWS}
        operands = x, weights, scales, Routing(topk_weights, topk_ids, 1, tiles)
        peers = [("shipped", installed.chosen_config(shape, hardware.backend, name)) for name in sorted(names)]
        peers += [("searched", each.best.config) for each in tuned if each.shape == shape]
        keywords = {"scale_gate_up": scales[0], "scale_down": scales[1], "config": result.best.config}
        calls = [functools.partial(fused_moe, x, *weights, topk_weights, topk_ids, **keywords)]
        calls += [functools.partial(vllm_layer, config, *operands) for _, config in peers]
        expected = calls[0]().float()
        for call in calls[1:]:
            if not (difference := (call() - expected).norm() / expected.norm()) <= MAX_DIFFERENCE[shape["scales"]]:
                sys.exit(f"on {shape}, vLLM's result differs from ours by {difference:.3f}")
        us, *theirs = medians(device, calls)
        line = f"{'x'.join(map(str, shape.values()))}: {us:.1f} us"
        for kind in dict(peers):
            fastest = min(each for each, (name, _) in zip(theirs, peers, strict=True) if name == kind)
            ratios.setdefault(kind, []).append(fastest / us)
            line += f", {fastest / us:.3f}x vLLM with {kind} configs ({fastest:.1f} us)"
        print(line, flush=True)
    for kind, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"geomean on {hardware.name}: {mean:.3f}x vLLM with {kind} configs, at worst {min(values):.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("tuning", help=tuning.__doc__)
    command.set_defaults(run=tuning)
    command.add_argument("--shape", default=QWEN3_30B, help="a layer of vllm-moe, without tokens")
    command.add_argument(
        "--longer-on",
        type=lambda text: list(map(int, text.split(","))),
        help="search only these batch sizes for longer, each for ten times the first search's mean",
    )
    command.add_argument("search_options", nargs="*", help="for the first search, after --")
    command = commands.add_parser("layer", help=layer.__doc__)
    command.set_defaults(run=layer)
    command.add_argument("--shape", action="append", help="a shape of moe, in place of the suite's")
    command.add_argument("--db", help="holds earlier searches, such as those of `tuner bench --suite moe`")
    command.add_argument("--trials", type=int)
    command.add_argument("--tune-vllm", action="store_true", help="also compare with vLLM's kernel after our search")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.run(options, folder)


if __name__ == "__main__":
    main()
