"""Embedding bags: a bag's sums stay in registers while its rows of the table stream past."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import tirx

from ....ir.graph import Var
from ....kernels.bags import Bags
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, floor_power_of_two, splat, vector_dtype
from ....layers.bag import Bag
from ...epilogue import row_major_element
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..site import Site
from .calls import Body, refusal, row_major


def lower(layer: Bag, site: Site) -> Lowering | str:
    write = functools.partial(_kernel, layer, site.machine)
    lowering = row_major(layer, "bag_rows", write, lambda _: layer.operands)
    return refusal(layer) or replace(lowering, reason="a bag: it reads only the rows that ids name")


def _vectors(units: int, most_lanes: int) -> list[tuple[int, int]]:
    """The offset and the lanes of vectors that cover `units` exactly."""
    vectors, offset = [], 0
    while offset < units:
        vectors.append((offset, min(most_lanes, floor_power_of_two(units - offset))))
        offset += vectors[-1][1]
    return vectors


def _kernel(layer: Bag, machine: Machine, constants: Constants) -> Body:
    units, block = layer.output.channels, machine.lanes * machine.registers // 2
    epilogue = Epilogue(layer, Arithmetic(machine), constants, across_channels=True)

    def body(
        k: Kernel, count: Expr, tensors: Mapping[Var, Array], out: Array, *operands: Array
    ) -> None:
        table, ids = operands[:2]
        bags = Bags(k, layer.attrs, *operands)

        def add_up(bag: Expr, first: Expr, vectors: Sequence[tuple[int, int]]) -> None:
            totals = [k.cell(splat(tirx.const(0, out.dtype), lanes)) for _, lanes in vectors]
            with bags.entries(bag) as (row, weight):
                for total, (offset, lanes) in zip(totals, vectors, strict=True):
                    value = table.load(row * units + first + offset, lanes)
                    value = value.astype(vector_dtype(out.dtype, lanes))
                    total.value += bags.weighed(value, weight)
            for total, (offset, lanes) in zip(totals, vectors, strict=True):
                element = row_major_element(layer, tensors, bag, first + offset, lanes)
                result = k.let(bags.divided(bag, total.value))
                out[bag * units + first + offset] = epilogue.finish(
                    k, result, first + offset, element
                )

        def run(first: Expr, stop: Expr) -> None:
            with k.loop(first, stop) as bag:
                if units >= block:
                    with k.loop(units // block) as number:
                        add_up(bag, number * block, _vectors(block, machine.lanes))
                if rest := units % block:
                    add_up(bag, units - rest, _vectors(rest, machine.lanes))

        bags.check()
        k.threaded(count, ids.size * max(round(units * machine.costs.row_product), 1), run)

    return body
