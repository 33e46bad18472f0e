"""The mel filter bank: overlapping triangles, evenly spaced on the mel scale."""

from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import Expr, as_index, product


def mel_energies(powers: te.Tensor, places: te.Tensor, bands: int) -> te.Tensor:
    """The float64 sum under each triangle of the square roots of `powers`, along the last axis.

    `places` has each bin's position, where band b peaks at b + 1, or is negative for an unused
    bin. A bin lies under at most two triangles, so it is visited once.
    """
    *frames, bins = powers.shape

    def body(k: Kernel, source: Array, places: Array, out: Array) -> None:
        def frame(row: Expr) -> None:
            with k.loop(bands) as band:
                out[row * bands + band] = 0.0
            with k.loop(bins) as column, k.when(places[column] >= 0):
                magnitude = k.let(tirx.sqrt(source[row * bins + column].astype("float64")))
                floor = k.let(tirx.floor(places[column]))
                rising, share = k.let(as_index(floor)), k.let(places[column] - floor)
                for band, weight in ((rising - 1, 1 - share), (rising, share)):
                    with k.when(tirx.all(band >= 0, band < bands)):
                        out[row * bands + band] += magnitude * weight

        k.each(product(frames), source.size, frame)

    return extern("mel", [powers, places], [([*frames, bands], "float64")], body)[0]
