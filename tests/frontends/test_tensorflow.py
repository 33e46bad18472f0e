"""Models written by the real TensorFlow converter."""

import numpy as np
import pytest
import tensorflow as tf

import relay_sparse as relay
from models import generate
from relay_sparse.frontends import describe

# (indices, values, default, shape), with None for no default.
EXAMPLES = [
    (1, 3, 0, [5]),
    ([0, 1, 4], [3, 3, 3], 0, [5]),
    ([[0, 0], [1, 2]], [1, 2], 0, [3, 4]),
    ([[0, 0, 0], [1, 2, 3]], [1, 2], 4, [2, 3, 4]),
    ([0, 1, 4], [3.1, 3.1, 3.1], 3.5, [5]),
    ([0, 1, 4], [3.1, 3.1, 3.1], None, [5]),
]


def test_sparse_to_dense_examples():
    inputs, expected = [], []
    for indices, values, default, shape in EXAMPLES:
        indices, values = tf.constant(indices).numpy(), tf.constant(values).numpy()
        inputs += [indices, values]
        dense = np.full(shape, default or 0, values.dtype)
        dense[tuple(indices.T) if indices.ndim == 2 else indices] = values
        expected.append(dense)

    def scatter(*tensors):
        return {
            f"dense{i}": tf.compat.v1.sparse_to_dense(
                tensors[2 * i],
                shape,
                tensors[2 * i + 1],
                tf.cast(default or 0, tensors[2 * i + 1].dtype),
            )
            for i, (_, _, default, shape) in enumerate(EXAMPLES)
        }

    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{i}") for i, x in enumerate(inputs)]
    content = generate.convert(scatter, specs)
    assert describe(content).opcodes == {"SPARSE_TO_DENSE": len(EXAMPLES)}
    outputs = relay.compile(content, cache=False)(
        {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    )
    for i, dense in enumerate(expected):
        np.testing.assert_array_equal(outputs[f"dense{i}"], dense, strict=True)


def test_the_committed_demo_is_what_the_generator_writes():
    inputs = np.arange(16, dtype="int32") * 61, np.linspace(-1, 1, 16, dtype="float32")
    fresh, committed = (
        relay.compile(m, cache=False)(*inputs) for m in (generate.demo(), generate.DEMO)
    )
    np.testing.assert_allclose(fresh["scores"], committed["scores"], rtol=1e-6)


def test_a_keras_recurrent_layer_runs_as_a_loop():
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    network = tf.keras.Sequential(
        [layers.Input(batch_shape=[2, 7, 5]), layers.GRU(6, return_sequences=True), layers.Dense(3)]
    )
    content = tf.lite.TFLiteConverter.from_keras_model(network).convert()
    assert "WHILE" in describe(content).opcodes
    relay.testing.assert_matches_litert(content)


def test_shapes_that_depend_on_the_data_and_on_an_open_batch():
    def select(x):
        entries = tf.sparse.from_dense(tf.nn.relu(x))
        rows = tf.boolean_mask(x, x[:, 0] > 0)
        return (
            tf.sparse.to_dense(entries),
            tf.nn.softmax(rows),
            tf.argsort(x),
            tf.eye(tf.shape(x)[0]),
        )

    content = generate.convert(select, [tf.TensorSpec([None, 6])])
    x = np.random.default_rng(0).standard_normal((9, 6), "float32")
    relay.testing.assert_matches_litert(content, [x], shape_dict={0: [None, 6]})


@pytest.mark.parametrize("kind", ["dynamic range", "int8", "int16"])
def test_quantised_networks(kind):
    rng = np.random.default_rng(0)
    first, second = (generate.pruned_weights(rng, shape, 0) for shape in ([3, 3, 4, 32], [512, 10]))

    def network(x):
        x = tf.nn.avg_pool2d(tf.nn.leaky_relu(tf.nn.conv2d(x, first, 1, "SAME")), 2, 2, "SAME")
        return tf.nn.softmax(tf.reshape(x * tf.sigmoid(x), [-1, 512]) @ second)

    images = rng.uniform(-1, 1, (4, 2, 8, 8, 4)).astype("float32")
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    if kind != "dynamic range":
        settings["representative_dataset"] = lambda: ([image] for image in images)
    if kind == "int16":
        operators = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        settings["target_spec"] = tf.lite.TargetSpec([operators])
    content = generate.convert(network, [tf.TensorSpec([2, 8, 8, 4])], **settings)
    relay.testing.assert_matches_litert(content, [images[0]])
