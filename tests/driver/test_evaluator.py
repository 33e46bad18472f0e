import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal

import relay_sparse as relay
from tests.runtime import samples
from tests.runtime.samples import W, X


@pytest.mark.parametrize("kind", ["graph", "debug", "vm"])
def test_a_function_becomes_a_callable_whose_results_are_kept(kind):
    call = relay.create_executor(kind, device=tvm.cpu()).evaluate(samples.scale_function())
    first, second = call(X, W), call(w=W, x=X + 1)
    assert_array_equal(first[0].numpy(), X * W)
    assert_array_equal(second[1].numpy(), ((X + 1) * W).sum(1))


def test_a_module_with_params_is_left_unchanged():
    mod = tvm.IRModule({"main": samples.scale_function()})
    evaluator = relay.create_executor("vm", mod, params={"w": W})
    for expr in (None, mod.get_global_var("main")):
        assert_array_equal(evaluator.evaluate(expr)(X)[0].numpy(), X * W)
    assert len(mod["main"].params) == 2


def test_an_expression_gives_its_value_with_tuples_as_lists():
    x = relay.var("x", shape=(3,))
    expr = relay.Tuple([relay.sum(x), relay.Tuple([relay.add(x, x)])])
    total, [doubled] = relay.create_executor().evaluate(expr, binds={x: relay.const(W)})
    assert total.numpy() == W.sum()
    assert_array_equal(doubled.numpy(), 2 * W)


@pytest.mark.parametrize("kind", ["graph", "debug"])
def test_an_output_shape_that_depends_on_the_data(kind):
    shape = relay.var("shape", shape=(1,), dtype="int64")
    dense = relay.sparse_to_dense(relay.const([2]), shape, relay.const([1.5]))
    call = relay.create_executor(kind).evaluate(relay.Function([shape], dense))
    with pytest.raises(IndexError) as failure:
        call(np.array([2]))
    assert (kind == "debug") == any(
        "in kernel" in n for n in getattr(failure.value, "__notes__", [])
    )
    assert call(np.array([4])).numpy().tolist() == [0, 0, 1.5, 0]


def test_an_unknown_kind():
    with pytest.raises(RuntimeError, match="unknown executor kind 'jit'"):
        relay.create_executor("jit")
