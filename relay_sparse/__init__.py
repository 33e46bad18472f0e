"""Sparse operators, reducers and pruned TFLite models for Apache TVM.

Names load on first use, so a process that only runs a compiled model never imports the importer
or the passes.
"""

import importlib
from typing import Any as _Any

import tvm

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
    ".ops.sparse_to_dense": "sparse_to_dense",
    ".runtime.library": "load_module",
    "tvm.runtime": "save_param_dict load_param_dict",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = [*_SUBMODULES, *_MODULE_OF]

# A saved module names our operators, so they must be registered before it is loaded. A TVM with
# only its runtime has no `relax`, and needs none of them.
if hasattr(tvm, "relax"):
    importlib.import_module(".ops", __name__)
    importlib.import_module(".backends.standalone", __name__)


def __getattr__(name: str) -> _Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
