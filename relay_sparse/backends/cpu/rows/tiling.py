"""How a dense row-major product is cut into register tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....kernels.builder import Cell, Kernel
from ....kernels.scalars import Expr, ceil_div, estimate, floor_power_of_two, smaller, static
from ..arithmetic import Arithmetic

MIN_COLUMNS = 4  # with fewer, dot products along the rows are faster
FEW_COLUMNS = "it has too few columns to fill a vector"
_MAX_VECTORS = 8
_LEAST_RUN_TILES = 16

Totals = Sequence[Sequence[Cell]]  # by row and vector


@dataclass(frozen=True)
class Tiling:
    """The columns are cut into vectors, and those into panels. The last of each overlaps."""

    rows: int
    vectors: int
    lanes: int
    columns: int
    run_tiles: int  # A run of rows stays in the L2 cache while every panel passes over it.

    @staticmethod
    def plan(rows: Expr, columns: int, depth: Expr, arithmetic: Arithmetic) -> "Tiling":
        lanes = min(arithmetic.machine.lanes, floor_power_of_two(columns))
        tall, wide = arithmetic.machine.row_tiles[arithmetic.pack]
        height = ceil_div(rows, ceil_div(rows, tall)) if static(rows) else tall
        needed = ceil_div(columns, lanes)
        panels = ceil_div(needed, min(_MAX_VECTORS, max(wide, tall * wide // (height + 1))))
        machine = arithmetic.machine
        fitting = machine.l2_bytes // 2 // (4 * height * max(estimate(depth), 1))
        # Threads share runs and panels, so few panels call for many runs.
        most = max(_LEAST_RUN_TILES, fitting * (panels % machine.threads == 0))
        tiles = ceil_div(estimate(rows), height)
        run_tiles = ceil_div(tiles, ceil_div(tiles, most)) if static(rows) else most
        return Tiling(height, ceil_div(needed, panels), lanes, columns, run_tiles)

    @property
    def all_vectors(self) -> int:
        return ceil_div(self.columns, self.lanes)

    @property
    def panels(self) -> int:
        return ceil_div(self.all_vectors, self.vectors)

    def first_vector(self, panel: Expr) -> Expr:
        return smaller(panel * self.vectors, self.all_vectors - self.vectors)

    def column(self, vector: Expr) -> Expr:
        start = vector * self.lanes
        return smaller(start, self.columns - self.lanes) if self.columns % self.lanes else start

    def runs(self, rows: Expr) -> Expr:
        return ceil_div(rows, self.rows * self.run_tiles)

    def each_tile(
        self,
        k: Kernel,
        rows: Expr,
        run: Expr,
        zero: Expr,
        multiply: Callable[[Expr, Totals], None],
        store: Callable[[Expr, int, Expr], None],
    ) -> None:
        """One run of rows times one panel: `multiply(top row, totals)`, `store(row, v, total)`."""

        def tile(top: Expr, height: int) -> None:
            totals = [[k.cell(zero) for _ in range(self.vectors)] for _ in range(height)]
            multiply(top, totals)
            for r, cells in enumerate(totals):
                for v, cell in enumerate(cells):
                    store(top + r, v, cell.value)

        def tall_tiles() -> None:
            stop = smaller((run + 1) * self.run_tiles, ceil_div(rows, self.rows))
            with k.loop(run * self.run_tiles, stop) as number:
                tile(k.let(smaller(number * self.rows, rows - self.rows)), self.rows)

        def single_rows() -> None:
            with k.loop(rows) as row:
                tile(row, 1)

        k.branch(rows >= self.rows, tall_tiles, single_rows)
