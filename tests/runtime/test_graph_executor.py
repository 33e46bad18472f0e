import functools

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal

import relay_sparse as relay
from relay_sparse import graph_executor
from tests import devices
from tests.runtime import samples
from tests.runtime.samples import W, X


def test_inputs_by_position_name_and_keyword():
    module = samples.module(samples.scale(bound=False))
    module.set_input(0, X)
    module.set_input("w", tvm.runtime.tensor(W))
    assert module.run() is None
    assert_array_equal(module.get_output(0).numpy(), X * W)
    module.run(w=-W)
    assert_array_equal(module.get_output("output_1").numpy(), -(X * W).sum(1))
    assert (module.get_num_inputs(), module.get_num_outputs()) == (2, 2)
    assert (module.get_input_index("w"), module.get_input_index("nothing")) == (1, -1)
    assert module.get_input_info() == ({"x": (2, 3), "w": (3,)}, {"x": "float32", "w": "float32"})


def misaligned(array):
    padded = np.zeros(array.size + 1, array.dtype)
    padded[1:] = array.ravel()
    return padded[1:].reshape(array.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        misaligned,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.tolist(),
        lambda x: x.astype(int).tolist(),
    ],
)
def test_any_memory_layout_gives_the_same_result(form):
    module = samples.module(samples.scale())
    for x in (X, X + 1):  # The first call makes the buffer, and the second reuses it.
        module.run(x=form(x))
        assert_array_equal(module.get_output(0).numpy(), x * W)


def test_set_input_copies_and_zero_copy_does_not():
    module, tensor = samples.module(samples.scale()), tvm.runtime.tensor(X)
    module.set_input("x", tensor)
    tensor.copyfrom(X + 1)
    module.run()
    assert_array_equal(module.get_output(0).numpy(), X * W)

    destination = tvm.runtime.empty((2, 3))
    module.set_input_zero_copy("x", tensor)
    module.set_output_zero_copy(0, destination)
    tensor.copyfrom(X + 2)
    module.run()
    assert_array_equal(destination.numpy(), (X + 2) * W)

    module.set_input("x", X)
    assert_array_equal(tensor.numpy(), X + 2)


def test_zero_copy_refuses_a_misaligned_array():
    with pytest.raises(ValueError, match="aligned"):
        samples.module(samples.scale()).set_input_zero_copy("x", misaligned(X))


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("y", X, ValueError, "none is named 'y'; expected one of: 'x'"),
        (1, X, IndexError, "no input 1: the model has 1"),
        (-1, X, IndexError, "no input -1"),
        ("x", X.T, ValueError, r"'x' must be float32\[2, 3\], got float32\[3, 2\]"),
        ("x", X[:1], ValueError, r"got float32\[1, 3\]"),
        ("x", X.astype("float64"), TypeError, r"must be float32\[2, 3\], got float64"),
    ],
)
def test_a_wrong_input_says_what_was_expected(key, value, error, message):
    module = samples.module(samples.scale())
    module.set_input(0, X)
    with pytest.raises(error, match=message):
        module.set_input(key, value)


def test_steps_out_of_order_are_refused():
    module = samples.module(samples.scale(bound=False))
    with pytest.raises(RuntimeError, match="call run"):
        samples.module(samples.doubler()).get_output(0)
    with pytest.raises(ValueError, match="not been set: 'w'"):
        module.run(x=X)


def test_a_bad_index_raises_and_leaves_the_module_usable():
    module = samples.module(samples.scatter())
    module.run(indices=[2], values=[1.0])
    with pytest.raises(IndexError):
        module.run(indices=[8], values=[1.0])
    with pytest.raises(RuntimeError):
        module.get_output(0)
    module.run(indices=[7, 0], values=[1.0, 2.0])
    assert module.get_output(0).numpy().tolist() == [2, 0, 0, 0, 0, 0, 0, 1]


def test_shapes_may_change_between_runs():
    module = samples.module(samples.doubler())
    for length in (3, 0, 70, 3):
        x = np.arange(length, dtype="float32")
        module.run(x=x)
        assert_array_equal(module.get_output(0).numpy(), 2 * x)


def test_inputs_that_share_a_dimension_must_agree():
    with pytest.raises((ValueError, RuntimeError), match="values"):
        samples.module(samples.scatter()).run(indices=[1, 2], values=[1.0])


def test_weights_can_be_loaded_and_shared():
    saved = relay.save_param_dict({"w": W})
    first, second = (samples.module(samples.scale(bound=False)) for _ in range(2))
    first.load_params(saved)
    second.share_params(first, saved)
    second.run(x=X)
    assert_array_equal(second.get_output(0).numpy(), X * W)
    assert second.get_input("w").data_ptr() == first.get_input("w").data_ptr()
    assert_array_equal(relay.load_param_dict(saved)["w"].numpy(), W)


def test_a_bound_weight_may_be_repeated_but_not_changed():
    graph, library, params = samples.scale()
    module = graph_executor.create(graph, library, tvm.cpu())
    module.set_input("x", X, w=W, **params)
    module.run()
    assert_array_equal(module.get_output(0).numpy(), X * W)
    with pytest.raises(ValueError, match="bound at build time"):
        module.set_input(w=W + 1)


