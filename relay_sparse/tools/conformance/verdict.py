"""The one rule for whether a built model gives LiteRT's answers. docs/conformance.md states it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...frontends.model import Tensor
from ...frontends.reader import read_model
from . import editing
from .compare import DEFAULT_TOLERANCE, Comparison, compare, distances, largest
from .editing import Entry
from .litert import Arrays, LiteRTRefusesError
from .report import ModelResult
from .rounding import find_rounding, is_quantized, is_real
from .samples import centred
from .stepwise import Build, Finding, Pieces, Values

# However much noise a model shows, an output is allowed no more than this. For a model that
# rounds it is a share of the largest value, and for a float model a multiple of the tolerance.
_ROUNDING_CEILING, _LEAST_CEILING_IN_STEPS = 0.1, 8
_FLOAT_CEILING = 10
# Flipped steps have heavy tails, so this share of a large output may pass the ceiling.
_OUTLIER_SHARE = 0.001
# The noise is measured in a few runs, and ours is one more draw of it.
_NOISE_MARGIN = 2
# What summing in another order does to a float32 tensor, as a share of its largest value.
_FLOAT_NOISE = 2e-6

_MAGNIFIES = "the model magnifies rounding too much for its outputs to be trusted"
_FLIPS = "rounding flips: LiteRT moves as far when its floats change in their last bits"
_FLOAT_SPREAD = "float rounding: LiteRT's own kernels differ by as much"

Calls = Sequence[Arrays]


def ceiling(expected: np.ndarray, tensor: Tensor, rounds: bool, tolerance: float) -> float:
    """The most that noise can excuse in a real output, of a model that `rounds` or a float one."""
    scale = largest(centred(expected, tensor))
    if not rounds:
        return _FLOAT_CEILING * tolerance * scale
    return max(_ROUNDING_CEILING * scale, _LEAST_CEILING_IN_STEPS * is_quantized(tensor))


def is_near(entry: Entry, actual: Arrays, expected: Arrays) -> bool:
    """Whether another runtime, whose operators cannot be judged, stays under the ceiling."""
    subgraph = entry.signature.subgraph
    rounds = bool(find_rounding(read_model(entry.content), subgraph).operators)

    def is_under(index: int, theirs: np.ndarray, wanted: np.ndarray) -> bool:
        tensor = subgraph.tensors[index]
        if theirs.shape == wanted.shape and not is_real(tensor):
            return bool(np.sum(theirs != wanted) <= _ROUNDING_CEILING * rounds * wanted.size)
        limit = ceiling(wanted, tensor, rounds, DEFAULT_TOLERANCE)
        return compare(tensor.name, theirs, wanted, DEFAULT_TOLERANCE, limit).matches

    return all(map(is_under, subgraph.outputs, actual, expected))


class Judge:
    """Holds LiteRT's answers to successive `calls`, which start from the model's initial state."""

    def __init__(
        self, entry: Entry, calls: Calls, build: Build, tolerance: float = DEFAULT_TOLERANCE
    ) -> None:
        self.entry, self.calls, self.tolerance = entry, calls, tolerance
        self._build, self._subgraph = build, entry.signature.subgraph
        self.tensors = [self._subgraph.tensors[index] for index in self._subgraph.outputs]
        self.rounding = find_rounding(read_model(entry.content), self._subgraph)
        self.expected = entry.answers(calls)
        self.failed_call = 0  # The first call whose outputs `verdict` refused.
        self._pieces: dict[int, Pieces] = {}

    def verdict(self, actual: Calls, names: Sequence[str], every_operator: bool) -> ModelResult:
        """Without `every_operator`, the second build is made only if the outputs call for it."""
        results = self._compare(actual, names, [])
        notes: tuple[str, ...] = ()
        if not _all_match(results) and self._noisy:
            results = self._compare(actual, names, self._noisy)
            notes = (_FLIPS if self.rounding.operators else _FLOAT_SPREAD,)
        fault = None
        if self.rounding.operators and (every_operator or not _all_match(results)):
            failed = [n for n, outputs in enumerate(results) if not _all_match([outputs])]
            findings = list(self.findings([0, *failed]))
            fault = next((finding.where for finding in findings if finding.is_fault), None)
            if (
                failed
                and not fault
                and is_magnified(spread := self._compare(actual, names, self._builtin))
            ):
                results = spread  # Past the ceiling, so the slow run of the chain cannot help.
            elif failed and not fault:
                chained = [
                    [self.chained(n)[t.index] for t in self.tensors] if n in failed else expected
                    for n, expected in enumerate(self.expected)
                ]
                # With no float to round, fusing operators may change nothing.
                if self.rounding.floats or self._are_equal(actual, chained):
                    results = self._compare(actual, names, [*self._noisy, chained])
                notes = (_explain(findings),)
        refused = [n for n, row in enumerate(results) if not _all_match([row])]
        self.failed_call = min(refused, key=lambda n: not is_magnified([results[n]]), default=0)
        outputs = tuple(results[self.failed_call])
        if _all_match(results) and not fault:
            return ModelResult("", "passed", outputs, notes=notes)
        return ModelResult("", "mismatch", outputs, fault)

    def allowances(self) -> list[list[float]]:
        """How far each output of each call may be off, going by LiteRT's noise alone."""
        results = self._compare(self.expected, [t.name for t in self.tensors], self._noisy)
        return [[comparison.allowed for comparison in row] for row in results]

    def findings(self, calls: Sequence[int]) -> Iterator[Finding]:
        """From the pieces that run `calls`."""
        for pieces in dict.fromkeys(self._pieces_of(call)[0] for call in calls):
            yield from pieces.findings(self.tolerance)

    def chained(self, call: int) -> Values:
        """The cuts and the outputs, from our operators run one by one."""
        pieces, position = self._pieces_of(call)
        return pieces.chained[position]

    def values(self, tensors: Sequence[int]) -> list[Values]:
        """LiteRT's values of `tensors` in each call."""
        answers = editing.exposed(self.entry, tensors).answers(self.calls)
        return [dict(zip(tensors, arrays, strict=True)) for arrays in answers]

    def _are_equal(self, actual: Calls, expected: Calls) -> bool:
        return all(
            compare("", *pair, self.tolerance).matches
            for calls in zip(actual, expected, strict=True)
            for pair in zip(*calls, strict=True)
        )

    def _compare(
        self, actual: Calls, names: Sequence[str], noisy: Sequence[Calls]
    ) -> list[list[Comparison]]:
        """By call, then by output. `noisy` are runs that differ from LiteRT's by rounding alone."""
        columns = []
        for position, (name, tensor) in enumerate(zip(names, self.tensors, strict=True)):

            def pick(calls: Calls, position: int = position) -> list[np.ndarray]:
                return [arrays[position] for arrays in calls]

            judge = self._compare_real if is_real(tensor) else self._compare_indices
            runs = [pick(run) for run in noisy]
            columns.append(list(judge(name, tensor, pick(actual), pick(self.expected), runs)))
        return [list(row) for row in zip(*columns, strict=True)]

    def _compare_real(
        self, name: str, tensor: Tensor, actual: Arrays, expected: Arrays, noisy: Calls
    ) -> Iterator[Comparison]:
        noise = _NOISE_MARGIN * _worst(largest, noisy, expected)
        for ours, theirs in zip(actual, expected, strict=True):
            limit = ceiling(theirs, tensor, bool(self.rounding.operators), self.tolerance)
            result = compare(name, ours, theirs, self.tolerance, min(noise, limit))
            if not result.matches and (result.error or np.inf) <= noise:
                outliers = np.mean(distances(ours, theirs) > limit)
                if self.rounding.floats and outliers <= _OUTLIER_SHARE:
                    result = compare(name, ours, theirs, self.tolerance, noise)
                else:
                    result = replace(result, detail=f"{result.detail}; {_MAGNIFIES}")
            yield result

    def _compare_indices(
        self, name: str, tensor: Tensor, actual: Arrays, expected: Arrays, noisy: Calls
    ) -> Iterator[Comparison]:
        """A near tie may fall the other way: where it does in a noisy run, or about as often."""
        noise = _NOISE_MARGIN * _worst(lambda gaps: np.mean(gaps != 0), noisy, expected)
        share = min(noise, _ROUNDING_CEILING) * bool(self.rounding.floats)
        for ours, theirs, *others in zip(actual, expected, *noisy, strict=True):
            result = compare(name, ours, theirs, self.tolerance)
            if not result.matches and result.error is not None:
                known = [other for other in (theirs, *others) if other.shape == ours.shape]
                if np.mean(np.all([ours != other for other in known], axis=0)) <= share:
                    result = compare(name, ours, theirs, self.tolerance, result.error)
            yield result

    @cached_property
    def _noisy(self) -> list[Calls]:
        """Runs of LiteRT that differ from the oracle by float rounding alone."""
        if self.rounding.operators:
            return self._disturbed() if self.rounding.floats else []
        return self._builtin

    @cached_property
    def _builtin(self) -> list[Calls]:
        try:
            return [self.entry.answers(self.calls, ["builtin"])]
        except LiteRTRefusesError:
            return []

    @cached_property
    def _values(self) -> list[Values]:
        return self.values(list(dict.fromkeys([*self.rounding.cuts, *self._subgraph.outputs])))

    def _disturbed(self) -> list[Calls]:
        """LiteRT, with each float moved a little before it is rounded: one way, then the other."""
        floats = self.rounding.floats
        generator = np.random.default_rng(0)
        entry = editing.disturbed(self.entry, floats)

        def offsets(x: np.ndarray) -> np.ndarray:
            # Zeros stay zeros: an operator may treat a row of them specially.
            signs = (2 * generator.integers(0, 2, x.shape, np.int8) - 1) * (x != 0)
            return np.asarray(signs * np.float32(_FLOAT_NOISE * largest(x)), np.float32)

        moves = [[offsets(values[index]) for index in floats] for values in self._values]
        return [
            entry.answers(
                [
                    [*arrays, *(np.asarray(sign * x) for x in move)]
                    for arrays, move in zip(self.calls, moves, strict=True)
                ]
            )
            for sign in (1, -1)
        ]

    def _pieces_of(self, call: int) -> tuple[Pieces, int]:
        """Calls whose tensors have the same shapes share pieces. Also gives the place of `call`."""
        shapes = [
            [x.shape for x in (*arrays, *values.values())]
            for arrays, values in zip(self.calls, self._values, strict=True)
        ]
        alike = [number for number, found in enumerate(shapes) if found == shapes[call]]
        if alike[0] not in self._pieces:
            calls, values = [self.calls[n] for n in alike], [self._values[n] for n in alike]
            self._pieces[alike[0]] = Pieces(self.entry, self.rounding, calls, values, self._build)
        return self._pieces[alike[0]], alike.index(call)


def is_magnified(results: Sequence[Sequence[Comparison]]) -> bool:
    """Whether an output is past the ceiling, though no further off than noise takes it."""
    return any(comparison.detail.endswith(_MAGNIFIES) for row in results for comparison in row)


def _all_match(results: Sequence[Sequence[Comparison]]) -> bool:
    return all(comparison.matches for row in results for comparison in row)


def _worst(measure: Callable[[np.ndarray], float], runs: Calls, expected: Arrays) -> float:
    pairs = [pair for run in runs for pair in zip(run, expected, strict=True)]
    gaps = [distances(x, y) for x, y in pairs if x.shape == y.shape and x.size]
    return float(max(map(measure, gaps), default=0))


def _explain(findings: Sequence[Finding]) -> str:
    opcodes = ", ".join(dict.fromkeys(finding.where.opcode for finding in findings))
    cause = f"{opcodes} may round unlike XNNPACK" if opcodes else "floats differ in the last bits"
    return f"rounding flips: every operator is right on LiteRT's inputs to it, but {cause}"
