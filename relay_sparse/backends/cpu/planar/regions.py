"""Emit the calls of channel-major kernels, and the conversions at the edges of their regions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax

from ....ir.graph import Replacement, Var, dtype_name, extents_of
from ....ir.origins import Origins
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr
from ....layers.layer import Layer, StepTensor
from ..arithmetic import arithmetic_of
from ..calls import call_kernel
from ..packing import Constants
from . import convert
from .layout import Planes, View, input_planes, output_planes
from .plan import Body, Plan


class Regions:
    """Keeps each tensor's channel-major copy, so that neighbouring kernels need no conversion."""

    def __init__(self, origins: Origins, plan: Plan) -> None:
        self.origins, self._plan, self._machine = origins, plan, plan.machine
        self._copies: dict[Var, tuple[Var, Planes]] = {}

    def lower(
        self, layers: Sequence[Layer], name: str, write: Callable[[Constants, Plan], Body]
    ) -> Replacement:
        """One kernel for `layers`, then a conversion to NHWC, which is dropped if unread."""
        result = layers[-1].result

        def replacement(builder: relax.BlockBuilder) -> relax.Expr:
            words, planes = self._copies[result] = self._emit(builder, layers, name, write)
            self.origins.stand_ins[words] = result

            def body(k: Kernel, batch: Expr, source: Array, out: Array) -> None:
                convert.from_planes(k, View(source, planes.with_batch(batch)), out)

            shape, dtype = extents_of(result) or [], dtype_name(result)
            return call_kernel(
                builder, "from_planes", [words], shape, dtype, body, planes.image.batch
            )

        return replacement

    def planes_of(
        self, builder: relax.BlockBuilder, var: Var, planes: Planes, any_origin: bool = False
    ) -> tuple[Var, Planes]:
        """`var` laid out as `planes`, converted now unless it already is."""
        if var in self._copies:
            found = self._copies[var][1]
            if found.is_stored_like(planes) and (any_origin or found.origin == planes.origin):
                return self._copies[var]

        def body(k: Kernel, batch: Expr, source: Array, out: Array) -> None:
            convert.to_planes(k, source, View(out, planes.with_batch(batch)))

        dtype, batch = planes.arithmetic.dtype, planes.image.batch
        call = call_kernel(builder, "to_planes", [var], [planes.size], dtype, body, batch)
        self._copies[var] = builder.emit(call, "planes"), planes
        return self._copies[var]

    def _emit(
        self,
        builder: relax.BlockBuilder,
        layers: Sequence[Layer],
        name: str,
        write: Callable[[Constants, Plan], Body],
    ) -> tuple[Var, Planes]:
        first, last = layers[0], layers[-1]
        source, result = input_planes(first, self._machine), output_planes(last, self._machine)
        words, _ = self.planes_of(builder, first.source, source)
        # A step's tensor with one pixel per image is read as it is.
        tensors: dict[StepTensor, tuple[Var, Planes | None]] = {}
        for layer in layers:
            for tensor in layer.step_tensors:
                image = replace(layer.output, channels=tensor.channels)
                planes = Planes.of(image, arithmetic_of(layer, self._machine))
                tensors[tensor] = (
                    (tensor.var, None)
                    if tensor.is_per_image
                    else self.planes_of(builder, tensor.var, planes, any_origin=True)
                )
        constants = Constants()
        kernel = write(constants, self._plan)

        def body(k: Kernel, batch: Expr, data: Array, *rest: Array) -> None:
            views = {
                tensor: array if planes is None else View(array, planes)
                for (tensor, (_, planes)), array in zip(tensors.items(), rest[:-1], strict=True)
            }
            out = View(rest[-1], result.with_batch(batch))
            kernel(k, View(data, source.with_batch(batch)), out, views)

        inputs, dtype = [words, *(var for var, _ in tensors.values())], result.arithmetic.dtype
        call = constants.call(builder, name, inputs, [result.size], dtype, body, result.image.batch)
        return builder.emit(call, "planes"), result
