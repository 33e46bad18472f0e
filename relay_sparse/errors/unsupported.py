"""The error that is also one of TVM's, so that naming it imports TVM."""

from tvm.error import OpNotImplemented


class UnsupportedOperatorError(OpNotImplemented):
    """The model is well formed but uses an operator, or a form of one, with no converter."""

    __module__ = "relay_sparse.errors"
