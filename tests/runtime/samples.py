"""Small libraries that several test files share. Each is built once per process."""

import functools
import json

import numpy as np
import tvm
from tvm import relax

import relay_sparse as relay
from relay_sparse import graph_executor

X = np.arange(6, dtype="float32").reshape(2, 3)
W = np.array([2, -1, 0.5], "float32")


def scale_function():
    """(x * w, its row sums)"""
    x, w = relay.var("x", shape=(2, 3)), relay.var("w", shape=(3,))
    scaled = relay.multiply(x, w)
    return relay.Function([x, w], relay.Tuple([scaled, relay.sum(scaled, axis=1)]))


@functools.cache
def scale(bound=True):
    return relay.build(scale_function(), "llvm", params={"w": W} if bound else None)


@functools.cache
def scatter():
    """Any number of values, into 8 places."""
    count = relay.Any()
    indices = relay.var("indices", shape=(count,), dtype="int32")
    values = relay.var("values", shape=(count,))
    dense = relay.sparse_to_dense(indices, [8], values)
    return relay.build(relay.Function([indices, values], dense))


@functools.cache
def doubler():
    x = relay.var("x", shape=(relay.Any(),))
    return relay.build(relay.Function([x], relay.add(x, x)))


@functools.cache
def large(threads=None):
    """Big enough for its kernel to be split between threads."""
    x = relay.var("x", shape=(512, 1024))
    return relay.build(relay.Function([x], relay.add(x, x)), threads=threads)


def as_model(function, inputs, outputs, states=()):
    """Name a function's parameters and results as the importer does."""

    def port(number, entry):
        return {"alias": None, "tensor": number} | entry

    description = {
        "inputs": [port(*item) for item in enumerate(inputs)],
        "outputs": [port(*item) for item in enumerate(outputs)],
        "states": list(states),
        "tensors": [],
        "operators": [],
    }
    return function.with_attr("relay_sparse.model", json.dumps(description))


@functools.cache
def delay_line():
    """Returns the input of two runs ago. Every result is a view of an argument."""
    x, first, second = (relay.var(name, shape=(2,)) for name in ("x", "first", "second"))
    function = relay.Function([x, first, second], relax.Tuple([second, x, first]))
    states = [{"name": "first", "initial": 1}, {"name": "second", "initial": 2}]
    return relay.build(as_model(function, [{"name": "x"}], [{"name": "y"}], states))


def module(library):
    return graph_executor.GraphModule(library["default"](tvm.cpu()))
