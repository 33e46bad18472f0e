"""Small helpers over TVM's primitive expressions, which also take Python integers."""

import functools
import math
import numbers
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

# A Python int or a TVM expression; TVM's operators are untyped, so a union would check nothing.
Expr = Any

INDEX = "int64"
PURE = 1  # the TCallEffectKind of an intrinsic without side effects
_TYPICAL_SYMBOLIC_EXTENT = 1 << 16
_LOW_BITS = 0x7FFFFFFF
_GOLDEN_RATIO = 0x4F1BBCDD  # times 2^31


def dtype_of(value: Expr) -> str:
    """The dtype of an expression, with its lanes: "float32x8"."""
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def element_dtype(value: Expr) -> str:
    return dtype_of(value).partition("x")[0]


def vector_dtype(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def item_bytes(dtype: str) -> int:
    return int(tvm_ffi.dtype(str(dtype)).itemsize)


def is_float(dtype: str) -> bool:
    return "float" in str(dtype)


def as_value(value: Expr, dtype: str) -> Expr:
    """A Python number as a constant of `dtype`; an expression or a deferred `==` as it is."""
    if isinstance(value, numbers.Number):
        return tirx.const(value, dtype)
    return value if isinstance(value, tvm.ir.Expr) else value.asobject()


def as_index(value: Expr) -> Expr:
    """`value` as a 64-bit index, so that tensors may pass 2^31 elements."""
    if not isinstance(value, tvm.ir.Expr):
        return tirx.IntImm(INDEX, int(value))
    return value.astype(vector_dtype(INDEX, lanes_of(value)))


def static(value: Expr) -> int | None:
    """The value of an integer known at build time."""
    if isinstance(value, tirx.IntImm):
        return int(value.value)
    return None if isinstance(value, tvm.ir.Expr) else int(value)


def folded(value: Expr) -> Expr:
    """A Python int where `value` is known, else `value`."""
    known = static(value)
    return value if known is None else known


def static_shape(shape: Iterable[Expr]) -> tuple[int, ...] | None:
    extents = tuple(folded(extent) for extent in shape)
    return extents if all(isinstance(extent, int) for extent in extents) else None


def product(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, map(folded, values), 1)


def estimate(*extents: Expr) -> int:
    """The product of `extents` for planning, a symbolic one counting as large."""
    known = [static(extent) for extent in extents]
    return math.prod(_TYPICAL_SYMBOLIC_EXTENT if extent is None else extent for extent in known)


def ceil_div(value: Expr, divisor: Expr) -> Expr:
    return (value + (divisor - 1)) // divisor


def round_up(value: Expr, multiple: int) -> Expr:
    return ceil_div(value, multiple) * multiple


def smaller(a: Expr, b: Expr) -> Expr:
    return folded(tirx.min(as_index(a), as_index(b)))


def larger(a: Expr, b: Expr) -> Expr:
    return folded(tirx.max(as_index(a), as_index(b)))


def ravel(coordinates: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of `coordinates`."""
    position, stride = as_index(0), as_index(1)
    for coordinate, extent in reversed(list(zip(coordinates, shape, strict=True))):
        position = as_index(coordinate) * stride + position
        stride = as_index(extent) * stride
    return position


def as_divisor(extent: Expr) -> Expr:
    """An extent that is safe to divide by: TVM may move a division out of an empty loop."""
    return larger(extent, 1)


def unravel(position: Expr, shape: Sequence[Expr]) -> list[Expr]:
    coordinates = []
    for divisor in map(as_divisor, reversed(shape[1:])):
        coordinates.append(position % divisor)
        position = position // divisor
    return [position, *reversed(coordinates)][: len(shape)]


def in_range(index: Expr, extent: Expr) -> Expr:
    """0 <= index < extent, in one comparison."""
    if static(extent) == 0 and lanes_of(as_index(index)) == 1:
        return tirx.const(False)  # TVM's simplifier aborts on an unsigned `index < 0`.
    return as_index(index).astype("uint64") < as_index(extent).astype("uint64")


def hash_slot(key: Expr, slots: Expr) -> Expr:
    """Spread regular keys over a table. No product may wrap: TVM tells LLVM that none does."""
    key = as_index(key)
    spread = ((key ^ (key >> 31)) & _LOW_BITS) * _GOLDEN_RATIO & _LOW_BITS
    return spread * smaller(slots, 1 << 32) >> 31


def splat(value: Expr, lanes: int) -> Expr:
    """A vector of `lanes`, from a scalar or from itself."""
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def ramp(start: Expr, lanes: int, stride: int = 1) -> Expr:
    return start if lanes == 1 else tirx.Ramp(start, tirx.const(stride, dtype_of(start)), lanes)


def shuffle(vectors: Sequence[Expr], picks: Iterable[int]) -> Expr:
    return tirx.Shuffle(list(vectors), [tirx.IntImm("int32", pick) for pick in picks])


def lane_numbers(lanes: int, dtype: str = "int32", order: Iterable[int] | None = None) -> Expr:
    """The constant vector 0, 1, 2, ...; behind a shuffle, so that TVM does not fold a run-time
    offset into it and then build the sum lane by lane."""
    return shuffle([ramp(tirx.const(0, dtype), lanes)], range(lanes) if order is None else order)


def lowest(dtype: str) -> Expr:
    return tirx.const(-math.inf, dtype) if is_float(dtype) else _limit(dtype, tirx.min_value, False)


def highest(dtype: str) -> Expr:
    return tirx.const(math.inf, dtype) if is_float(dtype) else _limit(dtype, tirx.max_value, True)


def _limit(dtype: str, limit: Any, truth: bool) -> Expr:
    return tirx.const(truth, "bool") if dtype == "bool" else limit(dtype)


def substitute(node: Any, values: Mapping[Expr, Expr]) -> Any:
    """`node` with each variable in `values` replaced by an expression of the same dtype."""
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda var: values.get(var, var)))


def find_all(node: Any, kind: type) -> list[Any]:
    """Every occurrence of a `kind` of node, innermost first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append), order="post")
    return found


def simplify(value: Expr) -> Expr:
    return tvm.sym.Analyzer().simplify(as_index(value))


def provably_equal(a: Expr, b: Expr) -> bool:
    return static(simplify(as_index(a) - as_index(b))) == 0


def provably_different(a: Expr, b: Expr) -> bool:
    return static(simplify(as_index(a) - as_index(b))) not in (0, None)


def stride_along(position: Expr, variable: Expr) -> int | None:
    """How much `position` grows with each step of `variable`, if that is a constant."""
    position = as_index(position)
    return static(simplify(substitute(position, {variable: variable + 1}) - position))


def mentions(node: Any, variables: Container[Expr]) -> bool:
    return any(variable in variables for variable in find_all(node, tvm.ir.Var))


def floor_power_of_two(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def next_power_of_two(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()
