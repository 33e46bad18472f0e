"""Rewrite what TVM would print as wrong GPU source, or as source that does not compile."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...kernels.scalars import Expr, as_index, dtype_of, find_all

# The scalars that TVM's CUDA runtime can pass to a kernel.
ARGUMENT_DTYPES = frozenset({"int32", "int64", "uint32", "float32", "float64"})
_BIT_CASTS = {
    ("float32", "int32"): ("__float_as_int", "as_int"),
    ("float32", "uint32"): ("__float_as_uint", "as_uint"),
    ("float64", "int64"): ("(int64_t)__double_as_longlong", "as_long"),
    ("int32", "float32"): ("__int_as_float", "as_float"),
    ("uint32", "float32"): ("__uint_as_float", "as_float"),
    ("int64", "float64"): ("__longlong_as_double", "as_double"),
}
_HALF_FLOATS = ("float16", "bfloat16")
_MATH_FUNCTIONS = frozenset(
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp10 exp2 fabs floor "  # noqa: SIM905
    "fmod hypot log log10 log1p log2 nearbyint pow round rsqrt sigmoid sin sinh sqrt tan tanh "
    "trunc".split()
)


def spelling(cuda: str, opencl: str) -> str:
    return cuda if _is_cuda() else opencl


def printable(body: Any) -> Any:
    """The body of a launch, with the same meaning."""
    rules = [(tvm.ir.Call, _call), (tirx.FloatImm, _exact), (tirx.Cast, _cast)]
    rules.append(((tirx.Mod, tirx.FloorMod, tirx.FloorDiv), _remainder))
    return tvm_ffi.structural_map(body, rules)


def _is_cuda() -> bool:
    return bool(tvm.target.Target.current().kind.name == "cuda")


def _call(call: Expr) -> Expr:
    name = call.op.name.rpartition(".")[2]
    if name == "reinterpret" and tvm.ir.is_prim_expr(call.args[0]):
        return _bit_cast(call)
    if name in _MATH_FUNCTIONS and dtype_of(call) in _HALF_FLOATS:
        # CUDA lacks many functions of half floats, and only approximates the others.
        widened = [argument.astype("float32") for argument in call.args]
        return _cast(tirx.Cast(call.ty, tirx.call_intrin("float32", call.op, *widened)))
    return call


def _remainder(operation: Expr) -> Expr:
    """TVM cannot print the remainder or the floored quotient of half floats."""
    if dtype_of(operation) not in _HALF_FLOATS:
        return operation
    widened = type(operation)(operation.a.astype("float32"), operation.b.astype("float32"))
    return _cast(tirx.Cast(operation.ty, widened))


def _bit_cast(call: Expr) -> Expr:
    """TVM reinterprets a value by taking its address, which a constant does not have."""
    names = _BIT_CASTS.get((dtype_of(call.args[0]), dtype_of(call)))
    return tirx.call_pure_extern(dtype_of(call), spelling(*names), *call.args) if names else call


def _cast(cast: Expr) -> Expr:
    value = cast.value
    is_rounded_product = isinstance(value, tirx.Mul) and dtype_of(value) == "float64"
    if is_rounded_product and dtype_of(cast) == "float32" and _is_cuda():
        # This is how a kernel asks for a product that is rounded before it is added. nvcc would
        # narrow it to float32, and then fuse it with the sum.
        return tirx.Cast(cast.ty, tirx.call_pure_extern("float64", "__dmul_rn", value.a, value.b))
    if dtype_of(cast) in ARGUMENT_DTYPES or find_all(cast, tvm.ir.TensorLoad):
        return cast
    # TVM computes an expression that several launches share on the host, even one of a type that
    # it cannot pass to them. It leaves calls alone, and a call with no name prints as brackets.
    return tirx.Cast(cast.ty, tirx.call_pure_extern(dtype_of(value), "", value))


def _exact(number: Expr) -> Expr:
    """TVM prints a float64 with 15 decimals, which makes 1e-20 zero."""
    if dtype_of(number) != "float64" or float(f"{number.value:.15f}") == number.value:
        return number
    bits = as_index(np.float64(number.value).view(np.int64))
    return tirx.call_pure_extern("float64", spelling(*_BIT_CASTS["int64", "float64"]), bits)
