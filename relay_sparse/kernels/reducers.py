"""Commutative reducers: how partial results merge. The built-in ones are rows of one table."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx

from .lowering import scheduled_later
from .scalars import PURE, Expr, as_value, dtype_of, highest, is_float, lowest, static

# combine(reducer name, field, *accumulators, *values) is one field of a reducer's result. Keeping
# it opaque until code generation lets a schedule find the reducer and its values after fusion.
COMBINE = "tirx.relay_sparse.combine"

Fields = Sequence[Expr]


class Reducer:
    """`combine(a, b)` and `identity(*dtypes)` take single values, or tuples for several fields.

    `advance(a, b)` is a cheaper `combine` for when all of `b` lies after all of `a`.
    `absorb_two(a, b, c)` is a cheaper way to combine three lists of fields.
    """

    by_name: dict[str, "Reducer"] = {}  # noqa: RUF012

    def __init__(
        self,
        combine: Callable[[Any, Any], Any],
        identity: Callable[..., Any],
        name: str,
        advance: Callable[[Any, Any], Any] | None = None,
        absorb_two: Callable[..., Fields] | None = None,
    ) -> None:
        spellings = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        self.name = next(spelling for spelling in spellings if spelling not in self.by_name)
        self.by_name[self.name] = self
        # Only reducers that pick an element, and so never round, have either shortcut.
        self.is_exact, self.absorb_two = bool(advance or absorb_two), absorb_two
        self._combine, self._identity, self._advance = combine, identity, advance or combine

    def identity(self, dtypes: Sequence[str]) -> list[Expr]:
        return self._checked(self._identity(*dtypes), dtypes, "identity")

    def check(self, dtypes: Sequence[str]) -> None:
        """Report a faulty function where the reducer is used, not from inside the compiler."""
        self.identity(dtypes)
        self.combine(*([tirx.Var(side, dtype) for dtype in dtypes] for side in "ab"))

    def combine(self, a: Fields, b: Fields) -> list[Expr]:
        return self._apply(self._combine, a, b)

    def advance(self, a: Fields, b: Fields) -> list[Expr]:
        return self._apply(self._advance, a, b)

    def reduce(self, values: Fields, axes: Sequence[Any], where: Expr = None) -> list[Expr]:
        """The body of a `te.compute` that reduces `values` over `axes`, one entry per field."""
        values = [tvm.tirx.convert(getattr(value, "var", value)) for value in values]
        dtypes = [dtype_of(value) for value in values]
        identity = self.identity(dtypes)
        if not scheduled_later.get():
            axes, where = _never_empty(axes, where)
        if where is not None:
            # TVM drops a Reduce's own condition when it makes a PrimFunc.
            pairs = zip(values, identity, strict=True)
            values = [tirx.if_then_else(where, value, neutral) for value, neutral in pairs]
        a, b = ([tirx.Var(side, dtype) for dtype in dtypes] for side in "ab")
        self.check(dtypes)
        name = tvm.ir.StringImm(self.name)
        results = [
            tirx.call_intrin(dtype, COMBINE, name, tirx.const(field, "int32"), *a, *b)
            for field, dtype in enumerate(dtypes)
        ]
        combiner = tirx.CommReducer(a, b, results, identity)
        # The fields of one te.compute must share these very objects.
        sources, domain, always = (
            tvm.runtime.convert(values),
            tvm.runtime.convert(list(axes)),
            tirx.const(True),
        )
        return [tirx.Reduce(combiner, sources, domain, always, i, []) for i in range(len(values))]

    def _apply(self, function: Callable[[Any, Any], Any], a: Fields, b: Fields) -> list[Expr]:
        result = function(a[0], b[0]) if len(a) == 1 else function(tuple(a), tuple(b))
        return self._checked(result, [dtype_of(field) for field in a], "combine")

    def _checked(self, result: Any, dtypes: Sequence[str], role: str) -> list[Expr]:
        fields = list(result) if isinstance(result, tuple | list) else [result]
        if len(fields) != len(dtypes):
            raise TypeError(
                f"{self.name}: {role} gave {len(fields)} values for {len(dtypes)} inputs"
            )
        fields = [as_value(field, dtype) for field, dtype in zip(fields, dtypes, strict=True)]
        given = [dtype_of(field) for field in fields]
        if given != list(dtypes):
            raise TypeError(f"{self.name}: {role} gave dtypes {given} for inputs of {list(dtypes)}")
        return fields


def _never_empty(axes: Sequence[Any], where: Expr) -> tuple[list[Any], Expr]:
    """TVM's own loops store the identity in their first step, so give each one a step."""
    padded, conditions = [], []
    for axis in axes:
        if (static(axis.dom.extent) or 0) <= 0:
            conditions.append(axis.dom.extent > 0)
            steps = tvm.ir.Range.from_min_extent(axis.dom.min, tirx.max(axis.dom.extent, 1))
            axis = tirx.IterVar(steps, axis.var, axis.iter_type)
        padded.append(axis)
    conditions += [] if where is None else [where]
    return padded, tirx.all(*conditions) if conditions else None


