"""An entry as a list of steps on blocks of memory. Code is written once the blocks have places."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import tirx

from ...kernels.scalars import INDEX, Expr, as_index, folded, product, provably_equal, static
from .code import Code, call
from .memory import Allocation, Home, Layout

Step = Callable[[Code], None]


class NotNativeError(Exception):
    """The function uses a part of Relax that only the VM runs."""


@dataclass(frozen=True, eq=False)
class PlacedTensor:
    block: Allocation
    shape: tuple[Expr, ...]
    dtype: str

    @property
    def size(self) -> Expr:
        return byte_size(self.shape, self.dtype)


def byte_size(shape: Sequence[Expr], dtype: str) -> Expr:
    kind = tvm.DataType(dtype)
    if kind.bits % 8:
        raise NotNativeError(dtype)
    return product([*shape, kind.bits // 8 * kind.lanes])


def is_same(a: Expr, b: Expr) -> bool:
    a, b = folded(a), folded(b)
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(tvm_ffi.structural_equal(as_index(a), as_index(b))) or provably_equal(a, b)


@dataclass
class Scope:
    """The steps of a function, a branch or a loop's body."""

    start: int
    steps: list[Step] = field(default_factory=list)
    used: set[Allocation] = field(default_factory=set)
    in_place: list[Allocation] = field(default_factory=list)

    def write(self, code: Code) -> None:
        for step in self.steps:
            step(code)


class Program:
    """`reserve` is the function that makes a slot hold a number of bytes."""

    def __init__(self, layout: Layout, reserve: tvm.ir.GlobalVar) -> None:
        self.layout = layout
        self.model = tirx.Var("model", INDEX)
        self.blocks: list[Allocation] = []
        self.now = self.last_failure = 0  # Steps are numbered.
        self.scope = Scope(0)
        self._reserve = reserve

    def step(
        self, write: Step, uses: Sequence[PlacedTensor] = (), *, can_fail: bool = False
    ) -> None:
        self.scope.steps.append(write)
        self.use(uses)
        if can_fail:
            self.last_failure = self.now

    def use(self, tensors: Sequence[PlacedTensor]) -> None:
        self.now += 1
        for tensor in tensors:
            block = tensor.block.root
            block.last = self.now
            self.scope.used.add(block)

    def address(self, tensor: PlacedTensor) -> Expr:
        return self.layout.address(self.model, tensor.block)

    def read(self, value: Callable[[], Expr], uses: Sequence[PlacedTensor] = ()) -> tirx.Var:
        """A variable for what is in memory at this step."""
        variable = tirx.Var("n", INDEX)
        self.step(lambda code: code.emit(tirx.Bind(variable, value())), uses)
        return variable

    def require(self, condition: Expr, message: str) -> None:
        if condition is not True:
            condition = tirx.const(False, "bool") if condition is False else condition
            self.step(lambda code: code.require(condition, "ValueError", message), can_fail=True)

    def require_equal(self, a: Expr, b: Expr, message: str) -> None:
        if not is_same(a, b):
            self.require(as_index(a) == as_index(b), message)

    def block(self, size: int | None) -> Allocation:
        self.now += 1
        home = Home.SLOT if size is None else Home.ARENA
        self.blocks.append(Allocation(home, size or 0, first=self.now, last=self.now))
        return self.blocks[-1]

    def allocate(self, shape: Sequence[Expr], dtype: str) -> PlacedTensor:
        tensor = PlacedTensor(self.block(static(byte_size(shape, dtype))), tuple(shape), dtype)
        if tensor.block.home is Home.SLOT:
            self.step(lambda code: self.make_room(code, tensor), [tensor], can_fail=True)
        return tensor

    def make_room(self, code: Code, tensor: PlacedTensor) -> None:
        if (block := tensor.block.root).home is Home.SLOT:
            # In floating point, a size that is far too large does not wrap around.
            factors = [*tensor.shape, byte_size((), tensor.dtype)]
            size = functools.reduce(operator.mul, (as_index(n).astype("float64") for n in factors))
            code.run(call(self._reserve, self.layout.slot(self.model, block.place), size))

    def copy(self, source: PlacedTensor, destination: Allocation) -> None:
        """It costs nothing if the two blocks are merged later."""
        copy = PlacedTensor(destination, source.shape, source.dtype)

        def write(code: Code) -> None:
            if source.block.root is not destination.root:
                self.make_room(code, copy)
                code.copy(self.address(copy), self.address(source), source.size)

        self.step(write, [source, copy], can_fail=destination.home is Home.SLOT)

    def copy_of(self, source: PlacedTensor) -> PlacedTensor:
        copy = PlacedTensor(self.block(static(source.size)), source.shape, source.dtype)
        self.copy(source, copy.block)
        return copy

    def finish(self, results: Sequence[PlacedTensor]) -> None:
        """Now that the scope's last reads are known, let kernels overwrite what nobody needs."""
        self.use(results)
        for block in self.scope.in_place:
            old = block.overwrites[0].root if block.overwrites else block
            if old.is_made_after(self.scope.start) and block.can_replace(old):
                block.merge_into(old)

    def assign(
        self,
        destinations: Sequence[Allocation],
        sources: Sequence[PlacedTensor],
        made_after: int,
        kept: Collection[Allocation] = (),
    ) -> None:
        """Give each destination its source's value, all at once.

        A source that is `made_after` that step, and not `kept`, is computed in place if it can be.
        """
        moves = {
            destination: source
            for destination, source in zip(destinations, sources, strict=True)
            if source.block.root is not destination
        }
        for destination, source in moves.items():
            if source.block.root in moves:
                moves[destination] = self.copy_of(source)
        for destination, source in moves.items():
            block = source.block.root
            is_free = block.is_made_after(made_after) and block not in kept and block not in moves
            if is_free and block.can_replace(destination):
                block.merge_into(destination)
        for destination, source in moves.items():
            self.copy(source, destination)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer, self.scope = self.scope, scope
        yield scope
        self.scope = outer
        outer.used |= scope.used
