import numpy as np
import pytest
import tvm
from tvm import relax

import relay_sparse as relay
from relay_sparse import graph_executor


def test_a_relay_script_runs_with_only_its_imports_changed():
    indices = relay.var("indices", relay.TensorType((relay.Any(), 2), "int32"))
    values = relay.var("values", shape=(relay.Any(),))
    weight = relay.var("weight", shape=(4,), dtype="float32")
    dense = relay.sparse_to_dense(indices, [3, 4], values, relay.const(0.5))
    scaled = relay.divide(relay.multiply(dense, weight), relay.const(2.0))
    outputs = relay.Tuple([relay.sum(scaled - dense, axis=1), relay.argmax(scaled, axis=0)])
    mod = tvm.IRModule.from_expr(relay.Function([indices, values, weight], outputs))
    with tvm.transform.PassContext(opt_level=3):
        lib = relay.build(mod, target="llvm", params={"weight": np.float32([2, 4, 6, 8])})
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.set_input("indices", np.int32([[1, 1], [2, 3]]))
    module.set_input("values", np.float32([1, 2]))
    module.run()
    assert module.get_output(0).numpy().tolist() == [3, 3.5, 7.5]
    assert module.get_output(1).numpy().tolist() == [0, 1, 0, 2]


def test_types_are_known_at_once():
    x = relay.var("x", relay.TensorType((2, 3)))
    assert relay.sum(relax.op.exp(x), axis=0).ty == relay.TensorType((3,))
    assert relay.TensorType((2, 3)).concrete_shape == (2, 3)
    assert relay.var("n", "int32").ty == relay.TensorType((), "int32")
    with pytest.raises(ValueError, match="not both"):
        relay.var("x", "int32", shape=(1,))


def test_constants_narrow_as_in_relay_but_never_wrap():
    assert [str(relay.const(v).ty.dtype) for v in (1, 1.0, np.ones(2), True)] == [
        "int32",
        "float32",
        "float32",
        "bool",
    ]
    with pytest.raises(OverflowError, match="int64"):
        relay.const(1 << 40)


def test_a_shared_subexpression_is_computed_once():
    x = value = relay.var("x", shape=(2,))
    for _ in range(40):
        value = relay.add(value, value)
    result = relay.create_executor("vm").evaluate(relay.Function([x], value))(np.float32([1, 3]))
    assert result.numpy().tolist() == [2.0**40, 3 * 2.0**40]
