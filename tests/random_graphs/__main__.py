"""Checks random graphs: `python -m tests.random_graphs [SEEDS]`, as in `7` or `1000:4000`.

Each failure is printed with the command that repeats it. A run of 500 seeds or more also fails if
it misses a tuned kernel.
"""

import argparse
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.random_graphs import trial
from tests.random_graphs.generator import MOST_STEPS, generate
from tests.workers import surviving

_SECONDS_PER_GRAPH = 300
_ENOUGH_FOR_EVERY_RULE = 500


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("seeds", nargs="?", type=seed_range, default="1000:4000")
    parser.add_argument("--target", help="instead of the instruction set that the seed picks")
    parser.add_argument("--threads", type=int, help="instead of the number that the seed picks")
    parser.add_argument("--steps", type=int, default=MOST_STEPS, help="keep only the first steps")
    parser.add_argument("--jobs", type=int, default=1, help="graphs to check at once")
    parser.add_argument("--save", type=Path, help="a folder for the .tflite file of each failure")
    options = parser.parse_args()
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    chosen = {name: getattr(options, name) for name in ("target", "threads", "steps")}
    chosen = {name: value for name, value in chosen.items() if value}
    trials = [replace(trial.trial_of(seed), **chosen) for seed in options.seeds]
    statuses, seeds = Counter(), {name: [] for name in sorted(trial.KERNELS)}
    for one, outcome in surviving(trial.run, trials, _SECONDS_PER_GRAPH, options.jobs):
        outcome = outcome or trial.Outcome(one, "FAIL", "the process crashed or hung")
        statuses[outcome.status] += 1
        for name in outcome.rules:
            seeds.setdefault(name, []).append(one.seed)
        if outcome.status == "FAIL" or len(trials) == 1:
            print(outcome, flush=True)
        elif outcome.status == "skip":
            print(f"skip: seed {one.seed}: {outcome.detail}", flush=True)
        if options.save and outcome.status == "FAIL":
            options.save.mkdir(parents=True, exist_ok=True)
            content = generate(one.seed, outcome.trial.steps).content
            (options.save / f"seed_{one.seed}.tflite").write_bytes(content)
    for name, found in seeds.items():
        if found or len(trials) > 1:
            print(f"{name}: reached by {len(found)} graphs, such as {found[:4]}")
    print(", ".join(f"{statuses[status]} {status}" for status in ("pass", "skip", "FAIL")))
    missed = [name for name, found in seeds.items() if not found]
    if is_incomplete := missed and len(trials) >= _ENOUGH_FOR_EVERY_RULE:
        print(f"FAIL: no graph reached {', '.join(missed)}")
    return int(statuses["FAIL"] > 0 or bool(is_incomplete))


if __name__ == "__main__":
    sys.exit(main())
