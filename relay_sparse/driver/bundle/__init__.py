"""A folder that runs a model on a machine without this package: from C, or from NumPy alone."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime import files
from ...runtime.manifest import Manifest
from ..compile import BuildOptions, export
from .header import header
from .runtime_libraries import runtime_libraries

LIBRARY = "libmodel.so"
_HERE = Path(__file__).parent
_PACKAGE = _HERE.parents[1]
# What loading and running a file with native entries imports.
_LOADER = (
    "errors/__init__ runtime/__init__ runtime/arrays runtime/cgroups runtime/elf runtime/files "
    "runtime/host runtime/lenders runtime/library runtime/locks runtime/manifest runtime/model "
    "runtime/native runtime/native_pools runtime/runners runtime/strings runtime/threads"
)
_LOADER_PACKAGE = "relay_sparse_loader"
_LIBRARIES_BESIDE_IT = '''"""Where TVM's two runtime libraries are."""

from pathlib import Path

FFI = Path(__file__).parents[2] / "libtvm_ffi.so"
RUNTIME = FFI.with_name("libtvm_runtime.so")
'''
_MODEL_PY = f'''"""`load()` returns the model, a function of NumPy arrays. It needs only NumPy."""

from pathlib import Path

from {_LOADER_PACKAGE}.runtime.library import load_module
from {_LOADER_PACKAGE}.runtime.model import CompiledModel


def load(threads=None):
    return CompiledModel(load_module(Path(__file__).with_name("{LIBRARY}")), threads=threads)
'''
_MAKEFILE = """CFLAGS ?= -O2 -Wall
# The model finds TVM's runtime by name, so the linker must keep it.
LIBRARIES = -L. -Wl,--no-as-needed,--allow-shlib-undefined -lmodel -ltvm_runtime -ltvm_ffi -lm

example: example.c model.h
\t$(CC) $(CFLAGS) -o $@ example.c $(LDFLAGS) $(LIBRARIES) -Wl,-rpath,'$$ORIGIN'
"""


def write_bundle(
    model: Any,
    folder: files.PathLike,
    options: BuildOptions,
    *,
    cross_compiler: str | None = None,
    runtime: Path | None = None,
    cache: bool = True,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> list[Path]:
    """Returns the files written. `runtime` is a folder with TVM's libraries for the target."""
    from ...backends.targets import architecture, resolve_target

    folder, target = Path(folder), resolve_target(options.target)
    if target.kind.name != "llvm":
        raise ValueError(f"a bundle runs on a CPU, and the target is {target.kind.name}")
    with files.replacing(folder / LIBRARY) as library:
        export(
            model, library, options, cross_compiler=cross_compiler, cache=cache, on_stage=on_stage
        )
        manifest = _native_manifest(library.read_bytes())
        copies = runtime_libraries(architecture(target), runtime, on_stage)
    content = {path.name: path.read_bytes() for path in copies}
    content["example.c"] = (_HERE / "example.c").read_bytes()
    for name in _LOADER.split():
        content[f"{_LOADER_PACKAGE}/{name}.py"] = (_PACKAGE / f"{name}.py").read_bytes()
    is_plain_word = re.fullmatch(r"[\w./+-]+", cross_compiler or "")
    texts = {
        "model.h": header(manifest),
        "model.py": _MODEL_PY,
        "Makefile": (f"CC = {cross_compiler}\n" if is_plain_word else "") + _MAKEFILE,
        f"{_LOADER_PACKAGE}/__init__.py": "",
        f"{_LOADER_PACKAGE}/runtime/tvm_libraries.py": _LIBRARIES_BESIDE_IT,
    }
    content |= {name: text.encode() for name, text in texts.items()}
    for name, data in content.items():
        with files.replacing(folder / name) as scratch:
            scratch.write_bytes(data)
    return [folder / name for name in (LIBRARY, *content)]


def _native_manifest(library: bytes) -> Manifest:
    """Read from the file's bytes, since code for another machine cannot be loaded to ask."""
    found = re.search(rb'\{"inputs": [^\0]*"refused": [^\0]*\}(?=\0)', library)
    if found is None or b"\0relay_sparse_describe\0" not in library:
        raise ValueError("a bundle needs a 64-bit target, and a model with a native entry")
    return Manifest.from_json(found[0].decode())
