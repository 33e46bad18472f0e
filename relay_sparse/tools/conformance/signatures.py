"""Checks a file with several signatures: each alone, and then all in turn on shared variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...driver.compile import BuildOptions, compile
from ...frontends.model import SignatureDef
from ...runtime.array_files import random_inputs
from ...runtime.noise import without_lines
from .compare import Comparison, compare
from .litert import LOG_MARKER
from .report import ModelResult

_ROUNDS = 3
_ASSIGN = "ASSIGN_VARIABLE"


def check_every_signature(
    content: bytes,
    entries: Sequence[SignatureDef],
    options: BuildOptions,
    check_alone: Callable[[BuildOptions, bool], ModelResult],
    tolerance: float,
    seed: int,
) -> ModelResult:
    """`check_alone` also hears whether it is the first, for which inputs and shapes were given."""
    results = {}
    for entry in entries:
        is_first = entry is entries[0]
        own = options if is_first else replace(options, shape_dict=None, dtype_dict=None)
        if entry.subgraph.outputs:
            results[str(entry.key)] = check_alone(replace(own, signature=entry.key), is_first)
    operators = (operator for entry in entries for operator in entry.subgraph.operators)
    if len(results) < len(entries) or any(operator.opcode == _ASSIGN for operator in operators):
        in_turn, informative = _in_turn(content, options, tolerance, seed)
        # Alone, a signature that reads variables may give only their initial zeros.
        results = {k: x for k, x in results.items() if not (x.is_blank and k in informative)}
        results["all in turn"] = in_turn
    return _merged(results)


def _in_turn(
    content: bytes, options: BuildOptions, tolerance: float, seed: int
) -> tuple[ModelResult, set[str]]:
    """The result, and the signatures that gave something other than zeros."""
    from ai_edge_litert.interpreter import Interpreter

    model = compile(content, cache=False, **vars(replace(options, shape_dict=None)))
    comparisons, informative = list[Comparison](), set[str]()
    with without_lines(LOG_MARKER):
        litert = Interpreter(model_content=content)
        runners = {key: litert.get_signature_runner(key) for key in model.signatures}
        for number, (key, ours) in enumerate([*model.signatures.items()] * _ROUNDS):
            arrays = random_inputs(ours.inputs, seed + number)
            try:
                actual = ours(*arrays).values()
            except IndexError:  # LiteRT would use the bad index.
                continue
            expected = runners[key](
                **{str(x.alias): y for x, y in zip(ours.inputs, arrays, strict=True)}
            )
            for spec, found in zip(ours.outputs, actual, strict=True):
                if spec.alias in expected:
                    wanted, name = np.asarray(expected[spec.alias]), f"{key}/{spec.alias}"
                    # Alone, each was held to the exact step. Here one step of rounding may pass.
                    slack = float(wanted.dtype.kind in "iu" and wanted.dtype.itemsize <= 2)
                    comparisons.append(compare(name, found, wanted, tolerance, slack))
                    informative |= {key} if wanted.any() else set()
    wrong = tuple(comparison for comparison in comparisons if not comparison.matches)
    if not comparisons:
        return ModelResult("", "error", error="no signature gave an output to compare"), informative
    return ModelResult("", "mismatch" if wrong else "passed", wrong[:1]), informative


def _merged(results: Mapping[str, ModelResult]) -> ModelResult:
    """The first failure, or else the first result, with a note on every part."""
    failures = (result for result in results.values() if result.status != "passed")
    shown = next(failures, next(iter(results.values())))
    notes = [f"{key}: {note}" for key, result in results.items() for note in result.notes]
    summary = ", ".join(f"{key}: {result.status}" for key, result in results.items())
    return replace(shown, notes=(*notes, f"signatures: {summary}"))
