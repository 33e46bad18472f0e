import numpy as np
import pytest

from models.builder import ModelBuilder
from relay_sparse import testing
from relay_sparse.driver.compile import BuildOptions, build_model


@pytest.mark.parametrize(
    ("dtype", "batch", "size", "channels"),
    [("int8", 1, (9, 1), 64), ("int8", None, (2, 3), 21), ("uint8", 3, (1, 5), 40)],
)
def test_a_quantised_depthwise_window_over_the_whole_image(dtype, batch, size, channels):
    random, b, limits = np.random.default_rng(0), ModelBuilder(), np.iinfo(dtype)
    is_signed = dtype == "int8"
    scales = random.uniform(0.01, 0.02, channels if is_signed else 1)
    x = b.input([batch, *size, channels], dtype, scale=0.5, zero_point=limits.max - 40)
    weights = random.integers(limits.min + 1, limits.max + 1, (1, *size, channels)).astype(dtype)
    bias = random.integers(-999, 999, channels).astype("int32")
    y = b.op(
        "DEPTHWISE_CONV_2D",
        x,
        b.constant(weights, scale=scales, zero_point=0 if is_signed else 120, axis=3),
        b.constant(bias, scale=scales / 2),
        out=b.tensor([batch, 1, 1, channels], dtype, scale=2.0, zero_point=limits.min + 100),
        padding=1,
        stride_w=1,
        stride_h=1,
        depth_multiplier=1,
        dilation_w_factor=1,
        dilation_h_factor=1,
    )
    testing.assert_matches_litert(model := b.build(y))
    [kernel] = build_model(model, BuildOptions()).kernels
    assert kernel.layers[0].rule == "one_pixel_depthwise"
