"""Decodes a TFLite flatbuffer into `model.Model`, and refuses a damaged one."""

from __future__ import annotations

import itertools
import math
import os
import struct
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tflite

from relay_sparse.errors import InvalidModelError, UnsupportedOperatorError
from relay_sparse.runtime import strings

from . import limits, schema, validation
from .model import (
    ABSENT,
    Level,
    Model,
    OperatorDef,
    Options,
    Quantization,
    SignatureDef,
    Sparsity,
    Subgraph,
    Tensor,
)
from .symbolic import support

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | tflite.Model

_PACKED_BITS = {"int4": 4, "int2": 2}
_INDEX_VECTORS = schema.names(tflite.SparseIndexVector)
_OPAQUE_TYPES = {
    *("variant", "complex128", "bfloat16"),
    *("uint4", "float8_e4m3fn", "float8_e5m2"),
}
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the model",
    b"<": "a web page; download the raw file instead",
    b"PK\x03\x04": "a zip archive; extract the .tflite file from it",
    b"\x1f\x8b": "a gzip archive; extract the .tflite file from it",
}


def read_model(source: ModelSource) -> Model:
    """Reads and validates a model given as a path, as bytes or as a `tflite.Model`."""
    content = _content(source)
    _check_format(content)
    try:
        model = _Reader(content).model()
    except (InvalidModelError, UnsupportedOperatorError):
        raise
    except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
        # These are how the flatbuffers package reports an offset that leaves the buffer.
        raise InvalidModelError(
            f"the file is truncated or corrupt: a table points outside its {len(content)} bytes"
        ) from error
    for subgraph in model.subgraphs:
        validation.check_subgraph(subgraph)
    return model


def _content(source: ModelSource) -> bytes:
    if isinstance(source, tflite.Model):
        return bytes(source._tab.Bytes)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    raise TypeError(f"model must be a path, bytes or a tflite.Model, not {type(source).__name__}")


def _check_format(content: bytes) -> None:
    if not content:
        raise InvalidModelError("the file is empty")
    if content[4:8] == b"TFL3":
        return
    start = content[:256].lstrip(b"\xef\xbb\xbf \t\r\n")
    for magic, description in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InvalidModelError(f"the file is not a TFLite model but {description}")
    raise InvalidModelError("the file is not a TFLite model: it lacks the TFL3 identifier")


