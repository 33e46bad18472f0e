"""Files that released versions wrote must keep opening.

Those in format-1/ were exported for x86-64-v3. NAME.npz holds the inputs, and the outputs after
three runs. A folder of larger ones may lie beside the checkout.
"""

import platform
from pathlib import Path

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose

import relay_sparse as relay
from relay_sparse import graph_executor
from relay_sparse.runtime.host import missing_features

HERE = Path(__file__).parent
FOLDERS = [*(HERE.parents[2] / "shared" / "released").glob("format-*"), HERE / "format-1"]
LIBRARIES = {f"{path.parent.name}/{path.stem}": path for f in FOLDERS for path in f.glob("*.so")}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the files hold x86-64 code")
@pytest.mark.parametrize("name", sorted(LIBRARIES))
def test_a_released_library_gives_its_recorded_outputs(name):
    path = LIBRARIES[name]
    library, arrays = relay.load_module(path, check_cpu=False), np.load(path.with_suffix(".npz"))
    if missing_features(["avx2", "fma"]):
        pytest.skip("this CPU is older than x86-64-v3")
    module = graph_executor.GraphModule(library["default"](tvm.cpu()))
    if (weights := path.with_suffix(".params")).exists():
        module.load_params(weights.read_bytes())
        assert len(relay.load_param_dict(weights.read_bytes())) == len(library.manifest.weights)
    for position in range(len(library.manifest.inputs)):
        module.set_input(position, arrays[f"in{position}"])
    for _ in range(3):
        module.run()
    for position in range(module.get_num_outputs()):
        assert_allclose(module.get_output(position).numpy(), arrays[f"out{position}"], rtol=1e-6)
