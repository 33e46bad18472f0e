"""The steps of quantised layers, and quantised addition. `quantized_layers` puts them together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm_ffi.dataclasses import py_class

from ..kernels import qnn as arithmetic
from ..kernels import quantized_loops as compute
from ..kernels.qnn import DynamicRange, Rounding, Scheme
from ..kernels.scalars import Expr, provably_different, static
from . import reduce
from .registry import Operator, as_tensor, operand, tensor_type


@py_class("relay_sparse.QuantizedAttrs")
class QuantizedAttrs(tvm.ir.Attrs):
    """Of a product or of a step. Each operator says which of these it reads."""

    input_zero_point: int = 0
    weight_zero_point: int = 0
    weight_bits: int = 8  # With 4 or 2, the weights are bytes, packed along their last axis.
    scheme: str = Scheme.NONE.value
    rounding: str = Rounding.FLOAT.value
    output_zero_point: int = 0
    bounds: tuple[int, ...] = ()  # Of the stored output.
    out_dtype: str = ""


@py_class("relay_sparse.QuantizedConvAttrs")
class QuantizedConvAttrs(QuantizedAttrs):
    strides: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


@py_class("relay_sparse.BlockwiseAttrs")
class BlockwiseAttrs(tvm.ir.Attrs):
    weight_bits: int
    scheme: str = Scheme.NONE.value
    weight_zero_point: float = 0.0


@py_class("relay_sparse.RoundToInt4Attrs")
class RoundToInt4Attrs(tvm.ir.Attrs):
    levels: float


@py_class("relay_sparse.QuantizedAddAttrs")
class QuantizedAddAttrs(tvm.ir.Attrs):
    multipliers: tuple[int, ...]
    offset: int
    shift: int
    output_zero_point: int
    bounds: tuple[int, ...]


def _shapes(call: relax.Call, name: str, rank: int, groups: int) -> tuple[Any, Any]:
    """Those of the data and of the unpacked weight, which must fit each other."""
    data, weight = operand(call.args[0], f"{name}: data"), operand(call.args[1], f"{name}: weight")
    shape = [*weight.shape[:-1], *(n * (8 // call.attrs.weight_bits) for n in weight.shape[-1:])]
    if {data.ndim, weight.ndim} != {rank} or provably_different(shape[-1] * groups, data.shape[-1]):
        raise ValueError(f"{name}: weight {shape} does not fit data {list(data.shape)}")
    return data.shape, shape


def conv2d_shape(call: relax.Call) -> list[Expr]:
    """The shape of the result of any quantised convolution."""
    return compute.conv2d_shape(*_shapes(call, "conv2d", 4, call.attrs.groups), call.attrs)


def dense_shape(call: relax.Call) -> list[Expr]:
    """The shape of the result of any quantised product."""
    data, weight = _shapes(call, "dense", 2, 1)
    return [data[0], weight[0]]


def _data_dtype(call: relax.Call) -> str:
    return operand(call.args[0], "data").dtype


def _infer_sums(shape: Callable[[relax.Call], list[Expr]]) -> Any:
    return lambda call: tensor_type(shape(call), compute.sum_dtype(_data_dtype(call)))


def _infer_unpack(call: relax.Call) -> relax.TensorType:
    *outer, length = operand(call.args[0], "unpack: weight").shape
    return tensor_type([*outer, length * (8 // call.attrs.weight_bits)], "int8")


def _infer_blockwise(call: relax.Call) -> relax.TensorType:
    data, weight = (operand(arg, "blockwise product").shape for arg in call.args[:2])
    return tensor_type([data[0], weight[1]], "float32")


def _infer_add(call: relax.Call) -> tvm.ir.Type:
    return as_tensor(relax.op.add(*call.args)).ty


def _operator(name: str, infer: Any, kernel: Any) -> Operator:
    def lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return builder.call_te(
            lambda *tensors: kernel(*tensors, call.attrs), *call.args, primfunc_name_hint=name
        )

    return Operator(name, infer, lower)


def _step(name: str, dtype: str | None, formula: Callable[..., Expr]) -> Operator:
    """`formula(attrs, *elements)`, with the other operands broadcast to the first.

    The result is of `dtype`, or if that is None of the attribute `out_dtype`.
    """

    def infer(call: relax.Call) -> relax.TensorType:
        full, *others = (operand(arg, f"{name}: an operand").shape for arg in call.args)
        for shape in others:
            pairs = zip(reversed(shape), reversed(full), strict=False)
            if len(shape) > len(full) or any(
                static(n) != 1 and provably_different(n, whole) for n, whole in pairs
            ):
                raise ValueError(f"{name}: {list(shape)} does not broadcast to {list(full)}")
        return tensor_type(full, dtype or call.attrs.out_dtype)

    def kernel(*arguments: Any) -> Any:
        *tensors, attrs = arguments
        return compute.elementwise(lambda *elements: formula(attrs, *elements), *tensors)

    return _operator(name, infer, kernel)


def _requantized(attrs: QuantizedAttrs, total: Expr, bias: Expr, *factors: Expr) -> Expr:
    bounds = arithmetic.centred_bounds(attrs)
    centred = arithmetic.requantize(total + bias, factors, attrs.rounding, *bounds)
    return (centred + attrs.output_zero_point).astype(attrs.out_dtype)


def _range_step(field: str) -> Operator:
    def formula(attrs: QuantizedAttrs, low: Expr, high: Expr) -> Expr:
        return getattr(arithmetic.dynamic_range(low, high, attrs.scheme), field)

    return _step(f"qnn_dynamic_{field}", "int32" if field == "zero_point" else "float32", formula)


CONV2D = _operator(
    "qnn_conv2d", lambda call: tensor_type(conv2d_shape(call), _data_dtype(call)), compute.conv2d
)
CONV2D_ACCUMULATE = _operator(
    "qnn_conv2d_accumulate", _infer_sums(conv2d_shape), compute.conv2d_accumulate
)
DENSE_ACCUMULATE = _operator(
    "qnn_dense_accumulate", _infer_sums(dense_shape), compute.dense_accumulate
)
# (float rows, packed weights [bytes, units], scales [blocks, units]) -> float32 sums
BLOCKWISE_ACCUMULATE = _operator(
    "qnn_blockwise_accumulate", _infer_blockwise, compute.blockwise_accumulate
)
UNPACK = _operator("qnn_unpack", _infer_unpack, compute.unpack)
ADD = _operator("qnn_add", _infer_add, compute.add)
# (sums, bias, *factor tables), by `rounding`, `output_zero_point`, `bounds` and `out_dtype`
REQUANTIZE = _step("qnn_requantize", None, _requantized)
# These take the operands of the functions of the same names in kernels/qnn.py.
QUANTIZE_DYNAMIC = _step(
    "qnn_quantize_dynamic",
    "int8",
    lambda attrs, x, factor, zero: arithmetic.quantize_dynamic(x, factor, zero, attrs.scheme),
)
DEQUANTIZE_SUM = _step("qnn_dequantize_sum", "float32", lambda _, *x: arithmetic.dequantize_sum(*x))
ROUND_TO_INT4 = _step(
    "qnn_round_to_int4",
    "float32",
    lambda attrs, x, largest: arithmetic.round_to_int4(x, largest, attrs.levels),
)
_RANGE_STEPS = [_range_step(field) for field in DynamicRange._fields]


def make_attrs(kind: type, **options: Any) -> Any:
    """Attributes from options that may hold NumPy's or TVM's integers."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return str(value)
        return _ints(value) if isinstance(value, Iterable) else int(value)

    return kind(**{name: plain(value) for name, value in options.items()})


