"""Dense products on row-major tensors, where vectors run over the output's columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx, topi

from ...kernels.builder import Array, Kernel, extern
from ...kernels.scalars import (
    Expr,
    ceil_div,
    floor_power_of_two,
    larger,
    product,
    ravel,
    smaller,
    static,
    unravel,
    vector_dtype,
)
from ...layers.kinds import Kind, Layer, Var
from .arithmetic import FLOATS, Arithmetic, arithmetic_of
from .constants import Constants
from .epilogue import Epilogue, RowBody, row_operand
from .isa import current_isa
from .tiles import dense_tile

MIN_COLUMNS = 4  # with fewer, dot products along the rows are faster
_MAX_VECTORS = 8
_TILES_PER_RUN = 16  # these rows stay in cache while every panel passes over them
_WORK_PER_VISIT = 8


@dataclass(frozen=True)
class _Tiling:
    """The right side is cut into panels of `vectors` vectors; the last one overlaps."""

    rows: int
    vectors: int
    lanes: int
    columns: int

    @staticmethod
    def plan(rows: Expr, columns: int, arithmetic: Arithmetic = FLOATS) -> "_Tiling":
        isa = current_isa()
        lanes = min(isa.lanes, floor_power_of_two(columns))
        tall, wide = isa.row_tile if arithmetic.pack != 2 else isa.tiles[2]
        height = ceil_div(rows, ceil_div(rows, tall)) if static(rows) else tall
        needed = ceil_div(columns, lanes)
        panels = ceil_div(needed, min(_MAX_VECTORS, max(wide, tall * wide // (height + 1))))
        return _Tiling(height, ceil_div(needed, panels), lanes, columns)

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.vectors * self.lanes)

    def column(self, panel: Expr, vector: int) -> Expr:
        return smaller((panel * self.vectors + vector) * self.lanes, self.columns - self.lanes)

    def runs(self, rows: Expr) -> Expr:
        return ceil_div(rows, self.rows * _TILES_PER_RUN)

    def multiply(
        self,
        k: Kernel,
        rows: Expr,
        run: Expr,
        depth: Expr,
        left: Callable[[Expr, Expr], Expr],
        panel: Callable[[Expr], Expr],
        initial: Callable[[int], Expr],
        store: Callable[[Expr, int, Expr], None],
        arithmetic: Arithmetic = FLOATS,
    ) -> None:
        """One run of rows times one panel, whose words `panel(position)` loads."""

        def tile(top: Expr, height: int) -> None:
            totals = [[k.cell(initial(v)) for v in range(self.vectors)] for _ in range(height)]
            dense_tile(
                k,
                totals,
                depth,
                lambda r, d: left(top + r, d),
                lambda d, v: panel((d * self.vectors + v) * self.lanes),
                lambda total, weights, activations: arithmetic.mac(total, activations, weights),
            )
            for r, v in np.ndindex(height, self.vectors):
                store(top + r, v, totals[r][v].value)

        def tall_tiles() -> None:
            with k.loop(
                run * _TILES_PER_RUN, smaller((run + 1) * _TILES_PER_RUN, ceil_div(rows, self.rows))
            ) as number:
                tile(k.let(smaller(number * self.rows, rows - self.rows)), self.rows)

        def single_rows() -> None:
            with k.loop(rows) as row:
                tile(row, 1)

        k.branch(rows >= self.rows, tall_tiles, single_rows)


def gather_rows(data: te.Tensor, layer: Layer) -> te.Tensor:
    """For each output pixel, the words of its window."""
    arithmetic, window, channels = arithmetic_of(layer), layer.window, layer.input.channels
    zero_point = layer.quantization.input_zero_point if layer.quantization else 0

    def word(at: Sequence[Expr], number: Expr) -> Expr:
        parts = [
            data(*at, smaller(number * arithmetic.pack + part, channels - 1)).astype(
                arithmetic.dtype
            )
            for part in range(arithmetic.pack)
        ]
        origin = arithmetic.origin(zero_point)
        return arithmetic.join([part - origin for part in parts] if origin else parts)

    words = ceil_div(channels, arithmetic.pack)
    if layer.kind == Kind.MATMUL:
        return te.compute((*data.shape[:-1], words), lambda *at: word(at[:-1], at[-1]), name="rows")
    if any(window.padding):
        top, left, bottom, right = window.padding
        fill = tirx.const(zero_point, str(data.dtype))
        data = topi.nn.pad(data, [0, top, left, 0], [0, bottom, right, 0], fill)

    def tap(image: Expr, y: Expr, x: Expr, dy: Expr, dx: Expr, number: Expr) -> Expr:
        row = y * window.strides[0] + dy * window.dilation[0]
        return word((image, row, x * window.strides[1] + dx * window.dilation[1]), number)

    shape = (data.shape[0], layer.output.height, layer.output.width, *window.size, words)
    return te.compute(shape, tap, name="rows")


def layer_kernel(layer: Layer, constants: Constants) -> RowBody:
    """For constant weights. The source has a row of `arithmetic_of(layer)`'s words per pixel."""
    arithmetic, columns, out_image = arithmetic_of(layer), layer.output.channels, layer.output
    tiling = _Tiling.plan(product([out_image.batch, out_image.pixels]), columns, arithmetic)
    words = arithmetic.words(layer.weights.reshape(columns, layer.window.taps, -1)).reshape(
        columns, -1
    )
    depth, lanes = words.shape[1], tiling.lanes
    starts = [
        [tiling.column(panel, v) for v in range(tiling.vectors)] for panel in range(tiling.panels)
    ]
    weights = constants.add(
        words[np.array(starts)[..., None] + np.arange(lanes)].transpose(0, 3, 1, 2)
    )
    epilogue = Epilogue(layer, constants, across_channels=True)

    def body(k: Kernel, source: Array, out: Array, tensors: Mapping[Var, Array]) -> None:
        rows = product(out.shape[:-1])

        def task(number: Expr) -> None:
            run, panel = k.let(number // tiling.panels), k.let(number % tiling.panels)
            lefts = [k.let(tiling.column(panel, v)) for v in range(tiling.vectors)]

            def store(row: Expr, v: int, total: Expr) -> None:
                operand = row_operand(layer, tensors, row, lefts[v], lanes)
                result = epilogue.finish(k, total, lefts[v], operand)
                out[row * columns + lefts[v]] = result.astype(vector_dtype(out.dtype, lanes))

            tiling.multiply(
                k,
                rows,
                run,
                depth,
                lambda row, d: source[row * depth + d],
                lambda position: weights.load(
                    panel * (depth * tiling.vectors * lanes) + position, lanes
                ),
                lambda v: epilogue.initial(lefts[v], lanes),
                store,
                arithmetic,
            )

        k.each(
            tiling.runs(rows) * tiling.panels, (rows + 3) * (words.size // _WORK_PER_VISIT), task
        )

    return body


def batched_matmul(a: te.Tensor, b: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    """`a @ b` for float32 tensors that both arrive at run time; leading axes broadcast."""

    def body(k: Kernel, a: Array, b: Array, out: Array) -> None:
        *batch, rows, columns = out.shape
        depth, tiling = a.shape[-1], _Tiling.plan(rows, columns)
        lanes, width = tiling.lanes, tiling.vectors * tiling.lanes

        def matrix_start(array: Array, coordinates: Sequence[Expr]) -> Expr:
            extents = array.shape[:-2]
            own = zip(coordinates[len(coordinates) - len(extents) :], extents, strict=True)
            return k.let(
                ravel([0 if static(n) == 1 else c for c, n in own], extents)
                * product(array.shape[-2:])
            )

        def share(first: Expr, stop: Expr) -> None:
            packed = k.scratch([larger(depth, 1), width], "float32", "panel")
            with k.loop(first, stop) as task:
                *coordinates, run, panel = map(
                    k.let, unravel(task, [*batch, tiling.runs(rows), tiling.panels])
                )
                a_start, b_start, out_start = (
                    matrix_start(array, coordinates) for array in (a, b, out)
                )
                lefts = [k.let(tiling.column(panel, v)) for v in range(tiling.vectors)]
                with k.loop(depth) as d:
                    for v, left in enumerate(lefts):
                        packed[d, v * lanes] = b.load(b_start + d * columns + left, lanes)

                def store(row: Expr, v: int, total: Expr) -> None:
                    out[out_start + row * columns + lefts[v]] = total

                tiling.multiply(
                    k,
                    rows,
                    run,
                    depth,
                    lambda row, d: a[a_start + row * depth + d],
                    lambda position: packed.load(position, lanes),
                    lambda _: FLOATS.zero(lanes),
                    store,
                )

        k.threaded(
            product([*batch, tiling.runs(rows), tiling.panels]),
            out.size * depth // _WORK_PER_VISIT,
            share,
        )

    return extern("matmul", [a, b], [(shape, "float32")], body)[0]
