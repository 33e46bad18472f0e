"""The builder's GPU side: launches, shared memory and sums across the threads of a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...kernels.builder import Array, Cell, Kernel
from ...kernels.scalars import (
    INDEX,
    Expr,
    as_index,
    ceil_div,
    dtype_of,
    find_all,
    item_bytes,
    larger,
    product,
    static,
)

THREAD_EXTENT = "thread_extent"
# Threads per block; every CUDA and OpenCL device allows this many.
BLOCK = 256
WARP = 32
# The threads that a large card keeps in flight.
RESIDENT_THREADS = 1 << 18
# How many partial results one thread combines between two barriers.
_FAN_IN = 8
# The scalars that TVM's CUDA runtime can pass to a kernel.
ARGUMENT_DTYPES = frozenset({"int32", "int64", "uint32", "float32", "float64"})
_BIT_CASTS = {
    ("float32", "int32"): ("__float_as_int", "as_int"),
    ("float32", "uint32"): ("__float_as_uint", "as_uint"),
    ("float64", "int64"): ("(int64_t)__double_as_longlong", "as_long"),
    ("int32", "float32"): ("__int_as_float", "as_float"),
    ("uint32", "float32"): ("__uint_as_float", "as_float"),
    ("int64", "float64"): ("__longlong_as_double", "as_double"),
}

Combine = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]


class DeviceKernel(Kernel):
    """Its top level is host code, which may touch an `Array` only inside a `launch`."""

    def __init__(self) -> None:
        super().__init__()
        self.clears_error = False

    def adopt(self, array: Array) -> Array:
        """Another kernel's array, for use in this one."""
        return Array(self, array.buffer, array.shape)

    @contextmanager
    def launch(self, blocks: Expr, threads: int = BLOCK) -> Iterator[tuple[Expr, Expr]]:
        """Run the body on every (block, thread). CUDA has no empty grid, so 0 blocks are 1."""
        with (
            self._bound("blockIdx.x", larger(blocks, 1)) as block,
            self._bound("threadIdx.x", threads) as thread,
            self.scope(_printable),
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
    def grid(self, extent: Expr, threads: int = BLOCK) -> Iterator[Expr]:
        """Run the body on one thread for each of `range(extent)`."""
        with self.launch(ceil_div(extent, threads), threads) as (block, thread):
            position = block * threads + thread
            with self.when(position < extent):
                yield position

    def unrolled(self, extent: int) -> Any:
        return self._for(0, extent, tirx.ForKind.UNROLLED)

    def shared(self, shape: Sequence[int], dtype: str) -> Array:
        """Uninitialised memory that the threads of one block share."""
        size = [as_index(product(shape))]
        buffer = tirx.decl_buffer(size, dtype, "shared", scope="shared", layout=None)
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
        """Reset the error flag here, which saves the launch that would. No `fail` may race it."""
        self._flag.value = 0
        self.clears_error = True

    def cells(self, values: Sequence[Expr]) -> list[Cell]:
        return [self.cell(value) for value in values]

    def assign(self, cells: Sequence[Cell], values: Sequence[Expr]) -> None:
        """Set the cells at once, as the values may read them."""
        held = values if len(cells) == 1 else self.hold(values)
        for cell, value in zip(cells, held, strict=True):
            cell.value = value

    def gather(self, cells: Sequence[Cell], combine: Combine, team: "Team") -> None:
        """Combine `cells` over each team, in a fixed order, into those of its member 0."""
        if team.size == 1:
            return
        boards = [self.shared([team.threads], dtype_of(cell.value)) for cell in cells]
        active = team.size
        while active > 1:
            with self.when(team.member < active):
                for board, cell in zip(boards, cells, strict=True):
                    board[team.thread] = cell.value
            self.barrier()
            fan_in = min(active, _FAN_IN)
            active //= fan_in
            with self.when(team.member < active), self.unrolled(fan_in - 1) as step:
                other = team.thread + (step + 1) * active * team.stride
                values = self.hold([board[other] for board in boards])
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


def _spelling(cuda: str, opencl: str) -> str:
    return cuda if tvm.target.Target.current().kind.name == "cuda" else opencl


def _printable(body: Any) -> Any:
    rules = [(tvm.ir.Call, _bit_cast), (tirx.FloatImm, _exact), (tirx.Cast, _kept_on_device)]
    return tvm_ffi.structural_map(body, rules)


def _kept_on_device(cast: Expr) -> Expr:
    """TVM moves what kernels have in common to the host, even if it cannot pass the result back.

    It moves no call, and one with no name prints as a pair of brackets.
    """
    if dtype_of(cast) in ARGUMENT_DTYPES or find_all(cast, tvm.ir.TensorLoad):
        return cast
    return tirx.Cast(cast.ty, tirx.call_pure_extern(dtype_of(cast.value), "", cast.value))


def _exact(number: Expr) -> Expr:
    """TVM prints a float64 with 15 decimals, which makes 1e-20 zero."""
    if dtype_of(number) != "float64" or float(f"{number.value:.15f}") == number.value:
        return number
    bits = as_index(np.float64(number.value).view(np.int64))
    return tirx.call_pure_extern("float64", _spelling(*_BIT_CASTS["int64", "float64"]), bits)


def _bit_cast(call: Expr) -> Expr:
    """TVM reinterprets a value by taking its address, which a constant does not have."""
    if not (call.op.name.endswith(".reinterpret") and tvm.ir.is_prim_expr(call.args[0])):
        return call
    names = _BIT_CASTS.get((dtype_of(call.args[0]), dtype_of(call)))
    return tirx.call_pure_extern(dtype_of(call), _spelling(*names), *call.args) if names else call


def _atomic(names: tuple[str, str], element: Expr, *values: Expr) -> Expr:
    return tirx.call_extern("int32", _spelling(*names), tirx.address_of(element), *values)


def add_fields(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    return [x + y for x, y in zip(a, b, strict=True)]


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def vector_width(dtype: str) -> int:
    """Elements per 16-byte load, for the types whose vectors every backend has."""
    return 16 // item_bytes(dtype) if item_bytes(dtype) >= 4 else 1


def load_lanes(k: Kernel, array: Array, group: Expr, lanes: int) -> list[Expr]:
    """Elements `group * lanes` onward, by one aligned load."""
    (vector,) = k.hold([array.load(group * lanes, lanes)])
    return [vector] if lanes == 1 else [tirx.Shuffle([vector], [lane]) for lane in range(lanes)]


def store_lanes(k: Kernel, array: Array, group: Expr, values: Sequence[Expr]) -> None:
    lanes = len(values)
    (group,) = k.hold([as_index(group)])  # TVM misprints a division inside a vector's address.
    array[group * lanes] = values[0] if lanes == 1 else tirx.Shuffle(values, list(range(lanes)))