def _ints(values: Iterable[int]) -> list[int]:
    return [int(value) for value in values]


def conv2d(
    data: Any, weight: Any, bias: Any, scale: Any, *, bounds: Sequence[int], **options: Any
) -> relax.Call:
    """An 8-bit NHWC convolution with OHWI weights, an int32 bias and a float32 scale per channel.

    The result is round-half-even(float32(sum + bias) * scale) + output_zero_point, within `bounds`.
    """
    attrs = make_attrs(QuantizedConvAttrs, bounds=bounds, **options)
    return CONV2D(*map(as_tensor, (data, weight, bias, scale)), attrs=attrs)


def conv2d_accumulate(data: Any, weight: Any, **options: Any) -> relax.Call:
    """Sums of (data - input_zero_point) * (weight - weight_zero_point); int64 for int16 data."""
    attrs = make_attrs(QuantizedConvAttrs, **options)
    return CONV2D_ACCUMULATE(as_tensor(data), as_tensor(weight), attrs=attrs)


def dense_accumulate(
    data: Any, weight: Any, input_zero_point: int = 0, weight_zero_point: int = 0
) -> relax.Call:
    """(data - input_zero_point) @ (weight - weight_zero_point).T; int64 for int16 data."""
    attrs = QuantizedAttrs(
        input_zero_point=int(input_zero_point), weight_zero_point=int(weight_zero_point)
    )
    return DENSE_ACCUMULATE(as_tensor(data), as_tensor(weight), attrs=attrs)


def dynamic_range(
    emit: Callable[[relax.Expr], relax.Expr], data: relax.Expr, axes: Sequence[int], scheme: str
) -> DynamicRange:
    """How to quantise each slice of `data` along `axes`, which the results keep with size 1."""
    ends = [emit(end(data, axes, keepdims=True)) for end in (reduce.min, reduce.max)]
    attrs = QuantizedAttrs(scheme=str(scheme))
    return DynamicRange(*(emit(step(*ends, attrs=attrs)) for step in _RANGE_STEPS))


def quantize_dynamic(data: relax.Expr, ranges: DynamicRange, scheme: str) -> relax.Call:
    attrs = QuantizedAttrs(scheme=str(scheme))
    return QUANTIZE_DYNAMIC(data, ranges.multiplier, ranges.zero_point, attrs=attrs)


def add(
    a: Any,
    b: Any,
    multipliers: Sequence[int],
    offset: int,
    shift: int,
    output_zero_point: int,
    bounds: Sequence[int],
) -> relax.Call:
    """((a * m0 + b * m1 + offset) >> shift) + output_zero_point in int32, within `bounds`."""
    attrs = QuantizedAddAttrs(
        multipliers=_ints(multipliers),
        offset=int(offset),
        shift=int(shift),
        output_zero_point=int(output_zero_point),
        bounds=_ints(bounds),
    )
    return ADD(as_tensor(a), as_tensor(b), attrs=attrs)
