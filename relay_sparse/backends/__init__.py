"""What turns layers and operators into code for one kind of machine."""

import tvm  # noqa: F401  # First, since it makes `relay_sparse.registration` import modules of ours.
