"""Relay's reducers and `comm_reducer`, all registered with one type relation."""

import builtins
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm_ffi.dataclasses import py_class

from ..kernels import reduce as compute
from ..kernels import reducers
from ..kernels.reducers import Reducer
from ..kernels.scalars import is_float, product, provably_different, provably_equal, static
from .registry import Operator, as_tensor, operand, tensor_type

Axis = int | Sequence[int] | None


@py_class("relay_sparse.ReduceAttrs")
class ReduceAttrs(tvm.ir.Attrs):
    axes: tuple[int, ...]  # sorted and non-negative; empty reduces nothing
    keepdims: bool = False
    reducer: str = ""
    unbiased: bool = False
    index_dtype: str = ""


def _through_reducer(data: list[te.Tensor], axes: list[int], attrs: ReduceAttrs) -> Any:
    return compute.apply(Reducer.by_name[attrs.reducer], data, axes, attrs.keepdims)


def _plain(function: Callable[..., te.Tensor]) -> Callable[..., te.Tensor]:
    return lambda data, axes, attrs: function(data[0], axes, attrs.keepdims)


def _variance(data: list[te.Tensor], axes: list[int], attrs: ReduceAttrs) -> te.Tensor:
    return compute.variance(data[0], axes, attrs.keepdims, attrs.unbiased, *data[1:])


def _arg(data: list[te.Tensor], axes: list[int], attrs: ReduceAttrs) -> te.Tensor:
    reducer = Reducer.by_name[attrs.reducer]
    return compute.arg(reducer, data[0], axes, attrs.keepdims, attrs.index_dtype)


@dataclass(frozen=True)
class _Row:
    accepts: str  # a key of _DTYPE_CLASSES
    compute: Callable[[list[te.Tensor], list[int], ReduceAttrs], Any]


_DTYPE_CLASSES: dict[str, Callable[[str], bool]] = {
    "any": lambda _: True,
    "numeric": lambda dtype: dtype != "bool",
    "floating-point": is_float,
    "bool": lambda dtype: dtype == "bool",
}
_TABLE = {
    "sum": _Row("numeric", _plain(compute.sum)),
    "prod": _Row("numeric", _plain(compute.prod)),
    "max": _Row("any", _plain(partial(compute.extreme, reducers.MAX))),
    "min": _Row("any", _plain(partial(compute.extreme, reducers.MIN))),
    "any": _Row("bool", _plain(partial(compute.extreme, reducers.MAX))),
    "all": _Row("bool", _plain(partial(compute.extreme, reducers.MIN))),
    "mean": _Row("numeric", _plain(compute.mean)),
    "variance": _Row("floating-point", _variance),
    "logsumexp": _Row("floating-point", _plain(compute.logsumexp)),
    "argmax": _Row("any", _arg),
    "argmin": _Row("any", _arg),
    "comm_reduce": _Row("any", _through_reducer),
}


def _register(name: str, row: _Row) -> Operator:
    def infer(call: relax.Call) -> tvm.ir.Type:
        attrs = call.attrs
        data, *others = [operand(arg, f"{name}: data") for arg in call.args]
        if not _DTYPE_CLASSES[row.accepts](data.dtype):
            raise TypeError(f"{name}: data must be {row.accepts}, not {data.dtype}")
        # variance's second argument is the mean; any other is one more field to reduce.
        expected = (
            compute.reduced_shape(data.shape, attrs.axes, True)
            if name == "variance"
            else data.shape
        )
        for other in others:
            if other.ndim != data.ndim or builtins.any(
                map(provably_different, other.shape, expected)
            ):
                raise ValueError(f"{name}: an input has shape {other.shape}, not {expected}")
        if attrs.index_dtype:
            _check_index_dtype(
                name, attrs.index_dtype, [data.shape[axis] for axis in attrs.axes], data.ndim
            )
        shape = compute.reduced_shape(data.shape, attrs.axes, attrs.keepdims)
        if name == "comm_reduce":
            Reducer.by_name[attrs.reducer].check([field.dtype for field in [data, *others]])
        if name == "comm_reduce" and others:
            return tvm.ir.TupleType([tensor_type(shape, field.dtype) for field in [data, *others]])
        return tensor_type(shape, attrs.index_dtype or data.dtype)

    def lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        def tensors(*data: te.Tensor) -> Any:
            return row.compute(list(data), list(call.attrs.axes), call.attrs)

        return builder.call_te(tensors, *call.args, primfunc_name_hint=name)

    return Operator(name, infer, lower)


def _check_index_dtype(name: str, dtype: str, extents: Sequence[Any], rank: int) -> None:
    count = static(product(extents))
    if dtype not in ("int32", "int64"):
        raise TypeError(f"{name}: dtype must be int32 or int64, not {dtype}")
    if rank == 0 or count == 0:
        raise ValueError(f"{name}: data has no elements to choose among along axis")
    if dtype == "int32" and (count or 0) > 1 << 31:
        raise ValueError(f'{name}: {count} positions do not fit int32; pass dtype="int64"')


OPERATORS = {name: _register(name, row) for name, row in _TABLE.items()}


