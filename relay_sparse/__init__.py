"""Sparse operators, reducers and pruned TFLite models for Apache TVM.

Names load on first use, so a process that only runs a compiled model never imports the importer,
the passes or TVM's Python package.
"""

import importlib
from typing import Any as _Any

from .registration import register_with_tvm

__version__ = "0.1.0"

_SUBMODULES = (
    "debug_executor",
    "engine",
    "frontend",
    "graph_executor",
    "nn",
    "sparse",
    "testing",
    "topi",
)
_NAMES_BY_MODULE = {
    ".driver.build": "build",
    ".driver.compile": "compile",
    ".errors": "InvalidModelError UnsupportedOperatorError",
    ".driver.evaluator": "create_executor",
    ".ops.expressions": "var const Function Tuple TensorType Any add subtract multiply divide",
    ".ops.reduce": "sum prod max min mean variance std all any argmax argmin logsumexp "
    "collapse_sum_to comm_reducer",
    ".ops.sparse_tensors": "segment_sum sparse_reshape sparse_fill_empty_rows",
    ".ops.sparse_to_dense": "sparse_to_dense",
    ".runtime.library": "load_module",
    "tvm.runtime": "save_param_dict load_param_dict",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = [*_SUBMODULES, *_MODULE_OF]

# These need no TVM to run a compiled model.
_LIGHT_NAMES = ("compile", "load_module", "InvalidModelError")

register_with_tvm()


def __getattr__(name: str) -> _Any:
    if name in __all__ and name not in _LIGHT_NAMES:
        importlib.import_module("tvm")  # With the operators, before any module that they need.
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
