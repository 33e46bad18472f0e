"""Operands whose open dimensions have to be equal, or to broadcast."""

import numpy as np
import pytest

import relay_sparse as relay
from models.builder import ModelBuilder
from tests.conformance.elementwise import MFCC_OPTIONS
from tests.frontends.support import Case

INDICES, TRUTHS = "int32", "bool"
# The operands' shapes and types, and the options. The last operand's first axis is the one tested.
EQUAL = {
    "CONCATENATION": ([[3, 2], [3, 4]], {"axis": 1}),
    "PACK": ([[3, 2], [3, 2]], {"axis": 1, "values_count": 2}),
    "ADD_N": ([[3, 2], [3, 2]], {}),
    "BATCH_MATMUL": ([[2, 3], [3, 4]], {}),
    "MATRIX_SET_DIAG": ([[3, 2, 2], [3, 2]], {}),
    "GATHER": ([[3, 4], ([3, 2], INDICES)], {"axis": 1, "batch_dims": 1}),
    "REVERSE_SEQUENCE": ([[3, 4], ([3], INDICES)], {"seq_dim": 1, "batch_dim": 0}),
    "FULLY_CONNECTED": ([[2, 4], [3, 4], [3]], {"keep_num_dims": False}),
}
BROADCAST = {
    "MUL": ([[3, 2], [3, 2]], {"fused_activation_function": 0}),
    "PRELU": ([[3, 2], [3, 2]], {}),
    "SELECT_V2": ([([3, 2], TRUTHS), [3, 2], [3, 2]], {"out": "float32"}),
    "BATCH_MATMUL": ([[3, 2, 2], [3, 2, 2]], {}),
}


def all_open(opcode, operands, options):
    c = Case()
    operands = [x if isinstance(x, tuple) else (x, "float32") for x in operands]
    inputs = [c.data(shape, dtype, 0, 3, open_axes=range(len(shape))) for shape, dtype in operands]
    y = c.op(opcode, *inputs, **options)
    # The neighbours give fusion a reason to move the operator.
    c.check("ADD", c.op("NEG", y), c.op("ABS", y), fused_activation_function=0)
    return c, c.assert_matches()


def with_rows(array, count):
    return np.resize(array, [count, *array.shape[1:]])


@pytest.mark.parametrize("opcode", EQUAL)
def test_extents_that_must_be_equal(opcode):
    c, model = all_open(opcode, *EQUAL[opcode])
    for count in (1, 2, 4):
        with pytest.raises(IndexError, match=f"{opcode}: .*shape"):
            model(*c.arrays[:-1], with_rows(c.arrays[-1], count))
    c.assert_same(model(*c.arrays).values(), c.interpreter()(*c.arrays))


@pytest.mark.parametrize("opcode", BROADCAST)
def test_extents_that_must_broadcast(opcode):
    c, model = all_open(opcode, *BROADCAST[opcode])
    for count in (2, 4):
        with pytest.raises(IndexError, match=f"{opcode}: shapes .* do not broadcast"):
            model(*c.arrays[:-1], with_rows(c.arrays[-1], count))
    c.arrays[-1] = with_rows(c.arrays[-1], 1)
    c.assert_same(model(*c.arrays).values(), c.interpreter()(*c.arrays))


def test_a_stored_shape_that_does_not_fit_stays_open():
    c = Case()
    x = c.data([1, 5, 7, 2], open_axes=[1, 2])
    c.check("MIRROR_PAD", x, [[0, 0], [2, 2], [2, 2], [0, 0]], mode=0)
    model = relay.compile(c.build(), cache=False)
    assert model.inputs[0].shape == (1, None, None, 2)
    c.assert_same(model(*c.arrays).values(), c.interpreter()(*c.arrays))
    with pytest.raises(relay.InvalidModelError, match="wider than the input"):
        relay.frontend.from_tflite(c.build(), {0: [1, 1, 1, 2]})


def test_a_sample_rate_that_is_too_low_raises():
    b = ModelBuilder()
    y = b.op("Mfcc", b.input([1, 2, 33]), b.input([1], "int32"), custom=MFCC_OPTIONS)
    model = relay.compile(b.build(y), cache=False)
    for rate in (7799, 0, -8000):
        with pytest.raises(IndexError, match="twice the upper limit of 3900 Hz"):
            model(np.ones([1, 2, 33], "float32"), [rate])


def test_an_open_number_of_coordinates_is_checked():
    b = ModelBuilder()
    at = b.input([None, None], "int32")
    axes = {"collapsed_slice_dims": [0, 1], "start_index_map": [0, 1], "slice_sizes": [1, 1]}
    dense = b.op("SPARSE_TO_DENSE", at, [2, 3], b.input([None]), 0.0, out="float32")
    picked = b.op("STABLEHLO_GATHER", dense, at, index_vector_dim=1, **axes)
    model = relay.compile(b.build(picked), cache=False, shape_dict={0: [None, None], 1: [None]})
    values = np.array([5, 7], "float32")
    np.testing.assert_array_equal(model([[1, 2], [0, 1]], values)[0], values)
    with pytest.raises(IndexError, match="the sizes along axis 1 differ"):
        model([[1], [0]], values)


def test_the_open_channels_of_a_volume_are_checked():
    c = Case()
    x, strides = c.data([1, 2, 2, 2, 3], open_axes=[4]), {f"stride_{axis}": 1 for axis in "dhw"}
    c.check("CONV_3D", x, c.random([1, 1, 1, 3, 2]), c.data([2], open_axes=[0]), **strides)
    model = c.assert_matches()
    for arrays in ([c.arrays[0][..., :2], c.arrays[1]], [c.arrays[0], c.arrays[1][:1]]):
        with pytest.raises(IndexError, match=r"CONV_3D: .*shape"):
            model(*arrays)


@pytest.mark.parametrize("opcode", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_an_open_image_is_resized(opcode):
    c = Case()
    x = c.data([1, 5, 7, 2], open_axes=[1, 2])
    for mode in ("align_corners", "half_pixel_centers"):
        for is_set in (False, True):
            c.check(opcode, x, [11, 4], **{mode: is_set})
    c.assert_matches()


def test_an_open_image_is_resized_to_a_size_of_any_ratio():
    c = Case()
    x = c.data([1, 14, 1, 33], open_axes=[0, 1, 2])
    for size in ([28, 2], [2, 28], [16, 16]):
        c.check("RESIZE_BILINEAR", x, size)
    c.assert_matches()
