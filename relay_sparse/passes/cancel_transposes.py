"""Remove pairs of transposes that have only elementwise operators and padding between them.

Models from channels-first frameworks have such a pair between any two convolutions:

    transpose(pad(relu(transpose(x))))  ->  pad(relu(x))
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax

from ..ir.graph import RESHAPES, Dataflow, Replacement, Var, extents_of, integers, rewrite
from ..kernels.scalars import static, substitute
from ..layers.epilogues import BINARY, UNARY, are_same
from ..layers.strides import permutation

_ELEMENTWISE = (*UNARY, *BINARY, "nn.leakyrelu", "sparse.clamp")
_MAX_DEPTH = 100  # operators between two transposes; it bounds the recursion

Order = tuple[int, ...]
Emit = Callable[[relax.BlockBuilder], relax.Expr]


def cancel_transposes(mod: tvm.IRModule) -> tvm.IRModule:
    cancelled: set[Var] = set()

    def cancel(graph: Dataflow) -> dict[Var, Replacement]:
        turner, replacements = _Turner(graph), dict[Var, Replacement]()
        for var, call in graph.values.items():
            is_transpose = graph.op_name(var) == "permute_dims" and extents_of(var) is not None
            if is_transpose and (emit := turner.turned(call.args[0], tuple(permutation(call)), 0)):
                replacements[var] = emit
        cancelled.update(replacements)
        return replacements

    def skip_copies(graph: Dataflow) -> dict[Var, Replacement]:
        """A transpose that is now `a = b` would stand between a layer and its epilogue."""
        copies: dict[Var, Var] = {}
        for var, value in graph.values.items():
            if var in cancelled and isinstance(value, relax.Var):
                copies[var] = copies.get(value, value)
        users = {user for var in copies for user in graph.users(var) if user in graph.values}
        values = {user: substitute(graph.values[user], copies) for user in users}
        return {user: functools.partial(lambda value, _: value, x) for user, x in values.items()}

    mod = rewrite(mod, cancel)
    return rewrite(mod, skip_copies) if cancelled else mod


class _Turner:
    def __init__(self, graph: Dataflow) -> None:
        self._graph = graph
        self._found: dict[tuple[Var, Order], Emit | None] = {}
        # Operators that are read only by transposes, or by others of these. Moving any other
        # would make it run twice.
        self._movable: set[Var] = set()
        for var in reversed(graph.values):
            users = (user for user in graph.users(var) if graph.op_name(user) != "permute_dims")
            is_movable = graph.op_name(var) in (*_ELEMENTWISE, *RESHAPES, "nn.pad")
            if is_movable and not graph.escapes(var) and self._movable.issuperset(users):
                self._movable.add(var)

    def turned(self, value: relax.Expr, order: Order, depth: int) -> Emit | None:
        """How to get `value` with its axes in `order`, if that moves no data."""
        if (value, order) not in self._found:
            self._found[value, order] = self._find(value, order, depth)
        return self._found[value, order]

    def _find(self, value: relax.Expr, order: Order, depth: int) -> Emit | None:
        shape = extents_of(value)
        if shape is None or depth > _MAX_DEPTH:
            return None
        if (array := self._graph.constant(value)) is not None:
            full = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
            return lambda _: relax.const(full.transpose(order).copy(), str(array.dtype))
        if len(shape) != len(order):
            return None
        kept = [axis for axis in order if static(shape[axis]) != 1]
        if kept == sorted(kept):
            return _reshaped(lambda _: value, [shape[axis] for axis in order])
        emit = self._through(value, order, depth + 1)
        return emit and functools.cache(lambda builder: builder.emit(emit(builder)))

    def _through(self, var: Var, order: Order, depth: int) -> Emit | None:
        name = self._graph.op_name(var)
        call: relax.Call = self._graph.values.get(var)
        if name == "permute_dims":
            before = permutation(call)
            return self.turned(call.args[0], tuple(before[axis] for axis in order), depth)
        if name in RESHAPES:
            return self._through_reshape(call.args[0], extents_of(var) or [], order, depth)
        if var not in self._movable:
            return None
        operands = [self.turned(arg, order, depth) for arg in call.args]
        if not all(operands):
            return None

        def emit(builder: relax.BlockBuilder) -> relax.Expr:
            args = [builder.normalize(operand(builder)) for operand in operands if operand]
            if name != "nn.pad":
                return relax.Call(call.op, args, call.attrs)
            widths = np.array(integers(call.attrs.pad_width)).reshape(-1, 2)[list(order)]
            return relax.op.nn.pad(
                args[0], widths.ravel().tolist(), call.attrs.pad_mode, call.attrs.pad_value
            )

        return emit

    def _through_reshape(
        self, source: Var, shape: Sequence[int], order: Order, depth: int
    ) -> Emit | None:
        """For a reshape that only adds or drops axes of one element."""
        before = extents_of(source) or []
        old, new = ([a for a, n in enumerate(s) if static(n) != 1] for s in (before, shape))
        if len(old) != len(new) or not are_same([before[a] for a in old], [shape[a] for a in new]):
            return None
        units = [axis for axis in range(len(before)) if axis not in old]
        moved = [old[new.index(axis)] for axis in order if axis in new]
        emit = self.turned(source, (*units, *moved), depth)
        return emit and _reshaped(emit, [shape[axis] for axis in order])


def _reshaped(emit: Emit, shape: Sequence[int]) -> Emit:
    def reshape(builder: relax.BlockBuilder) -> relax.Expr:
        value = builder.normalize(emit(builder))
        own = extents_of(value) or []
        is_shaped = len(own) == len(shape) and are_same(own, shape)
        return value if is_shaped else relax.op.reshape(value, shape)

    return reshape
