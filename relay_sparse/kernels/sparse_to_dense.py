"""sparse_to_dense: a vector fill and a checked scatter, in one pass."""

from collections.abc import Sequence

from tvm import te, tirx

from . import named
from .builder import Array, Kernel, extern
from .scalars import Expr, as_index, in_range, ravel, smaller

OUT_OF_RANGE = "sparse_to_dense: an index in sparse_indices is outside output_shape"
_FILL_AHEAD = 4096


def entry_count(indices: Array) -> Expr:
    return indices.shape[0] if indices.shape else 1


def locate_entry(
    k: Kernel, indices: Array, entry: Expr, shape: Sequence[Expr]
) -> tuple[Expr, Expr]:
    """Whether an entry's coordinates are all in range, and their flat position."""
    rank = len(shape)
    coordinates = [k.let(as_index(indices[entry * rank + axis])) for axis in range(rank)]
    valid = tirx.all(tirx.const(True), *map(in_range, coordinates, shape))
    return valid, ravel(coordinates, shape)


def entry_value(values: Array, entry: Expr) -> Expr:
    return values[entry if values.shape else 0]


def sparse_to_dense(
    indices: te.Tensor, shape: Sequence[Expr], values: te.Tensor, default: te.Tensor
) -> te.Tensor:
    def body(k: Kernel, indices: Array, values: Array, default: Array, out: Array) -> None:
        # Each thread owns a stretch of the output and reads all entries in order, so the last
        # duplicate wins with no locks. The fill keeps just ahead of the furthest entry, so that
        # sorted entries land in cache.
        def fill_and_scatter(first: Expr, stop: Expr) -> None:
            background, filled = k.let(default[0]), k.cell(as_index(first), "filled")

            def fill_to(end: Expr) -> None:
                with k.loop(filled.value, end) as position:
                    out[position] = background
                filled.value = end

            with k.loop(entry_count(indices)) as entry:
                valid, position = locate_entry(k, indices, entry, out.shape)
                with k.checked(valid, OUT_OF_RANGE):
                    position = k.let(position)
                    with k.when(in_range(position - first, filled.value - first)):
                        out[position] = entry_value(values, entry)
                    with k.otherwise(), k.when(in_range(position - first, stop - first)):
                        fill_to(k.let(smaller((position // _FILL_AHEAD + 1) * _FILL_AHEAD, stop)))
                        out[position] = entry_value(values, entry)
            fill_to(as_index(stop))

        k.threaded(out.size, out.size // 4, fill_and_scatter)

    inputs, outputs = [indices, values, default], [(shape, values.dtype)]
    return extern("sparse_to_dense", inputs, outputs, body, named.SparseToDense().attrs)[0]
