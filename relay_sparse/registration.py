"""Registers our operators as soon as both this package and TVM are imported.

A saved IR module names them, so they must be there before it is loaded. But importing TVM takes a
second, which a process that only runs a compiled model should not pay.
"""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any


def register_with_tvm() -> None:
    if "tvm" in sys.modules:
        _register(importlib.import_module("tvm"))
    else:
        sys.meta_path.insert(0, _AfterTvm())


def _register(tvm: ModuleType) -> None:
    if hasattr(tvm, "relax"):  # A TVM with only its runtime needs no operators.
        importlib.import_module(".ops", __package__)
        importlib.import_module(".backends.standalone", __package__)


class _AfterTvm:
    """An import hook. It finds `tvm` as Python would, and registers once that has run."""

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "tvm":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterTvm))
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
