"""The TFLite importer."""

from .converter import OperatorConverter
from .importer import from_tflite, import_signatures
from .node import Input, Node
from .summary import ModelSummary, SignatureSummary, TensorSummary, describe
from .table import has_user_operators, register_operator

__all__ = [
    "Input",
    "ModelSummary",
    "Node",
    "OperatorConverter",
    "SignatureSummary",
    "TensorSummary",
    "describe",
    "from_tflite",
    "has_user_operators",
    "import_signatures",
    "register_operator",
]
