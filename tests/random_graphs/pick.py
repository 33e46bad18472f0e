"""Picks the quick run's seeds again, after a change to the rules or to the generator.

`python -m tests.random_graphs.pick` builds graphs until each kernel and number type has a seed.
"""

import json
import sys
from pathlib import Path

from tests.random_graphs import trial
from tests.random_graphs.generator import generate
from tests.random_graphs.number_types import TYPES

SEEDS = Path(__file__).with_name("quick_seeds.json")
# Fixed, since the instruction set changes which kernels are chosen.
TARGET, THREADS = "llvm -mcpu=x86-64-v3", 2
_MOST_SEEDS = 1000


def main():
    wanted, seeds = trial.KERNELS | TYPES.keys(), {}
    for seed in range(_MOST_SEEDS):
        sample = generate(seed)
        model = trial.build(sample, trial.Trial(seed, TARGET, THREADS))
        seeds = dict.fromkeys({sample.numbers, *trial.kernels_of(model)}, seed) | seeds
        if wanted <= seeds.keys():
            SEEDS.write_text(json.dumps(seeds, indent=2, sort_keys=True) + "\n")
            return None
    return f"no graph has {', '.join(wanted - seeds.keys())}: add a step to generator.py"


if __name__ == "__main__":
    sys.exit(main())
