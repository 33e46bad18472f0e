"""Sparse-feature and Keras models from TensorFlow's converter, with seeded random weights."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from .embeddings import Embeddings, converted
from .inputs import save_inputs, sparse_features

_BATCH = 32
_DYNAMIC_RANGE = [tf.lite.Optimize.DEFAULT]


def features(folder: Path, names: Sequence[str]) -> None:
    embeddings, arrays = Embeddings(), sparse_features(_BATCH)
    for name in names:
        _write(folder / f"{name}.tflite", converted(embeddings, name), arrays)


def keras_lstm(folder: Path, names: Sequence[str]) -> None:
    keras.utils.set_random_seed(0)
    tokens = np.random.default_rng(0).integers(1, 1000, (1, 20), "int32")
    x = keras.Input(batch_shape=tokens.shape, dtype="int32", name="x")
    y = keras.layers.Dense(1)(keras.layers.LSTM(64)(keras.layers.Embedding(1000, 32)(x)))
    content = tf.lite.TFLiteConverter.from_keras_model(keras.Model(x, y)).convert()
    _write(folder / f"{names[0]}.tflite", content, {"x": tokens})


def keras_mobilenet_v3(folder: Path, names: Sequence[str]) -> None:
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).uniform(0, 255, (2, 224, 224, 3)).astype("float32")
    x = keras.Input(batch_shape=images[:1].shape, name="x")
    model = keras.applications.MobileNetV3Small(
        input_tensor=x, weights=None, classifier_activation=None
    )
    # With untrained statistics the activations vanish, so take them from one batch.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = _DYNAMIC_RANGE
    _write(folder / f"{names[0]}.tflite", converter.convert(), {"x": images[:1]})


def _write(path: Path, content: bytes, arrays: dict[str, np.ndarray]) -> None:
    path.write_bytes(content)
    save_inputs(path, arrays)
