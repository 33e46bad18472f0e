"""The quick run. `make fuzz` checks thousands more."""

import functools
import json

import numpy as np
import pytest

from tests.random_graphs import pick, trial
from tests.random_graphs.generator import generate
from tests.random_graphs.number_types import TYPES

_PICKED = sorted(set(json.loads(pick.SEEDS.read_text()).values()))
TRIALS = [trial.trial_of(seed) for seed in range(30)]
if pick.TARGET in trial.targets():
    TRIALS += [trial.Trial(seed, pick.TARGET, pick.THREADS) for seed in _PICKED]


def test_random_graphs_are_right_and_reach_every_tuned_kernel():
    outcomes = list(map(trial.run, TRIALS))
    failures = [str(outcome) for outcome in outcomes if outcome.status == "FAIL"]
    assert not failures, "\n".join(failures)
    assert sum(outcome.status == "skip" for outcome in outcomes) < len(outcomes) / 10
    reached = frozenset().union(*(outcome.rules for outcome in outcomes))
    print("Reached:", *sorted(reached))
    if pick.TARGET not in trial.targets():
        pytest.skip("the picked seeds need AVX2")
    assert trial.KERNELS - reached == set(), pick.__doc__


def test_the_quick_run_has_every_number_type():
    assert {generate(seed).numbers for seed in _PICKED} == set(TYPES), pick.__doc__


def test_a_leak_is_found():
    """A stand-in for a model, whose first output takes a little of every input value."""
    samples = (generate(seed) for seed in range(100))
    sample = next(s for s in samples if s.graph.is_float and not s.outputs[0].reach.all())

    def model(leak, first, *rest):
        value = np.float32(1 + leak * np.abs(np.nan_to_num(first)).max().astype("float64"))
        return {n: np.full(output.shape, value) for n, output in enumerate(sample.outputs)}

    assert trial.leaks(functools.partial(model, 0), sample) == []
    [problem] = trial.leaks(functools.partial(model, 1e-12), sample)
    assert "unconnected" in problem
