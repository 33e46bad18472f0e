"""Every TFLite opcode on the GPU targets. It takes minutes, so only `make test-gpu` runs it."""

import pytest

import relay_sparse as relay
from tests.conformance.scenarios import SCENARIOS, make
from tests.gpu.support import CUDA, compile_kernels, needs_nvcc
from tests.networks import Network, every_layer

every_scenario = pytest.mark.parametrize("name", SCENARIOS)


@every_scenario
@pytest.mark.usefixtures("either_card")
def test_matches_litert(gpu, name):
    case = make(name)
    model = relay.compile(case.build(), gpu, cache=False, shape_dict=case.open_shapes)
    interpreter = case.interpreter()
    # State carries to the second run, and on CUDA that run replays the graphs.
    for _ in range(2 if gpu.kind.name == "cuda" or model.library.manifest.states else 1):
        case.assert_same(model(*case.arrays).values(), interpreter(*case.arrays))


@pytest.mark.usefixtures("either_card")
def test_every_kind_of_layer(gpu):
    net = Network()
    net.check(*every_layer(net), target=gpu)


@needs_nvcc
@every_scenario
def test_compiles_to_a_cubin(name):
    case = make(name)
    mod, params = relay.frontend.from_tflite(case.build(), case.open_shapes)
    for cubin in compile_kernels(relay.build(mod, CUDA, params=params), "cubin"):
        assert cubin.startswith(b"\x7fELF")
