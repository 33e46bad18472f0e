"""The names of Relay's `relay.frontend`."""

from .frontends import OperatorConverter, from_tflite, register_operator

__all__ = ["OperatorConverter", "from_tflite", "register_operator"]
