"""Schedule any fused function for a GPU: each of its stages becomes one or more launches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from ...kernels import named
from ...kernels.builder import Array, Kernel
from ...kernels.scalars import Expr, find_all, product, provably_equal, substitute
from ...kernels.stages import SCHEDULED, Stage, map_loads, opaque_block, reschedule
from ..rules import choose
from .elementwise import emit_map
from .launch import DeviceKernel
from .machine import Machine
from .offload import has_launches, offload, program
from .reduction import coordinates, emit_reduction, store_fields
from .rules import RULES, Launches


def schedule(function: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    if function.attrs.get(SCHEDULED):
        return function
    parts: list[Any] = []

    def collect(_k: Kernel, part: Any) -> None:
        parts.append(part)

    flat = reschedule(_with_root(function), collect, collect)
    root = flat.body.block
    views = {each.buffer: each for each in find_all(root.body, tirx.DeclBuffer)}
    temporaries = set(root.alloc_buffers)
    private = {view for view, each in views.items() if _variables(each.data) & temporaries}
    # A reduction can take in its reader only if it writes a temporary that no extern uses.
    in_externs = _variables([part for part in parts if not isinstance(part, Stage)])
    private -= {view for view, each in views.items() if _variables(each.data) & in_externs}

    statements = []
    while parts:
        part = parts.pop(0)
        if not isinstance(part, Stage):
            statements.append(_other(part, machine))
        elif part.reduce and parts and _is_epilogue(parts[0], part, parts[1:], private):
            statements.append(_stage(part, parts.pop(0), machine))
        else:
            statements.append(_stage(part, None, machine))

    used = _variables(statements)
    statements = [each for view, each in views.items() if view in used] + statements
    used = _variables(statements)
    body = opaque_block("body", tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0))
    kept = [buffer for buffer in root.alloc_buffers if buffer in used]
    return flat.with_body(opaque_block("root", body, kept))


def _variables(node: Any) -> set[Any]:
    return set(find_all(node, tvm.ir.Var))


def _with_root(function: tirx.PrimFunc) -> tirx.PrimFunc:
    body = function.body
    has_root = isinstance(body, s_tir.SBlockRealize) and body.block.name_hint == "root"
    return function if has_root else function.with_body(opaque_block("root", body))


def _other(statement: Any, machine: Machine) -> Any:
    if has_launches(statement):
        return statement
    if not isinstance(statement, s_tir.SBlockRealize) or statement.block.iter_vars:
        return offload(statement, machine)
    block = statement.block
    body = lower_extern(block.annotations, block.body, machine)
    return opaque_block(block.name_hint, body, block.alloc_buffers)


def lower_extern(attrs: Mapping[str, Any], body: Any, machine: Machine) -> Any:
    """The host code and launches for the body of an `extern` with these attributes."""
    lowering = choose(RULES, named.NamedKernel.from_attrs(attrs), machine).lowering
    if not isinstance(lowering, Launches):
        return offload(body, machine)
    k = Kernel()
    k.emit(program(lowering.body, named.arguments(k, body), machine))
    return k.finish()


def _size(stage: Stage) -> Expr:
    return product(axis.extent for axis in stage.spatial)


def _is_epilogue(reader: Any, reduction: Stage, later: Sequence[Any], private: set[Any]) -> bool:
    """Whether `reader` alone reads the reduction's results, and each at its own position."""
    results = {output.buffer for output in reduction.outputs}
    if not isinstance(reader, Stage) or reader.reduce or not results <= private:
        return False
    if any(load.source in results for s in later if isinstance(s, Stage) for load in s.loads):
        return False
    positions = [load.indices[0] for load in reader.loads if load.source in results]
    return provably_equal(_size(reader), _size(reduction)) and all(
        provably_equal(position, reader.position) for position in positions
    )


def _values_at(stage: Stage, position: Expr) -> list[Expr]:
    return [substitute(value, coordinates(stage.spatial, position)) for value in stage.values]


def _stage(stage: Stage, epilogue: Stage | None, machine: Machine) -> Any:
    def body(k: DeviceKernel, *outputs: Array) -> None:
        def store(position: Expr, fields: Sequence[Expr]) -> None:
            if epilogue is not None:
                known = {out.buffer: f for out, f in zip(stage.outputs, fields, strict=True)}
                values = [
                    map_loads(value, lambda load: known.get(load.source, load))
                    for value in epilogue.values
                ]
                fields = _values_at(dataclasses.replace(epilogue, values=values), position)
            store_fields(outputs, position, fields)

        if stage.reduce:
            emit_reduction(k, stage, store)
        else:
            emit_map(k, _size(stage), lambda position: _values_at(stage, position), store)

    return program(body, (epilogue or stage).outputs, machine)
