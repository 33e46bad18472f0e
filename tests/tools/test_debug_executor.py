import json

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose, assert_array_equal

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse import debug_executor
from tests import tflite_samples
from tests.runtime import samples
from tests.streaming_samples import repeat
from tests.tflite_samples import X


def built(content):
    mod, params = relay.frontend.from_tflite(content)
    return relay.build(mod, params=params)


@pytest.fixture(scope="module")
def library():
    return built(tflite_samples.layers())


def debugger(library, dump_root=None):
    return debug_executor.create(library.get_graph_json(), library.lib, tvm.cpu(), dump_root)


def test_tensors_by_name_even_when_fused_away(library):
    assert len(library.kernels) < 3
    module = debugger(library)
    for x in (X, 2 * X):
        module.set_input("x", x)
        product = x @ tflite_samples.WEIGHTS.T
        assert_allclose(module.debug_get_output(tflite_samples.PRODUCT).numpy(), product, atol=1e-5)
        assert_allclose(
            module.debug_get_output(tflite_samples.ABSOLUTE).numpy(), abs(product), atol=1e-5
        )
        assert_allclose(module.debug_get_output("y").numpy(), -abs(product), atol=1e-5)
        assert_array_equal(module.debug_get_output(0).numpy(), x)
    with pytest.raises(AttributeError, match="no tensor or node named 'nothing'"):
        module.debug_get_output("nothing")
    with pytest.raises(AttributeError, match="is a constant"):
        module.debug_get_output("tensor2")


def test_the_tensors_before_a_bad_index_can_be_read():
    module = debugger(built(tflite_samples.scatter()))
    with pytest.raises(IndexError):
        module.run(indices=[1, 4])
    assert module.debug_get_output("doubled").numpy().tolist() == [2, 8]


def test_run_prints_and_dumps_and_exit_deletes_only_its_own_files(library, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    module = debugger(library, tmp_path)
    module.run(number=1, x=X)
    assert_allclose(module.get_output(0).numpy(), tflite_samples.expected(X), atol=1e-5)
    assert "FULLY_CONNECTED#0" in capsys.readouterr().out

    folder = tmp_path / "_tvmdbg_device_CPU_0"
    nodes = json.loads((folder / "_tvmdbg_graph_dump.json").read_text())["nodes"]
    assert [node["name"] for node in nodes[:1]] == nodes[1]["inputs"] == [tflite_samples.INPUT]
    tensors = relay.load_param_dict((folder / "output_tensors.params").read_bytes())
    last = tensors[f"{nodes[-1]['name']}____topo-index:{len(nodes) - 1}____output-num:0"]
    assert_allclose(last.numpy().reshape(1, 64), tflite_samples.expected(X), atol=1e-5)
    events = json.loads((folder / "_tvmdbg_execution_trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events[::2]] == [kernel.name for kernel in library.kernels]

    module.exit()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    module.run(number=1)
    (folder / "notes.txt").write_text("mine too")
    module.exit()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_every_operator_labels_a_timed_kernel(library):
    module = debugger(library)
    calls = module.profile(x=X).calls
    labels = " ".join(call.operators for call in calls).split()
    assert labels == ["FULLY_CONNECTED#0", "ABS#1", "NEG#2"]
    assert all(call.microseconds > 0 for call in calls)
    times = module.run_individual(number=1, repeat=2)
    assert np.shape(times) == (1 + len(calls), 2)
    assert times[0] == [0, 0]
    assert len(module.run_individual_node(1, repeat=3).results) == 3


def test_repeated_blocks_keep_their_own_labels():
    b = ModelBuilder()
    x = b.input([4, 4])
    for _ in range(3):
        x = b.op("NEG", b.op("SOFTMAX", x, beta=1.0))
    library = built(b.build(x))
    device = tvm.cpu()
    module = debug_executor.GraphModuleDebug(
        library["debug_create"]("default", device), [device], library.graph_json, None
    )
    labels = " ".join(node["attrs"]["operators"] for node in module.debug_datum.get_graph_nodes())
    assert labels.split() == [f"{name}#{i}" for i, name in enumerate(["SOFTMAX", "NEG"] * 3)]


def test_on_every_target(target):
    library = relay.build(samples.scale_function(), target, params={"w": samples.W})
    module = debug_executor.create(None, library, None)
    assert len(module.profile(x=samples.X).calls) >= len(library.kernels)
    rows = (samples.X * samples.W).sum(1)
    assert_array_equal(module.debug_get_output(library.kernels[-1].name).numpy(), rows)


def test_only_run_advances_the_state(tmp_path):
    module = debugger(samples.delay_line(), tmp_path)
    seen = []
    for value in (10, 20, 30):
        module.profile(x=[value, value])
        module.run()
        seen.append(module.get_output(0).numpy()[0])
    assert seen == [2, 1, 10]
    assert module.debug_get_output("second").numpy()[0] == 10


def test_each_step_of_a_loop_is_a_node_of_its_while():
    b = ModelBuilder()
    x, kinds = b.op("ABS", b.input([2])), [([2], "float32")]
    [y] = repeat(b, b.input([], "int32"), [x], kinds, lambda s, _, v: [s.op("SQUARE", v)])
    mod, params = relay.frontend.from_tflite(b.build(y))
    module = debug_executor.GraphModuleDebug(relay.build(mod, params=params)["default"](tvm.cpu()))
    module.set_input(0, np.float32([-2, 1]))
    module.set_input(1, 3)
    calls = module.profile().calls
    squares = [call for call in calls if call.outputs == "float32[2]"][1:]
    assert [call.operators for call in squares] == ["WHILE#1"] * 3
    assert all(call.operators for call in calls)
    steps = [module.debug_get_output(squares[0].name + suffix) for suffix in ("", "#1", "#2")]
    assert [step.numpy()[0] for step in steps] == [4, 16, 256]
