"""Builds the graph of one seed, and holds it to LiteRT's answers and to its own connections."""

import contextlib
import functools
import shlex
import traceback
from dataclasses import dataclass, replace

import numpy as np

import relay_sparse as relay
from relay_sparse.backends.cpu.rules import RULES
from relay_sparse.driver.compile import BuildOptions, require_runnable
from relay_sparse.frontends.reader import read_model
from relay_sparse.tools.conformance import checking, samples
from relay_sparse.tools.conformance.compare import DEFAULT_TOLERANCE, distances, largest
from relay_sparse.tools.conformance.editing import Entry
from relay_sparse.tools.conformance.litert import LiteRTRefusesError
from relay_sparse.tools.conformance.rounding import PRODUCTS
from relay_sparse.tools.conformance.verdict import Judge, is_magnified
from tests.random_graphs.generator import MOST_STEPS, generate
from tests.random_graphs.graph import BY_ANY_WEIGHT, BY_NONZERO_WEIGHTS

_INSTRUCTION_SETS = (
    "llvm -mcpu=x86-64",
    "llvm -mcpu=x86-64-v3",
    "llvm -mcpu=x86-64-v3 -mattr=+avxvnni",
    "llvm -mcpu=x86-64-v4",
)
_LARGE = 1e9
# Every row of the CPU's table, the rewrite of sparse_to_dense, and the fusion of depthwise layers.
KERNELS = frozenset({rule.name for rule in RULES} | {"entries", "bands"})


@dataclass(frozen=True)
class Trial:
    seed: int
    target: str
    threads: int
    steps: int = MOST_STEPS

    @property
    def command(self):
        return (
            f"python -m tests.random_graphs {self.seed} --target {shlex.quote(self.target)} "
            f"--threads {self.threads} --steps {self.steps}"
        )


@dataclass(frozen=True)
class Outcome:
    """The status is "pass", "FAIL", or "skip" for a graph on which LiteRT gives no answer."""

    trial: Trial
    status: str
    detail: str = ""
    rules: frozenset[str] = frozenset()

    def __str__(self):
        graph = generate(self.trial.seed, self.trial.steps)
        return f"{self.status}: {self.trial.command}\n  {self.detail}\n  {graph}"


@functools.cache
def targets():
    """This CPU, and each older instruction set that it runs."""
    found = ["llvm"]
    for target in _INSTRUCTION_SETS:
        with contextlib.suppress(ValueError):
            require_runnable(target)
            found.append(target)
    return found


def trial_of(seed):
    rng = np.random.default_rng([seed, 1])
    return Trial(seed, targets()[int(rng.random() * len(targets()))], int(rng.integers(1, 3)))


def run(trial):
    """A failure is cut down to the fewest steps that still fail."""
    outcome = _attempt(trial)
    if outcome.status == "FAIL":
        for steps in range(1, generate(trial.seed, trial.steps).steps):
            if (shorter := _attempt(replace(trial, steps=steps))).status == "FAIL":
                return replace(shorter, rules=outcome.rules)
    return outcome


def build(sample, trial):
    return relay.compile(sample.content, cache=False, **vars(_options(sample, trial)))


def kernels_of(model):
    layers = [layer for kernel in model.library.kernels for layer in kernel.layers]
    return frozenset(name for layer in layers for name in (layer.rule, layer.fusion) if name)


def _options(sample, trial):
    specs = samples.input_specs(read_model(sample.content).signature(None))
    shapes = {position: spec.shape for position, spec in enumerate(specs)}
    return BuildOptions(trial.target, shapes, threads=trial.threads)


def _attempt(trial):
    sample, rules = generate(trial.seed, trial.steps), frozenset()
    entry = Entry(sample.content, read_model(sample.content).signature(None))
    options = _options(sample, trial)
    try:
        judge = Judge(entry, _calls(sample, entry), checking.builder(options))
    except LiteRTRefusesError as error:
        return Outcome(trial, "skip", str(error))
    try:
        model = build(sample, trial)
        rules = kernels_of(model)
        problems = [*_wrong_answers(model, judge), *leaks(model, sample)]
    except Exception:
        problems = [traceback.format_exc(-3)]
    if problems:
        return Outcome(trial, "FAIL", "\n  ".join(problems), rules)
    if samples.prove_nothing(judge.expected, judge.tensors):
        return Outcome(trial, "skip", "the outputs are blank")
    return Outcome(trial, "pass", rules=rules)


def _calls(sample, entry):
    for growth in ((1, 3, 2), (1, 0, 0)):
        # A larger image may not suit a graph whose branches only happen to have the same size.
        with contextlib.suppress(LiteRTRefusesError):
            entry.answers([grown := sample.inputs(1, growth)])
            return [sample.inputs(0), grown]
    return [sample.inputs(0), sample.inputs(1)]


def _wrong_answers(model, judge):
    result = checking.judge_model(model, judge)
    if result.status != "passed":
        # A graph may magnify a rightly rounded step past the ceiling. That is no fault of ours.
        if result.divergence or not is_magnified([result.outputs]):
            return result.problems()
    elif not (result.notes and judge.rounding.operators):
        return []
    # `check` lets a few steps flip, as they do between CPUs. On this one, products are exact.
    findings = judge.findings(range(len(judge.calls)))
    return [str(f.where) for f in findings if f.is_fault or f.where.opcode in PRODUCTS][:1]


def leaks(model, sample):
    """What an extreme pixel does to outputs that it is not connected to, and to the next run."""
    first, *rest = sample.inputs(0)
    before = list(model(first, *rest).values())
    if first.dtype.kind == "f":
        # Squared twice, even the large value overflows.
        narrow = BY_NONZERO_WEIGHTS if sample.graph.squarings < 2 else BY_ANY_WEIGHT
        wild = (-np.finfo("float32").max, np.inf, np.nan)
        extremes = [(_LARGE, narrow), *((value, BY_ANY_WEIGHT) for value in wild)]
    else:
        extremes = [(np.iinfo(first.dtype).max, BY_NONZERO_WEIGHTS)]
    for extreme, connection in extremes:
        spoiled = first.copy()
        spoiled[sample.marked] = extreme
        during, after = (model(x, *rest).values() for x in (spoiled, first))
        for value, old, new, later in zip(sample.outputs, before, during, after, strict=True):
            allowed = DEFAULT_TOLERANCE * largest(old) * (old.dtype.kind == "f")
            moved = (distances(new, old) > allowed) & ~value.reach[connection]
            cause = f"{extreme} at {list(sample.marked)}"
            if moved.any():
                place = tuple(np.argwhere(moved)[0].tolist())
                return [
                    f"{cause} changes {moved.sum()} unconnected values of t{value.tensor.index}: "
                    f"{old[place]} at {list(place)} becomes {new[place]}"
                ]
            if distances(later, old).any():
                return [f"{cause} changes t{value.tensor.index} in the next run"]
    return []
