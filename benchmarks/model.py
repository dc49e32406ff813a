"""On a GPU: what lookup in Llama-3-8B's table loses on untuned token counts.

python benchmarks/model.py [DATABASE]

The model is tuned first, unless the database already holds its results.
"""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import tuner_kernels
from tuner import backends
from tuner.benchmark import timing
from tuner.workloads.hf_model import load_config
from tuner.workloads.meta_model.passes import trace
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime import tracing

MODEL = str(Path(__file__).parent.parent / "examples" / "llama-3-8b.json")
UNTUNED = 2, 3, 5, 8, 12, 24, 40, 80, 100, 150, 200, 320, 450, 640, 900, 1200, 1700, 2300, 3000, 6000


def tuner(*args: str) -> Any:
    done = subprocess.run([sys.executable, "-m", "tuner", *args], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if "--json" in args else None


def main(folder: Path, db: str) -> None:
    tuned = tuner("search", "--model", MODEL, "--db", db, "--json")["results"]
    print(f"{len(tuned)} shapes are tuned on {tuned[0]['device']}", flush=True)
    tuner("export", "--db", db, "--out", f"{folder}/table.json")

    # Each token count takes one of the model's shapes, in turn.
    passes = [trace(load_config(MODEL), tokens=[tokens])[0] for tokens in UNTUNED]
    chosen = [entries[n % len(entries)] for n, entries in enumerate(passes)]
    (folder / "untuned.json").write_text(json.dumps([{"kernel": name, "shape": shape} for name, shape, _ in chosen]))
    found = tuner("search", "--shapes", f"{folder}/untuned.json", "--db", f"{folder}/untuned.db", "--json")["results"]

    # Only the database's rows may serve.
    tables.SHIPPED = folder / "none"
    tuner_kernels.use_table(folder / "table.json")
    device, losses = backends.choose_device("auto"), []
    hardware = device.open().hardware
    for result in found:
        template = TEMPLATES[result["kernel"]]
        inputs = template.inputs(result["shape"] | result["sample"], torch.device(device.torch_device))
        configs = tracing.config_for(template, result["shape"], hardware), result["best"]["config"]
        calls = [functools.partial(template.launch, config, *inputs) for config in configs]
        times = timing.time_interleaved(functools.partial(device.time, reset=lambda: None), calls, timing.PEERS)
        losses.append(statistics.median(times[0]) / statistics.median(times[1]))
        print(f"{losses[-1] - 1:+.1%} on {template.name} {[result['shape'][name] for name in template.sizes]}")
    print(f"lookup loses {statistics.geometric_mean(losses) - 1:.1%} (geomean), serving {tuner_kernels.stats()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1] if sys.argv[1:] else f"{scratch}/model.db")
