"""The targets that tests are parametrised over."""

import pytest
import tvm

from relay_sparse.backends.targets import resolve_target

GPU_NAMES = ("pocl", "cuda")
NAMES = ("llvm", *GPU_NAMES)


def target(name):
    """The target called `name`; the test is skipped where nothing can run it."""
    if name == "pocl":
        pytest.importorskip("pocl_binary_distribution", reason="PoCL is not installed")
        from tests import pocl

        return pocl.target()
    if name == "cuda" and not tvm.cuda().exist:
        pytest.skip("this machine has no CUDA GPU")
    return name if name == "llvm" else resolve_target(name)


def device(target):
    return tvm.device(resolve_target(target).get_target_device_type())
