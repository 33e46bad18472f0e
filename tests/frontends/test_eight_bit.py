"""Every 8-bit operator of one input that LiteRT has, on every value, under several scales."""

import numpy as np
import pytest

from tests.frontends.support import Case

SIGNED_ONLY = ("ABS", "ELU", "EXP", "LOG", "NEG", "RSQRT", "SQRT")
OPERATORS = [
    *((opcode, {}) for opcode in SIGNED_ONLY),
    *((opcode, {}) for opcode in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "HARD_SWISH")),
    *((opcode, {}) for opcode in ("LOGISTIC", "TANH", "LOG_SOFTMAX", "QUANTIZE", "DEQUANTIZE")),
    *(("GELU", {"approximate": flag}) for flag in (False, True)),
    *(("LEAKY_RELU", {"alpha": alpha}) for alpha in (0.3, -1.7)),
    ("SOFTMAX", {"beta": 0.6}),
    ("L2_NORMALIZATION", {"fused_activation_function": 0}),
]
# The input's and the output's scale and int8 zero point. Round ratios give ties.
SCALES = [
    ((2**-4, 0), (2**-3, 5)),
    ((0.01, -128), (0.04, -128)),
    ((0.1, 17), (0.2337, -31)),
    ((0.0213, -101), (0.0071, 90)),
]
FIXED_OUTPUTS = {
    **dict.fromkeys(("LOGISTIC", "SOFTMAX"), (2**-8, -128)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), (2**-7, 0)),
    "LOG_SOFTMAX": (2**-4, 127),
}


def add(c, dtype, opcode, source, target, **options):
    middle = 128 * (dtype == "uint8")
    values = c.rng.permutation(256).reshape(16, 16) - 128
    if opcode in ("SQRT", "RSQRT"):  # LiteRT refuses negative values.
        values = np.maximum(values, source[1])
    x = c.feed(values + middle, dtype, scale=source[0], zero_point=source[1] + middle)
    scale, zero_point = FIXED_OUTPUTS.get(opcode, target)
    out = "float32" if opcode == "DEQUANTIZE" else c.quantized(dtype, scale, zero_point + middle)
    c.check(opcode, x, out=out, **options)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_value_gives_litert_s_default_answer(dtype):
    c = Case()
    c.kernels = "xnnpack"
    for opcode, options in OPERATORS:
        if dtype == "int8" or opcode not in SIGNED_ONLY:
            for source, target in SCALES:
                add(c, dtype, opcode, source, target, **options)
    c.assert_matches()


def test_rsqrt_under_many_scales():
    c = Case()
    for scale, output_scale in np.exp(c.rng.uniform(-6, -1, [30, 2])):
        add(c, "int8", "RSQRT", (scale, -128), (output_scale, -128))
    c.assert_matches()


def test_quantize_between_types():
    c = Case()
    c.kernels = "xnnpack"
    ties = c.feed(np.arange(-300, 300) * 0.05, "float32")
    for dtype, other in (("int8", "uint8"), ("uint8", "int8")):
        c.check("QUANTIZE", ties, out=c.quantized(dtype, 0.1, 3))
        x = c.feed(np.arange(267).astype(dtype), scale=0.1, zero_point=90)
        for scale in (0.1, 0.03, 0.2337, 0.4):
            c.check("QUANTIZE", x, out=c.quantized(other, scale, 64))
    c.assert_matches()
