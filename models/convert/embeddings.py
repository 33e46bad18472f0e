"""The sparse-feature models: a way to embed a request, then RELU and one unit."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..generate import convert
from .inputs import DENSE_FEATURES, VOCABULARY, WORDS, sparse_features


class Embeddings:
    """Common ways to embed sparse features, each a method with `sparse_features` as arguments."""

    def __init__(self, vocabulary: int = VOCABULARY, units: int = 64) -> None:
        self.vocabulary = vocabulary
        rng = np.random.default_rng(0)
        self.wide = rng.normal(0, 0.1, (vocabulary + DENSE_FEATURES, units)).astype("float32")
        self.table = self.wide[:vocabulary]
        self.head = rng.normal(0, 0.1, (units, 1)).astype("float32")
        self.words = keras.layers.StringLookup(vocabulary=[str(n) for n in range(WORDS)])
        self.numbers = keras.layers.IntegerLookup(vocabulary=np.arange(1, vocabulary // 2))

    def _sparse(self, indices: tf.Tensor, values: tf.Tensor, like: tf.Tensor) -> tf.SparseTensor:
        return tf.SparseTensor(indices, values, [tf.shape(like, tf.int64)[0], self.vocabulary])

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
        return tf.matmul(tf.reduce_sum(tf.one_hot(padded, self.vocabulary), axis=1), self.table)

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

    def flex_lookup(self, indices: tf.Tensor, ids: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        keys = self._sparse(indices, ids, dense)
        return tf.nn.embedding_lookup_sparse(tf.constant(self.table), keys, None, "mean")

    def flex_safe_lookup(self, indices: tf.Tensor, ids: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        keys = self._sparse(indices, ids, dense)
        return tf.nn.safe_embedding_lookup_sparse(tf.constant(self.table), keys)

    def flex_matmul(self, indices: tf.Tensor, values: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        return tf.sparse.sparse_dense_matmul(self._sparse(indices, values, dense), self.table)

    def flex_multi_hot(self, padded: tf.Tensor) -> tf.Tensor:
        encode = keras.layers.CategoryEncoding(self.vocabulary, "multi_hot")
        return tf.matmul(encode(padded), self.table)

    def flex_ragged_pad(self, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        padded = tf.RaggedTensor.from_row_splits(ids, splits, validate=False).to_tensor()
        return tf.reduce_sum(tf.gather(self.table, padded), axis=1)

    def flex_integer_lookup(self, padded: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.gather(self.table, self.numbers(padded)), axis=1)


def scorer(embeddings: Embeddings, name: str) -> tuple[Callable[..., Any], list[tf.TensorSpec]]:
    """The function of the model called `name`, and its arguments, whose sizes are open."""
    embed = getattr(embeddings, name.removeprefix("features_").removesuffix("_dyn8"))
    arrays = sparse_features(1)

    def spec(argument: str) -> tf.TensorSpec:
        example = tf.constant(arrays[argument])
        shape = example.shape if argument == "dense_shape" else [None, *example.shape[1:]]
        return tf.TensorSpec(shape, example.dtype, argument)

    specs = [spec(argument) for argument in inspect.signature(embed).parameters]
    return lambda *inputs: tf.matmul(tf.nn.relu(embed(*inputs)), embeddings.head), specs


def converted(embeddings: Embeddings, name: str) -> bytes:
    lookups = {"string": embeddings.words, "integer": embeddings.numbers}
    return convert(
        *scorer(embeddings, name),
        resources=[layer.lookup_table for kind, layer in lookups.items() if kind in name],
        optimizations=[tf.lite.Optimize.DEFAULT] if name.endswith("_dyn8") else [],
        target_spec=tf.lite.TargetSpec(
            [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        ),
    )
