"""`from_tflite`: a model's entry point as the Relax function `main`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax

from relay_sparse.errors import InvalidModelError
from relay_sparse.kernels.scalars import Expr, as_index, folded

from .calls import function_scope
from .converter import OperatorConverter, Walker, check_supported
from .graph import Graph, storage_dtype
from .model import Model, Signature, Tensor
from .node import Slot
from .reader import ModelSource, read_model
from .summary import output_aliases
from .symbolic import require, support

MODEL_ATTRIBUTE = "relay_sparse.model"
_Setting = TypeVar("_Setting")


def from_tflite(
    model: ModelSource,
    shape_dict: Mapping[Any, Sequence[Any]] | None = None,
    dtype_dict: Mapping[Any, Any] | None = None,
    op_converter: type[OperatorConverter] = OperatorConverter,
    signature: str | None = None,
) -> tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]:
    """Converts a TFLite model, given as a path, as bytes or as a `tflite.Model`.

    `shape_dict` and `dtype_dict` are keyed by an input's tensor name, signature name or position.
    A dimension that is None, -1 or `Any()` stays open. Other inputs have their stored shapes, or
    if those do not fit the model, stay open where the file allows. `signature` picks an entry
    point by key.

    Returns the module and its weights. `main` takes the inputs, then any state, then the weights.
    """
    if not (isinstance(op_converter, type) and issubclass(op_converter, OperatorConverter)):
        raise TypeError("op_converter must be relay_sparse's OperatorConverter or a subclass")
    parsed = read_model(model)
    entry = parsed.signature(signature)
    check_supported(parsed, entry.subgraph, op_converter.converters)
    require(entry.subgraph.outputs, "the model has no outputs")
    shapes = _by_tensor(shape_dict or {}, entry, "shape_dict")
    _check_dtypes(_by_tensor(dtype_dict or {}, entry, "dtype_dict"), entry)

    try:
        return _convert(parsed, entry, shapes, op_converter)
    except InvalidModelError:
        # The converter stores an open dimension as 1, and a 1x1 image need not fit the model.
        inputs = (entry.subgraph.tensors[index] for index in entry.subgraph.inputs)
        opened = {x.index: x.shape_signature for x in inputs if None in x.shape_signature}
        if opened.keys() <= shapes.keys():
            raise
    return _convert(parsed, entry, {**opened, **shapes}, op_converter)


def _convert(
    model: Model,
    entry: Signature,
    shapes: Mapping[int, Sequence[Any]],
    op_converter: type[OperatorConverter],
) -> tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]:
    builder = relax.BlockBuilder()
    graph = Graph(builder, model, owns_parameters=True)
    tensors = entry.subgraph.tensors
    inputs = [_input(graph, tensors[index], shapes.get(index)) for index in entry.subgraph.inputs]
    with function_scope(builder, "main", private=False):
        with builder.dataflow():
            results = Walker(graph, op_converter.converters).convert_main(entry.subgraph, inputs)
            results += [graph.expr(state.latest) for state in graph.states.values()]
            result = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        inputs += [state.parameter for state in graph.states.values()]
        builder.emit_func_output(result, [*inputs, *graph.weights])
    module = builder.get()
    attributes = {"num_input": len(inputs), MODEL_ATTRIBUTE: _description(entry, graph)}
    module["main"] = module["main"].with_attrs(attributes)
    return module, {parameter.name: array for parameter, array in graph.weights.items()}


def _by_tensor(
    settings: Mapping[Any, _Setting], entry: Signature, what: str
) -> dict[int, _Setting]:
    inputs = [entry.subgraph.tensors[index] for index in entry.subgraph.inputs]
    resolved = {}
    for key, setting in settings.items():
        matches = [t for position, t in enumerate(inputs) if key in (position, t.name)]
        matches = matches or [t for t in inputs if key == entry.inputs.get(t.index, t.name)]
        if not matches:
            names = [t.name for t in inputs] + list(entry.inputs.values())
            raise ValueError(
                f"{what} names {key!r}, but the inputs are {list(dict.fromkeys(names))}"
            )
        if len(matches) > 1:
            raise ValueError(f"{what} names {key!r}, which several inputs share; use a position")
        resolved[matches[0].index] = setting
    return resolved


def _check_dtypes(dtypes: Mapping[int, Any], entry: Signature) -> None:
    for index, dtype in dtypes.items():
        tensor = entry.subgraph.tensors[index]
        if str(np.dtype(dtype)) != tensor.dtype:
            raise ValueError(
                f"dtype_dict gives input {tensor.name!r} as {dtype}, "
                f"but the model's operators take it as {tensor.dtype}"
            )


def _input(graph: Graph, tensor: Tensor, shape: Sequence[Any] | None) -> relax.Var:
    support(Slot(tensor).dtype != "resource", f"a resource as an input, as in {tensor}")

    def extent(size: Any) -> Expr:
        if isinstance(size, tvm.ir.Expr):
            return folded(as_index(size))
        if size is None or size == -1:
            return graph.new_symbol()
        if not isinstance(size, int | np.integer) or size < 0:
            raise ValueError(f"shape_dict gives input {tensor.name!r} the dimension {size!r}")
        return int(size)

    extents = tensor.shape if shape is None else [extent(size) for size in shape]
    return relax.Var(f"t{tensor.index}", relax.TensorType(extents, storage_dtype(tensor.dtype)))


def _description(entry: Signature, graph: Graph) -> str:
    """What the executors need in order to show the model under its own names."""
    subgraph = entry.subgraph

    def port(index: int, alias: str | None) -> dict[str, Any]:
        tensor = subgraph.tensors[index]
        return {"name": tensor.name, "alias": alias, "dtype": tensor.dtype, "tensor": index}

    description = {
        "inputs": [port(index, entry.inputs.get(index)) for index in subgraph.inputs],
        "outputs": list(map(port, subgraph.outputs, output_aliases(entry))),
        "states": [
            {"name": state.name, "initial": state.initial, "tensor": state.tensor}
            for state in graph.states.values()
        ],
        "tensors": [tensor.name for tensor in subgraph.tensors],
        "operators": [
            {"opcode": operator.opcode, "inputs": operator.inputs, "outputs": operator.outputs}
            for operator in subgraph.operators
        ],
    }
    return json.dumps(description)
