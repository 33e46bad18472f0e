"""Reading and rewriting Relax functions."""

import tvm  # noqa: F401  # First, since it makes `relay_sparse.registration` import modules of ours.
