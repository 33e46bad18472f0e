"""Find the layers of a graph, each with its padding, bias, activations and residual add folded in.

This only matches; each backend decides which layers it writes kernels for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax

from ..ir.graph import RESHAPES, Dataflow, Var, extents_of
from ..kernels.scalars import product as size
from ..kernels.scalars import provably_equal
from . import product, resample, window
from .attention import match_attention
from .bag import match_bag
from .elementwise import Elementwise, match_elementwise
from .epilogues import match_step
from .layer import Layer, Step, Weighted
from .norm import match_norm

Matcher = Callable[[Dataflow, Var], Layer | None]

# By the operator that gives a layer its kind. The first match counts.
_MATCHERS: dict[str, Sequence[Matcher]] = {
    "nn.conv2d": [product.match_conv2d],
    "matmul": [match_attention, product.match_matmul],
    "sparse.qnn_conv2d": [product.match_requantized],
    "sparse.qnn_requantized_conv2d": [product.match_requantized],
    "sparse.qnn_requantized_dense": [product.match_requantized],
    "sparse.qnn_dynamic_conv2d": [product.match_dynamic],
    "sparse.qnn_dynamic_dense": [product.match_dynamic],
    "sparse.qnn_blockwise_dense": [product.match_dynamic],
    "sparse.qnn_conv2d_accumulate": [product.match_sums],
    "sparse.qnn_dense_accumulate": [product.match_sums],
    "sparse.sparse_dense": [product.match_sparse_dense],
    "sparse.bag": [match_bag],
    "nn.max_pool2d": [window.match_pool],
    "nn.avg_pool2d": [window.match_pool],
    "sparse.mean": [resample.match_mean, match_norm],
    "sparse.sum": [match_norm],
    "image.resize2d": [resample.match_resize],
    "reshape": [resample.match_depth_to_space],
}


def find_layers(graph: Dataflow) -> list[Layer]:
    """The layers, in the order of their results. No operator is the anchor or a step of two."""
    layers, taken = [], set[Var]()
    for var in graph.values:
        if var not in taken and (layer := match_layer(graph, var)):
            layers.append(_with_epilogue(graph, layer, taken))
            taken.update(layer.absorbs)
    absorbed = {var for layer in layers for var in layer.absorbs}
    kept = (
        layer for layer in layers if layer.anchor not in absorbed or layer.result not in absorbed
    )
    return sorted(kept, key=lambda layer: graph.position(layer.result))


def match_layer(graph: Dataflow, var: Var) -> Layer | None:
    """The layer whose main operator makes `var`, still without its epilogue."""
    for match in _MATCHERS.get(graph.op_name(var), [match_elementwise]):
        layer = match(graph, var)
        if layer and (isinstance(layer.source, relax.Var) or not layer.has_epilogue):
            return layer
    return None


def _with_epilogue(graph: Dataflow, layer: Layer, taken: set[Var]) -> Layer:
    while layer.has_epilogue and (found := _next_step(graph, layer, taken)):
        user, step = found
        takes_bias = isinstance(layer, Weighted) and layer.bias is None and not layer.steps
        if takes_bias and step.per_channel is not None and graph.op_name(user) == "add":
            layer = replace(layer, bias=step.per_channel, result=user)
        else:
            layer = replace(layer, steps=(*layer.steps, step), result=user)
        if graph.op_name(user) == "sparse.qnn_add":
            layer = replace(layer, result_zero_point=graph.values[user].attrs.output_zero_point)
        taken.add(user)
    return layer


def _next_step(graph: Dataflow, layer: Layer, taken: set[Var]) -> tuple[Var, Step] | None:
    """The only operator that reads the layer's result, be it through reshapes, as a step."""
    source, user = layer.result, graph.sole_user(layer.result)
    while user is not None and graph.op_name(user) in RESHAPES:
        if not _is_same_size(user, source):
            return None  # The reshape checks its sizes at run time.
        source, user = user, graph.sole_user(user)
    step = None if user is None or user in taken else match_step(graph, user, source, layer.output)
    if step is None or (step.tensor and _is_made_later(graph, step.tensor.var, layer)):
        return None
    return user, step


def _is_same_size(a: Var, b: Var) -> bool:
    left, right = extents_of(a), extents_of(b)
    return left is not None and right is not None and provably_equal(size(left), size(right))


def _is_made_later(graph: Dataflow, tensor: Var, layer: Layer) -> bool:
    """Whether a shortcut's add had better go to the convolution that computes its other side."""
    is_later = graph.position(tensor) > graph.position(layer.anchor)
    return is_later and not isinstance(layer, Weighted | Elementwise)
