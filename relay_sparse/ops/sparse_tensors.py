"""Operators on sparse and ragged tensors, segments and hash tables."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te

from ..kernels import grouping, hashing, scatter, sparse_tensors
from ..kernels.grouping import Duplicates, Strays
from ..kernels.scalars import INDEX, Expr, as_index, product, provably_different, static
from . import reduce
from .bags import EntriesAttrs, extents, fields, integers, tuple_type
from .registry import (
    Compound,
    Infer,
    Operand,
    Operator,
    as_tensor,
    operand,
    tensor_type,
)
from .shapes import expect_shape, read_shape


def _kernel(name: str, infer: Infer, compute: Callable[..., Any]) -> Operator:
    """An operator that is `compute(attrs, *arguments)`."""

    def lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return builder.call_te(
            lambda *arguments: compute(call.attrs, *arguments), *call.args, primfunc_name_hint=name
        )

    return Operator(name, infer, lower)


def _coordinates(name: str, indices: relax.Expr, shape: relax.Expr) -> Operand:
    found = integers(indices, f"{name}: sparse_indices", 2)
    (rank,) = integers(shape, f"{name}: the shape", 1).shape
    if not (static(rank) and static(found.shape[1]) == rank):
        raise ValueError(
            f"{name}: sparse_indices has {found.shape[1]} coordinates per entry, and the shape "
            f"has {rank}; they must be equal, fixed and positive"
        )
    return found


def _one_per_entry(name: str, values: relax.Expr, count: Expr) -> Operand:
    found = operand(values, name)
    if not found.ndim or provably_different(found.shape[0], count):
        raise ValueError(f"{name} has shape {list(found.shape)}, but there are {count} entries")
    return found


def _infer_segment_sum(call: relax.Call) -> relax.TensorType:
    (count,) = integers(call.args[1], "segment_sum: segment_ids", 1).shape
    data = _one_per_entry("segment_sum: data", call.args[0], count)
    if data.dtype == "bool":
        raise TypeError("segment_sum: data must be numeric, not bool")
    if len(call.args) == 2:
        return relax.TensorType(ndim=data.ndim, dtype=data.dtype)
    return tensor_type([*call.args[2].values, *data.shape[1:]], data.dtype)


def _lower_segment_sum(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, ids, *given = call.args
    ids = expect_shape(builder, ids, [data.ty.shape[0]])
    if given:
        (count,) = given[0].values
    else:
        past_largest = builder.emit_te(_past_largest, builder.emit(reduce.max(ids)))
        (count,) = read_shape(builder, past_largest, "segment_sum: the result")

    def segment_sum(ids: te.Tensor, data: te.Tensor, shape: list[Expr]) -> te.Tensor:
        return scatter.scatter(ids, data, shape, 0, lambda a, b: a + b, drop_negative=True)

    column = builder.emit(relax.op.reshape(ids, extents(data.ty.shape[0], 1)))
    return builder.call_te(segment_sum, column, data, extents(count, *data.ty.shape.values[1:]))


def _past_largest(largest: te.Tensor) -> te.Tensor:
    limit = as_index(1 << 62)
    return te.compute([1], lambda _: te.min(te.max(as_index(largest()), -1), limit) + 1)


SEGMENT_SUM = Operator("segment_sum", _infer_segment_sum, _lower_segment_sum)


def segment_sum(data: Any, segment_ids: Any, num_segments: Any = None) -> relax.Expr:
    """The sums of the rows of `data` that share a segment id. The ids may be in any order.

    Without `num_segments` there is one for each id up to the largest. A negative id is dropped.
    """
    if num_segments is not None and (static(num_segments) or 0) < 0:
        raise ValueError(f"segment_sum: num_segments is {num_segments}")
    count = [] if num_segments is None else [extents(num_segments)]
    return SEGMENT_SUM(as_tensor(data), as_tensor(segment_ids), *count)


def _infer_reshape(call: relax.Call) -> tvm.ir.Type:
    count, _ = _coordinates("sparse_reshape", *call.args[:2]).shape
    (rank,) = integers(call.args[2], "sparse_reshape: new_shape", 1).shape
    if not static(rank):
        raise ValueError("sparse_reshape: new_shape must have a fixed length of 1 or more")
    return tuple_type(([count, rank], INDEX), ([rank], INDEX))


SPARSE_RESHAPE = _kernel("sparse_reshape", _infer_reshape, lambda _, *x: sparse_tensors.reshape(*x))


def sparse_reshape(sparse_indices: Any, prev_shape: Any, new_shape: Any) -> list[relax.Expr]:
    """The coordinates of the same entries in `new_shape`, and that shape with its -1 worked out."""
    return _parts(SPARSE_RESHAPE(*map(as_tensor, (sparse_indices, prev_shape, new_shape))))


def _parts(call: relax.Call) -> list[relax.Expr]:
    return [as_tensor(relax.TupleGetItem(call, i)) for i in range(len(call.ty.fields))]


# (indices, shape) -> (the entries in row-major order, scratch)
SORTING_ORDER = _kernel(
    "sparse_sorting_order",
    lambda call: tuple_type(*[(_coordinates("sparse_reorder", *call.args).shape[:1], INDEX)] * 2),
    lambda _, *operands: sparse_tensors.sorting_order(*operands),
)
_COUNT_FILLED = _kernel(
    "count_filled",
    lambda call: tuple_type(
        ([1], INDEX), ([call.args[1].values[0] + 1], INDEX), ([call.args[0].ty.shape[0]], INDEX)
    ),
    lambda _, indices, rows: sparse_tensors.count_filled(indices, *rows),
)


def _infer_fill(call: relax.Call) -> tvm.ir.Type:
    (total, rows), (count, rank) = call.args[0].values, call.args[1].ty.shape.values
    dtype = call.args[2].ty.dtype
    return tuple_type(([total, rank], INDEX), ([total], dtype), ([rows], "bool"), ([count], INDEX))


_FILL = _kernel(
    "fill_rows", _infer_fill, lambda _, sizes, *x: sparse_tensors.fill_empty_rows(*sizes, *x)
)


def emit_filled_rows(
    builder: relax.BlockBuilder,
    read_extents: Callable[[relax.Expr], list[Any]],
    indices: relax.Expr,
    values: relax.Expr,
    rows: Expr,
    default: relax.Expr,
) -> list[relax.Expr]:
    """The results of `sparse_fill_empty_rows`, and where each entry went."""
    total, *by_row = fields(builder, _COUNT_FILLED(indices, extents(rows)))
    sizes = extents(*read_extents(total), rows)
    return fields(builder, _FILL(sizes, indices, values, default, *by_row))


def _infer_fill_empty_rows(call: relax.Call) -> tvm.ir.Type:
    name, (indices, values, shape, default) = "sparse_fill_empty_rows", call.args
    count, _ = _coordinates(name, indices, shape).shape
    entries = _one_per_entry(f"{name}: sparse_values", values, count)
    filler = operand(default, f"{name}: default_value")
    if entries.ndim != 1 or static(product(filler.shape)) != 1:
        raise ValueError(f"{name}: sparse_values must be a vector, and default_value one value")
    if filler.dtype != entries.dtype:
        raise TypeError(f"{name}: default_value is {filler.dtype}, not {entries.dtype}")
    kinds = (2, INDEX), (1, entries.dtype), (1, "bool")
    return tvm.ir.TupleType([relax.TensorType(ndim=rank, dtype=dtype) for rank, dtype in kinds])


def _define_fill_empty_rows(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    indices, values, shape, default = call.args

    def read(vector: relax.Expr) -> list[Expr]:
        return read_shape(builder, vector, "sparse_fill_empty_rows: dense_shape")

    rows = read(builder.emit(relax.op.strided_slice(shape, [0], [0], [1])))[0]
    values = expect_shape(builder, values, [indices.ty.shape[0]])
    return relax.Tuple(emit_filled_rows(builder, read, indices, values, rows, default)[:3])


SPARSE_FILL_EMPTY_ROWS = Compound(
    "sparse_fill_empty_rows", _infer_fill_empty_rows, _define_fill_empty_rows
)


def sparse_fill_empty_rows(
    sparse_indices: Any, sparse_values: Any, dense_shape: Any, default_value: Any
) -> list[relax.Expr]:
    """The coordinates and values, by row, with `default_value` at the start of each empty row;
    and a bool for each row that says whether it was empty."""
    values = as_tensor(sparse_values)
    default = as_tensor(default_value, operand(values, "sparse_values").dtype)
    indices, shape = as_tensor(sparse_indices), as_tensor(dense_shape)
    return _parts(SPARSE_FILL_EMPTY_ROWS(indices, values, shape, default))


def _infer_bincount(call: relax.Call) -> relax.TensorType:
    indices, shape, weights = call.args
    _, rank = integers(indices, "bincount: indices", 2).shape
    if provably_different(rank, len(shape.values)):
        raise ValueError(f"bincount: {rank} coordinates do not fit the shape {shape}")
    return tensor_type(shape.values, operand(weights, "bincount: weights").dtype)


BINCOUNT = _kernel(
    "bincount",
    _infer_bincount,
    lambda attrs, *operands: grouping.bincount(*operands, attrs.duplicates, attrs.strays),  # type: ignore[call-arg]
)


def bincount(
    indices: relax.Expr,
    shape: list[Expr],
    weights: relax.Expr,
    is_binary: bool = False,
    strays: Strays = Strays.TOO_LARGE,
) -> relax.Call:
    """Zeros of `shape`, with each weight added at its coordinates; if `is_binary`, set there."""
    duplicates = Duplicates.LAST if is_binary else Duplicates.ADD
    attrs = EntriesAttrs(duplicates.value, strays.value, grouping.BINCOUNT_PROBLEM)
    return BINCOUNT(indices, extents(*shape), weights, attrs=attrs)


def _infer_row_coordinates(call: relax.Call) -> relax.TensorType:
    values = integers(call.args[0], "bincount: values")
    return tensor_type([product(values.shape), values.ndim], INDEX)


# Padded rows of ids as the coordinates for `bincount`.
ROW_COORDINATES = _kernel(
    "row_coordinates", _infer_row_coordinates, lambda _, values: grouping.row_coordinates(values)
)


def _infer_ragged(call: relax.Call) -> relax.TensorType:
    shape, values, default, *levels = call.args
    flat, filler = operand(values, "ragged values"), operand(default, "the default value")
    for splits in levels:
        integers(splits, "row splits", 1)
    if len(shape.values) != flat.ndim + len(levels) or filler.ndim >= flat.ndim:
        raise ValueError("the ranks of the shape, the values and the default value do not agree")
    if filler.dtype != flat.dtype:
        raise TypeError(f"the default value is {filler.dtype}, not {flat.dtype}")
    return tensor_type(shape.values, flat.dtype)


# (shape, values, default, the row splits of each ragged axis) -> padded
RAGGED_TO_DENSE = _kernel(
    "ragged_to_dense", _infer_ragged, lambda _, *operands: sparse_tensors.ragged_to_dense(*operands)
)


def _infer_find(call: relax.Call) -> relax.TensorType:
    queries, keys = operand(call.args[0], "queries"), operand(call.args[1], "keys")
    if queries.dtype != keys.dtype:
        raise TypeError(f"the queries are {queries.dtype}, but the keys are {keys.dtype}")
    return tensor_type(queries.shape[: queries.ndim + 1 - keys.ndim], INDEX)


# (queries, keys, starts) -> places; `kernels.hashing` lays the table out.
HASH_FIND = _kernel("hash_find", _infer_find, lambda _, *operands: hashing.find(*operands))
