import pytest

from tests import devices


@pytest.fixture(scope="session", params=devices.GPU_NAMES)
def gpu(request):
    return devices.target(request.param)
