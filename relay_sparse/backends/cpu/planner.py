"""Ask the rules for each layer's kernel, then join neighbouring channel-major layers in blocks."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import tvm

from ...ir.graph import Dataflow, Replacement, Var, rewrite
from ...ir.origins import Origins
from ...layers.find import find_layers, match_layer
from ...layers.layer import Layer
from ...layers.product import Convolution, MatrixProduct
from ...layers.window import Depthwise
from ..rules import PORTABLE, choose, record
from .machine import Machine
from .planar.block import Block, banded_kernel
from .planar.layout import input_planes, output_planes
from .planar.plan import Plan, Planar
from .planar.regions import Regions
from .rows.weights import is_one_row
from .rules import RULES
from .site import Site
from .sparsity import skipping_wins


def lower_layers(mod: tvm.IRModule, origins: Origins, machine: Machine) -> tvm.IRModule:
    return rewrite(mod, lambda graph: _plan(graph, origins, machine))


def takes_whole(graph: Dataflow, var: Var, machine: Machine) -> bool:
    """Whether a compound operator is a layer that some rule takes, whatever its neighbours."""
    layer = match_layer(graph, var)
    site = Site(graph, machine, False, [], Regions(Origins(), Plan(machine)), {})
    # The CSR operator skips zeros only in bare sums, which the definition exposes.
    if isinstance(layer, MatrixProduct) and is_one_row(layer) and skipping_wins(layer, machine)[0]:
        return False
    return layer is not None and choose(RULES, layer, site).rule is not PORTABLE


def _plan(graph: Dataflow, origins: Origins, machine: Machine) -> dict[Var, Replacement]:
    layers, plan = find_layers(graph), Plan(machine)
    regions, readers = Regions(origins, plan), defaultdict[Var, list[Layer]](list)
    for layer in layers:
        for var in layer.reads:
            readers[var].append(layer)

    replacements: dict[Var, Replacement] = {}
    planar: dict[Var, Planar] = {}
    shared: dict[Hashable, Any] = {}
    for layer in layers:
        follows = any(var in planar for var in layer.reads)
        choice = choose(
            RULES, layer, Site(graph, machine, follows, readers[layer.result], regions, shared)
        )
        record(origins, layer, choice)
        replacements |= choice.lowering.replacements
        if isinstance(choice.lowering, Planar):
            planar[layer.result] = choice.lowering
            if choice.lowering.is_sparse:
                plan.sparse.add(layer.anchor)

    for block, rows in _blocks(graph, {var: each.layer for var, each in planar.items()}, machine):
        name = "_".join(planar.pop(layer.result).name for layer in block.layers)
        write = functools.partial(banded_kernel, block, rows)
        replacements[block.layers[-1].result] = regions.lower(block.layers, name, write)
        origins.fuse([layer.anchor for layer in block.layers], "bands")
    for result, each in planar.items():
        if isinstance(each.layer, Depthwise) and machine.threads > 1:
            plan.split_by_channel.update((each.layer.source, result))
        replacements[result] = regions.lower([each.layer], each.name, each.write)
    return replacements


def _blocks(graph: Dataflow, planar: dict[Var, Layer], machine: Machine) -> list[tuple[Block, int]]:
    """The depthwise layers that take in a 1x1 neighbour, each with the rows of its bands."""
    readers = {layer.source: layer for layer in planar.values()}
    joined: set[Layer] = set()
    blocks = []

    def is_chained(producer: Layer, consumer: Layer) -> bool:
        made, read = output_planes(producer, machine), input_planes(consumer, machine)
        user = graph.sole_user(producer.result)
        # The consumer may read the result through padding.
        is_sole = user is not None and any(
            consumer.anchor.same_as(var) for var in (user, graph.sole_user(user))
        )
        is_same_view = (made.origin, made.image.width) == (read.origin, read.image.width)
        return is_sole and made.is_stored_like(read) and is_same_view

    def pointwise(layer: Layer | None) -> Convolution | None:
        if not isinstance(layer, Convolution) or isinstance(layer, MatrixProduct):
            return None
        return layer if layer.window.is_pointwise and layer not in joined else None

    for layer in (layer for layer in planar.values() if isinstance(layer, Depthwise)):
        before, after = pointwise(planar.get(layer.source)), pointwise(readers.get(layer.result))
        block = Block(
            before if before and is_chained(before, layer) else None,
            layer,
            after if after and is_chained(layer, after) else None,
        )
        if (block.expand or block.project) and (rows := block.band_rows(machine)):
            blocks.append((block, rows))
            joined.update(block.layers)
    return blocks
