"""Imports damaged models: `python -m tests.conformance.fuzz [--count N] [--first N] [--run]`.

Each must import, or raise InvalidModelError or UnsupportedOperatorError, within the caps on memory
and CPU time. `--first N --count 1` repeats one failure.
"""

import argparse
import contextlib
import faulthandler
import math
import multiprocessing
import resource
import signal
import sys
import traceback

import relay_sparse as relay
from relay_sparse.runtime.array_files import random_inputs
from tests.conformance.mutations import mutant, originals

MEMORY_BYTES = 4 * 2**30
CPU_SECONDS = 20
RUN_ELEMENTS = 2**20
OUTCOMES = ("accepted", "invalid", "unsupported", "FAILED")


def build_and_run(content):
    model = relay.compile(content, cache=False, threads=1)
    shapes = [spec.shape for spec in (*model.inputs, *model.outputs)]
    if all(math.prod(n or 1 for n in shape) <= RUN_ELEMENTS for shape in shapes):
        with contextlib.suppress(IndexError):
            model(*random_inputs(model.inputs, 0))


def outcome(number, run):
    content = mutant(number)
    try:
        (build_and_run if run else relay.frontend.from_tflite)(content)
    except relay.InvalidModelError:
        return "invalid"
    except relay.UnsupportedOperatorError:
        return "unsupported"
    except Exception:
        print(f"file {number}: {traceback.format_exc(-3)}", flush=True)
        return "FAILED"
    return "accepted"


def work(numbers, counts, run):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    for number in numbers:
        # With no handler the signal ends the process, also while it is in native code.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        counts[OUTCOMES.index(outcome(number, run))] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--run", action="store_true", help="also build and run what imports")
    options = parser.parse_args()
    numbers = range(options.first, options.first + options.count)
    originals()  # Made once, for every worker to inherit.
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("i", len(OUTCOMES))
    while remaining := numbers[sum(counts) :]:
        worker = context.Process(target=work, args=(remaining, counts, options.run))
        worker.start()
        worker.join()
        if worker.exitcode:
            print(f"file {numbers[sum(counts)]}: exit code {worker.exitcode}", flush=True)
            counts[-1] += 1
    print(", ".join(f"{count} {name}" for name, count in zip(OUTCOMES, counts, strict=True)))
    return int(counts[-1] > 0)


if __name__ == "__main__":
    sys.exit(main())
