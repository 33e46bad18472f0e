"""The number types of a random graph, and how each stores a layer's weights and bias."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from models.builder import Sparse

BLOCK = 32


@dataclass(frozen=True)
class Numbers:
    activations: str
    weights: str
    per_channel: bool = False
    blockwise: bool = False

    @property
    def is_dynamic(self):
        return self.activations == "float32" and self.weights.startswith("int")


TYPES = {
    "float32": Numbers("float32", "float32"),
    "float16 weights": Numbers("float32", "float16"),
    "int8 per tensor": Numbers("int8", "int8"),
    "int8 per channel": Numbers("int8", "int8", per_channel=True),
    "int8 with 4-bit weights": Numbers("int8", "int4", per_channel=True),
    "uint8": Numbers("uint8", "uint8"),
    "int16": Numbers("int16", "int8", per_channel=True),
    "dynamic-range per tensor": Numbers("float32", "int8"),
    "dynamic-range per channel": Numbers("float32", "int8", per_channel=True),
    "dynamic-range 4-bit": Numbers("float32", "int4", per_channel=True),
    "blockwise": Numbers("float32", "int4", blockwise=True),
}


def store_floats(b, rng, numbers, weights, is_sparse, is_matrix):
    """FULLY_CONNECTED reads sparse float32 weights as they are; the rest go through DENSIFY."""
    layout = None
    if is_sparse:
        in_blocks = is_matrix and weights.shape[1] % 4 == 0 and rng.random() < 0.5
        layout = (
            Sparse("dsd", blocks={1: 4}) if in_blocks else Sparse("d" * (weights.ndim - 1) + "s")
        )
    tensor = b.constant(weights.astype(numbers.weights), layout)
    if is_sparse and not (is_matrix and numbers.weights == "float32"):
        tensor = b.op("DENSIFY", tensor, out=b.tensor(weights.shape, numbers.weights))
    if numbers.weights == "float16":
        tensor = b.op("DEQUANTIZE", tensor, out=b.tensor(weights.shape))
    return tensor


def store_integers(b, rng, numbers, weights, axis, is_sparse):
    """The tensor and its scales. `axis` holds the output channels."""
    top = 7 if numbers.weights == "int4" else 100 if numbers.weights == "uint8" else 127
    others = tuple(n for n in range(weights.ndim) if n != axis) if numbers.per_channel else None
    scales = np.maximum(np.abs(weights).max(others, keepdims=True), 0.05) / top
    centre = int(rng.integers(top, 256 - top)) if numbers.weights == "uint8" else 0
    values = np.rint(weights / scales) + centre
    details = {"scale": scales.ravel(), "zero_point": centre, "axis": axis * numbers.per_channel}
    if numbers.weights == "int4":
        tensor = _nibbles(b, values, **details)
    else:
        layout = Sparse("dsd", blocks={1: 16}) if is_sparse else None
        tensor = b.constant(values.astype(numbers.weights), layout, **details)
    return tensor, scales.ravel().astype("float32")


def store_blocks(b, weights):
    blocks = weights.reshape(len(weights), -1, BLOCK)
    scales = (np.maximum(np.abs(blocks).max(2), 0.05) / 7).astype("float16")
    tensor = _nibbles(b, np.rint(blocks / scales[..., None]).reshape(weights.shape))
    tensor.table.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(b.constant(scales).index, -1, BLOCK),
    )
    return tensor


def _nibbles(b, values, **details):
    flat = np.append(values.astype("int8"), np.zeros(values.size % 2, "int8")) & 15
    tensor = b.constant(flat[::2] | flat[1::2] << 4, **details)
    tensor.table.type, tensor.table.shape = schema.TensorType.INT4, list(values.shape)
    return tensor
