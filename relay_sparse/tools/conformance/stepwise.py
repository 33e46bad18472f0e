"""Judges each operator that rounds on LiteRT's own inputs to it.

The model is cut at every operand and result of such an operator. Each piece then reads LiteRT's
values, so it is neither blamed for a step that flipped upstream nor hidden behind one.

    x -> CONV -> a      a' -> GELU -> b      b' -> CONV -> y        a' and b' are new inputs
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import call as _call
from typing import Any

import numpy as np

from ...frontends.reader import read_model
from ...runtime.model import CompiledModel
from .. import isolation
from . import editing
from .compare import Comparison, compare, distances
from .editing import Entry
from .litert import Arrays, LiteRTRefusesError
from .report import Divergence
from .rounding import PRODUCTS, RoundingSites, is_quantized, rounds_repeatedly

# LiteRT's kernels for different CPUs round a few values of a quantised result to the other side.
_FLIPPED_SHARE = 0.02
# For a recurrent or composite operator that rounds inside, as a share of its largest result.
_REPEATED_TOLERANCE = 0.01

# Builds an entry point for inputs of the given shapes.
Build = Callable[[Entry, Sequence[tuple[int, ...]]], CompiledModel]
Values = dict[int, np.ndarray]  # By tensor index.


@dataclass(frozen=True)
class Finding:
    """A piece whose result is not that of LiteRT's default kernels."""

    where: Divergence
    is_fault: bool


class Pieces:
    """The cut model, for successive `calls` whose tensors have the same shapes."""

    def __init__(
        self,
        entry: Entry,
        rounding: RoundingSites,
        calls: Sequence[Arrays],
        expected: Sequence[Values],
        build: Build,
    ) -> None:
        self._subgraph, self._rounding = entry.signature.subgraph, rounding
        self._calls, self._expected = calls, expected
        self._tensors = list(expected[0])
        self._others: dict[str, list[Values]] = {}
        self._entry = editing.cut(entry, rounding.cuts, self._tensors)
        self._model = build(self._entry, [x.shape for x in self._inputs(expected)[0]])

    def findings(self, tolerance: float) -> Iterator[Finding]:
        """In the order of the operators."""
        actual = self._run(self._expected)
        for operator in self._subgraph.operators:
            repeats = operator in self._rounding.operators and rounds_repeatedly(
                operator, self._subgraph
            )
            allowed = max(tolerance, _REPEATED_TOLERANCE * repeats)
            for index in (index for index in operator.outputs if index in self._tensors):
                found, is_fault = self._judge(index, actual, self._expected, allowed)
                if found is None:
                    continue
                for kernels in () if operator.opcode in PRODUCTS else ("builtin", "reference"):
                    if is_fault and (answers := self._answers(kernels)):
                        is_fault = self._judge(index, actual, answers, allowed)[1]
                yield Finding(Divergence.at(self._subgraph, index, found.detail), is_fault)

    @cached_property
    def chained(self) -> list[Values]:
        """What the pieces give when each reads the results of those before it."""
        values = list(self._expected)
        # Each round settles at least one more cut.
        for _ in range(len(self._rounding.cuts) * len(self._calls) + 1):
            before, values = values, self._run(values)
            pairs = [
                (old[index], new[index])
                for old, new in zip(before, values, strict=True)
                for index in self._rounding.cuts
            ]
            resized = any(old.shape != new.shape for old, new in pairs)
            if resized or all(old.tobytes() == new.tobytes() for old, new in pairs):
                break
        return values

    def _judge(
        self, index: int, actual: Sequence[Values], expected: Sequence[Values], tolerance: float
    ) -> tuple[Comparison | None, bool]:
        """The worst call that differs, if any, and whether it differs by more than a few flips."""
        tensor = self._subgraph.tensors[index]
        pairs = [
            (ours[index], theirs[index]) for ours, theirs in zip(actual, expected, strict=True)
        ]
        comparisons = [compare(tensor.name, *pair, tolerance) for pair in pairs]
        wrong = [comparison for comparison in comparisons if not comparison.matches]
        if not wrong:
            return None, False
        worst = max(wrong, key=lambda comparison: comparison.error or np.inf)
        if not is_quantized(tensor) or worst.error != 1:
            return worst, True
        steps = np.concatenate([distances(*pair).ravel() for pair in pairs])
        return worst, bool(steps.sum() > max(1, _FLIPPED_SHARE * steps.size))

    def _answers(self, kernels: str) -> list[Values]:
        """From another of LiteRT's kernel sets; empty if that cannot run the model."""
        if kernels not in self._others:
            arguments = self._entry.content, self._entry.signature.key, self._inputs(self._expected)
            # The reference kernels abort the process on some valid models.
            call: Any = isolation.call if kernels == "reference" else _call
            try:
                answers = call(_answers, *arguments, kernels)
            except (LiteRTRefusesError, isolation.CrashError):
                answers = []
            self._others[kernels] = [dict(zip(self._tensors, x, strict=True)) for x in answers]
        return self._others[kernels]

    def _inputs(self, values: Sequence[Values]) -> list[Arrays]:
        return [
            [*arrays, *(known[index] for index in self._rounding.cuts)]
            for arrays, known in zip(self._calls, values, strict=True)
        ]

    def _run(self, values: Sequence[Values]) -> list[Values]:
        self._model.reset_state()
        return [
            dict(zip(self._tensors, self._model(*arrays).values(), strict=True))
            for arrays in self._inputs(values)
        ]


def _answers(content: bytes, key: str, calls: Sequence[Arrays], kernels: str) -> list[Arrays]:
    return Entry(content, read_model(content).signature(key)).answers(calls, [kernels])
