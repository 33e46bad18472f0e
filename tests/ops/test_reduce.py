import warnings

import numpy as np
import pytest
import scipy.special
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, te, tirx

import relay_sparse as relay
from tests import devices
from tests.ops.support import assert_same, both_executors, compiled, variable_for

CLOSE = {"rtol": 2e-5, "atol": 2e-5}


def position_of(pick, last=False):
    def reference(array, axis, keepdims):
        kept = [a for a in range(array.ndim) if a not in axis]
        rows = array.transpose(*kept, *axis).reshape(*(array.shape[a] for a in kept), -1)
        found = rows.shape[-1] - 1 - pick(rows[..., ::-1], -1) if last else pick(rows, -1)
        return np.asarray(np.expand_dims(found, axis) if keepdims else found, np.int32)

    return reference


# name -> (operator, its options, NumPy's answer, the kinds of dtype that it takes)
REDUCERS = {
    "sum": (relay.sum, {}, np.sum, "iuf"),
    "prod": (relay.prod, {}, np.prod, "iuf"),
    "max": (relay.max, {}, np.max, "biuf"),
    "min": (relay.min, {}, np.min, "biuf"),
    "mean": (relay.mean, {}, np.mean, "iuf"),
    "any": (relay.any, {}, np.any, "b"),
    "all": (relay.all, {}, np.all, "b"),
    "variance": (relay.variance, {}, np.var, "f"),
    "std": (relay.std, {"unbiased": True}, lambda *a, **k: np.std(*a, ddof=1, **k), "f"),
    "logsumexp": (relay.logsumexp, {}, scipy.special.logsumexp, "f"),
    "argmax": (relay.argmax, {}, position_of(np.argmax), "biuf"),
    "argmin": (relay.argmin, {}, position_of(np.argmin), "biuf"),
    "argmax_last": (
        relay.argmax,
        {"select_last_index": True},
        position_of(np.argmax, True),
        "biuf",
    ),
    "argmin_last": (
        relay.argmin,
        {"select_last_index": True},
        position_of(np.argmin, True),
        "biuf",
    ),
}


def check(
    name, array, axis, keepdims=False, symbolic=False, exclude=False, target="llvm", kind="graph"
):
    operator, options, reference, _ = REDUCERS[name]
    x = variable_for(array, symbolic=symbolic)
    named = (
        [a for a in range(array.ndim) if a not in axis]
        if exclude
        else [a - array.ndim for a in axis]
    )
    extra = {"exclude": True} if exclude else {}
    result = compiled([x], operator(x, named, keepdims, **extra, **options), target, kind)(array)
    with warnings.catch_warnings(action="ignore"):
        exact = array.astype(np.float64) if array.dtype.kind == "f" else array
        expected = np.asarray(reference(exact, axis=axis, keepdims=keepdims))
    assert_same(
        result, expected if name.startswith("arg") else expected.astype(array.dtype), **CLOSE
    )


@pytest.mark.parametrize("name", REDUCERS)
@settings(max_examples=5)
@given(data=st.data())
def test_matches_numpy(name, data):
    dtypes = [
        d
        for d in ("float32", "float64", "int32", "int8", "uint8", "int64", "bool")
        if np.dtype(d).kind in REDUCERS[name][3]
    ]
    shape = data.draw(st.lists(st.sampled_from([9, 1, 2, 5, 21, 37]), min_size=1, max_size=3))
    axis = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    dtype = data.draw(st.sampled_from(dtypes))
    # Few distinct values give ties, and keep a float product finite.
    choices = [-1, 1] if name == "prod" and "float" in dtype else [0, 1, 1, 1, -3, 100]
    array = np.random.default_rng(len(name)).choice(choices, shape).astype(dtype)
    keepdims, symbolic, exclude = (data.draw(st.booleans()) for _ in range(3))
    exclude = exclude and len(axis) < len(shape) and name != "logsumexp"
    check(
        name,
        array,
        axis,
        keepdims,
        symbolic,
        exclude,
        kind=data.draw(st.sampled_from(["graph", "debug"])),
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((10, 1027), (1,)),
        ((3001, 21), (1,)),
        ((3001, 70), (0,)),
        ((150_001,), (0,)),
        ((3, 40_000), (1,)),
        ((50_000, 3), (0,)),
        ((40, 7, 1100), (0, 2)),
    ],
)
@pytest.mark.parametrize("name", ["mean", "argmax"])
def test_each_schedule(target, name, shape, axis):
    devices.skip_if_too_slow(target, shape)
    array = np.random.default_rng(0).integers(0, 5000, shape).astype(np.float32)
    check(name, array, axis, target=target)


