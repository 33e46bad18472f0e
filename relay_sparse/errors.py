"""The errors that relay-sparse raises for a model that it cannot take."""

from tvm.error import OpNotImplemented


class InvalidModelError(ValueError):
    """The file is not a well-formed model, or not a library that this machine can run."""


class UnsupportedOperatorError(OpNotImplemented):
    """The model is well formed but uses an operator, or a form of one, with no converter."""
