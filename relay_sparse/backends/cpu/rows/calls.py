"""Call a kernel that reads and writes row-major tensors."""

from collections.abc import Callable, Sequence

from tvm import relax

from ....ir.graph import dtype_name, extents_of
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, product
from ....layers.layer import Layer
from ...rules import Lowering
from ..packing import Constants

# body(kernel, the batch's output pixels, the tensors that steps read, output, *sources)
Body = Callable[..., None]


def refusal(layer: Layer) -> str | None:
    """Why no kernel with vectors across channels can apply the layer's steps."""
    is_padded = any(tensor.channels < layer.output.channels for tensor in layer.step_tensors)
    return "it adds a tensor that is padded with channels" if is_padded else None


def row_major(
    layer: Layer,
    name: str,
    write: Callable[[Constants], Body],
    prepare: Callable[[relax.BlockBuilder], Sequence[relax.Expr]] | None = None,
) -> Lowering:
    """The kernel reads what `prepare` emits, or else the layer's source."""

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        constants, tensors = Constants(), list(dict.fromkeys(layer.reads[1:]))
        kernel = write(constants)

        def body(k: Kernel, pixels: Expr, *arrays: Array) -> None:
            *sources, out = arrays[len(tensors) :]
            kernel(k, pixels, dict(zip(tensors, arrays, strict=False)), out, *sources)

        inputs = [*tensors, *(prepare(builder) if prepare else [layer.source])]
        shape, dtype = extents_of(layer.result) or [], dtype_name(layer.result)
        pixels = product([layer.output.batch, layer.output.pixels])
        return constants.call(builder, name, inputs, shape, dtype, body, pixels)

    return Lowering(replacements={layer.result: replacement})
