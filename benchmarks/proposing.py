"""The time to propose one config, with 500 trials stored and 50,000 legal configs. It needs no GPU.

OPENBLAS_NUM_THREADS=1 python benchmarks/proposing.py
"""

import random
import statistics
import time

from tuner.backends import typical_card
from tuner.search import space
from tuner.search.samplers import SAMPLERS, make_proposer
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES

STORED, PROPOSALS = 500, 100
WIDER = {"PERSISTENT": ["0", "1", "2"], "GROUP_M": ["4", "8", "16", "32"]}


def main() -> None:
    gemm = TEMPLATES["gemm"]
    shape = shapes.parse(gemm, "16x4096x4096,act=gelu_tanh")
    configs = space.build(gemm, shape, typical_card("cuda:90"), WIDER)
    legal = configs.legal
    for sampler in SAMPLERS:
        rng, proposer, times = random.Random(0), make_proposer(configs.candidates, 0, sampler), []
        for config in rng.sample(legal, STORED):
            proposer.tell(config, configs.cost(config, shape) * rng.lognormvariate(0, 0.1))
        for _ in range(PROPOSALS):
            start = time.perf_counter()
            config = proposer.ask(proposer.untried)
            proposer.tell(config, configs.cost(config, shape) * rng.lognormvariate(0, 0.1))
            times.append(1e3 * (time.perf_counter() - start))
        print(f"{sampler}: median {statistics.median(times):.1f} ms, worst {max(times):.1f}, of {len(legal):,} configs")


if __name__ == "__main__":
    main()
