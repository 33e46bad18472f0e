"""The builder's GPU side: launches, shared memory, atomics and reductions within a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from ...kernels.builder import Array, Cell, Kernel, declare
from ...kernels.scalars import (
    INDEX,
    Expr,
    as_index,
    ceil_div,
    dtype_of,
    item_bytes,
    larger,
    product,
    static,
)
from .machine import Machine
from .spelling import printable, spelling

THREAD_EXTENT = "thread_extent"
# How many partial results one thread combines between two barriers.
_FAN_IN = 8

Combine = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]


class DeviceKernel(Kernel):
    """Its top level is host code, which may touch an `Array` only inside a `launch`."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.clears_error = False

    def _register(self, value: Expr, name: str) -> Any:
        return declare(1, dtype_of(value), name, "local")

    def adopt(self, array: Array) -> Array:
        """Another kernel's array, for use in this one."""
        return Array(self, array.buffer, array.shape)

    @contextmanager
    def launch(self, blocks: Expr, threads: int = 0) -> Iterator[tuple[Expr, Expr]]:
        """Run the body on every (block, thread); by default, blocks are of the machine's size.

        CUDA has no empty grid, so there is always at least one block.
        """
        with (
            self._bound("blockIdx.x", larger(blocks, 1)) as block,
            self._bound("threadIdx.x", threads or self.machine.block_threads) as thread,
            self.scope(printable),
        ):
            yield block, thread

    @contextmanager
    def _bound(self, tag: str, extent: Expr) -> Iterator[Expr]:
        variable, extent = tirx.Var(tag.replace(".", "_"), INDEX), as_index(extent)
        domain = tvm.ir.Range(as_index(0), extent)
        axis = tirx.IterVar(domain, variable, tirx.IterVar.ThreadIndex, tag)
        with self.scope(lambda body: tirx.AttrStmt(axis, THREAD_EXTENT, extent, body)):
            yield variable

    @contextmanager
    def grid(self, extent: Expr, threads: int = 0) -> Iterator[Expr]:
        """Run the body on one thread for each of `range(extent)`."""
        threads = threads or self.machine.block_threads
        with self.launch(ceil_div(extent, threads), threads) as (block, thread):
            position = block * threads + thread
            with self.when(position < extent):
                yield position

    def unrolled(self, extent: int) -> Any:
        return self._for(0, extent, tirx.ForKind.UNROLLED)

    def shared(self, shape: Sequence[int], dtype: str) -> Array:
        """Uninitialised memory that the threads of one block share."""
        buffer = declare(product(shape), dtype, "shared", "shared")
        self.emit(tirx.AllocBuffer(buffer))
        return Array(self, buffer, shape)

    def barrier(self) -> None:
        """Every thread of the block must reach it."""
        sync = tirx.call_intrin("int32", "tirx.tvm_storage_sync", tvm.ir.StringImm("shared"))
        self.emit(tirx.Evaluate(sync))

    def atomic_max(self, element: Expr, value: Expr) -> None:
        """Raise an int32 element of an array to at least `value`."""
        self.emit(tirx.Evaluate(_atomic(("atomicMax", "atom_max"), element, value)))

    def take_ticket(self, counter: Expr) -> Expr:
        """Add one to an int32 element of an array, and give its value before."""
        return self.hold([_atomic(("atomicAdd", "atom_add"), counter, tirx.const(1, "int32"))])[0]

    def compare_and_swap(self, element: Expr, expected: Expr, value: Expr) -> Expr:
        """Set an int32 element of an array if it is `expected`, and give its value before."""
        return self.hold([_atomic(("atomicCAS", "atom_cmpxchg"), element, expected, value)])[0]

    def clear_error(self) -> None:
        """Reset the error flag in this launch, which saves a launch that does only that.

        Every `fail` must come in a later launch, or after a barrier in the same block.
        """
        self._flag.value = 0
        self.clears_error = True

    def cells(self, values: Sequence[Expr]) -> list[Cell]:
        return [self.cell(value) for value in values]

    def assign(self, cells: Sequence[Cell], values: Sequence[Expr]) -> None:
        """Evaluate all the values before setting any cell, since they may read the cells."""
        held = values if len(cells) == 1 else self.hold(values)
        for cell, value in zip(cells, held, strict=True):
            cell.value = value

    def gather(self, cells: Sequence[Cell], combine: Combine, team: "Team") -> None:
        """Combine `cells` over each team, in a fixed order, into those of its member 0."""
        if team.size == 1:
            return
        partials = [self.shared([team.threads], dtype_of(cell.value)) for cell in cells]
        active = team.size
        while active > 1:
            with self.when(team.member < active):
                for partial, cell in zip(partials, cells, strict=True):
                    partial[team.thread] = cell.value
            self.barrier()
            fan_in = min(active, _FAN_IN)
            active //= fan_in
            with self.when(team.member < active), self.unrolled(fan_in - 1) as step:
                other = team.thread + (step + 1) * active * team.stride
                values = self.hold([partial[other] for partial in partials])
                self.assign(cells, combine([cell.value for cell in cells], values))
            self.barrier()

    def strided(
        self,
        first: Expr,
        stop: Expr,
        stride: int,
        batch: int,
        load: Callable[[Expr], Sequence[Expr]],
        use: Callable[[Sequence[Expr]], None],
    ) -> None:
        """`use(load(i))` for i in range(first, stop, stride), with `batch` loads in flight."""
        count = larger(ceil_div(stop - first, stride), 0)
        batches = count // batch if batch > 1 else 0
        if static(batches) != 0:
            with self.loop(batches) as index:
                start = first + index * (batch * stride)
                for values in [self.hold(load(start + i * stride)) for i in range(batch)]:
                    use(values)
        with self.loop(batches * batch, count) as index:
            use(self.hold(load(first + index * stride)))


class Team:
    """`size` threads of a block, `stride` apart, that share one result. All are powers of two."""

    def __init__(self, thread: Expr, threads: int, size: int, stride: int = 1) -> None:
        self.thread, self.threads, self.size, self.stride = thread, threads, size, stride
        self.member = thread // stride % size
        # The team's place among the block's `threads // size` teams.
        self.number = thread // (stride * size) * stride + thread % stride


def _atomic(names: tuple[str, str], element: Expr, *values: Expr) -> Expr:
    return tirx.call_extern("int32", spelling(*names), tirx.address_of(element), *values)


def add_fields(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    return [x + y for x, y in zip(a, b, strict=True)]


def vector_width(machine: Machine, dtype: str) -> int:
    """Elements per load. CUDA and OpenCL agree on vectors only of 4- and 8-byte types."""
    return machine.load_bytes // item_bytes(dtype) if item_bytes(dtype) >= 4 else 1


def load_lanes(k: Kernel, array: Array, group: Expr, lanes: int) -> list[Expr]:
    """Elements `group * lanes` onward, by one aligned load."""
    (vector,) = k.hold([array.load(group * lanes, lanes)])
    return [vector] if lanes == 1 else [tirx.Shuffle([vector], [lane]) for lane in range(lanes)]


def store_lanes(k: Kernel, array: Array, group: Expr, values: Sequence[Expr]) -> None:
    lanes = len(values)
    (group,) = k.hold([as_index(group)])  # TVM misprints a division inside a vector's address.
    array[group * lanes] = values[0] if lanes == 1 else tirx.Shuffle(values, list(range(lanes)))
