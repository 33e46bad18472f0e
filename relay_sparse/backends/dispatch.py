"""The kernels that differ between CPUs and GPUs, chosen by the current `Target`."""

from collections.abc import Callable, Sequence

from tvm import relax, te

from ..kernels import sparse_to_dense as cpu_sparse_to_dense
from ..kernels.builder import Array
from ..kernels.csr import Csr, Product
from ..kernels.lowering import on_gpu, scheduled_later
from ..kernels.scalars import Expr, unravel
from .cpu import csr as cpu_csr
from .gpu import csr as gpu_csr
from .gpu import sparse_to_dense as gpu_sparse_to_dense
from .gpu.launch import DeviceKernel
from .gpu.offload import extern
from .gpu.schedule import schedule

_OPAQUE_PATTERN = 8


def sparse_to_dense(
    indices: te.Tensor, shape: Sequence[Expr], values: te.Tensor, default: te.Tensor
) -> te.Tensor:
    kernels = gpu_sparse_to_dense if on_gpu() else cpu_sparse_to_dense
    return kernels.sparse_to_dense(indices, shape, values, default)


def csr_product(
    matrix: Csr, dense: te.Tensor, form: Product, bias: te.Tensor | None = None
) -> te.Tensor:
    return (gpu_csr if on_gpu() else cpu_csr).csr_product(matrix, dense, form, bias)


def compute(
    name: str,
    inputs: Sequence[te.Tensor],
    shape: Sequence[Expr],
    element: Callable[..., Expr],
) -> te.Tensor:
    """A `te.compute` of `element(coordinates, *inputs)` that needs no schedule on a GPU."""
    plain = te.compute(shape, lambda *at: element(at, *inputs), name=name)
    if not on_gpu():
        return plain

    def body(k: DeviceKernel, *arrays: Array) -> None:
        *sources, out = arrays
        with k.grid(out.size) as position:
            out[position] = element(tuple(unravel(position, out.shape)), *sources)

    return extern(name, inputs, [(shape, plain.dtype)], body)[0]


def with_gpu_loops(builder: relax.BlockBuilder, lowered: relax.Expr) -> relax.Expr:
    """Schedule an operator's kernel now: TVM's own pipeline knows none of our reducers."""
    is_kernel = isinstance(lowered, relax.Call) and lowered.op.name == "relax.call_tir"
    if is_kernel and not scheduled_later.get():
        name = lowered.args[0]
        scheduled = schedule(builder.get()[name]).with_attr("op_pattern", _OPAQUE_PATTERN)
        builder.update_func(name, scheduled)
    return lowered
