"""Runs GPU schedules on the CPU, through PoCL.

TVM builds the usual host code, but for tensors in main memory. That code looks each kernel up as a
global function, and the one registered here launches it with pyopencl.

`python -m tests.pocl DIR [PATTERN...]` checks a folder of models in this way.
"""

import ctypes
import functools
import itertools
import sys
import warnings

import numpy as np
import pyopencl as cl
import tvm
import tvm_ffi
from tvm import tirx

from relay_sparse.kernels.scalars import dtype_of
from tests.gpu.host_code import HostCodeCheck

TARGET = {"kind": "opencl", "target_device_type": 1, "max_num_threads": 1024, "host": "llvm"}
# TVM prints a vector of scalars as C++ would, and some functions have their C names.
PREAMBLE = "#define atan2f atan2\n#define fmodf fmod\n" + "".join(
    f"#define {vector}(...) ({vector})(__VA_ARGS__)\n"
    for vector in ("float2", "float4", "int4", "uint4", "double2", "long2", "ulong2")
)
FROM_BITS = {"float32": "as_float", "float64": "as_double"}
CPU_NAME_OFFSET = 640  # Of `llvm_cpu` in PoCL 3.0's device record.


@functools.cache
def target():
    """The target, after setting this process up for it."""
    platforms = [each for each in cl.get_platforms() if "Portable" in each.name]
    device = platforms[0].get_devices()[0]
    name_unknown_cpu(device)
    queue = cl.CommandQueue(cl.Context([device]))
    build_opencl, build_llvm = (
        tvm.get_global_func(f"target.build.{k}") for k in ("opencl", "llvm")
    )
    numbers, renamed = itertools.count(), {}

    def build_kernels(mod, target):
        kernels = {}
        for function in mod.functions.values():
            # Global functions are process-wide, and PoCL makes a file's name of a kernel's.
            name = renamed[str(function.attrs["global_symbol"])] = f"pocl_kernel_{next(numbers)}"
            kernels[name] = with_exact_constants(function).with_attr("global_symbol", name)
        source = build_opencl(tvm.IRModule(kernels), target).inspect_source()
        program = functools.cache(lambda: compile_program(queue, source))
        for name, function in kernels.items():
            tvm.register_global_func(name, launcher(queue, program, name, function))

    def build_host(mod, target):
        def rename(text):
            return tvm.ir.StringImm(renamed.get(str(text.value), text.value))

        for name, function in mod.functions_items() if renamed else ():
            body = tvm_ffi.structural_map(function.body, (tvm.ir.StringImm, rename))
            mod[name] = function.with_body(body)
        renamed.clear()
        return build_llvm(mod, target)

    tvm.register_global_func("target.build.opencl", build_kernels, override=True)
    tvm.register_global_func("target.build.llvm", build_host, override=True)
    # Here host code could read a kernel's memory and be right, so every build is checked for it.
    tvm.transform.PassContext.current().override_instruments([HostCodeCheck()])
    return tvm.target.Target(TARGET)


def name_unknown_cpu(device):
    """PoCL 3.0 calls a CPU newer than its LLVM "generic", a name that its compiler then refuses.

    It has no setting for the name, so this overwrites the device's own copy.
    """
    if device.version.endswith("-generic") and device.driver_version.startswith("3.0"):
        name = ctypes.c_void_p.from_address(device.int_ptr + CPU_NAME_OFFSET).value
        assert ctypes.string_at(name) == b"generic"
        ctypes.memmove(name, b"x86-64\0", 7)


def with_exact_constants(function):
    """For OpenCL, though not for CUDA, TVM prints only 7 digits of a float."""

    def constant(number):
        dtype = dtype_of(number)
        if dtype not in FROM_BITS:
            return number
        bits = np.array(number.value, dtype).view(dtype.replace("float", "int"))
        return tirx.call_pure_extern(
            dtype, FROM_BITS[dtype], tirx.const(bits.item(), bits.dtype.name)
        )

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.FloatImm, constant)))


def compile_program(queue, source):
    with warnings.catch_warnings(category=cl.CompilerWarning, action="ignore"):
        return cl.Program(queue.context, PREAMBLE + source).build(["-w"], cache_dir=False)


def launcher(queue, program, name, function):
    kinds = [
        None if isinstance(p.ty, tvm.ir.PointerType) else str(p.ty.dtype) for p in function.params
    ]
    tags = [str(tag) for tag in function.attrs["tirx.kernel_launch_params"]]
    kernel = functools.cache(lambda: cl.Kernel(program(), name))

    def launch(*arguments):
        extents = dict(zip(tags, arguments[len(kinds) :], strict=True))
        threads, blocks = (
            [max(extents.get(f"{level}Idx.{axis}", 1), 1) for axis in "xyz"]
            for level in ("thread", "block")
        )
        values = list(map(kernel_argument, arguments, kinds))
        kernel().set_args(*values)
        size = [a * b for a, b in zip(threads, blocks, strict=True)]
        cl.enqueue_nd_range_kernel(queue, kernel(), size, threads).wait()

    return launch


def kernel_argument(value, dtype):
    if dtype is not None:
        return np.dtype(dtype).type(value)
    if value is None or not value.value:
        return None
    return cl.SVM(np.ctypeslib.as_array((ctypes.c_byte * 1).from_address(value.value)))


if __name__ == "__main__":
    from tests.conformance import run

    sys.exit(run.main([*sys.argv[1:], "--target", str(target())]))
