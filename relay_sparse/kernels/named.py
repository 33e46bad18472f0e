"""The portable kernels that a backend may replace, each with what it needs to know of them.

A name travels in the attributes of its kernel's `extern`, so it survives fusion.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from .builder import Array, Kernel
from .scalars import find_all

_KIND = "relay_sparse.kernel"


@dataclass(frozen=True)
class NamedKernel:
    """As it is, this stands for a kernel with no name."""

    @property
    def attrs(self) -> dict[str, Any]:
        return {_KIND: type(self).__name__, **vars(self)}

    @staticmethod
    def from_attrs(attrs: Mapping[str, Any]) -> "NamedKernel":
        kinds = {kind.__name__: kind for kind in NamedKernel.__subclasses__()}
        kind = kinds.get(str(attrs.get(_KIND)), NamedKernel)
        return kind(**{field.name: attrs[field.name] for field in dataclasses.fields(kind)})


def arguments(k: Kernel, body: Any) -> list[Array]:
    """The inputs and outputs of the `extern` with this body, which begins by viewing each."""
    return [k.view(view.data.args[0]) for view in find_all(body, tirx.DeclBuffer)]


@dataclass(frozen=True)
class SparseToDense(NamedKernel):
    """(indices, values, default) -> dense"""


@dataclass(frozen=True)
class CsrProduct(NamedKernel):
    """(data, indices, indptr, dense, and perhaps a bias) -> product"""

    dense_transposed: bool
    out_transposed: bool


@dataclass(frozen=True)
class SparseTranspose(NamedKernel):
    """(data, indices, indptr) -> (data, indices, indptr)"""


@dataclass(frozen=True)
class Scatter(NamedKernel):
    """(indices, updates) -> result"""

    step: tirx.CommReducer  # how an update is combined, and what an element starts as
    drop_negative: bool


@dataclass(frozen=True)
class EmbeddingBags(NamedKernel):
    """(ids, indices, weights, table) -> bags"""

    norm_power: int


@dataclass(frozen=True)
class CountSegments(NamedKernel):
    """ids -> count"""


@dataclass(frozen=True)
class TrueCoordinates(NamedKernel):
    """mask -> coordinates"""
