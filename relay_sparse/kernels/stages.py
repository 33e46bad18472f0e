"""Read a fused PrimFunc as a list of loop nests, so that a target can write its own loops.

Elementwise producers are inlined into their consumer, buffers become flat, and neighbouring axes
that walk memory as one are merged.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from . import reducers
from .builder import Array, Kernel
from .reducers import Reducer
from .scalars import (
    INDEX,
    Expr,
    as_divisor,
    as_index,
    dtype_of,
    estimate,
    find_all,
    folded,
    mentions,
    product,
    provably_equal,
    ravel,
    static,
    substitute,
)

SCHEDULED = "tirx.is_scheduled"
# A producer that is read in several places is inlined if the copies total this many nodes or less.
_INLINE_NODES = 400
_STOCK_REDUCERS = {
    tirx.Add: reducers.SUM,
    tirx.Mul: reducers.PROD,
    tirx.Max: reducers.MAX,
    tirx.Min: reducers.MIN,
}


@dataclass(frozen=True, eq=False)
class Axis:
    var: Expr
    extent: Expr


@dataclass(frozen=True, eq=False)
class Stage:
    """outputs[i][position] = values[i], folded over `reduce` if any."""

    outputs: Sequence[Any]  # `Array`s by the time that a target sees them
    spatial: Sequence[Axis]
    values: Sequence[Expr]
    reduce: Sequence[Axis] = ()
    reducer: Reducer | None = None
    identity: Sequence[Expr] = ()
    place: Expr = None  # the position, if `spatial` covers only a part of the outputs

    @property
    def position(self) -> Expr:
        if self.place is not None:
            return self.place
        return ravel([axis.var for axis in self.spatial], [axis.extent for axis in self.spatial])

    @property
    def extents(self) -> list[Expr]:
        return [axis.extent for axis in (*self.spatial, *self.reduce)]

    @property
    def loads(self) -> list[Expr]:
        return find_all([*self.values, *self.identity], tvm.ir.TensorLoad)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> "Stage":
        values, identity = [*map(rewrite, self.values)], [*map(rewrite, self.identity)]
        return dataclasses.replace(self, values=values, identity=identity)


def reschedule(
    function: tirx.PrimFunc,
    emit_stage: Callable[[Kernel, Stage], None],
    emit_other: Callable[[Kernel, Any], None] = Kernel.emit,
    cut: Callable[[Stage], Sequence[Stage]] = lambda stage: [stage],
) -> tirx.PrimFunc:
    """`function` with each stage written by `emit_stage`; other statements go to `emit_other`."""
    root = function.body.block if isinstance(function.body, s_tir.SBlockRealize) else None
    if root is None or root.name_hint != "root" or function.attrs.get(SCHEDULED):
        return function
    parts = [_parse(statement) or statement for statement in tirx.stmt_list(root.body)]
    parts, temporaries = _inline(parts, list(root.alloc_buffers))
    kernel = Kernel()
    views: dict[Any, Array] = {}
    for part in parts:
        if not isinstance(part, Stage):
            emit_other(kernel, part)
        elif all(static(axis.extent) != 0 for axis in part.spatial):
            for piece in cut(part):
                emit_stage(kernel, _merge_axes(_flatten(kernel, views, piece)))
    body = opaque_block("body", kernel.finish())
    return function.with_body(opaque_block("root", body, temporaries)).with_attr(SCHEDULED, True)


def opaque_block(name: str, body: Any, buffers: Sequence[Any] = ()) -> Any:
    block = s_tir.SBlock([], [], [], name, body, alloc_buffers=list(buffers))
    return s_tir.SBlockRealize([], tirx.const(True), block)


def _parse(statement: Any) -> Stage | None:
    """The stage that a `te.compute` became, or None for anything else."""
    loops: dict[Expr, Expr] = {}
    while isinstance(statement, tirx.For):
        if statement.kind != tirx.ForKind.SERIAL or static(statement.min) != 0:
            return None
        loops[statement.loop_var] = statement.extent
        statement = statement.body
    if not isinstance(statement, s_tir.SBlockRealize) or static(statement.predicate) != 1:
        return None
    block = statement.block
    if block.alloc_buffers or block.match_buffers or mentions(list(loops.values()), loops):
        return None

    spatial, reduce, bound = list[Axis](), list[Axis](), {}
    for iterator, value in zip(block.iter_vars, statement.iter_values, strict=True):
        if value not in loops and static(value) != 0:
            return None
        axis = Axis(tirx.Var(iterator.var.name, INDEX), folded(as_index(loops.pop(value, 1))))
        (reduce if iterator.iter_type == tirx.IterVar.CommReduce else spatial).append(axis)
        bound[iterator.var] = axis.var.astype(iterator.var.ty)
    stores = _stores(block.body, bound)
    if not stores or any(static(extent) != 1 for extent in loops.values()):
        return None
    if not all(_fills_buffer(store, spatial) for store in stores):
        return None

    outputs, values = [store.buffer for store in stores], [store.value for store in stores]
    stage = Stage(outputs, spatial, values)
    if reduce:
        initial = _stores(block.init, bound)
        reducer, values = _reduction(stores[0])
        if reducer is None or not len(values) == len(initial) == len(stores):
            return None
        stage = Stage(outputs, spatial, values, reduce, reducer, [each.value for each in initial])
    return None if mentions(stage.values, set(outputs)) else stage


def _stores(body: Any, bound: dict[Expr, Expr]) -> list[Any]:
    """The stores of a straight-line body with its bindings written out, or nothing."""
    stores = []
    for statement in [] if body is None else tirx.stmt_list(body):
        if isinstance(statement, tirx.Bind):
            bound = {**bound, statement.var: substitute(statement.value, bound)}
        elif isinstance(statement, tirx.BufferStore):
            stores.append(substitute(statement, bound))
        else:
            return []
    return stores


def _fills_buffer(store: Any, spatial: Sequence[Axis]) -> bool:
    return len(store.indices) == len(spatial) and all(
        provably_equal(axis.extent, extent)
        and (provably_equal(index, axis.var) or (static(index), static(extent)) == (0, 1))
        for index, extent, axis in zip(store.indices, store.buffer.shape, spatial, strict=True)
    )


def _reduction(store: Any) -> tuple[Reducer | None, list[Expr]]:
    update = store.value
    if isinstance(update, tvm.ir.Call) and update.op.name == reducers.COMBINE:
        reducer, _, values = reducers.parse_combine(update)
        return reducer, values
    reducer_or_none = _STOCK_REDUCERS.get(type(update))
    accumulator = tirx.BufferLoad(store.buffer, list(store.indices))
    if reducer_or_none and tvm_ffi.structural_equal(update.a, accumulator):
        return reducer_or_none, [update.b]
    return None, []


def _inline(parts: list[Any], temporaries: list[Any]) -> tuple[list[Any], list[Any]]:
    parts, kept = list(parts), set(temporaries)
    for at, producer in enumerate(parts):
        if not isinstance(producer, Stage) or producer.reduce or len(producer.outputs) > 1:
            continue
        (buffer,) = producer.outputs
        readers = [i for i in range(at + 1, len(parts)) if buffer in _buffers_read(parts[i])]
        if buffer in kept and all(_worth_inlining(producer, parts[i]) for i in readers):
            for i in readers:
                parts[i] = _with_producer(parts[i], producer)
            parts[at] = None
            kept.remove(buffer)
    return [part for part in parts if part is not None], [b for b in temporaries if b in kept]


def _buffers_read(part: Any) -> Counter[Any]:
    if isinstance(part, Stage):
        return Counter(load.source for load in part.loads)
    return Counter(find_all(part, tvm.ir.Var))


def _worth_inlining(producer: Stage, reader: Any) -> bool:
    if not isinstance(reader, Stage):
        return False
    (value,) = producer.values
    if isinstance(value, tvm.ir.TensorLoad | tvm.ir.Constant):
        return True
    copies = _buffers_read(reader)[producer.outputs[0]]
    if copies > 1 and copies * len(find_all(value, tvm.ir.Expr)) > _INLINE_NODES:
        return False
    return estimate(*reader.extents) <= 2 * estimate(*producer.extents)


def _with_producer(reader: Stage, producer: Stage) -> Stage:
    def replace(load: Expr) -> Expr:
        if not load.source.same_as(producer.outputs[0]):
            return load
        pairs = zip(producer.spatial, load.indices, strict=True)
        return substitute(producer.values[0], {axis.var: as_index(index) for axis, index in pairs})

    return reader.rewritten(lambda value: map_loads(value, replace))


def map_loads(value: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, replace))


def bounds_of(axes: Sequence[Axis]) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for axis in axes:
        if static(axis.extent) != 0:
            analyzer.bind(axis.var, tvm.ir.Range(as_index(0), as_index(axis.extent)))
    return analyzer


def _flatten(kernel: Kernel, views: dict[Any, Array], stage: Stage) -> Stage:
    def view(buffer: Any) -> Array:
        if buffer not in views:
            views[buffer] = kernel.view(buffer)
        return views[buffer]

    analyzer = bounds_of([*stage.spatial, *stage.reduce])

    def flat(load: Expr) -> Expr:
        array = view(load.source)
        position = analyzer.simplify(ravel(load.indices, array.shape))
        return array[tvm_ffi.structural_map(position, ((tirx.FloorDiv, tirx.FloorMod), _guarded))]

    stage = stage.rewritten(lambda value: map_loads(value, flat))
    return dataclasses.replace(stage, outputs=[view(buffer) for buffer in stage.outputs])


def _guarded(division: Expr) -> Expr:
    by_extent = dtype_of(division) == INDEX and not find_all(division.b, tvm.ir.TensorLoad)
    if not by_extent or static(division.b) is not None:
        return division
    return type(division)(division.a, as_divisor(division.b))


def _merge_axes(stage: Stage) -> Stage:
    units = {a.var: as_index(0) for a in (*stage.spatial, *stage.reduce) if static(a.extent) == 1}
    stage = stage.rewritten(lambda value: substitute(value, units))
    places = [] if stage.place is None else [substitute(stage.place, units)]
    terms = list(_index_terms([*stage.values, *stage.identity, *places]))
    dropped: dict[Expr, Expr] = {}

    def merged(axes: Sequence[Axis]) -> list[Axis]:
        kept: list[Axis] = []
        for outer in reversed([axis for axis in axes if axis.var not in units]):
            if kept and _walk_as_one([substitute(term, dropped) for term in terms], outer, kept[0]):
                dropped[outer.var] = as_index(0)
                kept[0] = Axis(kept[0].var, product([outer.extent, kept[0].extent]))
            else:
                kept.insert(0, outer)
        return kept

    spatial, reduce = merged(stage.spatial), merged(stage.reduce)
    if stage.reduce and not reduce:
        reduce = [Axis(tirx.Var("k", INDEX), 1)]
    stage = stage.rewritten(lambda value: substitute(value, dropped))
    place = substitute(places[0], dropped) if places else None
    return dataclasses.replace(stage, spatial=spatial, reduce=reduce, place=place)


def _walk_as_one(terms: Sequence[Expr], outer: Axis, inner: Axis) -> bool:
    as_one = {outer.var: as_index(0), inner.var: outer.var * inner.extent + inner.var}
    return all(provably_equal(substitute(term, as_one), term) for term in terms)


def _index_terms(values: Sequence[Expr]) -> Iterator[Expr]:
    """The largest subexpressions that are pure arithmetic on axes."""
    terms: list[Expr] = []

    def visit(node: Expr) -> Any:
        is_index = tvm.ir.is_prim_expr(node) and node.ty == INDEX
        if is_index and not find_all(node, tvm.ir.TensorLoad):
            terms.append(node)
            return tvm_ffi.WalkResult.SKIP
        return None

    tvm_ffi.structural_walk(list(values), (tvm.ir.Expr, visit), order="pre")
    return (term for term in terms if static(term) is None)
