"""Reductions over `te` tensors, portable to any target. `axes` is sorted and non-negative."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from . import reducers
from .reducers import Reducer
from .scalars import Expr, as_index, dtype_of, estimate, is_float, product, ravel, static

Axes = Sequence[int]


def reduced_shape(shape: Sequence[Expr], axes: Axes, keepdims: bool) -> list[Expr]:
    if keepdims:
        return [as_index(1) if axis in axes else extent for axis, extent in enumerate(shape)]
    return [extent for axis, extent in enumerate(shape) if axis not in axes]


def fold(
    reducer: Reducer,
    shape: Sequence[Expr],
    axes: Axes,
    keepdims: bool,
    values: Callable[[tuple[Expr, ...], tuple[Expr, ...]], Sequence[Expr]],
) -> list[te.Tensor]:
    """Reduce `values(input_coordinates, output_coordinates)` over `axes` of `shape`."""
    loops = {axis: te.reduce_axis((0, shape[axis]), f"k{axis}") for axis in axes}

    def element(*out: Expr) -> Sequence[Expr]:
        kept = iter(c for axis, c in enumerate(out) if not (keepdims and axis in axes))
        source = tuple(loops[a].var if a in loops else next(kept) for a in range(len(shape)))
        fields = values(source, out)
        if not axes:
            return [tirx.convert(field) for field in fields]
        return reducer.reduce(fields, list(loops.values()))

    results = te.compute(reduced_shape(shape, axes, keepdims), element, name="reduce")
    return list(results) if isinstance(results, tuple | list) else [results]


def apply(
    reducer: Reducer, data: Sequence[te.Tensor], axes: Axes, keepdims: bool
) -> list[te.Tensor]:
    return fold(reducer, data[0].shape, axes, keepdims, lambda at, _: [x[at] for x in data])


def extreme(reducer: Reducer, data: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    """max or min; of bools, which vectorise best as bytes, these are any and all."""
    (result,) = fold(reducer, data.shape, axes, keepdims, lambda at, _: [_ordered(data[at])])
    return _cast(result, data.dtype)


def _ordered(value: Expr) -> Expr:
    value = tirx.convert(value)
    return value.astype("uint8") if dtype_of(value) == "bool" else value


def _mapped(tensor: te.Tensor, function: Callable[[Expr], Expr]) -> te.Tensor:
    return te.compute(tensor.shape, lambda *at: function(tensor[at]), name="finish")


def _cast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    return tensor if str(tensor.dtype) == str(dtype) else _mapped(tensor, lambda x: x.astype(dtype))


def _working_dtype(data: te.Tensor) -> str:
    """Half-precision sums stall after a few thousand elements."""
    return "float32" if str(data.dtype) in ("float16", "bfloat16") else str(data.dtype)


def _total(data: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
    return fold(reducers.SUM, data.shape, axes, keepdims, lambda at, _: [data[at].astype(dtype)])[0]


def _count(data: te.Tensor, axes: Axes) -> Expr:
    return as_index(product(data.shape[axis] for axis in axes))


def _divided(total: te.Tensor, count: Expr) -> te.Tensor:
    if not is_float(total.dtype):
        return _mapped(total, lambda x: tirx.truncdiv(x, tirx.max(count, 1).astype(total.dtype)))
    if static(count) == 0:  # TVM refuses a division by a constant zero.
        return _mapped(total, lambda x: x * tirx.const(float("inf"), str(total.dtype)))
    return _mapped(total, lambda x: x / count.astype(total.dtype))


def sum(data: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    return _cast(_total(data, axes, keepdims, _working_dtype(data)), data.dtype)


def prod(data: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    return apply(reducers.PROD, [data], axes, keepdims)[0]


def mean(data: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    """Integers are summed in 64 bits, and their mean is truncated toward zero."""
    wide = "uint64" if str(data.dtype) == "uint64" else "int64"
    total = _total(data, axes, keepdims, _working_dtype(data) if is_float(data.dtype) else wide)
    return _cast(_divided(total, _count(data, axes)), data.dtype)


def variance(
    data: te.Tensor, axes: Axes, keepdims: bool, unbiased: bool, centre: te.Tensor | None = None
) -> te.Tensor:
    """Two passes, which stay accurate when the mean dwarfs the spread."""
    dtype, count = _working_dtype(data), _count(data, axes)
    means = _divided(_total(data, axes, True, dtype), count) if centre is None else centre

    def squared_deviation(at: tuple[Expr, ...], _out: tuple[Expr, ...]) -> list[Expr]:
        own_mean = means[tuple(0 if axis in axes else c for axis, c in enumerate(at))]
        deviation = data[at].astype(dtype) - own_mean.astype(dtype)
        return [deviation * deviation]

    (squares,) = fold(reducers.SUM, data.shape, axes, keepdims, squared_deviation)
    return _cast(_divided(squares, tirx.max(count - int(unbiased), as_index(0))), data.dtype)


def logsumexp(data: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    dtype = _working_dtype(data)
    (peak,) = apply(reducers.MAX, [data], axes, keepdims)
    # Subtracting an infinite maximum would give NaN.
    infinity, zero = tirx.const(float("inf"), dtype), tirx.const(0, dtype)
    shift = _mapped(_cast(peak, dtype), lambda x: tirx.Select(tirx.abs(x) < infinity, x, zero))

    def term(at: tuple[Expr, ...], out: tuple[Expr, ...]) -> list[Expr]:
        return [tirx.exp(data[at].astype(dtype) - shift[out])]

    (total,) = fold(reducers.SUM, data.shape, axes, keepdims, term)
    result = te.compute(total.shape, lambda *at: tirx.log(total[at]) + shift[at], name="finish")
    return _cast(result, data.dtype)


def arg(reducer: Reducer, data: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
    """The row-major position, among the reduced axes, of the element that `reducer` picks."""
    extents = [data.shape[axis] for axis in axes]
    fits_int32 = static(product(extents)) is not None and estimate(*extents) < 1 << 31
    index_dtype = "int32" if fits_int32 else dtype

    def candidate(at: tuple[Expr, ...], _out: tuple[Expr, ...]) -> list[Expr]:
        value = _ordered(data[at].astype(_working_dtype(data)))
        return [ravel([at[axis] for axis in axes], extents).astype(index_dtype), value]

    return _cast(fold(reducer, data.shape, axes, keepdims, candidate)[0], dtype)
