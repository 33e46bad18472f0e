"""Rewrite each spelling of a sparse feature as the bag operator, which builds no dense tensor.

sparse_to_dense, bincount or one_hot -> reshape, cast, scale, concat -> product     (products)
gather -> weigh -> segment sum, or sum or mean of padded rows                       (lookups)
"""

import tvm

from ...ir.graph import rewrite
from ...ir.origins import Origins
from . import lookups, one_hot, products


def rewrite_bags(mod: tvm.IRModule, origins: Origins) -> tvm.IRModule:
    mod = rewrite(mod, one_hot.plan)
    return rewrite(mod, lambda graph: products.plan(graph, origins) | lookups.plan(graph, origins))
