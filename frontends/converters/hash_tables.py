"""Hash tables, both LiteRT's and TensorFlow's. Constants fill them while importing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import hashing
from relay_sparse.kernels.scalars import Expr
from relay_sparse.ops.sparse_tensors import HASH_FIND
from relay_sparse.runtime.strings import STRING

from .. import arrays, flex
from ..graph import HashTable, Value
from ..node import Handle, Input, Node
from ..schema import TYPES
from ..symbolic import maximum, require, support
from ..table import register_operator
from .strings import byte_at

_CONTAINER = "hash tables"


@dataclass(frozen=True)
class _TypedHandle(Handle):
    dtypes: tuple[str | None, ...]  # of the keys and of the values


@register_operator("HASHTABLE")
def hashtable(node: Node) -> Value:
    dtypes = TYPES.get(node.options["key_dtype"]), TYPES.get(node.options["value_dtype"])
    return _TypedHandle(_CONTAINER, str(node.options["table_id"]), node.output.tensor.index, dtypes)


@register_operator("FlexHashTableV2")
def flex_hash_table(node: Node) -> Value:
    options = flex.attributes(node.operator)
    name = options["container"] or b"", options["shared_name"] or options["name"].encode()
    return Handle(_CONTAINER, repr(name), node.output.tensor.index)


def _name(handle: Input) -> str:
    is_table = isinstance(handle.value, Handle) and handle.value.container == _CONTAINER
    require(is_table, f"{handle.tensor} is not a hash table")
    return str(handle.value.name)


def _filled(node: Node, handle: Input) -> HashTable:
    name = _name(handle)
    support(name in node.graph.hash_tables, "a hash table that is read before constants fill it")
    return node.graph.hash_tables[name]


@register_operator("HASHTABLE_IMPORT", "FlexLookupTableImportV2")
def hashtable_import(node: Node, handle: Input, keys: Input, values: Input) -> list[Value]:
    """As in LiteRT only the first import counts, and of equal keys the first."""
    graph = node.graph
    keys.expect("int32", "int64", STRING)
    support(
        keys.is_constant and values.is_constant and not graph.is_nested,
        "a hash table that is filled at run time",
    )
    if isinstance(table_handle := handle.value, _TypedHandle):
        declared = table_handle.dtypes
        require(declared == (keys.dtype, values.dtype), f"the table is declared as {declared}")
    require(keys.shape == values.shape, "the keys and the values differ in shape")
    count = int(np.prod(keys.shape))
    flat_keys, flat_values = (
        x.value.reshape(count, *x.value.shape[x.rank :]) for x in (keys, values)
    )
    order, starts = hashing.build(flat_keys)
    table = HashTable(keys.dtype, values.dtype, flat_keys[order], flat_values[order], starts)
    graph.hash_tables.setdefault(_name(handle), table)
    return []


@register_operator("HASHTABLE_SIZE", "FlexLookupTableSizeV2")
def hashtable_size(node: Node, handle: Input) -> Value:
    shape = [1] if node.operator.opcode == "HASHTABLE_SIZE" else []
    return np.full(shape, len(np.unique(_filled(node, handle).keys, axis=0)), "int64")


@register_operator("HASHTABLE_FIND", "FlexLookupTableFindV2")
def hashtable_find(node: Node, handle: Input, queries: Input, default: Input) -> Value:
    graph, table = node.graph, _filled(node, handle)
    require(
        (queries.dtype, default.dtype) == (table.key_dtype, table.value_dtype),
        f"the table maps {table.key_dtype} to {table.value_dtype}",
    )
    shape, bytes_axis = queries.shape, graph.shape(default.value)[default.rank :]
    is_shared = arrays.is_small(default.shape) and np.prod(default.shape) == 1
    fallback = (
        arrays.reshape(graph, default.typed, bytes_axis)
        if is_shared
        else graph.with_shape(default.typed, [*shape, *bytes_axis])
    )
    widths = [maximum(table.values.shape[1], size) for size in bytes_axis]
    places = HASH_FIND(queries.expr, graph.expr(table.keys), graph.expr(table.starts))

    def element(index: list[Expr], at: te.Tensor, found: te.Tensor, other: te.Tensor) -> Expr:
        query, column = index[: len(shape)], index[len(shape) :]
        read = byte_at if column else lambda tensor, *where: tensor(*where)
        return tirx.if_then_else(
            at(*query) >= 0,
            read(found, at(*query), *column),
            read(other, *([] if is_shared else query), *column),
        )

    return graph.generate(graph.settle([*shape, *widths]), element, places, table.values, fallback)
