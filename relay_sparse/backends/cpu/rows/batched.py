"""Float products of two tensors that both arrive at run time."""

from collections.abc import Sequence

from tvm import relax

from ....ir.graph import extents_of
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, estimate, larger, product, ravel, static, unravel
from ....layers.product import BatchedProduct
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..calls import call_kernel
from ..site import Site
from ..tiles import dense_tile
from .tiling import FEW_COLUMNS, MIN_COLUMNS, Tiling, Totals


def lower(layer: BatchedProduct, site: Site) -> Lowering | str:
    columns = static(layer.output.channels)
    if columns is None:
        return "its number of columns is open"
    if columns < MIN_COLUMNS:
        return FEW_COLUMNS
    if estimate(layer.output.width) <= 1:
        return "one row does not pay for packing the right side"

    def body(k: Kernel, a: Array, b: Array, out: Array) -> None:
        _multiply(k, Arithmetic(site.machine), a, b, out)

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        shape = extents_of(layer.result) or []
        return call_kernel(builder, "matmul", [layer.source, layer.right], shape, "float32", body)

    return Lowering(replacements={layer.result: replacement}, reason="it has no constant weights")


def _multiply(k: Kernel, floats: Arithmetic, a: Array, b: Array, out: Array) -> None:
    *batch, rows, columns = out.shape
    depth, tiling = a.shape[-1], Tiling.plan(rows, columns, a.shape[-1], floats)
    lanes, tasks = tiling.lanes, [*batch, tiling.runs(rows), tiling.panels]

    def matrix_start(array: Array, coordinates: Sequence[Expr]) -> Expr:
        extents = array.shape[:-2]
        own = zip(coordinates[len(coordinates) - len(extents) :], extents, strict=True)
        number = ravel([0 if static(n) == 1 else c for c, n in own], extents)
        return k.let(number * product(array.shape[-2:]))

    def share(first: Expr, stop: Expr) -> None:
        panel = k.scratch([larger(depth, 1), tiling.vectors * lanes], "float32", "panel")
        with k.loop(first, stop) as task:
            *coordinates, run, number = map(k.let, unravel(task, tasks))
            a_start, b_start, out_start = (matrix_start(x, coordinates) for x in (a, b, out))
            vector = tiling.first_vector(number)
            lefts = [k.let(tiling.column(vector + v)) for v in range(tiling.vectors)]
            with k.loop(depth) as d:
                for v, left in enumerate(lefts):
                    panel[d, v * lanes] = b.load(b_start + d * columns + left, lanes)

            def multiply(top: Expr, totals: Totals) -> None:
                dense_tile(
                    k,
                    totals,
                    depth,
                    lambda r, d: a[a_start + (top + r) * depth + d],
                    lambda d, v: panel.load((d, v * lanes), lanes),
                )

            def store(row: Expr, v: int, total: Expr) -> None:
                out[out_start + row * columns + lefts[v]] = total

            tiling.each_tile(k, rows, run, floats.zero(lanes), multiply, store)

    work = out.size * depth // round(1 / floats.machine.costs.row_product)
    k.threaded(product(tasks), work, share)