def _unpack(packed: np.ndarray, dtype: str, bits: int) -> np.ndarray:
    """Several values to a byte, the first in its lowest bits."""
    parts = [(packed.view(dtype) << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    return np.stack(parts, axis=-1).ravel()


def _details(quantization: Any) -> str | None:
    """The name of the table that takes the place of plain scales and zero points."""
    if quantization is None or not quantization.DetailsType() or quantization.Details() is None:
        return None
    kind = quantization.DetailsType()
    return schema.QUANTIZATION_DETAILS.get(
        kind, schema.newer(f"quantisation details of type {kind}")
    )


def _unsupported(tensor: Any, dtype: str) -> str | None:
    """Why no operator can use a tensor."""
    if tensor.Type() not in schema.TYPES:
        return schema.newer(f"tensor {dtype}")
    if dtype in _OPAQUE_TYPES:
        return f"{dtype} tensors"
    if schema.new_field(tensor._tab, "Tensor", "external_buffer"):
        return "weights kept in a separate file (external_buffer)"
    quantization = tensor.Quantization()
    unknown = _unknown_field(tensor) or (quantization and _unknown_field(quantization))
    kind = _details(quantization)
    if unknown or kind != "BlockwiseQuantization":
        return unknown or kind
    if schema.new_field(quantization.Details(), kind, "zero_points") != ABSENT:
        return "blockwise quantisation with zero_points"
    return schema.unknown_field(quantization.Details(), kind)


def _unknown_field(table: Any) -> str | None:
    return schema.unknown_field(table._tab, type(table).__name__)


def _known(table: Any) -> Any:
    """`table`, unless it has a field whose effect cannot be told."""
    unknown = _unknown_field(table)
    support(unknown is None, str(unknown))
    return table


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._root = _known(tflite.Model.GetRootAs(content, 0))
        self._entries_left = limits.ENTRIES_ALLOWANCE + limits.ENTRIES_PER_FILE_BYTE * len(content)
        self._string_bytes_left = limits.decoded_bytes(len(content))
        self._opcodes = [self._opcode(code) for code in self._tables(self._root, "OperatorCodes")]

    def model(self) -> Model:
        if self._root.Version() != 3:
            raise InvalidModelError(f"the schema version is {self._root.Version()}, not 3")
        tables = self._tables(self._root, "Subgraphs")
        subgraphs = tuple(self._subgraph(index, table) for index, table in enumerate(tables))
        if not subgraphs:
            raise InvalidModelError("the model has no subgraph")
        signatures = [
            self._signature(table, subgraphs) for table in self._tables(self._root, "SignatureDefs")
        ]
        # LiteRT's plain interpreter runs subgraph 0, so that is the default here too.
        signatures.sort(key=lambda signature: signature.subgraph.index != 0)
        if not signatures or signatures[0].subgraph.index != 0:
            signatures.insert(0, SignatureDef(None, subgraphs[0], {}, ()))
        return Model(subgraphs, tuple(signatures), self._content)

    def _spend(self, entries: int) -> None:
        self._entries_left -= entries
        if self._entries_left < 0:
            raise InvalidModelError(
                "the file is truncated or corrupt: its tables list more entries than it can hold"
            )

    def _tables(self, parent: Any, field: str) -> list[Any]:
        count = getattr(parent, f"{field}Length")()
        self._spend(16 * count)
        tables = [getattr(parent, field)(position) for position in range(count)]
        # An unknown field of a tensor or an operator matters only if that is used.
        return tables if field in ("Tensors", "Operators") else list(map(_known, tables))

    def _vector(self, vector: np.ndarray | int) -> np.ndarray:
        values = schema.vector(vector)
        self._spend(values.size)
        return values

    def _integers(self, vector: np.ndarray | int) -> tuple[int, ...]:
        return tuple(self._vector(vector).tolist())

    def _text(self, raw: bytes | None) -> str:
        self._spend(len(raw or b""))
        return (raw or b"").decode(errors="replace")

    def _appended(self, offset: int, size: int, owner: str) -> np.ndarray:
        """Bytes that follow the flatbuffer, as in models above 2 GB."""
        if offset + size > len(self._content):
            raise InvalidModelError(
                f"the file is truncated: the data of {owner} ends at byte {offset + size} "
                f"of {len(self._content)}"
            )
        return np.frombuffer(self._content, "uint8", size, offset)

    def _opcode(self, table: Any) -> str:
        # A file may set either field. The accessor ignores the new one for low codes, so read it.
        field = table._tab.Offset(10)
        new = struct.unpack_from("<i", self._content, table._tab.Pos + field)[0] if field else 0
        code = max(new, table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode()) or "CUSTOM"
        return schema.OPCODES.get(code, f"BUILTIN_{code}")

    def _subgraph(self, index: int, table: Any) -> Subgraph:
        tensors = enumerate(self._tables(table, "Tensors"))
        operators = enumerate(self._tables(table, "Operators"))
        return Subgraph(
            index,
            tuple(self._tensor(*entry) for entry in tensors),
            self._integers(table.InputsAsNumpy()),
            self._integers(table.OutputsAsNumpy()),
            tuple(self._operator(*entry) for entry in operators),
        )

    def _tensor(self, index: int, table: Any) -> Tensor:
        name = self._text(table.Name())
        owner = f"tensor {index} ({name!r})"
        shape = self._integers(table.ShapeAsNumpy())
        validation.check_shape(shape, owner)
        signature = self._integers(table.ShapeSignatureAsNumpy())
        if len(signature) != len(shape):
            signature = shape
        dtype = schema.TYPES.get(table.Type(), f"type {table.Type()}")
        unsupported = _unsupported(table, dtype)
        sparsity = self._sparsity(table.Sparsity(), owner)
        raw = self._buffer(table.Buffer(), owner)
        data = None
        if raw.size and dtype == strings.STRING and not unsupported:
            data = self._strings(raw, shape, owner)
        elif (raw.size or sparsity) and not unsupported and dtype != "resource":
            data = _values(raw, dtype, None if sparsity else shape, owner)
        return Tensor(
            index,
            name,
            "int8" if dtype in _PACKED_BITS else dtype,
            shape,
            tuple(None if size < 0 else size for size in signature),
            data,
            self._quantization(table.Quantization(), shape, owner),
            sparsity,
            bool(table.IsVariable()),
            unsupported,
            bits=_PACKED_BITS.get(dtype),
            **({} if unsupported else self._blocks(table.Quantization(), shape, owner)),
        )

    def _strings(self, raw: np.ndarray, shape: tuple[int, ...], owner: str) -> np.ndarray:
        """The buffer holds their number, where each starts and the last ends, and their bytes."""
        count = math.prod(shape)
        header = _values(raw, "int32", (count + 2,), owner).astype("int64")
        lengths = np.diff(offsets := header[1:])
        if header[0] != count or offsets[0] < 0 or offsets[-1] > raw.size or (lengths < 0).any():
            raise InvalidModelError(f"the strings of {owner} do not fit its shape or its buffer")
        self._string_bytes_left -= count * int(lengths.max(initial=0) + 1)
        support(self._string_bytes_left >= 0, f"strings as unequal in length as those of {owner}")
        content = raw.tobytes()
        pieces = [content[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        return strings.encode(np.array(pieces, object).reshape(shape))

    def _blocks(self, quantization: Any, shape: tuple[int, ...], owner: str) -> dict[str, Any]:
        if _details(quantization) is None:
            return {}
        fields = schema.fields(quantization.Details(), "BlockwiseQuantization")
        given = self._integers(fields["block_shape"])
        block = given or (*[1] * (len(shape) - 1), fields["block_size"])
        if len(block) != len(shape) or min(block) < 1:
            raise InvalidModelError(f"{owner} of shape {list(shape)} has blocks of {list(block)}")
        return {
            "block_scales": fields["scales"],
            "block_shape": block,
            "has_block_shape": bool(given),
        }

    def _buffer(self, index: int, owner: str) -> np.ndarray:
        if index == 0:  # Reserved for tensors with no data.
            return np.empty(0, "uint8")
        validation.check_index(index, self._root.BuffersLength(), "buffer", owner)
        buffer = _known(self._root.Buffers(index))
        if buffer.Offset() > 1:
            return self._appended(buffer.Offset(), buffer.Size(), owner)
        return schema.vector(buffer.DataAsNumpy()).view("uint8")

    def _quantization(self, table: Any, shape: tuple[int, ...], owner: str) -> Quantization | None:
        if table is None or table.ScaleLength() == 0 or _details(table):
            return None
        scales = self._vector(table.ScaleAsNumpy())
        zero_points = self._vector(table.ZeroPointAsNumpy())
        if zero_points.size not in (1, scales.size):
            raise InvalidModelError(
                f"{owner} has {scales.size} scales but {zero_points.size} zero points"
            )
        # Old converters copy the weights' axis to their bias, which has only axis 0.
        axis = table.QuantizedDimension() if scales.size > 1 and len(shape) > 1 else 0
        if scales.size > 1 and (not 0 <= axis < len(shape) or shape[axis] != scales.size):
            raise InvalidModelError(
                f"{owner} of shape {list(shape)} has {scales.size} scales along axis {axis}"
            )
        return Quantization(scales, np.broadcast_to(zero_points, scales.shape), axis)

    def _sparsity(self, table: Any, owner: str) -> Sparsity | None:
        if table is None:
            return None
        _known(table)
        return Sparsity(
            self._integers(table.TraversalOrderAsNumpy()),
            self._integers(table.BlockMapAsNumpy()),
            tuple(self._level(level, owner) for level in self._tables(table, "DimMetadata")),
        )

    def _level(self, table: Any, owner: str) -> Level:
        if table.Format() == tflite.DimensionType.DENSE:
            return Level(table.DenseSize())
        is_csr = table.Format() == tflite.DimensionType.SPARSE_CSR
        support(is_csr, schema.newer(f"the sparse format {table.Format()} of {owner}"))
        vectors = []
        for kind, union in (
            (table.ArraySegmentsType(), table.ArraySegments()),
            (table.ArrayIndicesType(), table.ArrayIndices()),
        ):
            if union is None or not kind:
                raise InvalidModelError(f"{owner} has a sparse level with no segments or indices")
            support(kind in _INDEX_VECTORS, schema.newer(f"the index type {kind} of {owner}"))
            vector = getattr(tflite, _INDEX_VECTORS[kind])()
            vector.Init(union.Bytes, union.Pos)
            vectors.append(self._vector(_known(vector).ValuesAsNumpy()))
        return Level(table.DenseSize(), *vectors)

    def _operator(self, index: int, table: Any) -> OperatorDef:
        owner = f"operator {index}"
        validation.check_index(table.OpcodeIndex(), len(self._opcodes), "opcode", owner)
        custom = schema.vector(table.CustomOptionsAsNumpy())
        if table.LargeCustomOptionsOffset() > 1:
            custom = self._appended(
                table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize(), owner
            )
        options, unknown = self._options(table)
        return OperatorDef(
            index,
            self._opcodes[table.OpcodeIndex()],
            self._integers(table.InputsAsNumpy()),
            self._integers(table.OutputsAsNumpy()),
            self._integers(table.IntermediatesAsNumpy()),
            options,
            self._vector(custom).tobytes(),
            next(filter(None, unknown), None),
        )

    def _options(self, operator: Any) -> tuple[Options, list[str | None]]:
        """An operator's options, and whatever in them or in it is unknown."""
        options, unknown = Options(), [_unknown_field(operator)]
        if operator.CustomOptionsFormat() != tflite.CustomOptionsFormat.FLEXBUFFERS:
            unknown.append(schema.newer(f"custom_options_format {operator.CustomOptionsFormat()}"))
        unions = (
            (operator.BuiltinOptionsType(), operator.BuiltinOptions()),
            (operator.BuiltinOptions2Type(), operator.BuiltinOptions2()),
        )
        for names, (kind, union) in zip(schema.OPTION_TABLES, unions, strict=True):
            if union is None or not kind:
                continue
            if kind not in names:
                unknown.append(schema.newer(f"an options table of type {kind}"))
                continue
            unknown.append(schema.unknown_field(union, names[kind]))
            for name, value in schema.fields(union, names[kind]).items():
                if isinstance(value, np.ndarray):
                    value = self._integers(value)
                elif name in schema.OPTION_VALUES and value not in schema.OPTION_VALUES[name]:
                    unknown.append(schema.newer(f"{name} {value}"))
                options[name] = self._text(value) if isinstance(value, bytes) else value
        return options, unknown

    def _signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> SignatureDef:
        key = self._text(table.SignatureKey())
        owner = f"signature {key!r}"
        validation.check_index(table.SubgraphIndex(), len(subgraphs), "subgraph", owner)
        subgraph = subgraphs[table.SubgraphIndex()]
        inputs, outputs = (
            tuple((entry.TensorIndex(), self._text(entry.Name())) for entry in entries)
            for entries in (self._tables(table, "Inputs"), self._tables(table, "Outputs"))
        )
        for index, _ in inputs + outputs:
            validation.check_index(index, len(subgraph.tensors), "tensor", owner)
        return SignatureDef(key, subgraph, dict(inputs), outputs)


def _values(raw: np.ndarray, dtype: str, shape: tuple[int, ...] | None, owner: str) -> np.ndarray:
    """A view of a buffer as `dtype`: of `shape`, or flat if `shape` is None."""
    size = raw.size
    if dtype in _PACKED_BITS:
        raw, dtype = _unpack(raw, "int8", _PACKED_BITS[dtype]), "int8"
    width = np.dtype(dtype).itemsize
    count = raw.size // width if shape is None else math.prod(shape)
    if raw.size < count * width:
        raise InvalidModelError(
            f"the buffer of {owner} is too short: {size} bytes for {count} values of {dtype}"
        )
    values = raw[: count * width]
    return (values != 0 if dtype == "bool" else values.view(dtype)).reshape(
        count if shape is None else shape
    )
