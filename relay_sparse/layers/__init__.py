"""What a backend tunes: layers as plain data, and the matchers that find them."""

import tvm  # noqa: F401  # First, since it makes `relay_sparse.registration` import modules of ours.
