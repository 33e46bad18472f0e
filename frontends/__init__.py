"""The TFLite importer."""

from .converter import OperatorConverter
from .importer import from_tflite
from .node import Node, Operand
from .summary import ModelSummary, SignatureSummary, TensorSummary, describe
from .table import has_user_operators, register_operator

__all__ = [
    "ModelSummary",
    "Node",
    "Operand",
    "OperatorConverter",
    "SignatureSummary",
    "TensorSummary",
    "describe",
    "from_tflite",
    "has_user_operators",
    "register_operator",
]
