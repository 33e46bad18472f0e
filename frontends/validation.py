"""Checks on a model's tables and on the order of its operators."""

from __future__ import annotations

import math
from collections.abc import Sequence

from relay_sparse.errors import InvalidModelError

from . import limits
from .model import ABSENT, Subgraph, Tensor


def check_index(index: int, count: int, table: str, owner: object) -> None:
    if not 0 <= index < count:
        raise InvalidModelError(f"{owner} refers to {table} {index}, but there are only {count}")


def check_shape(shape: Sequence[int], owner: object) -> None:
    if len(shape) > limits.MAX_RANK:
        raise InvalidModelError(f"{owner} has rank {len(shape)}; the limit is {limits.MAX_RANK}")
    if any(size < 0 for size in shape):
        raise InvalidModelError(f"{owner} has a negative dimension: {list(shape)}")
    if math.prod(size or 1 for size in shape) > limits.MAX_TENSOR_ELEMENTS:
        raise InvalidModelError(
            f"{owner} has shape {list(shape)}; the limit is {limits.MAX_TENSOR_ELEMENTS} elements"
        )


def check_subgraph(subgraph: Subgraph) -> None:
    """Every tensor that is read exists, has one source and is ready in time."""
    tensors = subgraph.tensors
    owner = f"subgraph {subgraph.index}"
    for index in subgraph.inputs + subgraph.outputs:
        check_index(index, len(tensors), "tensor", owner)
    ready = set(subgraph.inputs)
    if len(ready) != len(subgraph.inputs):
        raise InvalidModelError(f"{owner} lists an input twice")
    written = {index for operator in subgraph.operators for index in operator.outputs}

    def check_ready(tensor: Tensor, reader: object) -> None:
        if tensor.index in ready:
            return
        if tensor.index in written:
            raise InvalidModelError(
                f"{reader} reads {tensor} before it is written: "
                "the graph has a cycle or its operators are out of order"
            )
        is_empty = 0 in tensor.shape
        if tensor.data is None and not (tensor.is_variable or is_empty or tensor.unsupported):
            raise InvalidModelError(f"{reader} reads {tensor}, which has no data and no producer")

    for operator in subgraph.operators:
        if len(operator.inputs) + len(operator.outputs) > limits.MAX_OPERATOR_TENSORS:
            raise InvalidModelError(
                f"{operator} has more than {limits.MAX_OPERATOR_TENSORS} inputs and outputs"
            )
        inputs = tuple(index for index in operator.inputs if index != ABSENT)
        for index in inputs + operator.outputs + operator.intermediates:
            check_index(index, len(tensors), "tensor", operator)
        for index in inputs:
            check_ready(tensors[index], operator)
        for index in operator.outputs:
            if index in ready or tensors[index].data is not None:
                raise InvalidModelError(f"{operator} overwrites {tensors[index]}")
            ready.add(index)
    for index in subgraph.outputs:
        check_ready(tensors[index], f"the output list of {owner}")
