from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from models import fetch
from tests import devices
from tests.backends.cpu.test_layers import choices, geometries
from tests.conformance.run import check_model
from tests.gpu import samples
from tests.gpu.support import assert_matches_litert
from tests.networks import Network

ROOT = Path(__file__).parents[2]
PRUNED = "face_detection_full_range_sparse.tflite"


@pytest.mark.usefixtures("small_card")
@settings(max_examples=3)
@given(geometries(), st.integers(2, 9), st.booleans())
def test_convolutions_of_any_geometry(gpu, geometry, channels, open_batch):
    (image, options), net = geometry, Network()
    image = [min(extent, 14) for extent in image]  # The widest window is 13.
    x = net.input((2, *image, channels), open_batch=open_batch)
    eight_bit = net.input((1, *image, channels), "uint8")
    outputs = [net.conv(x, 7, **options), net.conv(x, **options)]
    net.check(*outputs, net.quantized_conv(eight_bit, (3, 9), 6, **options), target=gpu)


@pytest.mark.usefixtures("small_card")
def test_only_large_pruned_layers_skip_their_zeros(gpu):
    net, outputs = samples.pruned_network()
    library = net.check(*outputs, target=gpu)
    assert [choice.method for choice in choices(library)] == ["dense", "sparse"]
    assert len(library.kernels) == 3  # The bias, the shortcut and the activation are fused.


@pytest.mark.usefixtures("either_card")
def test_segments_scatter_and_where(gpu):
    case = samples.scattering(120)
    model = relay.compile(case.build(), gpu, cache=False)
    with pytest.raises(IndexError):
        model(case.arrays[0], case.arrays[1] + 1, *case.arrays[2:])
    case.assert_same(model(*case.arrays).values(), case.interpreter()(*case.arrays))


@pytest.mark.parametrize("name", ["branches", "loops", "variables"])
def test_control_flow(gpu, name):
    assert_matches_litert(samples.make(name), gpu)


def test_a_real_pruned_model():
    gpu = devices.target("cuda")  # The simulator would take many minutes.
    found = [path for path in (fetch.DOWNLOADS, ROOT.parent / "shared/models") if path.is_dir()]
    if not found:
        pytest.skip("`make models` has not been run")
    assert check_model(found[0] / PRUNED, gpu).startswith("off by at most")


def test_the_debug_executor_sees_inside_a_graph(gpu):
    net = Network()
    x = net.input((1, 5, 5, 4))
    layers = [x := net.conv(x, 4) for _ in range(6)]
    library = net.build([x], gpu)
    module = relay.debug_executor.GraphModuleDebug(library["default"](devices.device(gpu)))
    module.set_input(0, net.inputs[0])
    assert len(module.profile().calls) == len(layers)
    np.testing.assert_allclose(module.debug_get_output(3).numpy(), layers[2].array, atol=1e-5)
