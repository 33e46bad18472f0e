"""The inputs that a model is checked on."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...frontends.model import SignatureDef, Tensor
from ...runtime.array_files import random_inputs
from ...runtime.manifest import TensorSpec
from .compare import largest
from .litert import Arrays
from .rounding import is_quantized

# Open dimensions after the first. A file stores 1, which is too small for most networks.
_OPEN_EXTENTS = (None, 32, 64, 224)
# Random floats lie in [0, 1). These scales and offsets give signed values, pixels and samples.
_OTHER_RANGES = ((2, -1), (255, 0), (-1, 0), (65535, -32768))


def input_specs(signature: SignatureDef) -> list[TensorSpec]:
    tensors = [signature.subgraph.tensors[index] for index in signature.subgraph.inputs]
    return [
        TensorSpec(
            tensor.name, signature.inputs.get(tensor.index), tensor.shape_signature, tensor.dtype
        )
        for tensor in tensors
    ]


def variations(given: Arrays, specs: Sequence[TensorSpec], seed: int) -> Iterator[Arrays]:
    """Inputs like `given`: rotated along their longest axes, and then twice as many of them."""
    generator = np.random.default_rng(seed)
    # Wider integers are usually indices, which may have to stay in order.
    data = [x.size > 1 and (x.dtype.kind in "fc" or x.dtype.itemsize <= 2) for x in given]
    moved = data if any(data) else [x.size > 1 for x in given]

    def rotated(x: np.ndarray) -> np.ndarray:
        return np.roll(x, generator.integers(1, max(x.shape)), int(np.argmax(x.shape)))

    def doubled(x: np.ndarray, spec: TensorSpec) -> np.ndarray:
        shape = spec.shape or ()
        return np.concatenate([x, x], shape.index(None)) if None in shape else x

    for number in range(3):
        arrays = [rotated(x) if move else x for x, move in zip(given, moved, strict=True)]
        yield list(map(doubled, arrays, specs)) if number == 1 else arrays


def random_samples(
    specs: Sequence[TensorSpec], signature: SignatureDef, seed: int
) -> Iterator[Arrays]:
    """Three of each size, from the stored one up. An open first dimension is 1, 2 and then 3."""
    stored = [signature.subgraph.tensors[index].shape for index in signature.subgraph.inputs]
    is_resizable = any(None in (spec.shape or ())[1:] for spec in specs)
    sizes = itertools.product(_OPEN_EXTENTS[: None if is_resizable else 1], (1, 2, 3))
    for number, (extent, batch) in enumerate([*sizes, (None, 1), (None, 1)]):
        sized = []
        for spec, default in zip(specs, stored, strict=True):
            shape = list(spec.shape or ())
            for axis in (axis for axis, size in enumerate(shape) if size is None):
                least = default[axis] if len(default) == len(shape) else 1
                shape[axis] = (extent or least) if axis else least * batch
            sized.append(replace(spec, shape=tuple(shape)))
        yield random_inputs(sized, seed + number)


def last_resorts(like: Arrays, specs: Sequence[TensorSpec], seed: int) -> Iterator[Arrays]:
    """Random inputs of other ranges, for a model whose outputs have been blank so far."""
    sized = [replace(spec, shape=x.shape) for spec, x in zip(specs, like, strict=True)]
    for number, (scale, offset) in enumerate(_OTHER_RANGES):
        yield [
            np.asarray(x * scale + offset, x.dtype) if x.dtype == np.float32 else x
            for x in random_inputs(sized, seed + number)
        ]


def centred(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Quantised values as steps from zero."""
    if not (is_quantized(tensor) and tensor.quantization):
        return values
    return values.astype(np.int64) - int(tensor.quantization.zero_points[0])


def prove_nothing(answers: Sequence[Arrays], tensors: Sequence[Tensor]) -> bool:
    """Whether every output is empty, zero or not finite, or has one value in all its places."""

    def is_blank(tensor: Tensor, *arrays: np.ndarray) -> bool:
        values = centred(np.concatenate([array.ravel() for array in arrays]), tensor)
        if values.dtype == object:  # strings
            return not any(values)
        values = values[np.isfinite(values)]
        is_flat = arrays[0].size > 1 and bool((values == values[:1]).all())
        return is_flat or not largest(values)

    return all(map(is_blank, tensors, *answers))
