"""Split a static `main` into what allocates, which runs once, and what computes."""

import tvm
from tvm import relax, tirx

from ..ir.graph import operands
from ..runtime.manifest import COMPUTE_FUNCTION, PREPARE_FUNCTION

_FREES = "relax.vm.kill_object"
# None of these reads a tensor's elements.
_PREPARES = {
    "relax.null_value",
    "relax.vm.alloc_storage",
    "relax.vm.alloc_tensor",
    "vm.builtin.check_tensor_info",
    "vm.builtin.match_shape",
    "vm.builtin.reshape",
}


def split_static(mod: tvm.IRModule) -> tvm.IRModule:
    """Add the two functions, unless `main` branches or has a shape that only a run can tell."""
    if "main" not in mod:
        return mod
    main = relax.utils.copy_with_new_vars(mod["main"])
    setup, kernels = [], []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        value = binding.value
        if isinstance(value, relax.If):
            return mod
        if not isinstance(value, relax.Call) or _callee(value) in _PREPARES:
            setup.append(binding)
        elif isinstance(value.op, tvm.ir.GlobalVar) and isinstance(mod[value.op], tirx.PrimFunc):
            kernels.append(value)
        elif _callee(value) != _FREES:
            return mod

    tensors = {var: relax.Var(var.name, var.ty) for call in kernels for var in operands(call)}
    builder = relax.BlockBuilder(mod.clone())
    with builder.function(PREPARE_FUNCTION, list(main.params), pure=False):
        for binding in setup:
            builder.emit_normalized(binding)
        sole = [kernels[0].op, *kernels[0].args] if len(kernels) == 1 else []
        builder.emit_func_output((main.body.body, relax.Tuple(list(tensors)), relax.Tuple(sole)))
    with builder.function(COMPUTE_FUNCTION, list(tensors.values()), pure=False):
        for call in kernels:
            builder.emit(relax.Call(call.op, [tensors.get(arg, arg) for arg in call.args]))
        builder.emit_func_output(tirx.IntImm("int64", 0))
    return builder.get()


def _callee(call: relax.Call) -> str:
    is_packed = isinstance(call.op, relax.ExternFunc)
    return str(call.op.global_symbol if is_packed else getattr(call.op, "name", ""))
