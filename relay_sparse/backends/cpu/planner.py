"""Choose a layout and a kernel for each layer on the CPU, and group layers into blocks.

Convolutions run channel-major, and so does whatever follows one and can. Dense matrix products, and
dense layers with too few pixels to fill their vectors, stay row-major. A tensor is converted only
where the two kinds meet.
"""

from dataclasses import astuple, replace

import tvm
from tvm import relax

from ...ir.graph import Graph, Replacement, rewrite
from ...ir.origins import Origins
from ...kernels.scalars import round_up, static
from ...layers.kinds import Image, Kind, Layer, Var, Window
from ...layers.matchers import find_layers
from . import row_major, sparse_choice
from .channel_major import Regions
from .isa import current_isa
from .planar import resample, window
from .planar.block import Block
from .planar.layout import input_planes, output_planes
from .planar.plan import Plan

# Row-major wins where vectors across pixels would be less than this share as full.
_FULLER = 0.82
# Offsets within one image are 32-bit.
_MAX_IMAGE_WORDS = 1 << 30


def lower_layers(mod: tvm.IRModule, origins: Origins, threads: int) -> tvm.IRModule:
    return rewrite(mod, lambda graph: _Planner(graph, origins, threads).plan())


class _Planner:
    def __init__(self, graph: Graph, origins: Origins, threads: int) -> None:
        self.graph, self.origins, self.threads = graph, origins, threads
        self.decided = Plan(threads)
        self.private: set[Var] = set()  # results that exist only channel-major
        self.regions = Regions(origins, self.decided)

    def plan(self) -> dict[Var, Replacement]:
        layers = self._resize_last(find_layers(self.graph))
        windowed = {
            layer.source
            for layer in layers
            if not layer.window.is_pointwise and layer.weights is not None
        }
        replacements = row_major.batched_products(self.graph)
        planar: dict[Var, Layer] = {}
        for layer in layers:
            if layer.kind in (Kind.CONV, Kind.MATMUL) and self._choose_sparse(layer):
                self.decided.sparse.add(layer.anchor)
            follows = any(
                var in planar and planar[var].kind != Kind.GLOBAL_MEAN
                for var in (layer.source, *layer.operands)
            )
            if self._runs_channel_major(layer, follows, layer.result in windowed):
                planar[layer.result] = _lying_down(layer)
            elif row_major.takes(layer):
                replacements |= row_major.lower(layer, self.decided.is_sparse(layer))
            elif layer.anchor in self.origins.choices:
                self.origins.choose(
                    layer.anchor, "dense", "no tuned kernel has this shape", layer.density
                )
        blocks = {block.layers[-1].result: (block, rows) for block, rows in self._group(planar)}
        for result, (block, rows) in blocks.items():
            if rows is None and block.window.kind == Kind.DEPTHWISE and self.threads > 1:
                self.decided.by_plane.update((block.window.source, result))
            source = block.layers[0].source
            needed = [source, result] if source in self.private else [result]
            replacements[result] = self.regions.lower([blocks[var] for var in needed])
        return replacements

    def _choose_sparse(self, layer: Layer) -> bool:
        is_sparse, reason = sparse_choice.choose(layer)
        self.origins.choose(layer.anchor, "sparse" if is_sparse else "dense", reason, layer.density)
        return is_sparse

    def _runs_channel_major(self, layer: Layer, follows: bool, feeds_window: bool) -> bool:
        if static(layer.output.pixels) is None or not _is_small_enough(layer):
            return False
        if layer.result in self.private:
            return True
        is_sparse = self.decided.is_sparse(layer) and layer.output.pixels > 1
        if layer.gives_sums:
            return False
        if layer.kind == Kind.MATMUL:
            return is_sparse
        if layer.kind == Kind.CONV:
            if row_major.takes(layer) and not is_sparse and _suits_rows(layer):
                return False
            if not row_major.takes(layer) or not layer.window.is_pointwise:
                return window.fits(_lying_down(layer))
            return is_sparse or follows or feeds_window or bool(layer.quantization)
        if layer.kind in (Kind.DEPTHWISE, Kind.MAX_POOL):
            if not follows and (row_major.takes(layer) and _suits_rows(layer)):
                return False
            is_multiplied = layer.output.channels != layer.input.channels
            return (
                window.fits(_lying_down(layer))
                and not (is_multiplied and layer.quantization)
                and (follows or layer.kind == Kind.DEPTHWISE)
            )
        if layer.kind == Kind.RESIZE:
            return follows and resample.resize_fits(layer)
        return follows

    def _only_feeds(self, producer: Layer, consumer: Layer) -> bool:
        """Whether nothing else reads `producer`'s result, be it through padding."""
        user = self.graph.sole_user(producer.result)
        return user is not None and any(
            consumer.anchor.same_as(var) for var in (user, self.graph.sole_user(user))
        )

    def _resize_last(self, layers: list[Layer]) -> list[Layer]:
        """Enlarging commutes with a 1x1 convolution, which is cheaper on the smaller image."""
        resizes = {
            layer.result: layer for layer in layers if layer.kind == Kind.RESIZE and not layer.steps
        }
        swapped: dict[Layer, list[Layer]] = {}
        for layer in layers:
            resize = resizes.get(layer.source)
            if not (resize and layer.kind == Kind.CONV and layer.window.is_pointwise):
                continue
            small = replace(resize.input, channels=layer.output.channels)
            is_worthwhile = resample.resize_fits(resize) and 1 < small.pixels < layer.output.pixels
            if is_worthwhile and self._only_feeds(resize, layer) and _is_small_enough(layer):
                middle = relax.Var("before_resize")
                self.private.add(middle)
                swapped[resize] = []
                swapped[layer] = [
                    replace(
                        layer,
                        source=resize.source,
                        result=middle,
                        input=resize.input,
                        output=small,
                        steps=(),
                    ),
                    replace(
                        resize,
                        source=middle,
                        result=layer.result,
                        input=small,
                        output=layer.output,
                        steps=layer.steps,
                    ),
                ]
        return [new for layer in layers for new in swapped.get(layer, [layer])]

    def _group(self, planar: dict[Var, Layer]) -> list[tuple[Block, int | None]]:
        """Each layer in a block, with the rows of its bands if it has any."""
        readers = {layer.source: layer for layer in planar.values()}
        grouped: set[Layer] = set()
        blocks = []

        def joins(
            candidate: Layer | None, producer: Layer | None, consumer: Layer | None
        ) -> Layer | None:
            if not (candidate and producer and consumer) or candidate in grouped:
                return None
            is_pointwise = candidate.kind == Kind.CONV and candidate.window.is_pointwise
            made, read = output_planes(producer), input_planes(consumer)
            agrees = (
                made.is_stored_like(read)
                and made.origin == read.origin
                and made.image.width == read.image.width
            )
            return (
                candidate
                if is_pointwise and agrees and self._only_feeds(producer, consumer)
                else None
            )

        for layer in planar.values():
            before, after = planar.get(layer.source), readers.get(layer.result)
            if layer.kind == Kind.DEPTHWISE:
                block = Block(joins(before, before, layer), layer, joins(after, layer, after))
            elif layer.kind == Kind.CONV and not layer.window.is_pointwise:
                block = Block(None, layer, layer)
            else:
                continue
            if (block.expand or block.project) and (rows := block.band_rows(self.threads)):
                blocks.append((block, rows))
                grouped.update(block.layers)
        return [
            *blocks,
            *(
                (Block(None, layer, None), None)
                for layer in planar.values()
                if layer not in grouped
            ),
        ]


