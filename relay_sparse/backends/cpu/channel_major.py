"""Emit the calls for channel-major blocks, and the conversions around them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax

from ...ir.graph import Replacement, dtype_name
from ...ir.origins import Origins
from ...kernels.builder import Array, Kernel
from ...kernels.scalars import Expr, as_index
from ...layers.epilogues import extents_of
from ...layers.kinds import Kind, Layer, Var
from .arithmetic import arithmetic_of
from .calls import call_kernel
from .constants import Constants
from .planar import convert, resample, single, winograd
from .planar.block import Block, banded_kernel
from .planar.layout import Planes, View, input_planes, output_planes
from .planar.plan import Body, Plan

_UNWEIGHTED: dict[Kind, Callable[[Layer, Constants], Body]] = {
    Kind.DEPTHWISE: single.window_kernel,
    Kind.MAX_POOL: single.window_kernel,
    Kind.ELEMENTWISE: resample.elementwise_kernel,
    Kind.RESIZE: resample.resize_kernel,
    Kind.DEPTH_TO_SPACE: resample.depth_to_space_kernel,
}


class Regions:
    """Keeps each tensor's channel-major twin, so that neighbouring blocks need no conversion."""

    def __init__(self, origins: Origins, plan: Plan) -> None:
        self._origins, self._plan = origins, plan
        self._twins: dict[Var, tuple[Var, Planes]] = {}

    def lower(self, sequence: Sequence[tuple[Block, int | None]]) -> Replacement:
        """The blocks' calls, then the last result as NHWC, which is dropped if nothing reads it."""
        last = sequence[-1][0].layers[-1]

        def replacement(builder: relax.BlockBuilder) -> relax.Expr:
            shape = extents_of(last.result)
            assert shape is not None
            if last.kind == Kind.GLOBAL_MEAN:
                words, planes = self._twin(builder, last.source, input_planes(last))
                mean = builder.emit_te(
                    lambda x, n: resample.global_mean(x, planes, n),
                    words,
                    as_index(last.input.batch),
                    primfunc_name_hint="global_mean",
                )
                self._origins.twins[mean] = last.result
                return relax.op.reshape(mean, shape)
            for block, rows in sequence:
                self._emit(builder, block, rows)
            words, planes = self._twins[last.result]

            def body(k: Kernel, batch: Expr, source: Array, out: Array) -> None:
                convert.from_planes(k, View(source, planes.with_batch(batch)), out)

            return call_kernel(
                builder,
                "from_planes",
                [words],
                shape,
                dtype_name(last.result),
                body,
                planes.image.batch,
            )

        return replacement

    def _twin(
        self, builder: relax.BlockBuilder, var: Var, planes: Planes, any_origin: bool = False
    ) -> tuple[Var, Planes]:
        if var in self._twins:
            found = self._twins[var][1]
            if found.is_stored_like(planes) and (any_origin or found.origin == planes.origin):
                return self._twins[var]

        def body(k: Kernel, batch: Expr, source: Array, out: Array) -> None:
            convert.to_planes(k, source, View(out, planes.with_batch(batch)))

        call = call_kernel(
            builder,
            "to_planes",
            [var],
            [planes.size],
            planes.arithmetic.dtype,
            body,
            planes.image.batch,
        )
        self._twins[var] = builder.emit(call, "planes"), planes
        return self._twins[var]

    def _emit(self, builder: relax.BlockBuilder, block: Block, rows: int | None) -> None:
        first, last = block.layers[0], block.layers[-1]
        source, result = input_planes(first), output_planes(last)
        inputs, layouts = [self._twin(builder, first.source, source)[0]], dict[Var, Planes | None]()
        for layer in block.layers:
            for step in layer.steps:
                if step.tensor_image is None or step.tensor in layouts:
                    continue
                if step.tensor_image.pixels != layer.output.pixels:
                    tensor, layouts[step.tensor] = step.tensor, None
                else:
                    image = replace(layer.output, channels=step.tensor_image.channels)
                    tensor, layouts[step.tensor] = self._twin(
                        builder, step.tensor, Planes.of(image, arithmetic_of(layer)), True
                    )
                inputs.append(tensor)

        constants = Constants()
        name, kernel = self._kernel(block, rows, constants)

        def body(k: Kernel, batch: Expr, words: Array, data: Array, *rest: Array) -> None:
            constants.array = words
            tensors = {
                var: array if planes is None else View(array, planes)
                for (var, planes), array in zip(layouts.items(), rest[:-1], strict=True)
            }
            kernel(
                k,
                View(data, source.with_batch(batch)),
                View(rest[-1], result.with_batch(batch)),
                tensors,
            )

        arguments = [relax.const(constants.packed()), *inputs]
        call = call_kernel(
            builder,
            name,
            arguments,
            [result.size],
            result.arithmetic.dtype,
            body,
            result.image.batch,
        )
        twin = builder.emit(call, "planes")
        self._twins[last.result] = twin, result
        self._origins.twins[twin] = last.result

    def _kernel(self, block: Block, rows: int | None, constants: Constants) -> tuple[str, Body]:
        def label(layer: Layer) -> str:
            return "sparse_" * self._plan.is_sparse(layer) + layer.kind.name.lower()

        layer, name = block.window, "_".join(map(label, block.layers))
        if layer.kind == Kind.CONV and not self._plan.is_sparse(layer) and winograd.suits(layer):
            return "winograd_conv", winograd.winograd_kernel(layer, constants)
        if rows:
            return name, banded_kernel(block, rows, constants, self._plan)
        if layer.kind in _UNWEIGHTED:
            return name, _UNWEIGHTED[layer.kind](layer, constants)
        if layer.window.is_pointwise:
            return name, single.pointwise_kernel(layer, constants, self._plan)
        return name, single.unfolded_kernel(block, constants, self._plan)
