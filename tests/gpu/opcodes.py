"""Every TFLite opcode on the GPU targets. It takes minutes, so only `make test-gpu` runs it."""

import pytest

import relay_sparse as relay
from tests.conformance.scenarios import SCENARIOS
from tests.gpu.samples import HAZARDS, make
from tests.gpu.support import CUDA, assert_matches_litert, compile_kernels, needs_nvcc
from tests.networks import Network, every_layer


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.usefixtures("either_card")
def test_matches_litert(gpu, name):
    assert_matches_litert(make(name), gpu)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazards_match_litert(gpu, name):
    assert_matches_litert(make(name), gpu)


@pytest.mark.usefixtures("either_card")
def test_every_kind_of_layer(gpu):
    net = Network()
    net.check(*every_layer(net), target=gpu)


@needs_nvcc
@pytest.mark.parametrize("name", [*SCENARIOS, *HAZARDS])
def test_compiles_to_a_cubin(name):
    case = make(name)
    mod, params = relay.frontend.from_tflite(case.build(), case.open_shapes)
    for cubin in compile_kernels(relay.build(mod, CUDA, params=params), "cubin"):
        assert cubin.startswith(b"\x7fELF")
