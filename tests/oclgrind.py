"""Runs GPU schedules on Oclgrind, a simulator that reports races, divergent barriers and accesses
out of bounds. Any report fails the launch that caused it.

TVM builds the usual host code, but for tensors in main memory. That code looks each kernel up as a
global function, and the one registered here launches it with pyopencl.

`python -m tests.oclgrind DIR [PATTERN...]` checks a folder of models in this way.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyopencl as cl
import tvm
import tvm_ffi
from tvm import tirx

from relay_sparse.kernels.scalars import as_index, dtype_of, find_all, item_bytes, product
from tests.gpu.host_code import HostCodeCheck

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")  # From Debian's or Ubuntu's `oclgrind`.
TARGET = {"kind": "opencl", "target_device_type": 1, "max_num_threads": 1024, "host": "llvm"}
# TVM prints a vector of scalars as C++ would, and some functions have their C names.
PREAMBLE = "#define atan2f atan2\n#define fmodf fmod\n" + "".join(
    f"#define {vector}(...) ({vector})(__VA_ARGS__)\n"
    for vector in ("float2", "float4", "int4", "uint4", "double2", "long2", "ulong2")
)
# OpenCL's own `select` refuses the int that arithmetic on narrow integers gives.
PREAMBLE += "#define select(no, yes, condition) ((condition) ? (yes) : (no))\n"
# CUDA's barrier orders a block's accesses to global memory too.
PREAMBLE += "#define barrier(fence) barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)\n"
# Oclgrind cannot compute in float16. Kernels get float32 copies, and round where they convert.
PREAMBLE += """
float convert_to_half(float x) {
  ushort bits;
  vstore_half(x, 0, (half*)&bits);
  return vload_half(0, (half*)&bits);
}
#define half float
#define convert_half(x) convert_to_half(x)
"""
DECLARE = "tests.oclgrind.declare"
FROM_BITS = {"float32": "as_float", "float64": "as_double"}
_REPORT_CHARACTERS = 2000


@tvm_ffi.register_error
class KernelFault(AssertionError):
    """What Oclgrind reported."""


@functools.cache
def target():
    """The target, after setting this process up for it."""
    simulator = Simulator()
    build_opencl, build_llvm = (
        tvm.get_global_func(f"target.build.{k}") for k in ("opencl", "llvm")
    )
    numbers, renamed = itertools.count(), {}

    def build_kernels(mod, target):
        kernels = {}
        for function in mod.functions.values():
            symbol = str(function.attrs["global_symbol"])
            name = renamed[symbol] = f"{symbol}_{next(numbers)}"  # Global functions are global.
            kernels[name] = with_exact_constants(function).with_attr("global_symbol", name)
        source = build_opencl(tvm.IRModule(kernels), target).inspect_source()
        program = functools.cache(lambda: simulator.compile(source))
        for name, function in kernels.items():
            tvm.register_global_func(name, simulator.launcher(program, name, function))

    def build_host(mod, target):
        def rename(text):
            return tvm.ir.StringImm(renamed.get(str(text.value), text.value))

        for name, function in mod.functions_items() if renamed else ():
            body = tvm_ffi.structural_map(function.body, (tvm.ir.StringImm, rename))
            mod[name] = function.with_body(body)
        renamed.clear()
        return build_llvm(mod, target)

    split = tirx.transform.SplitHostDevice
    tirx.transform.SplitHostDevice = lambda: tvm.transform.Sequential([declare_buffers, split()])
    tvm.register_global_func(DECLARE, simulator.declare)
    tvm.register_global_func("target.build.opencl", build_kernels, override=True)
    tvm.register_global_func("target.build.llvm", build_host, override=True)
    # Here host code could read a kernel's memory and be right, so every build is checked for it.
    tvm.transform.PassContext.current().override_instruments([HostCodeCheck()])
    return tvm.target.Target(TARGET)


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


@tirx.transform.prim_func_pass(opt_level=0)
def declare_buffers(function, _mod, _context):
    """A kernel gets bare pointers, so host code states each buffer's size before the launch."""

    def declared(statement):
        if statement.attr_key != "thread_extent" or statement in inner:
            return statement
        used = [load.source for load in find_all(statement, tvm.ir.TensorLoad)]
        used += [store.buffer for store in find_all(statement, tirx.BufferStore)]
        calls = [
            tirx.call_packed(DECLARE, each.data, as_index(product(each.shape)), str(each.dtype))
            for each in dict.fromkeys(used)
            if each.scope() == "global"
        ]
        return tirx.stmt_seq(*map(tirx.Evaluate, calls), statement)

    if function.attrs["target"].kind.name != "opencl":
        return function
    launches = [s for s in find_all(function.body, tirx.AttrStmt) if s.attr_key == "thread_extent"]
    inner = {each for launch in launches for each in find_all(launch.body, tirx.AttrStmt)}
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, declared)))


