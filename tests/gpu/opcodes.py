"""Every TFLite opcode on a GPU target, which takes minutes: `pytest tests/gpu/opcodes.py`."""

import shutil

import pytest

import relay_sparse as relay
from benchmarks.gpu import cubins
from tests.conformance.scenarios import SCENARIOS, make

every_scenario = pytest.mark.parametrize("name", SCENARIOS)


@every_scenario
def test_matches_litert(gpu, name):
    if (gpu.kind.name, name) == ("opencl", "casts"):
        pytest.skip("PoCL has no float16")
    case = make(name)
    model = relay.compile(case.build(), gpu, cache=False, shape_dict=case.open_shapes)
    interpreter = case.interpreter()
    for _ in range(3):
        case.assert_same(model(*case.arrays).values(), interpreter(*case.arrays))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@every_scenario
def test_compiles_to_a_cubin(name, tmp_path):
    case = make(name)
    mod, params = relay.frontend.from_tflite(case.build(), case.open_shapes)
    library = relay.build(mod, "cuda -arch=sm_90", params=params)
    with library.target:
        for source in cubins.sources(library.runtime_module):
            assert cubins.cubin(source, tmp_path).startswith(b"\x7fELF")
