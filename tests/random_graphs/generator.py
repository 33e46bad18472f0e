"""Makes the graph of a seed: a chain of steps, each one layer or a small branching block."""

import math
from dataclasses import dataclass

import numpy as np

from tests.random_graphs import features, layers, transformers
from tests.random_graphs.graph import Graph, Value
from tests.random_graphs.number_types import TYPES

MOST_STEPS = 4
_WIDEST = 4096  # A product over more would take most of the time.
_RARE_START_SHARE = 0.1  # Of graphs, that start with a step that needs a certain input.
_COMMON_TYPES = ["float32"] * 5 + ["int8 per channel"] * 3 + ["int8 per tensor", "uint8"]


def broadcast(g, x):
    """With a constant, or with an input that is spread over some axes."""
    rank = len(x.shape)
    if g.chance(0.3):
        return layers.binary(g, x, g.constant(g.pick((), (1,), (x.channels,), (x.channels,))))
    last = rank - 1
    kept = g.pick((0, last), (0, last), (last,), range(rank), range(last), (0,), (1, last))
    shape = [n if axis in kept else 1 for axis, n in enumerate(x.shape)]
    return layers.binary(g, x, g.input(shape, [axis for axis in kept if axis != last]))


def residual(g, x):
    if len(x.shape) < 4:
        return layers.binary(g, layers.dense(g, x, x.channels), x)
    y = layers.depthwise(g, x, keeps_size=True) if g.chance(0.4) else x
    return layers.binary(g, layers.conv(g, y, x.channels, g.pick(None, (1, 1)), True), x)


def padded_shortcut(g, x):
    extra = g.pick(1, 2, 3, 3, 8)
    shortcut = layers.pad(g, x, extra) if g.chance(0.7) else None  # Before the layer, or after.
    y = layers.conv(g, x, x.channels + extra, g.pick(None, (1, 1)), keeps_size=True)
    return layers.binary(g, y, shortcut or layers.pad(g, x, extra), "ADD")


def bottleneck(g, x):
    return layers.pointwise(g, layers.depthwise(g, layers.pointwise(g, x)))


def gate(g, x):
    weights = layers.pointwise(g, layers.mean(g, x, keep_dims=True), x.channels)
    return layers.binary(g, x, layers.activation(g, weights, "LOGISTIC"), "MUL")


def branches(g, x):
    left = layers.conv(g, x, keeps_size=True)
    return layers.concatenate(g, left, layers.pointwise(g, x))


def padded_window(g, x):
    return g.pick(layers.conv, layers.depthwise, layers.pool)(g, layers.pad(g, x))


def conv_then(step):
    """Most tuned kernels are chosen only for what follows a convolution."""
    return lambda g, x: step(g, g.pick(layers.conv, layers.pointwise, layers.depthwise)(g, x))


def enlarged_pointwise(g, x):
    return layers.pointwise(g, layers.resize(g, x))


def decoder(g, x):
    """A resize between two layers that both want it channel-major."""
    y = layers.resize(g, layers.depthwise(g, x, keeps_size=True), "RESIZE_BILINEAR")
    return layers.depthwise(g, y) if g.chance(0.5) else broadcast(g, y)


def three_by_three(g, x):
    """The commonest layer of all, wide enough for Winograd."""
    x = x if x.channels >= 8 else layers.pointwise(g, x, g.pick(8, 11, 16))
    return layers.conv(g, x, g.pick(8, 13, 16, 33), (3, 3), keeps_size=True)


def flatten(g, x):
    if math.prod(x.shape[1:]) > 4096 or 1 in g.open_axes:
        return layers.mean(g, x, keep_dims=False)
    return layers.dense(g, layers.reshape(g, x, *g.pick((-1,), (-1, x.channels))))


