"""The errors that relay-sparse raises for a model that it cannot take."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .unsupported import UnsupportedOperatorError

__all__ = ["InvalidModelError", "UnsupportedOperatorError"]


class InvalidModelError(ValueError):
    """The file is not a well-formed model, or not a library that this machine can run."""


def __getattr__(name: str) -> type[Exception]:
    if name != "UnsupportedOperatorError":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import tvm  # noqa: F401  # First, since it imports modules that may name this error.

    from .unsupported import UnsupportedOperatorError

    return UnsupportedOperatorError
