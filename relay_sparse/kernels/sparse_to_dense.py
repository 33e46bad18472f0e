"""sparse_to_dense on the CPU: a vector fill, then one checked scatter."""

from collections.abc import Sequence

from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import Expr, as_index, in_range, ravel

OUT_OF_RANGE = "sparse_to_dense: an index in sparse_indices is outside output_shape"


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
        # duplicate wins with no locks.
        def fill_and_scatter(first: Expr, stop: Expr) -> None:
            background = k.let(default[0])
            with k.loop(first, stop) as position:
                out[position] = background
            with k.loop(entry_count(indices)) as entry:
                valid, position = locate_entry(k, indices, entry, out.shape)
                with (
                    k.checked(valid, OUT_OF_RANGE),
                    k.when(in_range(position - first, stop - first)),
                ):
                    out[position] = entry_value(values, entry)

        k.threaded(out.size, out.size // 4, fill_and_scatter)

    return extern("sparse_to_dense", [indices, values, default], [(shape, values.dtype)], body)[0]
