import contextlib
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

# Each example may compile a kernel, so examples are few and are not shrunk. They never vary.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Three threads split work unevenly, and idle ones must not spin beside other test processes.
os.environ.setdefault("TVM_NUM_THREADS", "3")
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")

import tvm  # noqa: E402

from tests import devices  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def private_build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELAY_SPARSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def uninstrumented_unless_on_a_device(request):
    """Oclgrind's target leaves an instrument installed, which turns the build cache off."""
    on_a_device = {"target", "gpu"} & set(request.fixturenames)
    with contextlib.nullcontext() if on_a_device else tvm.transform.PassContext():
        yield


@pytest.fixture(scope="session", params=devices.NAMES)
def target(request):
    return devices.target(request.param)