def test_one_build_serves_every_size(target):
    x = relay.var("x", shape=[None, None])
    run = compiled([x], [relay.sum(x, 1), relay.argmin(x, 1), relay.max(x, 0)], target)
    for shape in [(1, 1), (3, 7), (9, 8), (2, 70_001), (5000, 33)]:
        if devices.is_too_slow(target, shape):
            continue
        array = np.random.default_rng(0).integers(-9, 99, shape).astype(np.float32)
        for result, expected in zip(
            run(array), [array.sum(1), np.int32(array.argmin(1)), array.max(0)], strict=True
        ):
            assert_same(result, expected)


@pytest.mark.parametrize("symbolic", [False, True])
def test_empty_inputs(symbolic):
    array = np.zeros((3, 0), np.float32)
    x = variable_for(array, symbolic=symbolic)
    names = ["sum", "prod", "max", "min", "mean", "logsumexp"]
    *results, nothing = compiled(
        [x], [*(getattr(relay, name)(x, 1) for name in names), relay.sum(x, 0)]
    )(array)
    for result, value in zip(results, [0, 1, -np.inf, np.inf, np.nan, -np.inf], strict=True):
        assert_same(result, np.full(3, value, np.float32))
    assert nothing.shape == (0,)


@pytest.mark.parametrize("symbolic", [False, True])
def test_empty_inputs_under_plain_tvm(symbolic):
    array = np.zeros((3, 0), np.float32)
    x = variable_for(array, symbolic=symbolic)
    mod = tvm.IRModule({"main": relay.Function([x], relay.prod(x, 1))})
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    assert_same(main(tvm.runtime.tensor(array)).numpy(), np.ones(3, np.float32))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [3, 21, 300])
def test_nan_and_infinities(target, axis, length):
    nan, inf = np.nan, np.inf
    rows = np.float32(
        [
            [nan] * length,
            [-inf] * length,
            [nan] + [-inf] * (length - 1),
            [1, nan] + [2] * (length - 2),
            [inf] * length,
        ]
    )
    array = np.ascontiguousarray(rows if axis else rows.T)
    x = variable_for(array)
    operators = [relay.argmax, relay.argmin, relay.max, relay.min, relay.logsumexp]
    results = compiled([x], [operator(x, axis) for operator in operators], target)(array)
    extremes = np.float32([nan, -inf, nan, nan, inf])
    for result, expected in zip(
        results,
        [np.int32([0, 0, 1, 2, 0]), np.int32([0, 0, 1, 0, 0]), *[extremes] * 3],
        strict=True,
    ):
        assert_same(result, expected)


def test_a_sum_of_1e8_floats_is_as_accurate_as_numpys():
    array = np.full(10**8, 0.1, np.float32)
    x = variable_for(array, symbolic=True)
    exact = float(array[0]) * array.size
    error = abs(float(compiled([x], relay.sum(x))(array)) - exact)
    assert error <= max(abs(float(array.sum()) - exact), 3e-7 * exact)


def test_the_result_does_not_depend_on_the_thread_count():
    array = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    x = variable_for(array)
    library = relay.build(relay.Function([x], [relay.sum(x), relay.sum(x, 0)]))
    results = []
    for threads in (1, 2, 3):
        module = relay.graph_executor.GraphModule(library["default"](tvm.cpu(), threads=threads))
        module.run(x=array)
        results.append([module.get_output(i).numpy().tobytes() for i in (0, 1)])
    assert results[0] == results[1] == results[2]


def test_variance_and_logsumexp_are_stable():
    array = np.float32(np.arange(4000) % 4 + 10_000)
    x = variable_for(array)
    about_zero = relay.variance(relay.subtract(x, 10_000), with_mean=relay.const([0.0]))
    results = compiled([x], [relay.variance(x), relay.logsumexp(x), about_zero])(array)
    np.testing.assert_allclose(
        results, [1.25, scipy.special.logsumexp(np.float64(array)), 3.5], rtol=1e-6
    )


def test_relays_axis_conventions():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    x = variable_for(array)
    everything, untouched = compiled([x], [relay.sum(x, []), relay.sum(x, [0, 1], exclude=True)])(
        array
    )
    assert_same(everything, np.int32(15))
    assert_same(untouched, array)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: relay.sum(x, 2), ValueError, "axis 2"),
        (lambda x: relay.sum(x, exclude=True), ValueError, "exclude"),
        (relay.any, TypeError, "bool"),
        (lambda x: relay.argmax(x, 1), ValueError, "no elements"),
        (lambda x: relay.collapse_sum_to(x, [2, 0]), ValueError, "broadcast"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make(relay.var("x", shape=[3, 0]))


def test_collapse_sum_to(target):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    x = variable_for(array)
    results = compiled([x], [relay.collapse_sum_to(x, s) for s in [(3, 1), (2, 3, 4), ()]], target)(
        array
    )
    for result, expected in zip(
        results, [array.sum((0, 2))[:, None], array, array.sum()], strict=True
    ):
        assert_same(result, expected)


def test_elementwise_producers_fuse_in():
    array = np.random.default_rng(0).standard_normal((50, 130), np.float32)
    x = variable_for(array)
    function = relay.Function(
        [x], relay.sum(relax.op.exp(relay.multiply(x, x) * relay.const(-0.5)), 1)
    )
    assert len(relay.build(function).kernels) == 1
    result = relay.create_executor("graph").evaluate(function)(array).numpy()
    assert_same(result, np.exp(-array * array / 2).sum(1), **CLOSE)


def better(a, b):
    keep = tirx.any(a[1] > b[1], tirx.all(a[1] == b[1], a[0] < b[0]))
    return tirx.Select(keep, a[0], b[0]), tirx.Select(keep, a[1], b[1])


product = relay.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "product")
tuple_argmax = relay.comm_reducer(
    better, lambda i, v: (tirx.max_value(i), tirx.min_value(v)), "best"
)


