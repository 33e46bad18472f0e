"""The GPU's kernels, best first. A rule takes a layer or a named kernel, and the machine.

`planner` asks about layers before fusion, and `schedule` about named kernels after it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...kernels import named
from ...layers.product import Convolution
from ...layers.window import Depthwise
from ..rules import PORTABLE, Lowering, Rule
from . import csr, layers, scatter, sparse_to_dense


@dataclass(frozen=True, kw_only=True)
class Launches(Lowering):
    """`body(device_kernel, *arrays)` takes the place of a named kernel's body."""

    body: Callable[..., None]


def _always(write: Callable[..., None]) -> Callable[..., Launches]:
    """For a `write(named_kernel, device_kernel, *arrays)` that takes any size and type."""
    return lambda kernel, _machine: Launches(body=partial(write, kernel))


RULES = (
    Rule("sparse_tiles", Convolution, layers.lower_sparse),
    Rule("dense_tiles", Convolution, layers.lower_dense),
    Rule("depthwise", Depthwise, layers.lower_depthwise),
    Rule("csr_product", named.CsrProduct, _always(csr.product)),
    Rule("sparse_to_dense", named.SparseToDense, _always(sparse_to_dense.fill_and_scatter)),
    Rule("sorted_transpose", named.SparseTranspose, _always(scatter.sparse_transpose)),
    Rule("grouped_scatter", named.Scatter, _always(scatter.scatter)),
    Rule("grouped_bags", named.EmbeddingBags, _always(scatter.embedding_bags)),
    Rule("count_segments", named.CountSegments, _always(scatter.count_segments)),
    Rule("prefix_sum_where", named.TrueCoordinates, _always(scatter.true_coordinates)),
    PORTABLE,
)