def _suits_rows(layer: Layer) -> bool:
    """Whether vectors across channels would be much fuller than vectors across pixels."""
    lanes, image = current_isa().lanes, layer.output
    if layer.quantization or image.pixels == 1:
        return image.pixels == 1
    by_pixel, by_channel = (n / round_up(n, lanes) for n in (image.pixels, image.channels))
    return by_pixel < _FULLER * by_channel and image.channels >= lanes


def _is_small_enough(layer: Layer) -> bool:
    images = (layer.input, layer.output)
    return (
        max(image.pixels * image.channels for image in images) * layer.window.taps
        <= _MAX_IMAGE_WORDS
    )


def _lying_down(layer: Layer) -> Layer:
    """A column of pixels is the same memory as a row of them, and rows are what vectors walk."""
    size, strides, dilation, padding = astuple(layer.window)
    is_column = (static(layer.input.width), static(layer.output.width), size[1], padding[1]) == (
        1,
        1,
        1,
        0,
    )
    if not is_column or layer.kind not in (Kind.CONV, Kind.DEPTHWISE, Kind.MAX_POOL):
        return layer

    def turned(image: Image) -> Image:
        return replace(image, height=1, width=image.height)

    turned_window = Window(
        size[::-1], (1, strides[0]), dilation[::-1], (0, padding[0], 0, padding[2])
    )
    return replace(
        layer, input=turned(layer.input), output=turned(layer.output), window=turned_window
    )
