"""LiteRT's flatbuffer schema: what the `tflite` package has, and what has been added since."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite
from flatbuffers.number_types import (
    Int32Flags,
    SOffsetTFlags,
    Uint8Flags,
    Uint32Flags,
    VOffsetTFlags,
)
from flatbuffers.table import Table

_VTABLE_HEADER = 4  # Bytes before the offset of the first field; each offset takes two.


class NewField(NamedTuple):
    slot: int
    flags: Any  # The flatbuffers number type of the field, or of its elements.
    is_vector: bool = False


# Fields that the `tflite` package lacks, by table.
NEW_FIELDS = {
    "BlockwiseQuantization": {
        "scales": NewField(0, Int32Flags),
        "zero_points": NewField(1, Int32Flags),
        "block_size": NewField(2, Int32Flags),
        "block_shape": NewField(3, Int32Flags, is_vector=True),
    },
    "FullyConnectedOptions": {"quant_spec": NewField(5, Uint8Flags, is_vector=True)},
    "Model": {
        "external_buffer_groups": NewField(8, Uint32Flags, is_vector=True),
        "external_buffers": NewField(9, Uint32Flags, is_vector=True),
    },
    "StablehloCaseOptions": {"branch_subgraph_indices": NewField(0, Int32Flags, is_vector=True)},
    "Tensor": {"external_buffer": NewField(10, Uint32Flags)},
}


def names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int)}


OPCODES = names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
TYPES = {code: name.lower() for code, name in names(tflite.TensorType).items()} | {
    19: "int2",
    20: "uint4",
    21: "float8_e4m3fn",
    22: "float8_e5m2",
}
OPTION_TABLES = (
    names(tflite.BuiltinOptions),
    names(tflite.BuiltinOptions2) | {23: "StablehloCaseOptions"},
)
QUANTIZATION_DETAILS = names(tflite.QuantizationDetails) | {
    2: "BlockwiseQuantization",
    3: "MultiAxisQuantization",
}
# The values of each option that is an enum.
OPTION_VALUES = {
    "combiner": names(tflite.CombinerType),
    "composite_attributes_format": names(tflite.CustomOptionsFormat),
    "fused_activation_function": names(tflite.ActivationFunctionType),
    "kernel_type": names(tflite.LSTMKernelType),
    "mode": names(tflite.MirrorPadMode),
    "padding": names(tflite.Padding),
    "reduce_function": names(tflite.ReduceWindowFunction),
    "weights_format": names(tflite.FullyConnectedOptionsWeightsFormat),
    **dict.fromkeys(("idx_out_type", "out_type", "output_type", "quantized_bias_type"), TYPES),
    **dict.fromkeys(("in_data_type", "out_data_type"), TYPES),
}


def new_field(table: Table, kind: str, name: str) -> Any:
    """A field from NEW_FIELDS. As with the generated accessors, an absent one is 0."""
    slot, flags, is_vector = NEW_FIELDS[kind][name]
    entry = _VTABLE_HEADER + 2 * slot
    if not is_vector:
        return table.GetSlot(entry, 0, flags)
    offset = table.Offset(entry)
    return table.GetVectorAsNumpy(flags, offset) if offset else 0


def fields(table: Table, kind: str) -> dict[str, Any]:
    """Every field of a table that holds only numbers, text and vectors, by its schema name."""
    values = {}
    if hasattr(tflite, kind):
        view = getattr(tflite, kind)()
        view.Init(table.Bytes, table.Pos)
        for name, accessor in _accessors(kind).items():
            value = accessor(view)
            values[name] = vector(value) if accessor.__name__.endswith("AsNumpy") else value
    for name, field in NEW_FIELDS.get(kind, {}).items():
        value = new_field(table, kind, name)
        values[name] = vector(value) if field.is_vector else value
    return values


def vector(value: np.ndarray | int) -> np.ndarray:
    """The generated accessors return 0 for an absent vector."""
    return value if isinstance(value, np.ndarray) else np.empty(0, "int32")


@functools.cache
def _accessors(kind: str) -> dict[str, Callable[[Any], Any]]:
    members = vars(getattr(tflite, kind))
    helpers = re.compile(r"^(_|GetRootAs|Init$)|(HasIdentifier|AsNumpy|Length|IsNone)$")
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): members.get(f"{name}AsNumpy", member)
        for name, member in members.items()
        if not helpers.search(name)
    }


@functools.cache
def slot_count(kind: str) -> int:
    """How many fields of a table are known, the deprecated ones included."""
    builder = flatbuffers.Builder(0)
    if hasattr(tflite, kind):
        getattr(tflite, f"{kind}Start")(builder)
    newer = [field.slot + 1 for field in NEW_FIELDS.get(kind, {}).values()]
    return max([len(builder.current_vtable or ()), *newer])


def newer(what: str) -> str:
    return f"{what}, which is from a newer schema"


def unknown_field(table: Table, kind: str) -> str | None:
    """Names a field that is set in `table` and that this module does not know."""
    vtable = table.Pos - table.Get(SOffsetTFlags, table.Pos)
    size = table.Get(VOffsetTFlags, vtable)
    known = slot_count(kind)
    if size <= _VTABLE_HEADER + 2 * known:
        return None
    count = (size - _VTABLE_HEADER) // 2
    offsets = np.frombuffer(table.Bytes, "<u2", count, vtable + _VTABLE_HEADER)[known:]
    if not offsets.any():
        return None
    return newer(f"field {known + offsets.nonzero()[0][0]} of {kind}")
