"""TensorFlow's audio operators: a spectrogram, and mel-frequency cepstral coefficients."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels.mel import mel_energies
from relay_sparse.kernels.scalars import Expr, as_index

from .. import arrays
from ..graph import Value
from ..node import Input, Node
from ..symbolic import maximum, require
from ..table import register_operator
from .spectral import real_transform

_LOWEST_ENERGY = 1e-12
_MEL_CORNER_HERTZ = 700


@register_operator("AudioSpectrogram")
def audio_spectrogram(node: Node, audio: Input) -> Value:
    graph, options = node.graph, node.custom_options
    audio.expect("float32")
    samples, channels = audio.shape
    width, stride = (int(options.get(name, 0)) for name in ("window_size", "stride"))
    require(width > 1 and stride > 0, f"the window has size {width} and stride {stride}")
    length = 1 << (width - 1).bit_length()
    shape = graph.settle([channels, maximum((samples - width) // stride + 1, 0), length])
    graph.reserve(32 * width)
    hann = np.sin(np.pi * np.arange(width) / width) ** 2

    def windowed(index: list[Expr], source: te.Tensor, window: te.Tensor) -> Expr:
        channel, frame, tap = index
        value = source(frame * stride + tap, channel).astype("float64") * window(tap)
        return tirx.if_then_else(tap < width, value, _double(0))

    def magnitude(index: list[Expr], pairs: te.Tensor) -> Expr:
        real, imaginary = pairs(*index, 0), pairs(*index, 1)
        power = (real * real + imaginary * imaginary).astype("float32")
        return power if options.get("magnitude_squared") else tirx.sqrt(power)

    spectrum = real_transform(graph, shape, windowed, audio.expr, hann)
    return graph.generate([*shape[:2], length // 2 + 1], magnitude, spectrum)


@register_operator("Mfcc")
def mfcc(node: Node, spectrogram: Input, sample_rate: Input) -> Value:
    graph = node.graph
    spectrogram.expect("float32")
    spectrogram.expect_rank(3)
    bands = int(node.custom_options["filterbank_channel_count"])
    count = int(node.custom_options["dct_coefficient_count"])
    require(0 < count <= bands, f"{bands} bands cannot give {count} coefficients")
    graph.reserve(64 * bands * count)
    *frames, bins = spectrogram.shape
    shape = graph.settle([*frames, count], (bins > 1, "the spectrogram has fewer than two bins"))
    energies = graph.kernel(
        lambda powers, places: mel_energies(powers, places, bands),
        *(spectrogram.expr, _mel_places(node, bins, sample_rate, bands)),
    )
    logs = arrays.elementwise(
        graph, lambda x: tirx.log(tirx.max(x, _double(_LOWEST_ENERGY))), energies
    )
    angles = np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands
    cosines = np.sqrt(2 / bands) * np.cos(angles)
    band = te.reduce_axis((as_index(0), as_index(bands)))
    sums = graph.generate(
        shape, lambda at, x, w: te.sum(x(*at[:2], band) * w(band, at[2]), band), logs, cosines
    )
    return arrays.cast(graph, sums, "float32")


def _mel_places(node: Node, bins: Expr, sample_rate: Input, bands: int) -> Value:
    """Where each bin lies among the bands, as `mel_energies` takes it."""
    graph = node.graph
    sample_rate.expect("int32")
    low, high = (int(node.custom_options[f"{end}_frequency_limit"]) for end in ("lower", "upper"))
    require(0 <= low < high < 2**30, f"{low} to {high} Hz is no band")
    problem = f"the sample rate must be at least twice the upper limit of {high} Hz"
    rate = arrays.reshape(graph, sample_rate.typed, [])
    require(not arrays.is_known(rate) or rate >= 2 * high, problem)
    first, last = np.log1p(np.array([low, high]) / _MEL_CORNER_HERTZ)

    def place(index: list[Expr], rate: te.Tensor) -> Expr:
        hertz_per_bin = rate().astype("float64") * 0.5 / as_index(bins - 1).astype("float64")
        number = index[0].astype("float64")
        mel = tirx.log(number * hertz_per_bin / _MEL_CORNER_HERTZ + 1)
        is_used = tirx.all(
            number >= tirx.floor(_double(low) / hertz_per_bin + 1.5),
            number <= _double(high) / hertz_per_bin,
        )
        position = (mel - _double(first)) * _double((bands + 1) / (last - first))
        return tirx.Select(is_used, position, _double(-1))

    return graph.generate([bins], place, graph.checked(rate, lambda n, _: n >= 2 * high, problem))


def _double(number: float) -> Expr:
    return tirx.const(float(number), "float64")
