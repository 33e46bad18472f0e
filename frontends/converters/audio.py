"""TensorFlow's audio operators: a spectrogram, and mel-frequency cepstral coefficients."""

from __future__ import annotations

import numpy as np
from tvm import relax, te, tirx

from relay_sparse.kernels.scalars import Expr

from .. import arrays
from ..graph import Value
from ..node import Node, Operand
from ..symbolic import all_of, is_static, maximum, require, support
from ..table import register_operator
from .spectral import transform

_LOWEST_ENERGY = 1e-12


@register_operator("AudioSpectrogram")
def audio_spectrogram(node: Node, audio: Operand) -> Value:
    graph, options = node.graph, node.custom_options
    audio.expect("float32")
    samples, channels = audio.shape
    width, stride = (int(options.get(name, 0)) for name in ("window_size", "stride"))
    require(width > 1 and stride > 0, f"the window has size {width} and stride {stride}")
    length = 1 << (width - 1).bit_length()
    shape = graph.settle([channels, maximum((samples - width) // stride + 1, 0), length, 2])
    graph.reserve(32 * width)
    hann = (np.sin(np.pi * np.arange(width) / width) ** 2).astype("float32")

    def windowed(index: list[Expr], source: te.Tensor, window: te.Tensor) -> Expr:
        channel, frame, tap, part = index
        value = source(frame * stride + tap, channel) * window(tap)
        return tirx.if_then_else(all_of(tap < width, part == 0), value, tirx.const(0.0))

    def magnitude(index: list[Expr], pairs: te.Tensor) -> Expr:
        power = pairs(*index, 0) * pairs(*index, 0) + pairs(*index, 1) * pairs(*index, 1)
        return power if options.get("magnitude_squared") else tirx.sqrt(power)

    spectrum = transform(graph, graph.generate(shape, windowed, audio.expr, hann), 2)
    return graph.generate([*shape[:2], length // 2 + 1], magnitude, spectrum)


@register_operator("Mfcc")
def mfcc(node: Node, spectrogram: Operand, sample_rate: Operand) -> Value:
    graph = node.graph
    spectrogram.expect("float32")
    spectrogram.expect_rank(3)
    bins, rate = spectrogram.shape[2], sample_rate.integer()
    support(is_static(bins, rate), "a sample rate or a number of bins computed at run time")
    low, high = (int(node.custom_options[f"{end}_frequency_limit"]) for end in ("lower", "upper"))
    bands = int(node.custom_options["filterbank_channel_count"])
    count = int(node.custom_options["dct_coefficient_count"])
    require(0 <= low < high <= rate / 2, f"{low} to {high} Hz is no band at {rate} samples/s")
    require(bins > 1 and 0 < count <= bands, f"{bands} bands cannot give {count} coefficients")
    graph.reserve(64 * bands * (bins + count))
    angles = np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands
    cosines = (np.sqrt(2 / bands) * np.cos(angles)).astype("float32")
    filters = _mel_filters(bins, rate / 2 / (bins - 1), low, high, bands)
    energies = relax.op.matmul(relax.op.sqrt(spectrogram.expr), graph.expr(filters))
    logs = arrays.elementwise(graph, lambda x: tirx.log(tirx.max(x, _LOWEST_ENERGY)), energies)
    return relax.op.matmul(logs, graph.expr(cosines))


def _mel_filters(bins: int, hertz_per_bin: float, low: int, high: int, bands: int) -> np.ndarray:
    """[bins, bands]: overlapping triangles, evenly spaced on the mel scale."""
    numbers = np.arange(bins)
    first, last = np.log1p(np.array([low, high]) / 700)
    places = (np.log1p(numbers * hertz_per_bin / 700) - first) / (last - first) * (bands + 1)
    triangles = np.maximum(1 - abs(places[:, None] - np.arange(1, bands + 1)), 0)
    is_used = (numbers >= int(1.5 + low / hertz_per_bin)) & (numbers <= high / hertz_per_bin)
    return (triangles * is_used[:, None]).astype("float32")
