"""A library built with no GPU holds CUDA source. The bundle keeps each source's machine code."""

import hashlib
from pathlib import Path

import tvm
from tvm.support import nvcc

from relay_sparse.runtime.cuda import precise_math


def cubin(source: str, folder: Path) -> bytes:
    """From `folder`, or else compiled for the current target and left there."""
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.cubin"
    if not path.exists():
        with precise_math():
            path.write_bytes(nvcc.compile_cuda(source, "cubin", compiler="nvcc"))
    return path.read_bytes()


def load_from(folder: Path) -> None:
    tvm.register_global_func(
        "tvm_callback_cuda_compile", lambda source: cubin(str(source), folder), override=True
    )


def sources(module: tvm.runtime.Module) -> list[str]:
    own = [str(module.inspect_source())] if module.kind == "cuda" else []
    return own + [source for part in module.imports for source in sources(part)]
