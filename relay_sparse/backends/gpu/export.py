"""Put nvcc's output into an exported library, so that loading it needs no compiler.

With a driver, TVM compiles as it builds. Without one it keeps the CUDA source, and whoever loads
the library compiles it, by default with fast math. TVM has no call that replaces the source, so it
is replaced in the serialised modules:

    library = size, import tree (two arrays), then for each module: kind, and bytes unless "_lib"
    a "cuda" module's bytes = format, table of kernels, code

Each array, string and run of bytes is a 64-bit count followed by its items.
"""

import io
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm.runtime import Module
from tvm.support import nvcc
from tvm.target import Target

from ...runtime.cuda import precise_math

_COUNT = struct.Struct("<Q")


def export_options(module: Module, target: Target) -> dict[str, Any]:
    """For TVM's `export_library`. None, unless there is CUDA source and nvcc to compile it."""
    if not (sources := _sources(module)) or not shutil.which("nvcc"):
        return {}
    compiled = {each.encode(): compile_source(each, target, "fatbin") for each in sources}

    def pack(root: Module, _is_system_lib: bool, prefix: str, folder: str) -> str:
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy().tobytes()
        symbol = prefix + tvm.get_global_func("runtime.ModuleImportsBlobName")()
        path = str(Path(folder, "devc.o"))  # TVM's own name for it.
        _constant(symbol, _with_code(packed, compiled), target.host).write_to_file(path)
        return path

    return {"fpack_imports": pack}


def _constant(symbol: str, content: bytes, host: Target) -> Module:
    """An LLVM module that defines only this array."""
    escaped = "\\" + content.hex("\\")
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(f'target triple = "{host.attrs["mtriple"]}"\n')
        file.write(f'@{symbol} = constant [{len(content)} x i8] c"{escaped}", align 8\n')
        file.flush()
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(file.name, "ll")


def compile_source(source: str, target: Target, kind: str) -> bytes:
    """A "cubin", "ptx", or "fatbin" of both: a later GPU's driver compiles the PTX."""
    real = str(target.attrs["arch"])
    virtual = real.replace("sm_", "compute_")
    code = f"[{real},{virtual}]" if kind == "fatbin" else real
    with target, precise_math():
        flags = ["-gencode", f"arch={virtual},code={code}"]
        return bytes(nvcc.compile_cuda(source, kind, flags, compiler="nvcc"))


def _sources(module: Module) -> list[str]:
    """The CUDA source that is still to be compiled, which a module that can run does not have."""
    is_source = module.kind == "cuda" and not module.is_runnable()
    own = [str(module.inspect_source())] if is_source else []
    return own + [source for part in module.imports for source in _sources(part)]


def _with_code(packed: bytes, compiled: dict[bytes, bytes]) -> bytes:
    stream = io.BytesIO(packed)

    def read(item_bytes: int = 1) -> bytes:
        (count,) = _COUNT.unpack(stream.read(_COUNT.size))
        return stream.read(count * item_bytes)

    stream.seek(_COUNT.size)
    read(_COUNT.size), read(_COUNT.size)
    parts = [packed[_COUNT.size : stream.tell()]]
    while stream.tell() < len(packed):
        parts.append(_counted(kind := read()))
        if kind != b"_lib":
            parts.append(_counted(_compiled(read(), compiled) if kind == b"cuda" else read()))
    return _counted(b"".join(parts))


def _compiled(module: bytes, compiled: dict[bytes, bytes]) -> bytes:
    (source,) = [each for each in compiled if module.endswith(_counted(each))]
    table = module.removeprefix(_counted(b"cuda")).removesuffix(_counted(source))
    return _counted(b"fatbin") + table + _counted(compiled[source])


def _counted(content: bytes) -> bytes:
    return _COUNT.pack(len(content)) + content
