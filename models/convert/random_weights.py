"""Sparse-feature and Keras models from TensorFlow's converter, with seeded random weights."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from ..generate import convert
from .inputs import DENSE_FEATURES, VOCABULARY, WORDS, save_inputs, sparse_features

_UNITS, _BATCH = 64, 32
_DYNAMIC_RANGE = [tf.lite.Optimize.DEFAULT]


class _Embeddings:
    """Each method is a common way to embed sparse features, with `sparse_features` as arguments."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.wide = rng.normal(0, 0.1, (VOCABULARY + DENSE_FEATURES, _UNITS)).astype("float32")
        self.table = self.wide[:VOCABULARY]
        self.head = rng.normal(0, 0.1, (_UNITS, 1)).astype("float32")
        self.words = keras.layers.StringLookup(vocabulary=[str(n) for n in range(WORDS)])

    @staticmethod
    def _sparse(indices: tf.Tensor, values: tf.Tensor, like: tf.Tensor) -> tf.SparseTensor:
        return tf.SparseTensor(indices, values, [tf.shape(like, tf.int64)[0], VOCABULARY])

    def to_dense(self, indices: tf.Tensor, values: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.sparse.to_dense(self._sparse(indices, values, dense)), self.table)

    def concat(self, indices: tf.Tensor, values: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        scattered = tf.sparse.to_dense(self._sparse(indices, values, dense))
        return tf.matmul(tf.concat([scattered, dense], axis=1), self.wide)

    def shape_is_input(
        self, indices: tf.Tensor, values: tf.Tensor, dense_shape: tf.Tensor
    ) -> tf.Tensor:
        return tf.matmul(
            tf.sparse.to_dense(tf.SparseTensor(indices, values, dense_shape)), self.table
        )

    def one_hot_sum(self, padded: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.reduce_sum(tf.one_hot(padded, VOCABULARY), axis=1), self.table)

    def segment_sum(self, ids: tf.Tensor, segments: tf.Tensor) -> tf.Tensor:
        return tf.math.segment_sum(tf.gather(self.table, ids), segments)

    def ragged_mean(self, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        rows = tf.RaggedTensor.from_row_splits(tf.gather(self.table, ids), splits, validate=False)
        return tf.reduce_mean(rows, axis=1)

    def weighted_lookup(
        self, indices: tf.Tensor, ids: tf.Tensor, values: tf.Tensor, dense: tf.Tensor
    ) -> tf.Tensor:
        keys, weights = (self._sparse(indices, x, dense) for x in (ids, values))
        return tf.nn.embedding_lookup_sparse(tf.constant(self.table), keys, weights, "mean")

    def string_lookup(self, text: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.gather(self.table, self.words(text)), axis=1)


def features(folder: Path, names: Sequence[str]) -> None:
    embeddings, arrays = _Embeddings(), sparse_features(_BATCH)

    def spec(name: str) -> tf.TensorSpec:
        example = tf.constant(arrays[name])
        shape = example.shape if name == "dense_shape" else [None, *example.shape[1:]]
        return tf.TensorSpec(shape, example.dtype, name)

    def scorer(embed: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        return lambda *inputs: tf.matmul(tf.nn.relu(embed(*inputs)), embeddings.head)

    for name in names:
        embed = getattr(embeddings, name.removeprefix("features_").removesuffix("_dyn8"))
        content = convert(
            scorer(embed),
            [spec(argument) for argument in inspect.signature(embed).parameters],
            resources=[embeddings.words.lookup_table] if "string" in name else [],
            optimizations=_DYNAMIC_RANGE if name.endswith("_dyn8") else [],
        )
        _write(folder / f"{name}.tflite", content, arrays)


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
