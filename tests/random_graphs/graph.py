"""A .tflite graph under construction. It tracks which elements one input pixel is connected to."""

from dataclasses import dataclass, replace

import numpy as np

from models.builder import ModelBuilder, Tensor
from tests.random_graphs import number_types

# The first index of `Value.reach`. A dense kernel may multiply a zero weight, which is harmless
# only while values are finite.
BY_NONZERO_WEIGHTS, BY_ANY_WEIGHT = 0, 1


@dataclass(frozen=True)
class Value:
    """Every value has a mean square near 1, so that one range of scales suits all."""

    tensor: Tensor
    reach: np.ndarray  # [2, *shape]: whether the marked pixel may affect each element.

    @property
    def shape(self):
        return self.reach.shape[1:]

    @property
    def channels(self):
        return self.shape[-1]

    @property
    def scale(self):
        return float(self.tensor.table.quantization.scale[0])

    def reaching(self, reach):
        return replace(self, reach=reach)


class Graph:
    def __init__(self, rng, numbers, open_axes):
        self.rng, self.numbers, self.open_axes = rng, numbers, open_axes
        self.builder = ModelBuilder()
        self.inputs, self.values, self.log = [], [], []
        self.squarings = 0
        self.is_symmetric = self.chance(0.5)  # Some fusions need a zero point of 0.

    @property
    def is_float(self):
        return self.numbers.activations == "float32"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def tensor(self, shape, open_axes=(0,), scale=None, zero_point=None):
        """An activation. It stores its true shape, from which LiteRT decides what XNNPACK takes."""
        dtype, details = self.numbers.activations, {}
        if not self.is_float:
            shift = 0 if self.is_symmetric else self.pick(0, -128, *self.rng.integers(-40, 40, 4))
            centre = 128 * (dtype == "uint8") + shift
            details = {
                "scale": scale or self.rng.uniform(0.02, 0.05) / (256 if dtype == "int16" else 1),
                "zero_point": (centre if zero_point is None else zero_point) * (dtype != "int16"),
            }
        tensor = self.builder.tensor([int(n) for n in shape], dtype, **details)
        if axes := set(open_axes) & set(self.open_axes):
            tensor.table.shapeSignature = [-1 if n in axes else s for n, s in enumerate(shape)]
        return tensor

    def input(self, shape, open_axes):
        value = Value(self.tensor(shape, open_axes), np.zeros((2, *shape), bool))
        self.builder.graph.inputs.append(value.tensor.index)
        self.inputs.append(value)
        self.log.append(f"t{value.tensor.index} = input{list(shape)}")
        return value

    def constant(self, shape):
        reals = np.asarray(self.rng.standard_normal(shape), "float32")
        if self.is_float:
            tensor = self.builder.constant(reals)
        else:
            like = self.tensor(shape, ()).table.quantization
            tensor = self.builder.constant(
                self.encode(reals, like), scale=like.scale, zero_point=like.zeroPoint
            )
        return Value(tensor, np.zeros((2, *shape), bool))

    def encode(self, reals, quantization):
        if quantization is None:
            return reals.astype("float32")
        limits = np.iinfo(self.numbers.activations)
        steps = np.rint(reals / quantization.scale[0]) + quantization.zeroPoint[0]
        return np.asarray(np.clip(steps, limits.min, limits.max), limits.dtype)

    def op(self, opcode, *inputs, reach, like=None, fixed=None, note="", **options):
        """`like` lends the result its quantisation, and `fixed` is a scale and a zero point."""
        shape = reach.shape[1:]
        out = self.tensor(shape, range(3 if len(shape) == 4 else 1), *fixed or ())
        if like:
            out.table.quantization = like.tensor.table.quantization
        operands = [x.tensor if isinstance(x, Value) else x for x in inputs]
        self.builder.op(opcode, *operands, out=out, **options)
        shown = [
            f"t{x.index}{list(x.table.shape)}" if isinstance(x, Tensor) else x for x in operands
        ]
        settings = [f"{name}={value}" for name, value in options.items()]
        arguments = ", ".join(map(str, filter(None, [*shown, *settings, note])))
        self.log.append(f"t{out.index}{list(shape)} = {opcode}({arguments})")
        self.values.append(Value(out, reach))
        return self.values[-1]

    def weights(self, x, shape, axis=0, is_matrix=False, may_prune=True):
        """The weights and bias of a layer that reads `x`, which weights connect, and a note."""
        b, rng, numbers = self.builder, self.rng, self.numbers
        density = self.pick(1, 1, 1, 0.5, 0.2, 0.1, 0.03) if may_prune else 1
        run = self.pick(1, 1, 4, 16) if is_matrix and shape[1] % 16 == 0 else 1
        kept = np.repeat(rng.random((*shape[:-1], shape[-1] // run)) < density, run, -1)
        kept.flat[rng.integers(kept.size)] = True
        fan_in = max(kept.size // shape[axis] * density, 1)
        reals = rng.standard_normal(shape) * kept / np.sqrt(fan_in)
        is_sparse = density < 1 and self.chance(0.35)
        if numbers.blockwise and not (is_matrix and shape[1] % number_types.BLOCK == 0):
            numbers = number_types.TYPES["dynamic-range per channel"]
        if numbers.weights == "int4" and not is_matrix and self.is_float:
            numbers = replace(numbers, weights="int8")
        if axis and numbers.is_dynamic:  # LiteRT's depthwise kernel reads a scale per channel.
            numbers = replace(numbers, per_channel=True)
        scales = None
        if numbers.blockwise:
            tensor, is_sparse = number_types.store_blocks(b, reals), False
        elif numbers.weights.startswith("float"):
            tensor = number_types.store_floats(b, rng, numbers, reals, is_sparse, is_matrix)
        else:
            is_sparse &= run == 16 and numbers == number_types.TYPES["int8 per tensor"]
            tensor, scales = number_types.store_integers(b, rng, numbers, reals, axis, is_sparse)
        offsets = rng.standard_normal(shape[axis]) / 4
        if self.is_float:
            bias = b.constant(offsets.astype("float32"))
        else:
            steps = np.rint(offsets / (scales * x.scale))
            wide = "int64" if numbers.activations == "int16" else "int32"
            bias = b.constant(steps.astype(wide), scale=scales * np.float32(x.scale))
        note = f"density {density}" + " stored sparse" * is_sparse
        return tensor, bias, np.stack([kept, np.ones(shape, bool)]), note

    def rounded(self, x, axes):
        """A dynamic-range layer scales each image or row by its extremes, which connects it all."""
        if not self.numbers.is_dynamic:
            return False
        return x.reach.any(tuple(axis + 1 for axis in axes), keepdims=True)
