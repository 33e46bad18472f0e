"""The Relax function under construction, and the ways in which converters add to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from relay_sparse.errors import InvalidModelError
from relay_sparse.kernels import guards
from relay_sparse.kernels.scalars import INDEX, Expr, as_index, find_all, folded, product, unravel
from relay_sparse.ops.registry import constant_array
from relay_sparse.runtime.strings import STORAGE, STRING

from . import limits
from .model import Model
from .symbolic import all_of, clamp, counted_axis, is_static, require, select, shape_text, support
from .validation import check_shape

# A tensor: a Relax expression, or an array if its elements are known while importing. An array of
# dtype object holds integers of which some are symbolic, such as the shape of an open batch.
Value = Any
Rule = tuple[Expr, str]  # A condition, and what is wrong if it fails.

_INLINE_ELEMENTS = 16
OPAQUE = 8
# TVM assumes that symbolic extents are not negative, so signed integers are stored shifted.
_SIGN_OFFSET = 2**41
_CHOICES = (tirx.Select, tirx.Min, tirx.Max)


@dataclass
class State:
    """A tensor that lives from run to run: `main` takes `parameter` and returns `latest`."""

    name: str
    tensor: int
    initial: float | None  # None stands for random bits.
    parameter: relax.Var
    latest: Value


@dataclass(frozen=True)
class HashTable:
    """Constant keys and values, in the order of `kernels.hashing`."""

    key_dtype: str
    value_dtype: str
    keys: np.ndarray
    values: np.ndarray
    starts: np.ndarray


def storage_dtype(dtype: str) -> str:
    """Relax has no complex numbers; as int64 they pass through every operator that moves data."""
    return {"complex64": "int64", STRING: STORAGE}.get(dtype, dtype)


class Graph:
    """Emits one Relax function.

    If it `owns_parameters`, weights and states become parameters of that function. Otherwise the
    parameters are fixed, as for a subgraph or under TVM's importer, and weights become constants.
    """

    def __init__(self, builder: relax.BlockBuilder, model: Model, owns_parameters: bool) -> None:
        self.builder = builder
        self.model = model
        self.weights: dict[relax.Var, tvm.runtime.Tensor] = {}
        self.states: dict[object, State] = {}
        self.hash_tables: dict[str, HashTable] = {}
        self.segment_counts: dict[relax.Expr, Expr] = {}  # by ids, so that their sums share a size
        self.opcode = "tensor"  # The current operator's, for kernel names and error messages.
        self._owns_parameters = owns_parameters
        self._symbols: set[tirx.Var] = set()
        self._settled: dict[Any, list[tirx.Var]] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._bytes_limit = limits.decoded_bytes(len(model.content))
        self._bytes_used = 0
        self._shared: dict[int, relax.Expr] = {}
        self._caller: Graph | None = None

    def nested(self) -> Graph:
        """The graph of a function that this one calls. It shares the limits and the states."""
        inner = Graph(self.builder, self.model, owns_parameters=False)
        inner._caller = self
        inner.opcode = self.opcode
        inner.states = {key: replace(state) for key, state in self.states.items()}
        inner.hash_tables = self.hash_tables
        return inner

    @property
    def is_nested(self) -> bool:
        """Whether this is a branch or a loop's body, which a run may skip."""
        return self._caller is not None

    def reserve(self, size: int) -> None:
        """Accounts for `size` bytes of constants that are about to be made."""
        if self._caller is not None:
            return self._caller.reserve(size)
        self._bytes_used += size
        require(
            self._bytes_used <= self._bytes_limit,
            f"the decoded weights pass the limit of {self._bytes_limit} bytes for this file's size",
        )

    def expr(self, value: Value, dtype: str | None = None) -> relax.Expr:
        """`value` as a variable or a constant. Symbolic integers are int64 or `dtype`."""
        if dtype is not None and self.dtype(value) == INDEX != storage_dtype(dtype):
            is_constant = isinstance(value, np.ndarray) and value.dtype != object
            value = value.astype(dtype) if is_constant else relax.op.astype(self.expr(value), dtype)
        if isinstance(value, np.ndarray) and value.dtype != object and id(value) in self._shared:
            return self._shared[id(value)]
        if isinstance(value, np.ndarray | np.generic):
            return self._constant(np.asarray(value))
        if isinstance(value, relax.Var | tvm.ir.GenericConst):
            return value
        return self.builder.emit(value)

    @contextmanager
    def sharing(self, made: Sequence[tuple[Value, relax.Expr]]) -> Iterator[None]:
        """In this scope, `expr` reuses the expressions in `made` instead of adding weights."""
        outer = self._shared
        self._shared = outer | {id(value): expr for value, expr in made}
        yield
        self._shared = outer

    def shape(self, value: Value) -> list[Expr]:
        if isinstance(value, np.ndarray):
            return list(value.shape)
        return [folded(extent) for extent in self.builder.normalize(value).ty.shape.values]

    def dtype(self, value: Value) -> str:
        if isinstance(value, np.ndarray):
            return INDEX if value.dtype == object else str(value.dtype)
        return str(self.builder.normalize(value).ty.dtype)

    def _constant(self, array: np.ndarray) -> relax.Expr:
        if array.dtype == object:
            return self.expr(self.generate(array.shape, lambda index: _element_at(array, index)))
        self.reserve(array.nbytes)
        array = np.require(array, requirements="C").view(storage_dtype(str(array.dtype)))
        is_shape_like = array.size <= _INLINE_ELEMENTS and array.dtype.kind == "i"
        tensor = tvm.runtime.tensor(array)
        if not self._owns_parameters or array.ndim == 0 or (is_shape_like and array.itemsize > 2):
            return relax.const(tensor, str(array.dtype))
        name = f"_param_{len(self.weights) + 1}"
        parameter = relax.Var(name, relax.TensorType(array.shape, str(array.dtype)))
        self.weights[parameter] = tensor
        return parameter

    def state(
        self,
        key: object,
        name: str,
        tensor: int,
        shape: Sequence[Expr],
        dtype: str,
        initial: int | None,
    ) -> State:
        """The state called `key`, declared on its first use."""
        if key not in self.states and self._caller is not None:
            # Declare it in the caller, which then converts this function again with the state as
            # a parameter. Zeros stand in for it during this first attempt.
            state = self._caller.state(key, name, tensor, shape, dtype, initial)
            stand_in = relax.op.zeros(state.parameter.ty.shape, storage_dtype(dtype))
            self.states[key] = replace(state, latest=self.expr(stand_in))
        if key not in self.states:
            support(self._owns_parameters, "state under TVM's from_tflite; use relay_sparse's")
            support(is_static(*shape), "state with an open dimension")
            identifier = f"t{tensor}" if key == (0, tensor) else f"state{len(self.states)}"
            parameter = relax.Var(identifier, relax.TensorType(shape, storage_dtype(dtype)))
            self.states[key] = State(name, tensor, initial, parameter, parameter)
        return self.states[key]

    def kernel(self, build: Callable[..., Any], *values: Value) -> relax.Expr:
        """A call to the kernel `build(*te_tensors)`, which may use any symbolic extent in scope."""
        operands = [self.expr(value) for value in values]
        inputs = [
            te.placeholder([as_index(n) for n in self.shape(x)], self.dtype(x), f"input{position}")
            for position, x in enumerate(operands)
        ]
        results = build(*inputs)
        outputs = [results] if isinstance(results, te.Tensor) else list(results)
        function = te.create_prim_func([*inputs, *outputs], INDEX)
        if self._symbols:
            bound = {n for tensor in inputs + outputs for n in tensor.shape if n in self._symbols}
            extents = [n for tensor in inputs + outputs for n in tensor.shape]
            used = dict.fromkeys(find_all([*extents, function.body], tirx.Var))
            free = [symbol for symbol in used if symbol in self._symbols and symbol not in bound]
            function = te.create_prim_func([*inputs, *free, *outputs], INDEX)
            function = tvm.s_tir.renew_defs(function)
            operands += free
            if free:  # TVM cannot fuse a kernel that takes scalars.
                function = function.with_attr("op_pattern", OPAQUE)
        # The prefix keeps a kernel from taking the name of a C function, such as `exp`.
        label = "tflite_" + re.sub(r"[^a-z0-9]", "_", self.opcode.lower())
        name = self.builder.add_func(function.without_attr("global_symbol"), label)
        types = [relax.TensorType(list(out.shape), str(out.dtype)) for out in outputs]
        return relax.call_tir(name, operands, types)

    def kernels(self, build: Callable[..., Any], *values: Value) -> list[relax.Expr]:
        """The outputs of a `kernel` that has several."""
        results = self.expr(self.kernel(build, *values))
        return [relax.TupleGetItem(results, i) for i in range(len(results.ty.fields))]

    def generate(
        self, shape: Sequence[Expr], element: Callable[..., Expr], *values: Value
    ) -> relax.Expr:
        """The tensor whose element at `index` is `element(index, *te_tensors)`."""
        extents = [as_index(extent) for extent in shape]

        def build(*tensors: te.Tensor) -> te.Tensor:
            return te.compute(extents, lambda *index: element(list(index), *tensors))

        return self.kernel(build, *values)

    def checked(self, value: Value, valid: Callable[[Expr, Expr], Expr], problem: str) -> Value:
        """`value`, or IndexError at run time unless `valid(element, position)` always holds."""
        if isinstance(value, np.ndarray) and value.dtype != object:
            entries = enumerate(value.ravel().tolist())
            if all(self.simplify(valid(element, i)) is True for i, element in entries):
                return value
        message = f"{self.opcode}: {problem}"
        return self.kernel(lambda data: guards.checked_copy(data, valid, message), value)

    def declare(self, extent: Expr) -> None:
        """Makes the symbols in an input's extent known."""
        for symbol in find_all(extent, tirx.Var):
            if symbol not in self._symbols:
                self._symbols.add(symbol)
                self._analyzer.update(symbol, tvm.sym.ConstIntBound(0, 2 * _SIGN_OFFSET))

    def new_symbol(self) -> tirx.Var:
        symbol = tirx.Var(f"n{len(self._symbols)}", INDEX)
        self.declare(symbol)
        return symbol

    def simplify(self, value: Expr) -> Expr:
        """A Python int or bool where `value` does not depend on the run."""
        if is_static(value):
            return value
        value = self._analyzer.simplify(tirx.convert(value))
        is_truth = isinstance(value, tirx.IntImm) and str(value.ty.dtype) == "bool"
        return bool(value.value) if is_truth else folded(value)

    def same(self, a: Sequence[Expr], b: Sequence[Expr]) -> bool:
        """Whether two shapes are equal in every run."""
        return len(a) == len(b) and all(
            self.simplify(m == n) is True for m, n in zip(a, b, strict=True)
        )

    def extents(self, vector: Value) -> list[tirx.Var]:
        """New symbols for the elements of a non-negative int64 vector, for use in shapes."""
        vector = self.expr(vector)
        symbols = [self.new_symbol() for _ in range(self.shape(vector)[0])]
        shape = self.builder.emit(relax.op.tensor_to_shape(vector))
        self.builder.match_cast(shape, relax.ShapeType(symbols))
        return symbols

    def integers(self, value: Value) -> list[Expr]:
        """The elements of a small integer tensor, whether constant or computed by the model."""
        shape = self.shape(value)
        require("int" in self.dtype(value), f"expected integers, not {self.dtype(value)}")
        support(is_static(*shape), "a list of sizes or axes whose length is open")
        count = product(shape)
        require(count <= limits.MAX_OPERATOR_TENSORS, f"{count} sizes or axes are too many")
        if isinstance(value, np.ndarray):
            return list(value.ravel().tolist())
        if count == 0:
            return []

        def shifted(index: list[Expr], source: te.Tensor) -> Expr:
            element = as_index(source(*unravel(index[0], shape)))
            return clamp(element, -_SIGN_OFFSET, _SIGN_OFFSET) + _SIGN_OFFSET

        symbols = self.extents(self.generate([count], shifted, value))
        known = self._constant_elements(value) if len(shape) == 1 else [None] * count
        return [n - _SIGN_OFFSET if k is None else k for n, k in zip(symbols, known, strict=True)]

    def _constant_elements(self, vector: relax.Expr) -> list[int | None]:
        """The constants in a concatenation such as [count, 7, 7, 64], and None for the rest."""
        source = vector
        while isinstance(source, relax.Var):
            source = self.builder.lookup_binding(source)
        if source is not None and (array := constant_array(source)) is not None:
            return list(array.tolist())
        if isinstance(source, relax.Call) and source.op == tvm.ir.Op.get("relax.concat"):
            return [n for part in source.args[0].fields for n in self._constant_elements(part)]
        return [None] * self.shape(vector)[0]

    def settle(self, shape: Sequence[Expr], *rules: Rule) -> list[Expr]:
        """Checks `rules` and that `shape` is valid, and returns the shape to use for the result.

        What cannot be decided now is checked at run time, before the result's extents are set.
        """
        shape = self._named(shape, rules)
        check_shape([extent if is_static(extent) else 1 for extent in shape], "the result")
        return shape

    def _named(self, shape: Sequence[Expr], rules: Sequence[Rule]) -> list[Expr]:
        shape = [self.simplify(extent) for extent in shape]
        nonnegative = all_of(*(extent >= 0 for extent in shape if not is_static(extent)))
        undecided = self._undecided([*rules, (nonnegative, "a dimension is negative")])
        # An extent with a min, max or select becomes a new symbol, or later shapes would nest them.
        if not undecided and not any(find_all(shape, choice) for choice in _CHOICES):
            return shape
        axes = [i for i, n in enumerate(shape) if not (is_static(n) or isinstance(n, tirx.Var))]
        names = self._checked_extents([shape[axis] for axis in axes] or [0], undecided)
        for axis, symbol in zip(axes, names, strict=False):
            shape[axis] = symbol
        return shape

    def _undecided(self, rules: Sequence[Rule]) -> list[Rule]:
        """The rules that only a run can decide. One that is known to fail is an error now."""
        undecided = []
        for condition, problem in rules:
            condition = self.simplify(condition)
            if not is_static(condition):
                undecided.append((condition, f"{self.opcode}: {problem}"))
            elif not condition:
                raise InvalidModelError(problem)
        return undecided

    def _checked_extents(self, extents: Sequence[Expr], rules: Sequence[Rule]) -> list[tirx.Var]:
        """Equal extents under equal rules share their symbols, and are checked once."""
        parts = [*map(as_index, extents)], [tirx.convert(condition) for condition, _ in rules]
        key = tvm_ffi.StructuralKey(tvm_ffi.convert(parts))
        if key not in self._settled:
            vector = self.kernel(lambda: guards.checked_extents(extents, rules))
            self._settled[key] = self.extents(vector)
        return self._settled[key]

    def axes(self, axes: Sequence[Expr], rank: int) -> list[Expr]:
        """Checks that `axes` are in range, and makes negative ones count from the front."""
        counted = [counted_axis(axis, rank) for axis in axes]
        return self._named([axis for axis, _ in counted], [rule for _, rule in counted])

    def with_shape(self, value: Value, shape: Sequence[Expr]) -> Value:
        """`value`, which must have `shape`; open extents are compared at run time."""
        actual = self.shape(value)
        if self.same(actual, shape):
            return value
        problem = f"expected an operand of shape {shape_text(shape)}, not {shape_text(actual)}"
        require(len(actual) == len(shape), problem)
        equal = (
            (have == want, f"{problem}: the sizes along axis {axis} differ")
            for axis, (have, want) in enumerate(zip(actual, shape, strict=True))
        )
        return self.view(value, shape, *equal)

    def view(self, value: Value, shape: Sequence[Expr], *rules: Rule) -> relax.Expr:
        """Checks `rules`, and then views the memory of `value` as a tensor of `shape`.

        A `match_cast` would not do: TVM drops one between two open extents, and is then unable to
        lower the operator that needed them equal.
        """
        undecided = self._undecided(rules)
        # The offset is 0. It comes from the check so that no pass can move the view before that.
        offset = self._checked_extents([0], undecided)[0] if undecided else None
        extents = relax.ShapeExpr([as_index(n) for n in shape])
        return self.expr(relax.op.memory.view(self.expr(value), extents, None, offset))


def _element_at(array: np.ndarray, index: Sequence[Expr]) -> Expr:
    result = as_index(0)
    for position in np.ndindex(array.shape):
        here = all_of(*(i == p for i, p in zip(index, position, strict=True)))
        result = select(here, as_index(array[position]), result)
    return result
