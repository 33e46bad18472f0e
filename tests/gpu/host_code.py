"""Finds host code that touches device memory, which running on a simulator cannot show."""

import tvm
import tvm_ffi
from tvm import tirx

from relay_sparse.backends.gpu.spelling import ARGUMENT_DTYPES
from relay_sparse.kernels.lowering import is_gpu
from relay_sparse.kernels.scalars import dtype_of, find_all


def host_accesses(function):
    """The names of the buffers, other than those on the stack, used outside every launch."""
    on_stack = {
        each.buffer
        for each in find_all(function.body, tirx.DeclBuffer)
        if any(call.op.name == "tirx.tvm_stack_alloca" for call in calls_making(each.data))
    }
    touched = []

    def visit(node):
        if isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent":
            touched.extend(load.source for load in find_all(node.value, tvm.ir.TensorLoad))
            return tvm_ffi.WalkResult.SKIP
        if not isinstance(node, tirx.AttrStmt):
            touched.append(node.buffer if isinstance(node, tirx.BufferStore) else node.source)

    kinds = (tirx.AttrStmt, tirx.BufferStore, tvm.ir.TensorLoad)
    tvm_ffi.structural_walk(function.body, [(kind, visit) for kind in kinds], order="pre")
    return [buffer.name for buffer in touched if buffer not in on_stack]


def calls_making(pointer):
    return [call for call in find_all(pointer, tvm.ir.Call) if isinstance(call.op, tvm.ir.Op)]


@tvm.ir.instrument.pass_instrument
class HostCodeCheck:
    """Fails any GPU build whose host code, just before the kernels are split off, has an access.

    It also fails one with an argument that OpenCL would take and TVM's CUDA launcher would not.
    """

    def __init__(self):
        self.checked = 0

    def run_after_pass(self, mod, info):
        if not info.name.endswith("SplitHostDevice"):
            return
        for name, function in mod.functions_items():
            if "tirx.kernel_launch_params" in function.attrs:
                scalars = {dtype_of(p) for p in function.params if tvm.ir.is_prim_expr(p)}
                assert scalars <= ARGUMENT_DTYPES, f"CUDA cannot pass {name.name_hint} {scalars}"

    def run_before_pass(self, mod, info):
        if not info.name.endswith("SplitHostDevice"):
            return
        for name, function in mod.functions_items():
            if is_gpu(function.attrs.get("target")):
                accesses = host_accesses(function)
                assert not accesses, f"the host code of {name.name_hint} touches {accesses}"
                self.checked += 1
