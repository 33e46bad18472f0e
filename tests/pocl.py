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

from tests.gpu.host_code import HostCodeCheck

TARGET = {"kind": "opencl", "target_device_type": 1, "max_num_threads": 1024, "host": "llvm"}


@functools.cache
def target():
    """The target, after setting this process up for it."""
    platforms = [each for each in cl.get_platforms() if "Portable" in each.name]
    queue = cl.CommandQueue(cl.Context(platforms[0].get_devices()[:1]))
    build_opencl, build_llvm = (
        tvm.get_global_func(f"target.build.{k}") for k in ("opencl", "llvm")
    )
    numbers, renamed = itertools.count(), {}

    def build_kernels(mod, target):
        source = build_opencl(mod, target).inspect_source()
        program = functools.cache(lambda: compile_program(queue, source))
        for function in mod.functions.values():
            # Global functions are process-wide, and two builds may use one name.
            name = str(function.attrs["global_symbol"])
            renamed[name] = f"pocl.{next(numbers)}.{name}"
            tvm.register_global_func(renamed[name], launcher(queue, program, name, function))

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


def compile_program(queue, source):
    with warnings.catch_warnings(category=cl.CompilerWarning, action="ignore"):
        return cl.Program(queue.context, source).build(["-w"], cache_dir=False)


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