def parse_combine(call: Expr) -> tuple[Reducer, list[Expr], list[Expr]]:
    """The reducer, accumulators and values of a `COMBINE` call."""
    name, _, *operands = call.args
    fields = len(operands) // 2
    return Reducer.by_name[str(name.value)], operands[:fields], operands[fields:]


def _expand(call: Expr) -> Expr:
    reducer, accumulators, values = parse_combine(call)
    return reducer.combine(accumulators, values)[int(call.args[1])]


tvm.ir.register_op_attr(COMBINE, "TCallEffectKind", PURE)
tirx.register_intrin_lowering(COMBINE, "default", f=_expand)


def _extreme(
    name: str, beats: Callable[[Expr, Expr], Expr], identity: Callable[[str], Expr]
) -> Reducer:
    def combine(kept: Expr, *new: Expr) -> Expr:
        for value in new:  # One max or min instruction each, which keeps a NaN that it has.
            kept = tirx.Select(beats(value, kept), value, kept)
        if not is_float(dtype_of(kept)):
            return kept
        # Were this choice to give the new value, LLVM would merge it with that instruction's.
        has_nan = functools.reduce(operator.or_, map(tirx.isnan, new))
        return tirx.Select(has_nan, tirx.const(math.nan, dtype_of(kept)), kept)

    return Reducer(combine, identity, name, absorb_two=lambda a, b, c: [combine(*a, *b, *c)])


def _negated(condition: Expr) -> Expr:
    # TVM would rewrite `not a <= b` as `a > b`, which differs for NaN.
    return condition ^ tirx.const(True)


def _arg_reducer(name: str, largest: bool, last: bool) -> Reducer:
    """Fields are (index, value). NaN is the floats' identity, so it loses to any number."""

    def wins(new: Expr, old: Expr, on_tie: bool) -> Expr:
        high, low = (new, old) if largest else (old, new)
        if not is_float(dtype_of(new)):
            return high >= low if on_tie else high > low
        return _negated(high < low if on_tie else high <= low) & _negated(tirx.isnan(new))

    def pick(take: Expr, a: Fields, b: Fields) -> Fields:
        return [tirx.Select(take, new, old) for old, new in zip(a, b, strict=True)]

    def combine(a: Fields, b: Fields) -> Fields:
        tie = tirx.EQ(a[1], b[1]) & (b[0] > a[0] if last else b[0] < a[0])
        return pick(wins(b[1], a[1], False) | tie, a, b)

    def identity(_index: str, dtype: str) -> Fields:
        worst = lowest(dtype) if largest else highest(dtype)
        return 0, math.nan if is_float(dtype) else worst

    return Reducer(combine, identity, name, lambda a, b: pick(wins(b[1], a[1], last), a, b))


SUM = Reducer(lambda a, b: a + b, lambda _: 0, "sum")
PROD = Reducer(lambda a, b: a * b, lambda _: 1, "prod")
MAX = _extreme("max", operator.gt, lowest)
MIN = _extreme("min", operator.lt, highest)
ARG = {
    (name, last): _arg_reducer(name + "_last" * last, name == "argmax", last)
    for name in ("argmax", "argmin")
    for last in (False, True)
}
