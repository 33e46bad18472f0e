"""Compute, as TVM IR generated from Python; `cpu` and `gpu` hold what is tuned for each."""

import tvm  # noqa: F401  # First, since it makes `relay_sparse.registration` import modules of ours.
