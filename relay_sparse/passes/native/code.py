"""Writing C-like functions in TIR. Every address is an int64, and every function returns a status.

These functions skip TVM's optimising passes, which assume buffers and loops, and go to LLVM as is.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx

from ...kernels.builder import Kernel
from ...kernels.scalars import INDEX, Expr, as_index

WORD = 8
ALIGNMENT = 64  # Kernels assume it of every tensor.
STATUS = "int32"
_INT64_ELEMENT = 17  # The field of `tvm_struct_get` that indexes an array of int64.


def aligned(size: Expr) -> Expr:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def pointer(address: Expr, kind: Any = "handle") -> Expr:
    return tirx.reinterpret(kind, as_index(address).astype("uint64"))


def address_of(handle: Expr) -> Expr:
    return as_index(tirx.reinterpret("uint64", handle))


def word(address: Expr, index: Expr = 0) -> Expr:
    """The int64 at `address + 8 * index`."""
    return tirx.tvm_struct_get(pointer(address), as_index(index), _INT64_ELEMENT, INDEX)


def c(function: str, *arguments: Any, returns: str = INDEX) -> Expr:
    """A call of a C function."""
    values = (as_index(x) if isinstance(x, int) else x for x in arguments)
    return tirx.call_extern(returns, function, *values)


def text(content: str) -> Expr:
    """The address of a C string. TIR can only pass one to a function, and LLVM drops this call."""
    return address_of(c("strstr", content, "", returns="handle"))


def call(function: tvm.ir.GlobalVar, *arguments: Expr) -> Expr:
    values = [as_index(x) if isinstance(x, int) else x for x in arguments]
    return tvm.ir.Call(function, values, ret_ty=STATUS)


class Code(Kernel):
    """The statements of one function."""

    def do(self, value: Expr) -> None:
        self.emit(tirx.Evaluate(value))

    def store(self, address: Expr, index: Expr, value: Expr) -> None:
        position, value = as_index(index), as_index(value)
        self.do(tirx.tvm_struct_set(pointer(address), position, _INT64_ELEMENT, value))

    def copy(self, destination: Expr, source: Expr, size: Expr) -> None:
        self.do(c("memcpy", pointer(destination), pointer(source), size, returns="handle"))

    def stack(self, words: int) -> Expr:
        return self.let(address_of(tirx.tvm_stack_alloca("shape", words)))

    def require(self, condition: Expr, kind: str, message: str) -> None:
        """Raise an error as a kernel does, and return."""
        self.emit(tirx.AssertStmt(condition, tvm.ir.StringImm(kind), [tvm.ir.StringImm(message)]))

    def run(self, status: Expr) -> None:
        """Make a call, and return if it failed."""
        with self.when(status != 0):
            self.do(tirx.tvm_throw_last_error())

    def function(self, parameters: list[tirx.Var]) -> tirx.PrimFunc:
        function = tirx.PrimFunc(parameters, self.finish(), tvm.ir.PrimType(STATUS))
        # TVM takes this from one function for the whole module. Without it, kernels are slower.
        return function.with_attr("tirx.noalias", True)


class Functions:
    """A module under construction."""

    def __init__(self) -> None:
        self.defined: dict[tvm.ir.GlobalVar, tirx.PrimFunc] = {}

    def add(self, name: str, function: tirx.PrimFunc) -> tvm.ir.GlobalVar:
        variable = tvm.ir.GlobalVar(name)
        self.defined[variable] = function
        return variable

    def private(self, body: Callable[..., None], **dtypes: str) -> tvm.ir.GlobalVar:
        """The function that `body(code, *parameters)` writes. Parameters are int64 unless named."""
        return self.add(f"native.{body.__name__}", define(body, parameter_names(body), **dtypes))

    def public(self, symbol: str, body: Callable[..., None], names: Sequence[str]) -> None:
        """Only others call it: another library's function of the same name could take its place."""
        self.add(symbol, define(body, names).with_attr("global_symbol", symbol))


def parameter_names(body: Callable[..., None]) -> list[str]:
    return list(inspect.signature(body).parameters)[1:]


def define(body: Callable[..., None], names: Sequence[str], **dtypes: str) -> tirx.PrimFunc:
    code, parameters = Code(), [tirx.Var(name, dtypes.get(name, INDEX)) for name in names]
    body(code, *parameters)
    return code.function(parameters)