def normalize_axes(axis: Axis, rank: int, exclude: bool = False) -> list[int]:
    """The axes to reduce. As in Relay, an empty list means all of them."""
    named = [axis] if isinstance(axis, numbers.Integral) else list(() if axis is None else axis)  # type: ignore[arg-type]
    if not named:
        if exclude:
            raise ValueError("exclude=True needs an axis to keep")
        return list(range(rank))
    for entry in named:
        if not -rank <= int(entry) < rank:
            raise ValueError(f"axis {entry} is out of range for data of rank {rank}")
    chosen = {int(entry) % rank for entry in named}
    return [candidate for candidate in range(rank) if (candidate in chosen) != exclude]


def _call(
    name: str, data: Sequence[Any], axis: Axis, keepdims: bool, exclude: bool, **attrs: Any
) -> relax.Call:
    tensors = [as_tensor(tensor) for tensor in data]
    axes = normalize_axes(axis, operand(tensors[0], f"{name}: data").ndim, exclude)
    return OPERATORS[name](*tensors, attrs=ReduceAttrs(axes=axes, keepdims=bool(keepdims), **attrs))


def _reduction(name: str, doc: str) -> Callable[..., relax.Call]:
    def reduction(
        data: Any, axis: Axis = None, keepdims: bool = False, exclude: bool = False
    ) -> relax.Call:
        return _call(name, [data], axis, keepdims, exclude)

    reduction.__name__, reduction.__qualname__, reduction.__doc__ = name, name, doc
    return reduction


def _arg_reduction(name: str, doc: str) -> Callable[..., relax.Call]:
    def reduction(
        data: Any,
        axis: Axis = None,
        keepdims: bool = False,
        exclude: bool = False,
        select_last_index: bool = False,
        dtype: str = "int32",
    ) -> relax.Call:
        reducer = reducers.ARG[name, bool(select_last_index)].name
        return _call(name, [data], axis, keepdims, exclude, reducer=reducer, index_dtype=dtype)

    reduction.__name__, reduction.__qualname__, reduction.__doc__ = name, name, doc
    return reduction


sum = _reduction("sum", "The sum over `axis`; integers wrap.")
prod = _reduction("prod", "The product over `axis`; integers wrap.")
max = _reduction("max", "The largest value over `axis`; NaN propagates.")
min = _reduction("min", "The smallest value over `axis`; NaN propagates.")
any = _reduction("any", "Whether any value over `axis` is true.")
all = _reduction("all", "Whether every value over `axis` is true.")
mean = _reduction("mean", "The mean over `axis`; an integer mean is truncated toward zero.")
argmax = _arg_reduction("argmax", "The position of the largest value; NaN is skipped.")
argmin = _arg_reduction("argmin", "The position of the smallest value; NaN is skipped.")


def variance(
    data: Any,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
    with_mean: Any = None,
) -> relax.Call:
    """The variance over `axis`. `with_mean` is a mean already computed with `keepdims=True`."""
    inputs = [data] if with_mean is None else [data, with_mean]
    return _call("variance", inputs, axis, keepdims, exclude, unbiased=bool(unbiased))


def std(
    data: Any,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
) -> relax.Expr:
    """The standard deviation over `axis`."""
    return as_tensor(relax.op.sqrt(variance(data, axis, keepdims, exclude, unbiased)))


def logsumexp(data: Any, axis: Axis = None, keepdims: bool = False) -> relax.Call:
    """log(sum(exp(data))) over `axis`, without overflow."""
    return _call("logsumexp", [data], axis, keepdims, False)


def collapse_sum_to(data: Any, shape: int | Sequence[Any]) -> relax.Expr:
    """Sum `data` down to `shape`, undoing a broadcast from it."""
    data = as_tensor(data)
    source = operand(data, "collapse_sum_to: data").shape
    target = [shape] if isinstance(shape, int) else list(shape)
    added = len(source) - len(target)
    changed = [
        added + i
        for i, (a, b) in enumerate(zip(source[added:], target, strict=False))
        if not provably_equal(a, b)
    ]
    if added < 0 or builtins.any(static(target[axis - added]) != 1 for axis in changed):
        raise ValueError(f"collapse_sum_to: shape {target} does not broadcast to {source}")
    total = OPERATORS["sum"](data, attrs=ReduceAttrs(axes=[*range(added), *changed]))
    return as_tensor(relax.op.reshape(total, target))


def comm_reducer(
    combine: Callable[[Any, Any], Any], identity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """Turn a commutative, associative `combine` into a reducer.

    Called on tensors, the result is a graph operator with `axis`, `keepdims` and `exclude`. Called
    on elements inside `te.compute`, it takes `axis=` reduce axes and an optional `where=`. Either
    way a tuple of inputs gives a tuple, and `combine` then sees tuples.
    """
    reducer = Reducer(combine, identity, name)

    def reduction(
        data: Any,
        axis: Any = None,
        keepdims: bool = False,
        exclude: bool = False,
        where: Any = None,
    ) -> Any:
        data = list(data.fields) if isinstance(data, relax.Tuple) else data
        fields = list(data) if isinstance(data, tuple | list) else [data]
        loops = axis if isinstance(axis, tuple | list) else [axis]
        if loops and isinstance(loops[0], tirx.IterVar):
            results = reducer.reduce(fields, loops, where)
            return results[0] if len(results) == 1 else tuple(results)
        if where is not None:
            raise TypeError(
                f"{name}: `where` applies inside te.compute; mask tensors with relax.op.where"
            )
        return _call("comm_reduce", fields, axis, keepdims, exclude, reducer=reducer.name)

    return reduction
