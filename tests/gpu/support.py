"""Shared by the GPU's tests."""

import dataclasses
import shutil

import pytest

import relay_sparse as relay
from relay_sparse.backends.gpu import export, machine
from relay_sparse.backends.targets import resolve_target
from tests.ops.support import compiled, variable_for

CUDA = resolve_target("cuda -arch=sm_90")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
# Tensors of tens or hundreds of elements take, on this machine, the paths meant for millions.
SMALL_CARD = dataclasses.replace(
    machine.LARGE_CARD,
    warp_threads=16,
    block_threads=64,
    resident_threads=128,
    busy_sparse_threads=1024,
    busy_dense_threads=64,
    local_bytes=8,
    split_reduction_above=2,
    scan_blocks=2,
    tiled_entries=0,
    searched_entries=0,
    long_row_entries=2,
    long_row_blocks=3,
    sparse_products=1 << 16,
)


def compile_kernels(library, kind):
    """nvcc's "ptx" or "cubin" for each of a library's CUDA sources."""
    return [export.compile_source(each, CUDA, kind) for each in sources(library.runtime_module)]


def sources(module):
    own = [str(module.inspect_source())] if module.kind == "cuda" else []
    return own + [source for part in module.imports for source in sources(part)]


def compiled_for(arrays, body, target, symbolic=False):
    variables = [variable_for(array, f"x{i}", symbolic) for i, array in enumerate(arrays)]
    return compiled(variables, body(*variables), target)


def assert_matches_litert(case, target):
    """State carries to the second run, and on CUDA that run replays the graphs."""
    model = relay.compile(case.build(), target, cache=False, shape_dict=case.open_shapes)
    case.compile = lambda: model
    case.assert_matches(2 if target.kind.name == "cuda" or model.library.manifest.states else 1)