@both_executors
@pytest.mark.parametrize("axis", [0, 1])
def test_a_users_reducers_as_graph_operators(target, kind, axis):
    random = np.random.default_rng(0)
    values = random.choice(np.float32([-1, 1, 1, 0.5, 2]), (10, 1027))
    labels = random.integers(0, 1000, values.shape)
    both = relay.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] * b[1]), lambda *_: (0, 1), "sum_and_product"
    )
    params = x, y = variable_for(values), variable_for(labels, "y")
    signs = relax.op.sign(x)
    outputs = [
        product(signs, axis),
        tuple_argmax((y, x), axis)[0],
        both((y, signs), axis, keepdims=True)[0],
    ]
    results = compiled(params, outputs, target, kind)(values, labels)
    best = np.where(values == values.max(axis, keepdims=True), labels, 1000).min(axis)
    for result, expected in zip(
        results, [np.sign(values).prod(axis), best, labels.sum(axis, keepdims=True)], strict=True
    ):
        assert_same(result, expected)


def test_a_faulty_combiner_is_reported_when_it_is_used():
    x = relay.var("x", shape=[4])
    with pytest.raises(TypeError, match="pair: combine gave 2 values for 1"):
        relay.comm_reducer(lambda a, b: (a, b), lambda _: 0, "pair")(x)


def run_te(inputs, outputs, arrays, shapes):
    function = tvm.compile(te.create_prim_func([*inputs, *outputs]), "llvm")
    results = [
        tvm.runtime.tensor(np.full(shape, 77, str(out.dtype)))
        for shape, out in zip(shapes, outputs, strict=True)
    ]
    function(*map(tvm.runtime.tensor, arrays), *results)
    return [result.numpy() for result in results]


def test_one_k_means_step():
    total = relay.comm_reducer(lambda a, b: a + b, lambda _: 0, "total")
    count = te.var("count")
    points, centres = te.placeholder((count, 2)), te.placeholder((3, 2))
    d, c, p = (te.reduce_axis((0, extent)) for extent in (2, 3, count))
    nearness = te.compute(
        (count, 3), lambda i, j: total(-tirx.power(points[i, d] - centres[j, d], 2), axis=d)
    )
    nearest, _ = te.compute((count,), lambda i: tuple_argmax((c, nearness[i, c]), axis=c))
    sums = te.compute((3, 2), lambda j, x: total(points[p, x], axis=p, where=nearest[p] == j))
    sizes = te.compute((3,), lambda j: total(tirx.const(1.0), axis=p, where=nearest[p] == j))
    moved = te.compute((3, 2), lambda j, x: sums[j, x] / sizes[j])

    cloud = np.random.default_rng(0).standard_normal((200, 2), np.float32)
    (result,) = run_te([points, centres], [moved], [cloud, cloud[:3]], [(3, 2)])
    owners = np.linalg.norm(cloud[:, None] - cloud[:3], axis=2).argmin(1)
    assert_same(result, [cloud[owners == j].mean(0) for j in range(3)], **CLOSE)


def test_roi_max_pooling_with_data_dependent_extents_and_identity():
    image, boxes = te.placeholder((9, 11)), te.placeholder((3, 4), "int32")

    def pooled(box):
        top, left, bottom, right = (boxes[box, side] for side in range(4))
        is_empty = tirx.any(bottom <= top, right <= left)
        largest = relay.comm_reducer(
            tirx.max,
            lambda dtype: tirx.Select(is_empty, tirx.const(0, dtype), tirx.min_value(dtype)),
            "roi_max",
        )
        y, x = te.reduce_axis((top, bottom)), te.reduce_axis((left, right))
        return largest(image[y, x], axis=[y, x])

    pixels = -np.random.default_rng(0).random((9, 11), np.float32)
    regions = np.int32([[0, 0, 9, 11], [2, 3, 5, 4], [4, 4, 4, 9]])
    (result,) = run_te([image, boxes], [te.compute((3,), pooled)], [pixels, regions], [(3,)])
    assert_same(result, np.float32([pixels.max(), pixels[2:5, 3:4].max(), 0]))
