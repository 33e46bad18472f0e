"""Replay runs of kernels as CUDA graphs, which cost one launch each."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ...kernels.scalars import find_all
from ...runtime import cuda_graphs

_STOCK_RUN_OR_CAPTURE = "vm.builtin.cuda_graph.run_or_capture"
# TVM launches the first and last kernel directly, and a graph of one saves nothing.
_MIN_KERNELS = 4


@tvm.transform.module_pass(opt_level=0, name="relay_sparse.capture_graphs")
def capture_graphs(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    """Give each exported function a variant that uses graphs.

    The function itself stays, for the stock runtime and for instruments, which must see each call.
    """
    variants = tvm.IRModule(
        {name: each for name, each in mod.functions_items() if isinstance(each, tirx.PrimFunc)}
    )
    kernels = set(variants.get_global_vars())
    for _, function in mod.functions_items():
        if _is_worth_capturing(mod, function):
            name = cuda_graphs.variant_of(function.attrs["global_symbol"])
            copy = _Fence(mod).visit_expr(relax.utils.copy_with_new_vars(function))
            # With `num_input`, TVM would assume that later parameters keep their addresses.
            variants[name] = copy.without_attr("num_input").with_attr("global_symbol", name)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        variants = relax.transform.RewriteCUDAGraph()(variants)
    mod = mod.clone()
    for name, function in variants.functions_items():
        if name not in kernels:
            mod[name] = tvm_ffi.structural_map(function, (relax.ExternFunc, _with_our_capture))
    return mod


def _with_our_capture(callee: relax.ExternFunc) -> relax.ExternFunc:
    is_stock = callee.global_symbol == _STOCK_RUN_OR_CAPTURE
    return relax.ExternFunc(cuda_graphs.RUN_OR_CAPTURE) if is_stock else callee


def _is_worth_capturing(mod: tvm.IRModule, function: Any) -> bool:
    """Whether it is exported, and calls enough kernels and no function that may branch."""
    if not isinstance(function, relax.Function) or "global_symbol" not in function.attrs:
        return False
    calls = [c for c in find_all(function, relax.Call) if isinstance(c.op, tvm.ir.GlobalVar)]
    return len(calls) >= _MIN_KERNELS and all(_kernel(mod, call) is not None for call in calls)


def _kernel(mod: tvm.IRModule, call: relax.Call) -> tirx.PrimFunc | None:
    callee = mod[call.op] if isinstance(call.op, tvm.ir.GlobalVar) else None
    return callee if isinstance(callee, tirx.PrimFunc) else None


def _only_launches(kernel: tirx.PrimFunc) -> bool:
    """Whether a graph can hold it: replaying runs no host code, to check a flag or allocate."""
    buffers = [each.buffer for each in find_all(kernel.body, tirx.AllocBuffer)]
    buffers += [b for block in find_all(kernel.body, tvm.s_tir.SBlock) for b in block.alloc_buffers]
    has_workspace = any(buffer.scope() == "global" for buffer in buffers)
    return not has_workspace and not find_all(kernel.body, tirx.AssertStmt)


@relax.expr_functor.mutator
class _Fence(relax.PyExprMutator):
    """Keeps calls out of graphs: TVM captures none that takes the result of a VM builtin."""

    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self._mod = mod

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        kernel = _kernel(self._mod, call)
        is_foreign = isinstance(call.op, relax.ExternFunc) and len(call.args) > 0
        if not is_foreign and (kernel is None or _only_launches(kernel)):
            return call
        *others, last = call.args
        copy = relax.Call(relax.ExternFunc("vm.builtin.copy"), [last], ty_args=[last.ty])
        return relax.Call(call.op, [*others, self.builder_.emit(copy)], call.attrs, call.ty_args)
