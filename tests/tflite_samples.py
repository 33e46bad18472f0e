"""Small TFLite models for the tests of the command and the tools, with their answers in NumPy."""

import signal
from typing import ClassVar

import numpy as np

import relay_sparse as relay
from models.builder import ModelBuilder

_rng = np.random.default_rng(0)
WEIGHTS = (_rng.standard_normal((64, 64)) * (_rng.random((64, 64)) < 0.1)).astype("float32")
X = _rng.standard_normal((1, 64)).astype("float32")
# Names that are markup to a terminal or to XML, and a formula to a spreadsheet.
INPUT, PRODUCT, ABSOLUTE, OUTPUT = "serving/x:0", "[bold]product", "<abs>&\x1b[2J", "=negated"


def layers():
    """-|x @ WEIGHTS.T|, with an open batch."""
    b = ModelBuilder()
    x = b.input([None, 64], name=INPUT)
    product = b.op("FULLY_CONNECTED", x, WEIGHTS, None, out=b.tensor([None, 64], name=PRODUCT))
    absolute = b.op("ABS", product, out=b.tensor([None, 64], name=ABSOLUTE))
    negated = b.op("NEG", absolute, out=b.tensor([None, 64], name=OUTPUT))
    b.signature("serve", {"x": x}, {"y": negated})
    return b.build(negated)


def expected(x):
    return -np.abs(x @ WEIGHTS.T)


def two_signatures():
    """ "first" takes the absolute value, and "second" squares."""
    root = ModelBuilder()
    for b, key, opcode in ((root, "first", "ABS"), (root.subgraph(), "second", "SQUARE")):
        x = b.input([2], name=f"{key}_x")
        y = b.op(opcode, x, out=b.tensor([2], name=f"{key}_y"))
        b.signature(key, {"x": x}, {"y": y})
        b.output(y)
    return root.build()


def scatter():
    """Puts a 1 at twice each index, in 8 places."""
    b = ModelBuilder()
    indices = b.input([2], "int32", name="indices")
    doubled = b.op("ADD", indices, indices, out=b.tensor([2], "int32", name="doubled"))
    return b.build(b.op("SPARSE_TO_DENSE", doubled, [8], 1.0, 0.0, out=b.tensor([8], name="dense")))


def unsupported():
    b = ModelBuilder()
    return b.build(b.op("Mystery", b.input([2]), custom={}))


_Base = relay.frontend.OperatorConverter


class WrongAbs(_Base):
    converters: ClassVar = {**_Base.converters, "ABS": lambda node, x: relay.add(x.expr, x.expr)}


class FatalAbs(_Base):
    converters: ClassVar = {
        **_Base.converters,
        "ABS": lambda node, x: signal.raise_signal(signal.SIGKILL),
    }
