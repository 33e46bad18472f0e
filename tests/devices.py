"""The targets that tests are parametrised over."""

import math

import pytest
import tvm

from relay_sparse.backends.targets import resolve_target
from tests import oclgrind

GPU_NAMES = ("oclgrind", "cuda")
NAMES = ("llvm", *GPU_NAMES)


def target(name):
    """The target called `name`; the test is skipped where nothing can run it."""
    if name == "oclgrind":
        if not oclgrind.DRIVER.exists():
            pytest.skip("Oclgrind is not installed: apt-get install oclgrind")
        return oclgrind.target()
    if name == "cuda" and not tvm.cuda().exist:
        pytest.skip("this machine has no CUDA GPU")
    return name if name == "llvm" else resolve_target(name)


def is_too_slow(target, shape):
    """Whether simulating a tensor of this shape would take seconds. tests/gpu reaches the paths
    for large tensors with small ones."""
    return resolve_target(target).kind.name == "opencl" and math.prod(shape) > 20_000


def skip_if_too_slow(target, shape):
    if is_too_slow(target, shape):
        pytest.skip("too large to simulate")


def device(target):
    return tvm.device(resolve_target(target).get_target_device_type())
