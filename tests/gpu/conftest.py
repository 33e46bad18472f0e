import pytest

from relay_sparse.backends.gpu import machine
from tests import devices
from tests.gpu.support import SMALL_CARD


@pytest.fixture(scope="session", params=devices.GPU_NAMES)
def gpu(request):
    return devices.target(request.param)


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(machine, "LARGE_CARD", SMALL_CARD)


@pytest.fixture(params=["large_card", "small_card"])
def either_card(request):
    if request.param == "small_card":
        request.getfixturevalue("small_card")
