"""Models of element-wise operators. Each function fills a `Case`."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite import ActivationFunctionType as Activation

SPECIALS = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 0.5, 1.5, 2.5, -0.5, -1.5], "float32")
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
RELUS = ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
MFCC_OPTIONS = {
    "lower_frequency_limit": 120,
    "upper_frequency_limit": 3900,
    "filterbank_channel_count": 14,
    "dct_coefficient_count": 9,
}


def float_unary(c):
    x, positive = c.data([3, 17], low=-7, high=7), c.data([3, 17], low=0.1, high=9)
    for opcode in (
        "ABS",
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "HARD_SWISH",
        "LOGISTIC",
        "NEG",
        *RELUS,
    ):
        c.check(opcode, x)
    for opcode in ("SIGN", "SIN", "SQUARE", "TANH", "LOG_SOFTMAX", "ZEROS_LIKE"):
        c.check(opcode, x)
    for opcode in ("LOG", "SQRT", "RSQRT"):
        c.check(opcode, positive)
    c.check("ROUND", c.feed(SPECIALS))
    c.check("GELU", x, approximate=False)
    c.check("GELU", x, approximate=True)
    c.check("LEAKY_RELU", x, alpha=0.2)
    c.check("LEAKY_RELU", x, alpha=1.5)
    c.check("SOFTMAX", x, beta=0.7)
    c.check("L2_NORMALIZATION", x, fused_activation_function=0)
    c.check("L2_NORMALIZATION", c.feed(np.zeros([1, 4], "float32")), fused_activation_function=0)
    c.check("PRELU", x, c.random([17]))
    c.check("PRELU", x, c.random([3, 1]))
    c.check("FAKE_QUANT", x, min=-3.1, max=5.2, num_bits=6)
    c.check("BUCKETIZE", x, out="int32", boundaries=[-2.0, 0.0, 0.0, 3.5])


def float_binary(c):
    a, b = c.data([2, 3, 5]), c.data([3, 1])
    for opcode in ("ADD", "SUB", "MUL", "DIV"):
        for activation in (
            Activation.NONE,
            Activation.RELU,
            Activation.RELU6,
            Activation.RELU_N1_TO_1,
        ):
            c.check(opcode, a, b, fused_activation_function=activation)
    for opcode in ("MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"):
        c.check(opcode, a, b)
    c.check("POW", c.data([2, 3, 5], low=0.1), b)
    c.check("ATAN2", a, c.data([2, 3, 5]))
    c.check("ADD_N", a, a, c.data([2, 3, 5]))
    column, row = c.feed(SPECIALS[:, None]), c.feed(SPECIALS)
    for opcode in COMPARISONS:
        c.check(opcode, column, row, out="bool")
    c.check("FLOOR_DIV", c.feed([1.0, 2.0, -1.0]), 0.1)  # In float32, 1 / 0.1 rounds up to 10.


def integer_and_bool(c):
    a, b = c.data([4, 9], "int32"), c.feed([7, -7, 1, -1, 3, -3, 1000, -2, 5])
    for opcode in ("ADD", "SUB", "MUL", "DIV"):
        c.check(opcode, a, b, fused_activation_function=Activation.NONE)
    c.check("ADD", a, b, fused_activation_function=Activation.RELU6)
    for opcode in ("MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
        c.check(opcode, a, b)
    for opcode in ("ABS", "NEG", "SIGN"):
        c.check(opcode, a)
    c.check("POW", b, c.feed([0, 1, 30, 31, 5, 6, 3, 9, 2]))
    c.check("RIGHT_SHIFT", a, c.feed([0, 1, 5, 31, 32, 100, -1, 2, 3]))
    wide = c.feed(np.array([2**53 + 1, -(2**60) - 1]))
    c.check("MUL", wide, np.array([3, 1]), fused_activation_function=Activation.NONE)
    p, q = c.data([4, 9], "bool"), c.data([9], "bool")
    for opcode in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL", "NOT_EQUAL"):
        c.check(opcode, p, q)
    c.check("LOGICAL_NOT", p)
    c.check("SELECT", c.data([4], "bool"), a, c.data([4, 9], "int32"), out="int32")
    c.check("SELECT_V2", q, a, b, out="int32")


def casts(c):
    x = c.data([2, 4], low=-100, high=100)
    for dtype in ("int32", "int64", "int16", "float16", "complex64"):
        c.check("CAST", c.check("CAST", x, out=dtype), out="float32")
    c.check("CAST", c.feed(SPECIALS), out="bool")
    c.check("CAST", c.data([5], "bool"), out="float32")
    c.check("CAST", c.data([5], "int32"), out="uint8")
    c.check("BITCAST", x, out="int32")
    c.check("BITCAST", c.check("BITCAST", x, out="uint8"), out="float32")
    c.check("DEQUANTIZE", c.data([5], "float16"), out="float32")


def casts_that_saturate(c):
    edges = [2.0**n + step for n in (7, 8, 15, 16, 31, 32, 63) for step in (-0.5, 0, 300)]
    values = np.r_[SPECIALS, edges, np.negative(edges), 1e30].astype("float32")
    for source in (c.feed(values), c.constant(values), c.feed(values.astype("float64"))):
        for dtype in ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"):
            c.check("CAST", source, out=dtype)
    c.check("CAST", c.feed(np.array([np.nan, -np.inf, 65504, -7.5], "float16")), out="int16")


def narrow_and_half_results(c):
    x = c.data([2, 8], low=-4, high=4)
    c.check("DEQUANTIZE", c.op("QUANTIZE", x, out=c.quantized("int4", 0.25, 1)), out="float32")
    for dtype in ("int4", "int2"):
        c.check("CAST", c.op("CAST", c.data([8], low=-20, high=20), out=dtype), out="float32")
    c.check("DEQUANTIZE", c.data([16], "int8", scale=0.02), out="float16", slack=2e-3)
    table = c.constant(c.random([3, 8], "int8"), scale=[0.1, 0.02, 0.003])
    c.check("EMBEDDING_LOOKUP", c.feed([2, 0]), table, out="float16", slack=2e-3)


def blocks_of_several_rows(c):
    scales = c.constant(c.random([3, 2], "float16", 0.01, 0.1))
    table = c.constant(c.random([6, 32], "int8"))
    table.table.type, table.table.shape = schema.TensorType.INT4, [6, 64]
    table.table.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, -1, 0, [2, 32]),
    )
    c.check("EMBEDDING_LOOKUP", c.feed([5, 0, 2]), table, out="float32")
    c.check("DEQUANTIZE", table, out="float32")


def operators_that_ignore_scales(c):
    a = c.data([40], "int8", scale=0.1, zero_point=3)
    b = c.data([4, 1], "int8", 1, 6, scale=0.2, zero_point=-2)
    for opcode in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT", "MINIMUM"):
        c.check(opcode, a, b, out=c.quantized("int8", 0.3))


def power_of_two_scales(c):
    coarse, fine = (c.data([64], "int16", scale=2.0**n) for n in (-12, -15))
    for opcode in ("ADD", "SUB"):
        for pair in ((coarse, fine), (fine, coarse)):
            for is_set in (True, False):
                c.check(opcode, *pair, out=c.like(coarse), pot_scale_int16=is_set)


def quantized_division(c):
    for dtype, zero_point in (("int8", -3), ("uint8", 131)):
        values = np.arange(256).astype(dtype)
        a = c.feed(values[::5, None], scale=0.031, zero_point=zero_point)
        b = c.feed(values[values != zero_point], scale=0.017, zero_point=zero_point)
        c.check("DIV", a, b, out=c.quantized(dtype, 0.05, zero_point))
    a, b = c.data([16_000], "int16", scale=3e-4), c.random([16_000], "int16") | 1
    c.check("DIV", a, c.feed(b, scale=7e-4), out=c.quantized("int16", 3.1e-5))


def logarithms_of_a_clean_tone(c):
    """Most bins of the spectrum are far below the rounding error of a float32 transform."""
    tone = np.sin(2 * np.pi * 8 * np.arange(256) / 256) + 1e-6 * c.random([256], "float64")
    spectrum = c.op("RFFT2D", c.feed(tone[None], "float32"), [1, 256], out="complex64")
    c.check("LOG", c.op("COMPLEX_ABS", spectrum, out="float32"))
    window = {"window_size": 256, "stride": 256, "magnitude_squared": True}
    spectrogram = c.op("AudioSpectrogram", c.feed(tone[:, None], "float32"), custom=window)
    c.check("LOG", spectrogram)
    c.check("Mfcc", spectrogram, 8000, custom=MFCC_OPTIONS)


def spectra(c):
    for shape, length in (([3, 1, 50], [1, 64]), ([2, 9, 5], [8, 4]), ([3, 3], [4, 2])):
        spectrum = c.check("RFFT2D", c.data(shape), length, out="complex64")
        flat = c.op("RESHAPE", spectrum, [-1])
        c.check("MUL", flat, c.constant(np.complex64(0.5 - 0.25j)), fused_activation_function=0)
        for opcode in ("REAL", "IMAG", "COMPLEX_ABS"):
            c.check(opcode, flat, out="float32")


def audio(c):
    samples = c.data([300, 2], low=-1, high=1)
    for squared in (False, True):
        window = {"window_size": 100, "stride": 45, "magnitude_squared": squared}
        spectrogram = c.check("AudioSpectrogram", samples, custom=window)
    for rate in (8000, c.feed([7800]), c.feed(44100)):
        c.check("Mfcc", spectrogram, rate, custom=MFCC_OPTIONS)


def _quantized_elementwise(c, dtype, middle, unit):
    """`middle` is the stored value at the centre of the range, and `unit` one 8-bit step."""
    offset = 0 if dtype == "int16" else 1

    def scaled(scale, zero_point):
        return {"scale": scale / unit, "zero_point": middle + zero_point * offset}

    def out(scale=0.043, zero_point=-9):
        return c.tensor(dtype=dtype, **scaled(scale, zero_point))

    a, b = c.data([6, 40], dtype, **scaled(0.031, 5)), c.data([40], dtype, **scaled(0.02, -17))
    for opcode in ("ADD", "SUB"):
        c.check(
            opcode,
            a,
            b,
            out=out(),
            fused_activation_function=1,
            pot_scale_int16=False,
        )
    c.check("MUL", a, b, out=out(), fused_activation_function=Activation.RELU6)
    c.check("QUANTIZE", c.data([99], low=-9, high=9), out=out())
    c.check("QUANTIZE", a, out=out())
    c.check("DEQUANTIZE", a, out="float32")
    c.check("MAXIMUM", a, c.data([40], dtype, **scaled(0.031, 5)))
    c.check("RELU", a, out=out())
    c.check("LEAKY_RELU", a, out=out(), alpha=0.3)
    return a, b, out


def _eight_bit(c, dtype, middle):
    a, b, out = _quantized_elementwise(c, dtype, middle, 1)
    c.check("LOGISTIC", a, out=out(1 / 256, -128))
    c.check("TANH", a, out=out(1 / 128, 0))
    c.check("SOFTMAX", a, out=out(1 / 256, -128), beta=1.0)
    c.check("LOG_SOFTMAX", a, out=out(16 / 256, 127), slack=1)
    c.check("L2_NORMALIZATION", a, out=out(1 / 128, 0), fused_activation_function=0)
    c.check("HARD_SWISH", a, out=out())
    c.check("RELU6", a)
    c.check("PRELU", a, b, out=out())
    c.check("LESS", a, b, out="bool")
    return a, b, out


def int8_elementwise(c):
    a, b, out = _eight_bit(c, "int8", 0)
    for opcode in ("ELU", "EXP", "GELU", "ABS", "NEG"):
        c.check(opcode, a, out=out())
    c.check("SQUARED_DIFFERENCE", a, b, out=out(0.2))
    c.check("QUANTIZE", c.data([40], "int8", scale=0.031), out=c.quantized("uint8", 0.031, 128))


def per_channel_constant(c):
    c.kernels = "builtin"  # Under XNNPACK, a dequantised constant as an output spoils the others.
    per_channel = c.constant(c.random([3, 4], "int8"), scale=[0.1, 0.2, 0.3])
    c.check("DEQUANTIZE", per_channel, out="float32")


def uint8_elementwise(c):
    _eight_bit(c, "uint8", 128)


def int16_elementwise(c):
    a, b, out = _quantized_elementwise(c, "int16", 0, 256)
    positive = c.data([999], "int16", low=1, scale=1e-4)
    for opcode in ("EXP", "LOG", "RSQRT", "SQRT", "GELU", "ABS"):
        c.check(opcode, positive, out=out())
    c.check("GREATER", a, b, out="bool")
    c.check("PRELU", a, c.constant(c.random([40], "int8"), scale=0.01), out=out())
    a = c.data([50, 40], "int16", scale=4e-4)
    for opcode in ("LOGISTIC", "TANH"):
        c.check(opcode, a, out=c.quantized("int16", 2**-15))
    c.check("SOFTMAX", a, out=c.quantized("int16", 2**-15), beta=1.0)
