"""All constants of a module as one tensor, which native code reads in place and the VM views."""

import hashlib
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.runtime import Tensor

from ...kernels.scalars import INDEX
from ...runtime.manifest import WEIGHTS_FUNCTION, WEIGHTS_MARK
from .code import ALIGNMENT, aligned


class WeightTensor:
    """The tensor starts with a tag of 64 bytes, by which a library finds it in its own file."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, tuple[int, Tensor]] = {}
        self._by_handle: dict[int, tuple[int, Tensor]] = {}
        self._end = ALIGNMENT

    def offset(self, tensor: Tensor) -> int:
        """Equal bytes are stored once."""
        handle = tensor.__chandle__()
        if handle not in self._by_handle:
            content = _bytes_of(tensor)
            digest = hashlib.sha256(content.data).digest()
            if digest not in self._by_digest:
                self._by_digest[digest] = self._end, tensor
                self._end += aligned(content.size)
            self._by_handle[handle] = self._by_digest[digest][0], tensor
        return self._by_handle[handle][0]

    @property
    def size(self) -> int:
        """With room for a vector load at the very end."""
        return self._end + ALIGNMENT

    @property
    def tag(self) -> str:
        """It ends in a digest of the weights, so no name or other weight can contain it."""
        digest = hashlib.sha256(b"".join(self._by_digest)).hexdigest()
        return (WEIGHTS_MARK + digest)[:ALIGNMENT]

    def share_with_vm(self, mod: tvm.IRModule) -> tvm.IRModule:
        """Make the constants of a module that is lowered for the VM views of the one tensor."""
        pool = relax.Var("weights", relax.TensorType(ndim=1, dtype="uint8"))
        functions = {
            name: self._with_views(function, pool)
            for name, function in mod.functions_items()
            if isinstance(function, relax.Function)
        }
        whole = relax.const(self._gather(), "uint8")
        builder = relax.BlockBuilder(mod.clone())
        for name, (function, views) in functions.items():
            if views:
                block = relax.BindingBlock([relax.VarBinding(pool, whole), *views])
                body = relax.SeqExpr([block, *function.body.blocks], function.body.body)
                parts = function.ret_ty, function.is_pure, function.attrs
                builder.update_func(name, relax.Function(function.params, body, *parts))
        with builder.function(WEIGHTS_FUNCTION, []):
            builder.emit_func_output(whole)
        return builder.get()

    def _with_views(self, function: relax.Function, pool: relax.Var) -> tuple[Any, list[Any]]:
        bindings: list[relax.Binding] = []

        def bind(ty: tvm.ir.Type, name: str, *arguments: relax.Expr) -> relax.Var:
            value = tvm.ir.Call(relax.ExternFunc(name), arguments, ty_args=[ty], ret_ty=ty)
            bindings.append(relax.VarBinding(relax.Var("weight", ty), value))
            return bindings[-1].var

        def view(constant: tvm.ir.GenericConst) -> relax.Expr:
            if not isinstance(tensor := constant.value, Tensor):
                return constant
            ty, offset = constant.ty, tirx.IntImm(INDEX, self.offset(tensor))
            dtype = tvm.ir.GenericConst(tensor.dtype, relax.AnyType())
            part = bind(ty, "runtime.TVMTensorCreateView", pool, ty.shape, dtype, offset)
            return bind(ty, "vm.builtin.ensure_zero_offset", part)

        return tvm_ffi.structural_map(function, (tvm.ir.GenericConst, view)), bindings

    def _gather(self) -> Tensor:
        pool = tvm.runtime.empty([self.size], "uint8")
        content = np.from_dlpack(pool)
        content[:] = 0
        content[:ALIGNMENT] = np.frombuffer(self.tag.encode(), np.uint8)
        for offset, tensor in self._by_digest.values():
            part = _bytes_of(tensor)
            content[offset : offset + part.size] = part
        return pool


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().reshape(-1).view(np.uint8)
