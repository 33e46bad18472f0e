"""Walks a subgraph's operators and calls each one's converter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import get_tensor_name

from relay_sparse.errors import InvalidModelError, UnsupportedOperatorError
from relay_sparse.runtime.strings import STORAGE, STRING

from . import arrays, idioms, limits
from . import converters as _converters  # noqa: F401  (fills the opcode table)
from .converters.strings import for_strings
from .graph import Graph, Value, storage_dtype
from .model import ABSENT, Model, OperatorDef, Subgraph, Tensor
from .node import Handle, Input, Node, Slot
from .reader import read_model
from .schema import TYPES
from .symbolic import is_static, require, support
from .table import CONVERTERS, Converter, check_operands
from .validation import check_index, check_shape

_RESULT_TYPE_OPTIONS = ("output_type", "out_type", "idx_out_type")


class OperatorConverter:
    """Converts a model's operators. Also serves as `op_converter` of TVM's own `from_tflite`.

    A subclass may set `converters` to a table of its own, to change opcodes for one import only.
    """

    converters: ClassVar[Mapping[str, Converter]] = CONVERTERS

    def __init__(self, model: Any, subgraph: Any, exp_tab: Any, ctx: relax.BlockBuilder) -> None:
        self._graph = Graph(ctx, read_model(model), owns_parameters=False)
        self._subgraph = self._graph.model.subgraphs[0]
        names = [get_tensor_name(subgraph, index) for index in self._subgraph.inputs]
        support(
            len(set(names)) == len(names),
            "inputs that share a name under TVM's from_tflite; use relay_sparse's",
        )
        self._inputs = [exp_tab.get_expr(name) for name in names]
        self._outputs: dict[int, Value] = {}

    def check_unsupported_ops(self) -> None:
        check_supported(self._graph.model, self._subgraph, self.converters)

    def convert_op_to_relax(self) -> None:
        outputs = Walker(self._graph, self.converters).convert_main(self._subgraph, self._inputs)
        self._outputs = dict(zip(self._subgraph.outputs, outputs, strict=True))

    def get_tensors(self, indices: Sequence[int]) -> list[int]:
        return [int(index) for index in indices]

    def get_tensor_expr(self, index: int) -> relax.Expr:
        return self._outputs[index]


def reachable_operators(model: Model, entry: Subgraph) -> list[OperatorDef]:
    """The operators of `entry` and of every subgraph that it calls."""
    pending, seen, operators = [entry], {entry.index}, []
    while pending:
        for operator in pending.pop().operators:
            operators.append(operator)
            for index in operator.called_subgraphs:
                if index not in seen:
                    check_index(index, len(model.subgraphs), "subgraph", operator)
                    seen.add(index)
                    pending.append(model.subgraphs[index])
    return operators


def check_supported(model: Model, entry: Subgraph, converters: Mapping[str, Converter]) -> None:
    missing = {operator.opcode for operator in reachable_operators(model, entry)} - set(converters)
    if missing:
        raise UnsupportedOperatorError(
            f"the model uses operators with no converter: {', '.join(sorted(missing))}. "
            "Add one with relay_sparse.frontend.register_operator"
        )


@contextmanager
def _blaming(operator: OperatorDef) -> Iterator[None]:
    try:
        yield
    except (InvalidModelError, UnsupportedOperatorError) as error:
        raise type(error)(f"{operator}: {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
        # Relax's type relations and NumPy reject operands that do not fit with these.
        reason = str(error).strip().partition("\n")[0]
        raise InvalidModelError(f"{operator} does not fit its operands: {reason}") from error


class Walker:
    """Converts a subgraph and those that it calls, within the limits on nesting and size."""

    def __init__(self, graph: Graph, converters: Mapping[str, Converter]) -> None:
        self._graph = graph
        self._converters: Mapping[str, Converter] = {**idioms.CONVERTERS, **converters}
        self._depth = 0
        self._inlined = 0

    def convert_main(self, subgraph: Subgraph, inputs: Sequence[relax.Var]) -> list[relax.Expr]:
        for variable in inputs:
            for extent in variable.ty.shape.values:
                self._graph.declare(extent)
        return [operand.expr for operand in self._convert(subgraph, inputs, "t")]

    def _inline(self, graph: Graph, called: int | Subgraph, inputs: Sequence[Value]) -> list[Input]:
        subgraph = graph.model.subgraphs[called] if isinstance(called, int) else called
        index = subgraph.index
        require(
            len(inputs) == len(subgraph.inputs),
            f"subgraph {index} takes {len(subgraph.inputs)} inputs, not {len(inputs)}",
        )
        require(
            self._depth < limits.MAX_SUBGRAPH_NESTING,
            f"subgraphs call themselves, or nest past the limit of {limits.MAX_SUBGRAPH_NESTING}",
        )
        self._inlined += len(subgraph.operators) + 1
        require(
            self._inlined <= limits.MAX_INLINED_OPERATORS,
            f"the called subgraphs pass the limit of {limits.MAX_INLINED_OPERATORS} operators",
        )
        self._depth += 1
        caller, opcode, self._graph = self._graph, graph.opcode, graph
        outputs = self._convert(subgraph, inputs, f"s{index}_t")
        self._graph, graph.opcode = caller, opcode
        self._depth -= 1
        return outputs

    def _convert(self, subgraph: Subgraph, inputs: Sequence[Value], prefix: str) -> list[Input]:
        graph, tensors = self._graph, subgraph.tensors
        operands = {
            index: Input(graph, tensors[index], value)
            for index, value in zip(subgraph.inputs, inputs, strict=True)
        }

        def operand(index: int) -> Input:
            if index not in operands:
                operands[index] = Input(graph, tensors[index], _stored_value(tensors[index]))
            return operands[index]

        for operator in idioms.simplified(subgraph):
            with _blaming(operator):
                arguments = [None if i == ABSENT else operand(i) for i in operator.inputs]
                results = self._call(Node(graph, subgraph, operator, self._inline), arguments)
                for index, result in zip(operator.outputs, results, strict=True):
                    value = self._bind(tensors[index], result, f"{prefix}{index}")
                    operands[index] = Input(graph, tensors[index], value)
        return [operand(index) for index in subgraph.outputs]

    def _call(self, node: Node, operands: list[Input | None]) -> list[Value]:
        support(node.operator.unsupported is None, str(node.operator.unsupported))
        converter = self._converters[node.operator.opcode]
        check_operands(converter, operands)
        _check_result_type(node)
        if any(x is not None and x.dtype == STRING for x in (*operands, *node.outputs)):
            converter = for_strings(node.operator.opcode, converter)
        self._graph.opcode = node.operator.opcode
        with np.errstate(all="ignore"):
            results = converter(node, *operands)
        results = list(results) if isinstance(results, list | tuple) else [results]
        expected = len(node.operator.outputs)
        require(len(results) == expected, f"it has {len(results)} outputs, not {expected}")
        return results

    def _bind(self, tensor: Tensor, value: Value, name: str) -> Value:
        if tensor.dtype == "resource" or isinstance(value, Handle):
            require(isinstance(value, Handle), f"{tensor} is declared as a resource")
            Slot(tensor).expect("resource")
            return value
        graph = self._graph
        if isinstance(value, np.generic):
            value = np.asarray(value)
        if tensor.dtype == "int32" and graph.dtype(value) == "int64":
            # Shape arithmetic is done in int64.
            value = arrays.cast(graph, value, "int32")
        if tensor.bits and graph.dtype(value) == "int8":
            # int4 and int2 are computed in int8.
            ends = Slot(tensor).limits
            value = (
                np.asarray(value.clip(*ends))
                if arrays.is_known(value)
                else relax.op.clip(value, *ends)
            )
        if not isinstance(value, np.ndarray):
            value = graph.builder.emit(value, name)
        elif value.dtype == object and tensor.dtype in ("int32", "int64"):
            return arrays.from_integers(value.ravel().tolist(), value.shape, tensor.dtype)
        dtype = graph.dtype(value)
        require(
            storage_dtype(dtype) == storage_dtype(tensor.dtype),
            f"it gives {dtype}, but {tensor} is declared as {tensor.dtype}",
        )
        if isinstance(value, np.ndarray) or isinstance(value.ty.shape, relax.ShapeExpr):
            check_shape([n if is_static(n) else 1 for n in graph.shape(value)], tensor)
        return value


def _check_result_type(node: Node) -> None:
    """Converters go by the last output's type, and LiteRT by the option that repeats it."""
    for name in _RESULT_TYPE_OPTIONS:
        if node.options[name] and node.outputs:
            wanted, tensor = TYPES[node.options[name]], node.outputs[-1].tensor
            support(wanted == tensor.dtype, f"{name} {wanted} where {tensor} is {tensor.dtype}")


def _stored_value(tensor: Tensor) -> np.ndarray | None:
    if tensor.sparsity or tensor.is_variable or tensor.unsupported or tensor.dtype == "resource":
        return None
    if tensor.data is None and tensor.dtype == STRING:
        return np.empty([*tensor.shape, 1], STORAGE)
    return np.empty(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data
