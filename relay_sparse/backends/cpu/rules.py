"""The CPU's kernels, best first. Planes are channel-major, and rows are row-major (NHWC)."""

from ...layers.attention import Attention
from ...layers.bag import Bag
from ...layers.elementwise import Elementwise
from ...layers.norm import Norm
from ...layers.product import BatchedProduct, Convolution
from ...layers.resample import DepthToSpace, GlobalMean, Resize
from ...layers.window import Depthwise, MaxPool
from ..rules import PORTABLE, Rule
from .planar import convolution, resample, window, winograd
from .rows import (
    attention,
    bag,
    batched,
    depthwise,
    norm,
    one_pixel,
    one_row,
    product,
    resize,
    strips,
)
from .rows import window as row_window

RULES = (
    Rule("sparse_planes", Convolution, convolution.lower_sparse),
    Rule("sparse_strips", Convolution, strips.lower),
    Rule("sparse_row", Convolution, one_row.lower),
    Rule("winograd_planes", Convolution, winograd.lower),
    Rule("dense_planes", Convolution, convolution.lower_dense),
    Rule("dense_rows", Convolution, product.lower),
    Rule("batched_rows", BatchedProduct, batched.lower),
    Rule("attention", Attention, attention.lower),
    Rule("norm", Norm, norm.lower),
    Rule("bag_rows", Bag, bag.lower),
    Rule("one_pixel_depthwise", Depthwise, one_pixel.lower),
    Rule("window_planes", Depthwise | MaxPool, window.lower),
    Rule("window_rows", Depthwise | MaxPool, row_window.lower),
    Rule("dynamic_depthwise_rows", Depthwise, depthwise.lower),
    Rule("resize_planes", Resize, resample.lower_resize),
    Rule("resize_rows", Resize, resize.lower),
    Rule("depth_to_space_planes", DepthToSpace, resample.lower_depth_to_space),
    Rule("mean_planes", GlobalMean, resample.lower_mean),
    Rule("elementwise_planes", Elementwise, resample.lower_elementwise),
    PORTABLE,
)
