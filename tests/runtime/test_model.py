import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import relay_sparse as relay
from relay_sparse.runtime.model import CompiledModel
from relay_sparse.tools.bench import resident_bytes
from tests.runtime import samples
from tests.runtime.samples import W, X


def test_arguments_by_position_keyword_or_mapping():
    model = CompiledModel(samples.scale(bound=False))
    for outputs in (model(X, W), model(X, w=W), model(w=W, x=X), model({"w": W, 0: X})):
        assert list(outputs) == ["output_0", "output_1"]
        assert_array_equal(outputs[0], X * W)
        assert_array_equal(pickle.loads(pickle.dumps(outputs))[1], (X * W).sum(1))


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((X,), {}, "'w' is missing"),
        ((X, W, W), {}, "takes 2 inputs, got 3"),
        ((X, W), {"x": X}, "'x' was given twice"),
        ((X,), {"v": W}, "none is named 'v'"),
    ],
)
def test_wrong_arguments(arrays, named, message):
    with pytest.raises(ValueError, match=message):
        CompiledModel(samples.scale(bound=False))(*arrays, **named)


def test_outputs_are_the_callers_even_if_they_are_inputs_or_weights():
    x = relay.var("x", shape=(3,))
    model = CompiledModel(relay.build(relay.Function([x], relay.Tuple([x, relay.const(W)]))))
    first = model(X[0])
    first[1][:] = 0
    second = model(X[1])
    assert_array_equal(first[0], X[0])
    assert_array_equal(second[1], W)


def test_repeated_and_empty_names_get_keys_of_their_own():
    a, b, c = (relay.var(name, shape=()) for name in "abc")
    function = relay.Function([a, b, c], relay.Tuple([relay.subtract(a, b), c, a]))
    ports = [{"name": "x"}, {"name": "x", "alias": "self"}, {"name": ""}]
    model = CompiledModel(relay.build(samples.as_model(function, ports, ports)))
    assert model({"x#0": 5, "input#2": 7}, self=3) == {"x#0": 2, "self": 7, "output#2": 5}
    with pytest.raises(ValueError, match="several are named 'x'"):
        model(x=1)


def test_repeated_calls_take_the_shortcuts_to_the_same_answers():
    a, b = (relay.var(name, shape=()) for name in "ab")
    function = relay.Function([a, b], relay.Tuple([relay.subtract(a, b), relay.add(a, b)]))
    inputs, outputs = [{"name": "a"}, {"name": "b", "alias": "c"}], [{"name": "y"}, {"name": "z"}]
    model = CompiledModel(relay.build(samples.as_model(function, inputs, outputs)))
    calls = [{"a": 1, "b": 2}, {"b": 5, "a": 3}, {"c": 1, "a": 9}, {"a": 4, "c": 0}] * 3
    results = [model(**call) for call in calls]
    assert [(result["y"], result["z"]) for result in results] == [
        (-1, 3),
        (-2, 8),
        (8, 10),
        (4, 4),
    ] * 3
    with pytest.raises(ValueError, match="none is named 'd'"):
        model(a=1, d=2)


def test_one_model_serves_many_threads():
    model = CompiledModel(samples.large())

    def is_right(value):
        return (model(np.full((512, 1024), value, "float32"))[0] == 2 * value).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(24)))


def test_threads_share_a_models_state():
    model = CompiledModel(samples.delay_line())
    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(lambda value: model([value, value])[0][0], range(3, 100)))
    seen += [model([0, 0])[0][0] for _ in range(2)]
    assert sorted(seen) == list(range(1, 100))


def growth(step, count):
    for number in range(count // 10):
        step(number)
    before = resident_bytes()
    for number in range(count):
        step(number)
    return resident_bytes() - before


def test_memory_does_not_grow_over_100_000_runs():
    model = CompiledModel(samples.scale())
    assert growth(lambda _: model(X), 100_000) < 1 << 20


def test_memory_does_not_grow_with_the_number_of_shapes_seen():
    model, x = CompiledModel(samples.doubler(), threads=1), np.ones(1 << 19, "float32")
    # Kept, the results of 500 different sizes would fill 500 MB.
    assert growth(lambda number: model(x[: 1024 * number]), 500) < 32 << 20


def test_an_input_that_changes_its_size_is_still_checked():
    x = relay.var("x", shape=(relay.Any(), 2))
    model = CompiledModel(relay.build(relay.Function([x], relay.Tuple([relay.sum(x), x]))))
    for rows in (3, 3, 0, 500, 2, 2):
        given = np.random.default_rng(rows).integers(9, size=(rows, 2)).astype("float32")
        assert_array_equal(model(given)[1], given)
        assert model(given)[0] == given.sum()
        for wrong in (np.ones((rows, 3), "float32"), np.ones(2, "float32"), np.ones((rows, 2))):
            with pytest.raises(ValueError, match=r"must be float32\[\?, 2\]"):
                model(wrong)
