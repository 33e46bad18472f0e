"""The compiled products behind `A @ x`. Every extent is symbolic, so one build serves all."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from ..backends.cpu.csr import emit_product
from ..backends.targets import resolve_target
from ..kernels.builder import Kernel
from ..kernels.csr import Csr, Product
from ..kernels.scalars import INDEX
from ..ops import expressions
from ..ops.csr import product
from ..passes.pipeline import compile_module
from ..runtime import cuda
from ..runtime.locks import BUILD_LOCK, new_executor_lock
from ..runtime.vm_files import open_checked_file
from . import cache


@functools.cache
def on_cpu(dtype: str, index_dtype: str, rank: int) -> Callable[..., None]:
    """(data, indices, indptr, x, out), where `x` and `out` are NumPy arrays of `rank`."""
    target = resolve_target("llvm")
    entry = cache.entry_for(b"A @ x", {"target": str(target), "kind": [dtype, index_dtype, rank]})

    def build() -> tuple[tvm.runtime.Module, tvm.runtime.Module]:
        with BUILD_LOCK:
            built = tvm.tirx.build(_cpu_function(target, dtype, index_dtype, rank), target)
        return built, built

    module = cache.load_or_build(entry, open_checked_file, build)
    with new_executor_lock():  # A module that is not from the cache is compiled now.
        return module["main"]


def _cpu_function(target: Target, dtype: str, index_dtype: str, rank: int) -> tirx.PrimFunc:
    stored, rows, depth, columns = (
        tirx.Var(name, INDEX) for name in ("stored", "rows", "depth", "columns")
    )
    width = [columns] * (rank - 1)
    layouts = [
        ([stored], dtype),
        ([stored], index_dtype),
        ([rows + 1], index_dtype),
        ([depth, *width], dtype),
        ([rows, *width], dtype),
    ]
    # NumPy aligns its arrays to their elements only, where TVM assumes 64 bytes.
    buffers = [
        tirx.decl_buffer(shape, kind, layout=None, data_alignment=4) for shape, kind in layouts
    ]
    with target:
        k = Kernel()
        *matrix, dense, out = map(k.view, buffers)
        dense.shape, out.shape = [depth, *(width or [1])], [rows, *(width or [1])]
        emit_product(k, Csr(*matrix), dense, None, out, Product())
    return tirx.PrimFunc(buffers, k.finish()).with_attrs(
        {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    )


@functools.cache
def on_gpu(device: Any, dtype: str, index_dtype: str) -> Callable[..., tvm.runtime.Tensor]:
    """(data, indices, indptr, x) -> product, all of them tensors on `device`."""
    stored = expressions.Any()
    layouts = [
        ([stored], dtype),
        ([stored], index_dtype),
        ([None], index_dtype),
        ([None, None], dtype),
    ]
    *matrix, dense = params = [
        expressions.var("operand", shape=shape, dtype=kind) for shape, kind in layouts
    ]
    with BUILD_LOCK:
        mod = expressions.as_module(
            expressions.Function(params, product(Csr(*matrix), dense, Product()))
        )
        executable = compile_module(mod, Target.from_device(device))
        vm = cuda.allocating(tvm.relax.VirtualMachine, executable, device)
    main, lock = cuda.entry_point(vm, "main", device), new_executor_lock()

    def multiply(*tensors: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        with lock:  # The VM is not reentrant.
            return main(*tensors)

    return multiply
