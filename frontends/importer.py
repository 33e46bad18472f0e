"""`from_tflite`: a model's entry point as the Relax function `main`."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax

from relay_sparse.errors import InvalidModelError, UnsupportedOperatorError
from relay_sparse.kernels.scalars import Expr, as_index, folded, static
from relay_sparse.runtime.strings import STRING

from .calls import function_scope
from .carry import Carry
from .converter import OperatorConverter, Walker, check_supported
from .graph import Graph, storage_dtype
from .model import Model, SignatureDef, Tensor
from .node import Slot
from .reader import ModelSource, read_model
from .summary import output_aliases
from .symbolic import require, support

MODEL_ATTRIBUTE = "relay_sparse.model"
Imported = tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]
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
    parsed = read_model(model)
    entries = [parsed.signature(signature)]
    return import_signatures(parsed, entries, shape_dict, dtype_dict, op_converter)


def import_signatures(
    model: Model,
    entries: Sequence[SignatureDef],
    shape_dict: Mapping[Any, Sequence[Any]] | None = None,
    dtype_dict: Mapping[Any, Any] | None = None,
    op_converter: type[OperatorConverter] = OperatorConverter,
    carry: Mapping[str, str] | None = None,
) -> Imported:
    """The first entry is `main`. It lists the functions of the others, whose weights are bound.

    A name in `shape_dict` or `dtype_dict` applies to every signature that has it, and a position to
    the first. Another signature that cannot be converted is left out, with the reason.
    """
    if not (isinstance(op_converter, type) and issubclass(op_converter, OperatorConverter)):
        raise TypeError("op_converter must be relay_sparse's OperatorConverter or a subclass")
    carried = Carry(carry or {}, entries)
    named = [_input_names(entry) for entry in entries]

    def settings(given: Mapping[Any, Any] | None, number: int, what: str) -> dict[int, Any]:
        own = {
            key: value
            for key, value in (given or {}).items()
            if key in named[number] or (number == 0 and not any(key in x for x in named))
        }
        return _by_tensor(own, entries[number], what)

    def add(module: tvm.IRModule | None, name: str, number: int) -> Imported:
        entry = entries[number]
        check_supported(model, entry.subgraph, op_converter.converters)
        require(entry.subgraph.outputs or entry.key is not None, "the model has no outputs")
        shapes = settings(shape_dict, number, "shape_dict")
        if number:  # Two functions cannot share a symbol.
            shapes = {i: [_unnamed(n) for n in shape] for i, shape in shapes.items()}
        _check_dtypes(settings(dtype_dict, number, "dtype_dict"), entry)
        convert = partial(_convert, module, name, model, entry, op_converter, carried)
        try:
            return convert(shapes)
        except InvalidModelError:
            # The converter stores an open dimension as 1, and a 1x1 image need not fit the model.
            inputs = (entry.subgraph.tensors[index] for index in entry.subgraph.inputs)
            opened = {x.index: x.shape_signature for x in inputs if None in x.shape_signature}
            if opened.keys() <= shapes.keys():
                raise
        return convert({**opened, **shapes})

    module, weights = add(None, "main", 0)
    if len(entries) == 1:
        return module, weights
    others, refused = [], {}
    for number in range(1, len(entries)):
        try:
            module, own = add(module, name := f"signature{number}", number)
        except (InvalidModelError, UnsupportedOperatorError) as error:
            refused[entries[number].key] = str(error)
        else:
            module[name] = module[name].bind_params({k: relax.const(v) for k, v in own.items()})
            others.append(name)
    description = json.loads(module["main"].attrs[MODEL_ATTRIBUTE])
    description |= {"others": others, "refused": refused}
    module["main"] = module["main"].with_attr(MODEL_ATTRIBUTE, json.dumps(description))
    return module, weights


def _convert(
    so_far: tvm.IRModule | None,
    name: str,
    model: Model,
    entry: SignatureDef,
    op_converter: type[OperatorConverter],
    carry: Carry,
    shapes: Mapping[int, Sequence[Any]],
) -> Imported:
    builder = relax.BlockBuilder(None if so_far is None else so_far.clone())
    graph = Graph(builder, model, owns_parameters=True)
    tensors = entry.subgraph.tensors
    inputs = [_input(graph, tensors[index], shapes.get(index)) for index in entry.subgraph.inputs]
    taken, given = carry.positions(entry)
    with function_scope(builder, name, private=False):
        with builder.dataflow():
            results = Walker(graph, op_converter.converters).convert_main(entry.subgraph, inputs)
            carry.add_states(graph, entry, inputs, results)
            results = _without(results, given)
            results += [graph.expr(state.latest) for state in graph.states.values()]
            result = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        inputs = _without(inputs, taken) + [state.parameter for state in graph.states.values()]
        builder.emit_func_output(result, [*inputs, *graph.weights])
    module = builder.get()
    description = _description(entry, graph, taken, given)
    module[name] = module[name].with_attrs({"num_input": len(inputs), MODEL_ATTRIBUTE: description})
    return module, {parameter.name: array for parameter, array in graph.weights.items()}


def _without(items: Iterable[Any], positions: Container[int]) -> list[Any]:
    return [item for position, item in enumerate(items) if position not in positions]


def _unnamed(extent: Any) -> Any:
    return static(extent) if isinstance(extent, tvm.ir.Expr) else extent


def _input_names(entry: SignatureDef) -> set[str]:
    return {entry.subgraph.tensors[i].name for i in entry.subgraph.inputs} | {
        *entry.inputs.values()
    }


def _by_tensor(
    settings: Mapping[Any, _Setting], entry: SignatureDef, what: str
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


def _check_dtypes(dtypes: Mapping[int, Any], entry: SignatureDef) -> None:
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
    if tensor.dtype == STRING:
        extents = [*extents, graph.new_symbol()]
    return relax.Var(f"t{tensor.index}", relax.TensorType(extents, storage_dtype(tensor.dtype)))


def _description(
    entry: SignatureDef, graph: Graph, taken: Container[int], given: Container[int]
) -> str:
    """What the executors need in order to show the model under its own names."""
    subgraph = entry.subgraph

    def port(index: int, alias: str | None) -> dict[str, Any]:
        tensor = subgraph.tensors[index]
        return {"name": tensor.name, "alias": alias, "dtype": tensor.dtype, "tensor": index}

    description = {
        "signature": entry.key,
        "inputs": _without((port(i, entry.inputs.get(i)) for i in subgraph.inputs), taken),
        "outputs": _without(map(port, subgraph.outputs, output_aliases(entry)), given),
        "states": [
            {"name": x.name, "initial": x.initial, "tensor": x.tensor, "key": json.dumps(key)}
            for key, x in graph.states.items()
        ],
        "tensors": [tensor.name for tensor in subgraph.tensors],
        "operators": [
            {"opcode": operator.opcode, "inputs": operator.inputs, "outputs": operator.outputs}
            for operator in subgraph.operators
        ],
    }
    return json.dumps(description)
