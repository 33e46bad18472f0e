"""The `bag` operator, and those that prepare its operands. `kernels.bags` has their layout."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm_ffi.dataclasses import py_class

from ..kernels import bags, grouping
from ..kernels.bags import Divisor
from ..kernels.grouping import Duplicates, Strays
from ..kernels.scalars import INDEX, Expr, as_index, is_float, provably_different, simplify
from .registry import Operand, Operator, as_tensor, operand, tensor_type


def integers(value: relax.Expr, name: str, *ranks: int) -> Operand:
    """The argument called `name`, which must hold indices and have one of `ranks`, if any."""
    found = operand(value, name)
    if found.dtype not in ("int16", "int32", "int64"):
        raise TypeError(f"{name} must be int32 or int64, not {found.dtype}")
    if ranks and found.ndim not in ranks:
        raise ValueError(f"{name} must have rank {' or '.join(map(str, ranks))}, not {found.ndim}")
    return found


def extents(*sizes: Expr) -> relax.ShapeExpr:
    return relax.ShapeExpr([as_index(size) for size in sizes])


def tuple_type(*fields: tuple[Sequence[Expr], str]) -> tvm.ir.TupleType:
    return tvm.ir.TupleType([tensor_type(*field) for field in fields])


def fields(builder: relax.BlockBuilder, call: relax.Expr) -> list[relax.Expr]:
    whole = builder.emit(call)
    return [builder.emit(relax.TupleGetItem(whole, i)) for i in range(len(whole.ty.fields))]


@py_class("relay_sparse.BagAttrs")
class BagAttrs(tvm.ir.Attrs):
    has_splits: bool
    has_weights: bool
    divisor: str
    skips_zeros: bool = False  # whether a zero in the table is never multiplied


def _infer_bag(call: relax.Call) -> relax.TensorType:
    table, ids = operand(call.args[0], "bag: table"), integers(call.args[1], "bag: ids")
    splits, weights = bags.optional_operands(call.attrs, list(call.args)[2:])
    if not (table.ndim and ids.ndim):
        raise ValueError("bag: neither the table nor the ids may be a scalar")
    outer, dtype = ids.shape[:-1], table.dtype
    if splits is not None:
        outer = [simplify(integers(splits, "bag: splits", 1).shape[0] - 1)]
    if weights is not None:
        factors = operand(weights, "bag: weights")
        dtype = factors.dtype
        if factors.ndim != ids.ndim or any(map(provably_different, factors.shape, ids.shape)):
            raise ValueError(f"bag: the weights have shape {factors.shape}, not {ids.shape}")
    if Divisor(call.attrs.divisor) != Divisor.NONE and not is_float(dtype):
        raise TypeError(f"bag: only floats can be averaged, not {dtype}")
    return tensor_type([*outer, *table.shape[1:]], dtype)


def _lower_bag(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def compute(shape: list[Expr], *operands: Any) -> Any:
        return bags.bag(call.attrs, shape, str(call.ty.dtype), *operands)

    return builder.call_te(compute, call.ty.shape, *call.args, primfunc_name_hint="bag")


BAG = Operator("bag", _infer_bag, _lower_bag)


def bag(
    table: Any,
    ids: Any,
    splits: Any = None,
    weights: Any = None,
    divisor: str = Divisor.NONE,
    skips_zeros: bool = False,
) -> relax.Call:
    """For each bag, the sum of the rows of `table` that its ids name, each times its weight.

    The result has the weights' dtype, so an int8 table with int32 weights is summed exactly.
    """
    attrs = BagAttrs(splits is not None, weights is not None, str(divisor), skips_zeros)
    operands = (as_tensor(x) for x in (table, ids, splits, weights) if x is not None)
    return BAG(*operands, attrs=attrs)


@py_class("relay_sparse.GroupSegmentsAttrs")
class GroupSegmentsAttrs(tvm.ir.Attrs):
    is_sorted: bool


def _infer_segments(call: relax.Call) -> tvm.ir.Type:
    segments, count, *payloads = call.args
    shape = integers(segments, "segment ids", 1).shape
    moved = ((shape, operand(x, "a payload").dtype) for x in payloads)
    return tuple_type(([count.values[0] + 1], INDEX), *moved)


def _lower_segments(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def group_segments(segments: Any, count: list[Expr], *payloads: Any) -> Any:
        return grouping.group_segments(segments, count[0], call.attrs.is_sorted, *payloads)

    return builder.call_te(group_segments, *call.args)


GROUP_SEGMENTS = Operator("group_segments", _infer_segments, _lower_segments)


def group_segments(
    segments: relax.Expr, count: Expr, *payloads: relax.Expr, is_sorted: bool = False
) -> relax.Call:
    """The splits of `count` bags, and then each of at least one payload in their order."""
    return GROUP_SEGMENTS(segments, extents(count), *payloads, attrs=GroupSegmentsAttrs(is_sorted))


@py_class("relay_sparse.EntriesAttrs")
class EntriesAttrs(tvm.ir.Attrs):
    duplicates: str = Duplicates.LAST.value
    strays: str = Strays.NONE.value
    problem: str = ""  # the message for an index that is out of range


def _infer_entries(call: relax.Call) -> tvm.ir.Type:
    indices, _, values, matrix = call.args
    count = integers(indices, "indices", 0, 1, 2).shape[:1] or [1]
    dtype = operand(values, "values").dtype
    return tuple_type(([matrix.values[0] + 1], INDEX), (count, INDEX), (count, dtype))


def _lower_entries(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs = call.attrs

    def group_entries(*operands: Any) -> Any:
        options = map(str, (attrs.duplicates, attrs.strays, attrs.problem))
        return grouping.group_entries(*operands, *options)  # type: ignore[call-arg]

    return builder.call_te(group_entries, *call.args)


# (indices, shape, values, [bags, width]) -> (splits, ids, weights)
GROUP_ENTRIES = Operator("group_entries", _infer_entries, _lower_entries)