def reshaped_epilogue(g, x):
    """A layer, a reshape, and then what could have run in the layer's kernel."""
    if 1 in g.open_axes:
        return layers.activation(g, x)
    y = (layers.conv if len(x.shape) == 4 else layers.dense)(g, x)
    halves = (-1, y.channels // 2) if y.channels % 2 == 0 else (1, 1, -1)
    y = layers.reshape(g, y, *g.pick((-1,), (-1, y.channels), (-1, 1, y.channels), halves))
    return g.pick(layers.activation, broadcast)(g, y)


def sparse_features(g, x):
    if len(x.shape) != 2 or not g.is_float or g.open_axes or x.channels > 128:
        return layers.dense(g, x)
    return g.pick(*features.SPELLINGS)(g, x)


def attention(g, x):
    if len(x.shape) != 3 or x.shape[1] > 64 or g.numbers.activations == "uint8":
        return layers.dense(g, x)
    scores = layers.matmul(g, x, layers.dense(g, x, x.channels), adj_y=True)
    if g.chance(0.35):
        return scores
    return layers.matmul(g, layers.softmax(g, scores), x, adj_y=False)


def whole_window(g, x):
    """As in a streaming model, which keeps just the frames that one output needs."""
    if len(g.open_axes) > 1 or math.prod(x.shape[1:3]) > 100:
        return layers.depthwise(g, x)
    return layers.depthwise(g, layers.pointwise(g, x, g.pick(16, 33)), is_whole=True)


def silu(g, x):
    return layers.binary(g, x, layers.activation(g, x, "LOGISTIC"), "MUL")


def channels_first(g, x):
    """Steps between two transposes, as in a model from PyTorch."""
    if g.open_axes:
        return silu(g, x)
    turned = transformers.transposed(g, layers.conv(g, x), 0, 3, 1, 2)
    y = layers.activation(g, turned, g.pick("RELU", "LEAKY_RELU", "TANH"))
    y = layers.binary(g, y, turned, "ADD") if g.chance(0.5) else y
    return layers.conv(g, transformers.transposed(g, y, 0, 2, 3, 1))


IMAGE_STEPS = (
    *(conv_then(silu), whole_window, channels_first),
    *[layers.conv] * 5,
    *[three_by_three] * 3,
    *[decoder] * 2,
    *[conv_then(broadcast), padded_shortcut] * 4,
    *[layers.pointwise, layers.depthwise] * 2,
    *(layers.pool, layers.resize, layers.depth_to_space, layers.dense, broadcast),
    *map(conv_then, (layers.activation, layers.pool, layers.mean, layers.resize)),
    *(layers.activation, residual, bottleneck, gate, branches, padded_window),
    *(enlarged_pointwise, flatten, reshaped_epilogue, layers.transposed_conv, bottleneck),
    transformers.norm,
)
ROW_STEPS = (
    *[layers.dense, layers.dense, attention, sparse_features] * 2,
    *(layers.activation, layers.softmax, broadcast, residual, reshaped_epilogue),
    *(transformers.attention, transformers.attention, transformers.norm),
)


@dataclass(frozen=True)
class Sample:
    content: bytes
    graph: Graph
    outputs: list[Value]
    marked: tuple[int, ...]  # The pixel or row of the first input whose reach the values track.
    numbers: str
    steps: int

    def inputs(self, number, growth=(0, 0, 0)):
        """Seeded arrays, with each open axis longer by its `growth`."""
        rng, arrays = np.random.default_rng(number), []
        for value in self.graph.inputs:
            table = value.tensor.table
            declared = table.shapeSignature or table.shape
            shape = [n + (growth[a] if declared[a] < 0 else 0) for a, n in enumerate(table.shape)]
            arrays.append(self.graph.encode(rng.standard_normal(shape), table.quantization))
        return arrays

    def __str__(self):
        outputs = ", ".join(f"t{value.tensor.index}" for value in self.outputs)
        title = f"{self.numbers}, open axes {list(self.graph.open_axes)}, outputs {outputs}"
        return "\n    ".join([title, *self.graph.log])


def _input_shape(rng, is_image):
    def pick(*choices):
        return int(rng.choice(choices))

    if not is_image:
        rows = [pick(1, 2, 7, 16, 50)] * pick(0, 1)
        return pick(1, 1, 1, 2, 3, 8, 33), *rows, pick(5, 16, 32, 33, 64, 64, 96, 128, 256, 640)
    height, width = (pick(1, 2, 3, 4, 5, 7, 8, 9, 12, 14, 16, 17, 23, 32, 37) for _ in range(2))
    if rng.random() < 0.1:
        height, width = pick(1, 2, 3, 5), pick(64, 130, 300, 700)
    elif rng.random() < 0.1:
        height, width = pick(40, 56, 75), pick(1, 48, 56, 67)
    return pick(1, 1, 1, 2, 3), height, width, pick(*layers.CHANNELS[:-1])


def generate(seed, most_steps=MOST_STEPS):
    """A lower `most_steps` gives the start of the same graph."""
    rng = np.random.default_rng(seed)
    numbers = str(rng.choice([*TYPES, *_COMMON_TYPES]))
    is_image = rng.random() < (0.3 if numbers in ("blockwise", "dynamic-range 4-bit") else 0.8)
    shape = _input_shape(rng, is_image)
    open_axes = [(), (0,), (0, 1, 2) if is_image else (0,)][rng.choice(3, p=[0.7, 0.23, 0.07])]
    steps = min(int(rng.choice([1, 2, 3, MOST_STEPS], p=[0.35, 0.4, 0.2, 0.05])), most_steps)
    first = None
    if rng.random() < _RARE_START_SHARE:
        first = rng.choice([sparse_features, attention, transformers.attention, transformers.norm])
        if first is sparse_features:
            numbers = numbers if TYPES[numbers].activations == "float32" else "float32"
            open_axes, shape = (), (shape[0], min(shape[-1], 64))
        else:
            open_axes = open_axes[:1]
            shape = min(shape[0], 3), int(rng.integers(1, 65)), int(rng.integers(3, 100))
    g = Graph(rng, TYPES[numbers], open_axes)
    x = g.input(shape, open_axes)
    marked = tuple(int(rng.integers(n)) for n in shape[:-1])
    x.reach[:, *marked] = True
    outputs = []
    for _ in range(steps):
        if x.channels > _WIDEST:
            break
        step, first = first or g.pick(*(IMAGE_STEPS if len(x.shape) == 4 else ROW_STEPS)), None
        x = step(g, x)
        if g.chance(0.1):  # A second reader keeps a value from being fused away.
            outputs.append(g.pick(*g.values))
    outputs = list({value.tensor.index: value for value in [x, *outputs]}.values())
    content = g.builder.build(*(value.tensor for value in outputs))
    return Sample(content, g, outputs, marked, numbers, steps)