class Simulator:
    def __init__(self):
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._lock = threading.Lock()
        self._declared = defaultdict(dict)  # thread -> address -> array, for its next launch
        os.environ.update(
            OCL_ICD_VENDORS=str(DRIVER),
            OCLGRIND_DATA_RACES="1",
            OCLGRIND_LOG=self._log.name,
            OCLGRIND_MAX_ERRORS=str(2**31 - 1),  # The count is for the whole process.
            OCLGRIND_GLOBAL_MEM_SIZE=str(1 << 30),
            OCLGRIND_NUM_THREADS="1",
        )
        (platform,) = [each for each in cl.get_platforms() if each.name == "Oclgrind"]
        self._queue = cl.CommandQueue(cl.Context(platform.get_devices()))

    def compile(self, source):
        # Unoptimised code keeps every access, and has no instruction that Oclgrind lacks.
        with warnings.catch_warnings(category=cl.CompilerWarning, action="ignore"):
            program = cl.Program(self._queue.context, PREAMBLE + source)
            return program.build(["-w", "-cl-opt-disable"], cache_dir=False)

    def declare(self, pointer, count, dtype):
        """Arguments at one address share a buffer, so that a race between them is seen."""
        arrays, size = self._declared[threading.get_ident()], count * item_bytes(dtype)
        if size and size > getattr(arrays.get(pointer.value), "nbytes", 0):
            memory = (ctypes.c_byte * size).from_address(pointer.value)
            arrays[pointer.value] = np.frombuffer(memory, "f2" if dtype == "float16" else "u1")

    def launcher(self, program, name, function):
        """A function of the kernel's arguments and then the extents of its grid."""
        kernel = functools.cache(lambda: cl.Kernel(program(), name))
        dtypes = [dtype_of(p) if tvm.ir.is_prim_expr(p) else None for p in function.params]
        tags = [str(tag) for tag in function.attrs["tirx.kernel_launch_params"]]

        def launch(*arguments):
            extents = dict(zip(tags, arguments[len(dtypes) :], strict=True))
            blocks, threads = (
                np.array([max(extents.get(f"{level}Idx.{axis}", 1), 1) for axis in "xyz"])
                for level in ("block", "thread")
            )
            with self._lock, self._buffers() as buffers:
                kernel().set_args(
                    *(
                        np.dtype(dtype).type(value) if dtype else buffers.get(value and value.value)
                        for value, dtype in zip(arguments, dtypes, strict=False)
                    )
                )
                sizes = (blocks * threads).tolist(), threads.tolist()
                cl.enqueue_nd_range_kernel(self._queue, kernel(), *sizes).wait()
                if report := self._log.read():
                    raise KernelFault(report[:_REPORT_CHARACTERS])

        return launch

    @contextlib.contextmanager
    def _buffers(self):
        arrays = self._declared.pop(threading.get_ident(), {})
        widened = {at: each.astype("f4") for at, each in arrays.items() if each.dtype == "f2"}
        yield {
            address: cl.Buffer(self._queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
            for address, array in (arrays | widened).items()
        }
        for address, array in widened.items():
            with np.errstate(all="ignore"):
                if not np.array_equal(narrowed := array.astype("f2"), arrays[address]):
                    arrays[address][:] = narrowed


if __name__ == "__main__":
    from tests.conformance import run

    sys.exit(run.main([*sys.argv[1:], "--target", str(target())]))
