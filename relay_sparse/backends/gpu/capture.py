"""Replay runs of kernels as CUDA graphs, which cost one launch each."""

from typing import Any

import tvm
from tvm import relax, tirx

from ...kernels.scalars import find_all
from ...runtime.cuda import UNCAPTURED_FUNCTION

# TVM launches the first and last kernel directly, and a graph of one saves nothing.
_MIN_KERNELS = 4


@tvm.transform.module_pass(opt_level=0, name="relay_sparse.capture_graphs")
def capture_graphs(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    functions = [name.name_hint for name, f in mod.functions_items() if _kernel_calls(mod, f)]
    if functions != ["main"] or len(_kernel_calls(mod, mod["main"])) < _MIN_KERNELS:
        return mod
    plain = relax.utils.copy_with_new_vars(mod["main"])
    mod = mod.clone()
    # With this attribute TVM would take the later parameters never to move.
    mod["main"] = _Fence(mod).visit_expr(mod["main"]).without_attr("num_input")
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        mod = relax.transform.RewriteCUDAGraph()(mod)
    mod[UNCAPTURED_FUNCTION] = plain.with_attr("global_symbol", UNCAPTURED_FUNCTION)
    return mod


def _kernel_calls(mod: tvm.IRModule, function: Any) -> list[relax.Call]:
    calls = find_all(function, relax.Call) if isinstance(function, relax.Function) else []
    return [call for call in calls if _kernel(mod, call) is not None]


def _kernel(mod: tvm.IRModule, call: relax.Call) -> tirx.PrimFunc | None:
    callee = mod[call.op] if isinstance(call.op, tvm.ir.GlobalVar) else None
    return callee if isinstance(callee, tirx.PrimFunc) else None


def _only_launches(kernel: tirx.PrimFunc) -> bool:
    """A graph cannot replay a host's check, and would outlive a kernel's temporary memory."""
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
