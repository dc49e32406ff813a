"""Takes each built-in template through all that precedes a launch, on extreme shapes, under caps on memory and time.

test_limits.py runs this as a program. Anything but an answer or BadInput ends it with a traceback.
"""

import random
import resource
import signal
from collections import Counter
from pathlib import Path

from tests.kernels.test_templates import CARDS
from tuner.benchmark.compile_worker import meta_inputs
from tuner.errors import BadInput
from tuner.search import plan, space
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES

EXTRA_BYTES, CPU_SECONDS = 2**29, 10
INTEGERS = (0, 1, 16, 1024, 100_000, 2**20, 10**9, 2**31, 2**52, 10**30, -1)
FLOATS = (0, 1e-300, 0.5, 1, 1000, 1e300, "inf", "nan")
OTHER_STARTS = {
    "attn-varlen": [
        {"tokens": 4096, "seqs": 4, "cv": 1, "h": 2, "d": 32, "page": 1},
        {"tokens": 4096, "seqs": 4, "h": 2, "d": 32, "mask": "tags-upper"},
    ],
    "attn-decode": [{"h": 2, "sk": 64, "d": 32, "page": 1, "window": 8}],
    "attn-sparse": [
        {"h": 32, "s": 524288, "d": 128},
        {"h": 8, "sq": 1, "sk": 4096, "d": 32, "density": 0.9, "rotary": 1},
        {"h": 2, "s": 64, "d": 32, "block": 2**20, "rotary": 1},
    ],
}


def cases(template, rng):
    keys = shapes.accepted(template)
    values = {name: key.choices or {int: INTEGERS, float: FLOATS}.get(key.type) for name, key in keys.items()}
    values = {name: each or ("0", "9" * 5000, "1/" * 200_000 + "1", f"{2**40}/1") for name, each in values.items()}
    for start in (template.example, *OTHER_STARTS.get(template.name, ())):
        yield from (start | {name: value} for name in values for value in values[name])
        yield from (start | {name: rng.choice(values[name]) for name in rng.sample(list(values), 3)} for _ in range(60))


def prepare(template, given, card):
    shape = shapes.complete(template, given)
    assert 0 < plan.roofline_cost(template, shape) < float("inf")
    configs = space.build(template, shape, card, {})
    assert configs.cost(configs.default, shape) > 0
    plan.check_fits(template, shape, card.name, 80 * 2**30)
    # `check_fits` passes over inputs that fail on meta tensors, as running out of memory would make them.
    meta_inputs(template.inputs, shape)


def too_slow(*_):
    raise KeyboardInterrupt(f"over {CPU_SECONDS} s")


def main():
    rng, counts = random.Random(0), Counter()
    for template in TEMPLATES.values():
        prepare(template, template.example, CARDS[0])
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + EXTRA_BYTES,) * 2)
    signal.signal(signal.SIGPROF, too_slow)
    for template in TEMPLATES.values():
        for given in cases(template, rng):
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                prepare(template, given, rng.choice(CARDS))
                counts["answered"] += 1
            except BaseException as error:
                # "failed" marks an exception in a template's function, and not a refusal.
                if not isinstance(error, BadInput) or " failed (" in str(error):
                    error.add_note(f"{template.name} {str(given)[:300]}")
                    raise
                counts["refused"] += 1
    print(counts["answered"], counts["refused"])


if __name__ == "__main__":
    main()
