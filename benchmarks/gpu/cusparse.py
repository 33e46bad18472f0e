"""cuSPARSE at its best: descriptors, workspace and preprocessing stay outside the timed call."""

import ctypes
from collections.abc import Callable

import cupy
from cupy_backends.cuda.libs import cusparse as binding

# From cusparse.h and library_types.h.
_FLOAT32, _INT32, _AS_IS, _ZERO_BASED = 0, 2, 0, 0
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_MATRIX_ALGORITHMS = {"default": 0, "ALG1": 4, "ALG2": 6, "ALG3": 12}
_VECTOR_ALGORITHMS = {"default": 0, "ALG1": 2, "ALG2": 3}
_NOT_SUPPORTED = 10


def products(data, indices, indptr, dense, out) -> dict[str, Callable[[], None]]:
    """For each algorithm that takes these CuPy arrays, a call that sets `out = sparse @ dense`."""
    handle = ctypes.c_void_p(cupy.cuda.device.get_cusparse_handle())
    # CuPy has loaded the library by now, but does not wrap its preprocessing.
    library = ctypes.CDLL(f"libcusparse.so.{binding.getVersion(handle.value) // 1000}")

    def call(name, *arguments):
        status = getattr(library, f"cusparse{name}")(*arguments)
        if status:
            kind = NotImplementedError if status == _NOT_SUPPORTED else RuntimeError
            raise kind(f"cusparse{name} returned {status}")

    def describe(kind, sizes, arrays, *options):
        descriptor = ctypes.c_void_p()
        pointers = [ctypes.c_void_p(array.data.ptr) for array in arrays]
        sizes = map(ctypes.c_int64, sizes)
        call(f"Create{kind}", ctypes.byref(descriptor), *sizes, *pointers, *options)
        return descriptor

    is_vector = out.shape[1] == 1

    def describe_dense(array):
        if is_vector:
            return describe("DnVec", [array.size], [array], _FLOAT32)
        order = _ROW_MAJOR if array.flags.c_contiguous else _COLUMN_MAJOR
        sizes = [*array.shape, max(array.strides) // array.itemsize]
        return describe("DnMat", sizes, [array], _FLOAT32, order)

    def prepare(algorithm):
        sizes, types = [len(out), len(dense), data.size], [_INT32, _INT32, _ZERO_BASED, _FLOAT32]
        matrix = describe("Csr", sizes, [indptr, indices, data], *types)
        one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
        name, forms = ("SpMV", [_AS_IS]) if is_vector else ("SpMM", [_AS_IS, _AS_IS])
        operands = [one, matrix, describe_dense(dense), zero, describe_dense(out)]
        arguments = [handle, *forms, *operands, _FLOAT32, algorithm]
        size = ctypes.c_size_t()
        call(f"{name}_bufferSize", *arguments, ctypes.byref(size))
        workspace = cupy.cuda.alloc(max(size.value, 1))
        call(f"{name}_preprocess", *arguments, ctypes.c_void_p(workspace.ptr))
        return lambda: call(name, *arguments, ctypes.c_void_p(workspace.ptr))

    prepared = {}
    for name, algorithm in (_VECTOR_ALGORITHMS if is_vector else _MATRIX_ALGORITHMS).items():
        try:
            prepared[f"cuSPARSE {name}"] = prepare(algorithm)
        except NotImplementedError:
            continue
    return prepared
