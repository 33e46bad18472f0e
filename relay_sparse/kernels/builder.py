"""Write a loop kernel as Python that emits TIR statements.

def body(k: Kernel, source: Array, out: Array) -> None:
    with k.parallel(out.size) as i, k.checked(in_range(source[i], 10), "digit out of range"):
        out[i] = source[i] * 2

(doubled,) = extern("double", [digits], [(digits.shape, "int32")], body)

A kernel knows no target. On every one, a cell or scratch belongs to the iteration of the loop in
which it is made, so no two threads share it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tvm
from tvm import te, tirx

from .scalars import (
    INDEX,
    Expr,
    as_divisor,
    as_index,
    as_value,
    dtype_of,
    element_dtype,
    folded,
    lanes_of,
    product,
    ramp,
    ravel,
    smaller,
    static,
)

ERROR_FLAG = "error_flag"
# Marks the kernel (data, update, int64 starts) -> `data` with `update` at the clamped starts.
# A native entry writes that itself, in place if `data` is not needed again.
UPDATES_SLICE = "relay_sparse.updates_slice"
SEALED = "extern_scope"
# Annotations of a loop. The first marks a serial one whose iterations a GPU may run at once. The
# second marks a parallel one inside `if work is large`, whose `else` does the same serially.
INDEPENDENT = "relay_sparse.independent"
CPU_THRESHOLD = "relay_sparse.cpu_threshold"
# Below this many element visits, waking the thread pool costs more than it saves.
THREADED_WORK = 1 << 16


class Array:
    """A buffer addressed by flat position or by coordinates, a scalar or a vector at a time."""

    def __init__(self, kernel: "Kernel", buffer: Any, shape: Sequence[Expr]) -> None:
        self._kernel = kernel
        self.buffer = buffer
        self.shape = [folded(extent) for extent in shape]
        self.size = product(self.shape)
        self.dtype = str(buffer.dtype)

    def _position(self, where: Expr) -> Expr:
        return ravel(where, self.shape) if isinstance(where, tuple | list) else as_index(where)

    def load(self, where: Expr, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self.buffer, [ramp(self._position(where), lanes)])

    __getitem__ = load

    def prefetch(self, where: Expr) -> None:
        """Start loading a cache line on a CPU. It may lie outside the array."""
        read, keep, data = (tirx.const(flag, "int32") for flag in (0, 3, 1))
        address = tirx.address_of(self.load(where))
        self._kernel.emit(
            tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, read, keep, data))
        )

    def __setitem__(self, where: Expr, value: Expr) -> None:
        value = as_value(value, self.dtype)
        position = ramp(self._position(where), lanes_of(value))
        self._kernel.emit(tirx.BufferStore(self.buffer, value, [position]))


class Cell:
    """A mutable scalar or vector that lives in a register."""

    def __init__(self, kernel: "Kernel", buffer: Any) -> None:
        self._kernel = kernel
        self.buffer = buffer
        self._whole = ramp(as_index(0), int(buffer.shape[0]))

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [self._whole])

    @value.setter
    def value(self, value: Expr) -> None:
        value = as_value(value, str(self.buffer.dtype))
        self._kernel.emit(tirx.BufferStore(self.buffer, value, [self._whole]))


class _Scratch(NamedTuple):
    """An allocation after which the rest of its scope is sealed."""

    allocation: Any


class Kernel:
    """The statements of one kernel, in the order that they are emitted."""

    def __init__(self) -> None:
        self._scopes: list[list[Any]] = [[]]
        self._errors: list[tuple[str, str]] = []
        self._flag = Cell(self, declare(1, "int32", ERROR_FLAG))

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    @contextmanager
    def scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Collect the statements emitted inside, and emit `wrap(them)`."""
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.emit(wrap(body))

    def let(self, value: Expr, name: str = "v") -> Expr:
        """Evaluate `value` here, once."""
        if not isinstance(value, tvm.ir.Expr) or isinstance(value, tirx.IntImm | tirx.Var):
            return value
        if dtype_of(value).startswith("boolx"):
            return value  # TVM's range analysis fails on a binding of a vector of bools.
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def hold(self, values: Sequence[Expr]) -> list[Expr]:
        """Like `let`, but in cells. TVM inlines a `let`, so a chain of them grows exponentially."""
        return [self.cell(value, "held").value for value in values]

    def cell(self, initial: Expr, name: str = "cell") -> Cell:
        initial = as_value(initial, INDEX)
        cell = Cell(self, self._register(initial, name))
        self.emit(tirx.AllocBuffer(cell.buffer))
        cell.value = initial
        return cell

    def _register(self, value: Expr, name: str) -> Any:
        # TVM takes a CPU's local buffers from its heap, and puts small global ones on the stack.
        # It may overlay two of those, which fails if their elements are vectors.
        return declare(lanes_of(value), element_dtype(value), name)

    def scratch(self, shape: Sequence[Expr], dtype: str, name: str = "scratch") -> Array:
        """Uninitialised memory, whose shape may depend only on the kernel's extents.

        A raised error skips TVM's clean-up, so a kernel with checks takes its large top-level
        scratch as an extra output.
        """
        buffer = declare(product(shape), dtype, name)
        self.emit(_Scratch(tirx.AllocBuffer(buffer)))
        return Array(self, buffer, shape)

    def view(self, buffer: Any) -> Array:
        """Flat access to a buffer of any rank."""
        flat = declare(
            product(buffer.shape), str(buffer.dtype), buffer.name, alignment=buffer.data_alignment
        )
        self.emit(tirx.DeclBuffer(flat, data=buffer.data))
        return Array(self, flat, list(buffer.shape))

    @contextmanager
    def _for(self, start: Expr, stop: Expr, kind: Any, mark: str = "") -> Iterator[Expr]:
        start, stop = self.let(start, "start"), self.let(stop, "stop")
        extent = as_index(stop - start)
        if static(extent) == 1 and kind != tirx.ForKind.PARALLEL:
            yield as_index(start)
            return
        counter = tirx.Var("i", INDEX)
        marks = {mark: True} if mark else None
        with self.scope(
            lambda body: tirx.For(counter, as_index(0), extent, kind, body, annotations=marks)
        ):
            yield counter + start

    def loop(self, start: Expr, stop: Expr = None) -> Any:
        """A serial loop over `range(start, stop)` or `range(start)`."""
        start, stop = (0, start) if stop is None else (start, stop)
        return self._for(start, stop, tirx.ForKind.SERIAL)

    def parallel(self, extent: Expr) -> Any:
        """A loop whose iterations are independent, shared among CPU or GPU threads."""
        return self._for(0, extent, tirx.ForKind.PARALLEL)

    def repeat_while(self, condition: Expr) -> Any:
        return self.scope(lambda body: tirx.While(condition, body))

    def when(self, condition: Expr) -> Any:
        condition = as_value(condition, "bool")
        return self.scope(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> Any:
        """The else branch of the `when` that has just closed."""
        branch = self._scopes[-1].pop()
        return self.scope(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    def branch(self, condition: Expr, then: Callable[[], Any], other: Callable[[], Any]) -> None:
        """Emit one of two bodies, or both where `condition` is known only at run time."""
        condition = as_value(condition, "bool")
        known = static(condition)
        if known is not None:
            (then if known else other)()
            return
        with self.when(condition):
            then()
        with self.otherwise():
            other()

    def threaded(self, tasks: Expr, work: Expr, body: Callable[[Expr, Expr], None]) -> None:
        """Call `body(first, stop)` on each CPU thread with its run of `tasks`, if `work` is large.

        `work` counts element visits. The pool's size is known only at run time.
        """

        def on_every_thread() -> None:
            pool = self.let(tirx.call_packed("runtime.NumThreads"), "pool")
            threads = self.let(as_divisor(smaller(pool, tasks)), "threads")
            with self.parallel(threads) as thread:
                body(*(self.let((thread + end) * tasks // threads) for end in (0, 1)))

        self.branch(_needs_threads(tasks, work), on_every_thread, lambda: body(0, tasks))

    def each(self, tasks: Expr, work: Expr, body: Callable[[Expr], None]) -> None:
        """Call `body(task)` for tasks that are independent of each other.

        A CPU shares them among its threads if `work` is large. A GPU always does.
        """

        def run(kind: Any, mark: str) -> None:
            with self._for(0, tasks, kind, mark) as task:
                body(task)

        tasks = self.let(tasks, "tasks")
        self.branch(
            _needs_threads(tasks, work),
            lambda: run(tirx.ForKind.PARALLEL, CPU_THRESHOLD),
            lambda: run(tirx.ForKind.SERIAL, INDEPENDENT),
        )

    def fail(self, message: str, kind: str = "IndexError") -> None:
        """Make the kernel raise an error once it ends.

        An assertion inside a parallel loop can be lost, so this only sets a flag.
        """
        if (kind, message) not in self._errors:
            self._errors.append((kind, message))
        self._flag.value = self._errors.index((kind, message)) + 1

    @contextmanager
    def checked(self, condition: Expr, message: str, kind: str = "IndexError") -> Iterator[None]:
        """Run the body if `condition` holds; else skip it and `fail`."""
        with self.when(condition):
            yield
        with self.otherwise():
            self.fail(message, kind)

    def finish(self) -> Any:
        (statements,) = self._scopes
        if not self._errors:
            return _sealed(_sequence(statements))
        self._scopes = [[tirx.AllocBuffer(self._flag.buffer)]]
        self._flag.value = 0
        self._scopes[0] += statements
        for code, error in enumerate(self._errors, start=1):
            kind, *parts = map(tvm.ir.StringImm, error)
            # The condition goes first, whatever the Python wrapper calls its parameters.
            self.emit(tirx.AssertStmt(self._flag.value != code, kind, parts))
        return _sealed(_sequence(self._scopes[0]))


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Expr], str]],
    body: Callable[..., None],
    attrs: dict[str, Any] | None = None,
) -> list[te.Tensor]:
    """The tensors, each a (shape, dtype), that `body(kernel, *inputs, *outputs)` fills."""

    def statements(sources: list[Any], results: list[Any]) -> Any:
        kernel = Kernel()
        body(kernel, *(kernel.view(buffer) for buffer in [*sources, *results]))
        return kernel.finish()

    def argument(shape: Sequence[Expr], dtype: str, label: str) -> Any:
        return tirx.decl_buffer(list(shape), str(dtype), label, layout=None)

    shapes = [[as_index(e) if isinstance(e, int) else e for e in shape] for shape, _ in outputs]
    results = te.extern(
        shapes,
        list(inputs),
        statements,
        name=name,
        attrs=attrs,
        in_buffers=[argument(x.shape, x.dtype, f"in{i}") for i, x in enumerate(inputs)],
        out_buffers=[argument(shapes[i], out[1], f"out{i}") for i, out in enumerate(outputs)],
    )
    return results if isinstance(results, list) else [results]


def _needs_threads(tasks: Expr, work: Expr) -> Expr:
    return False if static(tasks) in (0, 1) else folded(work) >= THREADED_WORK


def declare(size: Expr, dtype: str, name: str, scope: str = "", alignment: int = -1) -> Any:
    shape = [as_index(size)]
    return tirx.decl_buffer(shape, dtype, name, scope=scope, data_alignment=alignment, layout=None)


def _sealed(body: Any) -> Any:
    """Stop TVM from overlaying the buffers that `body` uses: its in-place check misses loads that
    are bound to variables."""
    return tirx.AttrStmt(0, SEALED, as_index(1), body)


def _sequence(statements: list[Any]) -> Any:
    for at, statement in enumerate(statements):
        if isinstance(statement, _Scratch):
            rest = _sealed(_sequence(statements[at + 1 :]))
            statements = [*statements[:at], statement.allocation, rest]
            break
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