def test_state_carries_over_until_it_is_reset():
    module = samples.module(samples.delay_line())

    def step(value):
        module.run(x=[value, value])
        return module.get_output("y").numpy()[0]

    assert [step(value) for value in (10, 20, 30, 40)] == [2, 1, 10, 20]
    module.reset_state()
    assert step(50) == 2


def test_complex_numbers_pass_through():
    x = relay.var("x", shape=(2,), dtype="int64")
    port = [{"name": "z", "dtype": "complex64"}]
    function = samples.as_model(relay.Function([x], tvm.relax.op.flip(x, 0)), port, port)
    module = samples.module(relay.build(function))
    module.run(z=np.array([1 + 2j, 3 - 4j], "complex64"))
    assert module.get_output(0).numpy().tolist() == [3 - 4j, 1 + 2j]


@pytest.mark.parametrize("end_to_end", [False, True])
def test_benchmark_returns_one_result_per_repeat(end_to_end):
    module = samples.module(samples.scale())
    result = module.benchmark(tvm.cpu(), repeat=3, number=2, end_to_end=end_to_end, x=X)
    assert len(result.results) == 3
    assert result.min > 0


def test_a_static_model_writes_each_run_to_the_same_memory():
    module = samples.module(samples.large())
    module.set_input(0, np.ones((512, 1024), "float32"))
    addresses = set()
    for _ in range(4):
        module.run()
        addresses.add(module.get_output(0).data_ptr())
    assert len(addresses) == 1


def test_the_device_must_suit_the_target():
    with pytest.raises(ValueError, match="built for llvm"):
        samples.scale()["default"](tvm.cuda())


@pytest.mark.parametrize("kernels", [1, 2])
def test_a_static_module_follows_each_new_input_buffer(kernels):
    x = relay.var("x", shape=(2, 3))
    outputs = [relay.sum(x, 1), relay.max(x, 0)][:kernels]
    lib = relay.build(relay.Function([x], [*outputs, x]))
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    for value, assign in enumerate([module.set_input, module.set_input_zero_copy] * 2):
        assign("x", tvm.runtime.tensor(np.full((2, 3), value, "float32")))
        for _ in range(2):
            module.run()
            assert module.get_output(0).numpy().tolist() == [3 * value] * 2
            assert module.get_output(kernels).numpy().max() == value


def test_a_failed_run_leaves_no_outputs():
    index = relay.var("index", "int32")
    lib = relay.build(relay.Function([index], relay.sparse_to_dense(index, [3], relay.const(1))))
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.run(index=2)
    for _ in range(2):
        with pytest.raises(IndexError):
            module.run(index=3)
        with pytest.raises(RuntimeError, match="no outputs"):
            module.get_output(0)
    module.run(index=0)
    assert module.get_output(0).numpy().tolist() == [1, 0, 0]


@pytest.mark.parametrize("runs_before", [0, 1, 2])
@pytest.mark.parametrize("kernels", [1, 2])
def test_an_output_of_fixed_shape_follows_later_runs(target, runs_before, kernels):
    device = devices.device(target)
    module = graph_executor.GraphModule(reductions(target, kernels)["default"](device))
    for _ in range(runs_before):
        module.run(x=X)
    total, same = module.get_output(0), module.get_output(kernels)
    lent = []
    for value, assign in enumerate([module.set_input] * 2 + [module.set_input_zero_copy] * 2):
        lent.append(tvm.runtime.tensor(X + value, device))
        assign("x", lent[-1])
        module.run()
        assert_array_equal(total.numpy(), (X + value).sum(1))
        assert_array_equal(same.numpy(), X + value)
    assert [tensor.numpy()[0, 0] for tensor in lent] == [0, 1, 2, 3]


@functools.cache
def reductions(target, kernels):
    x = relay.var("x", shape=(2, 3))
    outputs = [relay.sum(x, 1), relay.max(x, 0)][:kernels]
    return relay.build(relay.Function([x], [*outputs, x]), target)


def test_following_an_output_never_writes_to_the_callers_input():
    module, lent = samples.module(reductions("llvm", 1)), tvm.runtime.tensor(X)
    module.set_input_zero_copy("x", lent)
    module.run()
    same = module.get_output(1)
    module.run(x=X + 1)
    assert_array_equal(same.numpy(), X + 1)
    assert_array_equal(lent.numpy(), X)


def test_the_outputs_of_stateful_and_partly_open_models_follow_too():
    module = samples.module(samples.delay_line())
    delayed, seen = module.get_output(0), []
    for value in (10, 20, 30, 40):
        module.run(x=[value, value])
        seen.append(delayed.numpy()[0])
    assert seen == [2, 1, 10, 20]

    module = samples.module(samples.scatter())
    module.run(indices=[1], values=[1.0])
    dense = module.get_output(0)
    module.run(indices=[2, 3], values=[4.0, 5.0])
    assert dense.numpy().tolist() == [0, 0, 4, 5, 0, 0, 0, 0]
