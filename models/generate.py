"""Seeded models from the real TensorFlow converter. `python -m models.generate` writes the demo."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

DEMO = Path(__file__).with_name("demo.tflite")
# MobileNetV2's stages: expansion, channels, blocks and the first block's stride.
_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def convert(
    function: Callable[..., Any],
    specs: Sequence[tf.TensorSpec],
    resources: Sequence[Any] = (),
    **settings: Any,
) -> bytes:
    """`function` as a TFLite model. `settings` are attributes of the converter.

    `resources` are the lookup tables that it uses.
    """
    module = tf.Module()
    module.resources = list(resources)
    module.run = tf.function(function, input_signature=specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.run.get_concrete_function()], module
    )
    for name, value in settings.items():
        setattr(converter, name, value)
    with contextlib.redirect_stdout(io.StringIO()):
        return bytes(converter.convert())


def convert_pruned(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> bytes:
    return convert(function, specs, optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY])


def pruned_weights(
    rng: np.random.Generator, shape: Sequence[int], zeros: float, gain: float = 2.0
) -> np.ndarray:
    """Weights whose last axis is the output, scaled to multiply the mean square by `gain`."""
    weights = rng.standard_normal(shape) * (rng.random(shape) >= zeros)
    return (weights * np.sqrt(gain / (np.prod(shape[:-1]) * (1 - zeros)))).astype("float32")


def _bias(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.normal(0, 0.05, size).astype("float32")


def demo() -> bytes:
    """A classifier of 16 (id, weight) features: SPARSE_TO_DENSE, two pruned layers, ARG_MAX."""
    rng = np.random.default_rng(0)
    vocabulary, hidden, classes = 1000, 384, 10
    first, first_bias = pruned_weights(rng, [vocabulary, hidden], 0.97, 100), _bias(rng, hidden)
    middle, middle_bias = pruned_weights(rng, [hidden, hidden], 0.97), _bias(rng, hidden)
    last, last_bias = pruned_weights(rng, [hidden, classes], 0), _bias(rng, classes)

    def classify(ids: tf.Tensor, weights: tf.Tensor) -> dict[str, tf.Tensor]:
        features = tf.raw_ops.SparseToDense(
            sparse_indices=ids,
            output_shape=[vocabulary],
            sparse_values=weights,
            default_value=0.0,
            validate_indices=False,
        )
        embedding = tf.nn.relu(features[None] @ first + first_bias)
        scores = tf.nn.softmax(tf.nn.relu(embedding @ middle + middle_bias) @ last + last_bias)
        return {"label": tf.argmax(scores, axis=1), "scores": scores}

    specs = [tf.TensorSpec([16], tf.int32, "ids"), tf.TensorSpec([16], tf.float32, "weights")]
    return convert_pruned(classify, specs)


def mobilenet_v2(zeros: float, batch: int, size: int = 224) -> bytes:
    """MobileNetV2 with the fraction `zeros` of each 1x1 convolution's weights removed."""

    def network(image: tf.Tensor) -> tf.Tensor:
        rng = np.random.default_rng(0)

        def pointwise(x: tf.Tensor, channels: int, gain: float) -> tf.Tensor:
            weights = pruned_weights(rng, [1, 1, x.shape[-1], channels], zeros, gain)
            return tf.nn.conv2d(x, weights, 1, "SAME") + _bias(rng, channels)

        def depthwise(x: tf.Tensor, stride: int) -> tf.Tensor:
            weights = pruned_weights(rng, [3, 3, x.shape[-1]], 0)[..., None]
            y = tf.nn.depthwise_conv2d(x, weights, [1, stride, stride, 1], "SAME")
            return tf.nn.relu6(y + _bias(rng, x.shape[-1]))

        stem = pruned_weights(rng, [3, 3, 3, 32], 0)
        x = tf.nn.relu6(tf.nn.conv2d(image, stem, 2, "SAME") + _bias(rng, 32))
        for expansion, channels, blocks, stride in _STAGES:
            for block in range(blocks):
                y = x if expansion == 1 else tf.nn.relu6(pointwise(x, expansion * x.shape[-1], 2))
                y = pointwise(depthwise(y, 1 if block else stride), channels, 0.25 if block else 1)
                x = x + y if block else y
        x = tf.reduce_mean(tf.nn.relu6(pointwise(x, 1280, 2)), [1, 2])
        return x @ pruned_weights(rng, [1280, 1000], 0, 1) + _bias(rng, 1000)

    return convert_pruned(network, [tf.TensorSpec([batch, size, size, 3], tf.float32, "image")])


def feed_forward(zeros: float, batch: int, tokens: int = 128) -> bytes:
    """A transformer's 768-3072-768 block with the fraction `zeros` of its weights removed."""

    def block(x: tf.Tensor) -> tf.Tensor:
        rng = np.random.default_rng(0)
        rows = tf.reshape(x, [-1, 768])
        hidden = tf.nn.relu(rows @ pruned_weights(rng, [768, 3072], zeros) + _bias(rng, 3072))
        return tf.reshape(
            hidden @ pruned_weights(rng, [3072, 768], zeros, 1) + _bias(rng, 768), x.shape
        )

    return convert_pruned(block, [tf.TensorSpec([batch, tokens, 768], tf.float32, "tokens")])


if __name__ == "__main__":
    DEMO.write_bytes(demo())
