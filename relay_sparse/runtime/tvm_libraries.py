"""Where TVM's two runtime libraries are. Importing `tvm` to ask would take a second."""

import importlib.util
from pathlib import Path


def _in_package(package: str, name: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent / "lib" / name


FFI = _in_package("tvm_ffi", "libtvm_ffi.so")
RUNTIME = _in_package("tvm", "libtvm_runtime.so")
