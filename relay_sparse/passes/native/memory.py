"""Where each tensor of a run lives.

A model instance is one allocation:

    header | cells | slots | states | arena

A cell is an int64 variable. A tensor of fixed size has a place in the arena, and any other borrows
a slot, which is the address and capacity of memory that grows. Tensors that are not needed at the
same time share places and slots.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...kernels.scalars import Expr
from .code import ALIGNMENT, WORD, aligned, word

# The header's words.
WEIGHTS, COPIED_WEIGHTS, NEXT_SIGNAL_CHECK, _FIRST_CELL = range(4)
SLOT_WORDS = 2


class Home(enum.Enum):
    ARENA = enum.auto()
    SLOT = enum.auto()
    STATE = enum.auto()
    WEIGHTS = enum.auto()
    INPUT = enum.auto()


@dataclass(eq=False)
class Allocation:
    """Memory that is needed from step `first` to step `last`."""

    home: Home
    size: int = 0
    place: int = 0  # An offset in its home; for a slot or an input, the number of a slot or a cell.
    first: int = 0
    last: int = 0
    # The kernel that fills it could work in place: on this block, at this step.
    overwrites: "tuple[Allocation, int] | None" = None
    _merged_into: "Allocation | None" = None

    @property
    def root(self) -> "Allocation":
        """The block whose memory this one uses."""
        block = self
        while block._merged_into:
            block = block._merged_into
        return block

    def is_made_after(self, step: int) -> bool:
        return self.home in (Home.ARENA, Home.SLOT) and self.first > step

    def can_replace(self, old: "Allocation") -> bool:
        """Whether this may be computed straight into `old`."""
        if (self.home is Home.SLOT, self.size) != (old.home is Home.SLOT, old.size):
            return False
        if self.overwrites and self.overwrites[0].root is old:
            return old.last == self.overwrites[1]
        return old.last < self.first

    def merge_into(self, other: "Allocation") -> None:
        self._merged_into = other
        other.last = max(other.last, self.last)


class Layout:
    """What the entries of one library share. Offsets are final once every entry is planned."""

    def __init__(self) -> None:
        self._cells = self._state_bytes = self._arena_bytes = 0
        self.slot_count = 0
        self.states: dict[str, tuple[int, int]] = {}  # The offset and size, by key.

    def new_cells(self, count: int) -> int:
        """The index of the first of them among the instance's words."""
        self._cells += count
        return _FIRST_CELL + self._cells - count

    def state(self, key: str, size: int) -> Allocation:
        if key not in self.states:
            self.states[key] = self._state_bytes, size
            self._state_bytes += aligned(size)
        return Allocation(Home.STATE, size, self.states[key][0])

    def plan(self, blocks: Iterable[Allocation]) -> None:
        """Place the blocks of one entry. Entries never run at once, so all use the same memory."""
        roots = [block for block in blocks if block.root is block]
        in_arena = [block for block in roots if block.home is Home.ARENA]
        self._arena_bytes = max(self._arena_bytes, _place_in_arena(in_arena))
        busy_until: list[int] = []
        for block in sorted((b for b in roots if b.home is Home.SLOT), key=lambda b: b.first):
            free = (slot for slot, last in enumerate(busy_until) if last < block.first)
            block.place = next(free, len(busy_until))
            busy_until[block.place : block.place + 1] = [block.last]
        self.slot_count = max(self.slot_count, len(busy_until))

    def slot(self, model: Expr, number: Expr) -> Expr:
        return model + (_FIRST_CELL + self._cells + SLOT_WORDS * number) * WORD

    @property
    def states_offset(self) -> int:
        return aligned(self.slot(0, self.slot_count))

    @property
    def _arena_offset(self) -> int:
        return self.states_offset + self._state_bytes

    @property
    def size(self) -> int:
        """With room for a vector load at the very end."""
        return self._arena_offset + self._arena_bytes + ALIGNMENT

    def address(self, model: Expr, block: Allocation) -> Expr:
        block = block.root
        match block.home:
            case Home.ARENA:
                return model + (self._arena_offset + block.place)
            case Home.STATE:
                return model + (self.states_offset + block.place)
            case Home.SLOT:
                return word(self.slot(model, block.place))
            case Home.WEIGHTS:
                return word(model, WEIGHTS) + block.place
        return word(model, block.place)


def _place_in_arena(blocks: list[Allocation]) -> int:
    """Largest first, each at the lowest offset that is free all its life. Returns the size."""
    blocks = sorted(blocks, key=lambda block: -block.size)
    first, last = np.array([(block.first, block.last) for block in blocks]).reshape(-1, 2).T
    spans = np.zeros((len(blocks), 2), np.int64)
    for count, block in enumerate(blocks):
        rivals = spans[:count][(first[:count] <= block.last) & (last[:count] >= block.first)]
        offset, size = 0, aligned(block.size)
        for start, end in sorted(rivals.tolist()):
            if offset + size <= start:
                break
            offset = max(offset, end)
        block.place, spans[count] = offset, (offset, offset + size)
    return int(spans.max(initial=0))
