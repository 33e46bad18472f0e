"""Writes small TFLite models in memory, with no TensorFlow.

b = ModelBuilder()
x = b.input([2, 3])
content = b.build(b.op("SUM", x, [1], keep_dims=True))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

_REDUCERS = ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
# Opcodes whose options table is not named after them.
_OPTION_TABLES = {
    **dict.fromkeys(_REDUCERS, "Reducer"),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "Random"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_OPTION_NAMES = {name.lower(): name for name in vars(schema) if name.endswith("Options")}
_LAST_OLD_OPCODE = 127
_FIRST_VERSIONS = {"BROADCAST_TO": 2}


@dataclass(frozen=True)
class Sparse:
    """A sparse layout. `levels` has a letter per level in traversal order: dense or sparse."""

    levels: str = "ds"
    order: Sequence[int] | None = None
    blocks: Mapping[int, int] | None = None  # The block size of each blocked axis.
    index_dtype: str = "int32"


@dataclass(frozen=True)
class Tensor:
    index: int
    table: Any  # The schema's TensorT, which a test may edit.
    dtype: str


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class ModelBuilder:
    """One subgraph of a model; `subgraph()` adds another. `model` is the schema's ModelT."""

    def __init__(self, model: Any = None) -> None:
        self.model = model or schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        self.index = len(self.model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def subgraph(self) -> ModelBuilder:
        return ModelBuilder(self.model)

    def tensor(
        self,
        shape: Sequence[int | None] = (),
        dtype: str = "float32",
        scale: Any = None,
        zero_point: Any = 0,
        axis: int = 0,
        name: str | None = None,
        variable: bool = False,
    ) -> Tensor:
        """None in `shape` is an open dimension, stored as 1."""
        index = len(self.graph.tensors)
        table = schema.TensorT(
            shape=[1 if size is None else size for size in shape],
            type=getattr(schema.TensorType, dtype.upper()),
            name=f"tensor{index}" if name is None else name,
            isVariable=variable,
        )
        if None in shape:
            table.shapeSignature = [-1 if size is None else size for size in shape]
        if scale is not None:
            scales = np.atleast_1d(scale).astype("float32")
            table.quantization = schema.QuantizationParametersT(
                scale=scales,
                zeroPoint=np.broadcast_to(zero_point, scales.shape).astype("int64"),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(table)
        return Tensor(index, table, dtype)

    def like(self, other: Tensor) -> Tensor:
        """A new tensor with the dtype and quantisation of `other`."""
        tensor = self.tensor(dtype=other.dtype)
        tensor.table.quantization = other.table.quantization
        return tensor

    def input(self, shape: Sequence[int | None], dtype: str = "float32", **details: Any) -> Tensor:
        tensor = self.tensor(shape, dtype, **details)
        self.graph.inputs.append(tensor.index)
        return tensor

    def constant(self, values: Any, sparse: Sparse | None = None, **details: Any) -> Tensor:
        """Python numbers become int32 or float32, and bytes become strings."""
        array = np.asarray(values)
        if array.dtype.kind in "SO":
            return self._filled(self.tensor(array.shape, "string", **details), _strings(array))
        if not isinstance(values, np.ndarray | np.generic) and array.dtype != bool:
            array = array.astype("float32" if array.dtype.kind == "f" and array.size else "int32")
        tensor = self.tensor(array.shape, str(array.dtype), **details)
        if sparse is not None:
            tensor.table.sparsity, array = _compress(array, sparse)
        return self._filled(tensor, array.tobytes())

    def _filled(self, tensor: Tensor, content: bytes) -> Tensor:
        tensor.table.buffer = len(self.model.buffers)
        self.model.buffers.append(_AlignedBuffer(data=np.frombuffer(content, "uint8")))
        return tensor

    def op(
        self,
        opcode: str,
        *inputs: Any,
        out: Any = None,
        intermediates: Sequence[Tensor] = (),
        custom: Mapping[str, Any] | bytes | None = None,
        **options: Any,
    ) -> Any:
        """Adds an operator, and returns its output or the list of them.

        An input is a tensor, None if it is left out, or values for a constant. `out` is a tensor, a
        dtype, or a list of either; by default it has the first input's dtype and quantisation.
        Options go by their schema names. `custom` makes `opcode` a custom operator.
        """
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        if out is None:
            assert operands[0] is not None
            out = self.like(operands[0])
        wanted = out if isinstance(out, list) else [out]
        outputs = [self.tensor(dtype=x) if isinstance(x, str) else x for x in wanted]
        operator = schema.OperatorT(
            opcodeIndex=self._opcode_index(opcode, custom is not None),
            inputs=[-1 if x is None else x.index for x in operands],
            outputs=[x.index for x in outputs],
            intermediates=[x.index for x in intermediates],
        )
        if custom is not None:
            raw = custom if isinstance(custom, bytes) else flexbuffers.Dumps(dict(custom))
            operator.customOptions = list(raw)
        elif options:
            _set_options(operator, opcode, options)
        self.graph.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def _opcode_index(self, opcode: str, is_custom: bool) -> int:
        code = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else opcode)
        name = opcode if is_custom else None
        for index, entry in enumerate(self.model.operatorCodes):
            if (entry.builtinCode, entry.customCode) == (code, name):
                return index
        old = min(code, _LAST_OLD_OPCODE)
        entry = schema.OperatorCodeT(deprecatedBuiltinCode=old, builtinCode=code, customCode=name)
        entry.version = _FIRST_VERSIONS.get(opcode, 1)
        self.model.operatorCodes.append(entry)
        return len(self.model.operatorCodes) - 1

    def output(self, *tensors: Tensor) -> None:
        self.graph.outputs += [tensor.index for tensor in tensors]

    def signature(
        self, key: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        def entries(tensors: Mapping[str, Tensor]) -> list[Any]:
            return [schema.TensorMapT(name, tensor.index) for name, tensor in tensors.items()]

        self.model.signatureDefs.append(
            schema.SignatureDefT(entries(inputs), entries(outputs), key, self.index)
        )

    def build(self, *outputs: Tensor) -> bytes:
        self.output(*outputs)
        return serialize(self.model)


def _strings(array: np.ndarray) -> bytes:
    """Their number, where each starts and the last ends, and then their bytes."""
    pieces = array.ravel().tolist()
    offsets = 4 * (len(pieces) + 2) + np.cumsum([0, *map(len, pieces)])
    return np.int32([len(pieces), *offsets]).tobytes() + b"".join(pieces)


def serialize(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _set_options(operator: Any, opcode: str, options: Mapping[str, Any]) -> None:
    name = _OPTION_NAMES[_OPTION_TABLES.get(opcode, opcode).replace("_", "").lower() + "options"]
    fields = {
        key.split("_")[0] + "".join(word.title() for word in key.split("_")[1:]): value
        for key, value in options.items()
    }
    table = getattr(schema, f"{name}T")(**fields)
    if hasattr(schema.BuiltinOptions, name):
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        operator.builtinOptions = table
    else:
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
        operator.builtinOptions2 = table


def _compress(array: np.ndarray, layout: Sparse) -> tuple[Any, np.ndarray]:
    """The SparsityParameters of `array` in `layout`, and the values that it stores."""
    blocks = dict(layout.blocks or {})
    rank = array.ndim
    order = list(layout.order or range(rank + len(blocks)))
    sizes = [blocks.get(axis, 1) for axis in range(rank)]
    split = array.reshape(
        [n for size, b in zip(array.shape, sizes, strict=True) for n in (size // b, b)]
    )
    axes = [2 * axis for axis in range(rank)] + [2 * axis + 1 for axis in blocks]
    unit_axes = [2 * axis + 1 for axis in range(rank) if axis not in blocks]
    tree = split.transpose([axes[level] for level in order] + unit_axes)

    kind = f"{layout.index_dtype.title()}Vector"
    kept, levels, nodes = np.zeros(1, "int64"), [], 1
    for extent, letter in zip(tree.shape[: len(order)], layout.levels, strict=True):
        children = kept[:, None] * extent + np.arange(extent)
        nodes *= extent
        level = schema.DimensionMetadataT(denseSize=extent)
        if letter == "s":
            present = (tree.reshape(nodes, -1) != 0).any(axis=1)[children]
            children = children[present]
            vectors = np.r_[0, np.cumsum(present.sum(axis=1))], present.nonzero()[1]
            level.format = schema.DimensionType.SPARSE_CSR
            level.arraySegmentsType = level.arrayIndicesType = getattr(
                schema.SparseIndexVector, kind
            )
            level.arraySegments, level.arrayIndices = (
                getattr(schema, f"{kind}T")(values.astype(layout.index_dtype)) for values in vectors
            )
        kept = children.ravel()
        levels.append(level)
    return schema.SparsityParametersT(order, list(blocks), levels), tree.ravel()[kept]
