"""Norms and composites reach the backends under their names."""

import numpy as np
import pytest
import tvm
from flatbuffers import flexbuffers

import relay_sparse as relay
from relay_sparse.ir.graph import rewrite
from relay_sparse.kernels.scalars import find_all
from relay_sparse.ops import norm
from relay_sparse.ops.composite import attributes_of, composite
from tests.frontends.support import Case


def calls(mod):
    return find_all(mod["main"].body, tvm.relax.Call)


def run_on_plain_tvm(mod, params, arrays):
    vm = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    outputs = vm["main"](*map(tvm.runtime.tensor, arrays), *params.values())
    return [x.numpy() for x in ([outputs] if hasattr(outputs, "numpy") else outputs)]


def test_each_norm_is_one_call():
    c, shape, open_axes = Case(), [2, 1, 3, 9], [0]
    x = c.data(shape, open_axes=open_axes)
    bytes_ = c.data(shape, "int8", scale=0.05, zero_point=3, open_axes=open_axes)
    words = c.data(shape, "int16", scale=2e-4, open_axes=open_axes)
    c.check("L2_NORMALIZATION", x, fused_activation_function=0)
    c.check("LOCAL_RESPONSE_NORMALIZATION", x, radius=2, bias=1.5, alpha=0.25, beta=0.75)
    c.check("L2_NORMALIZATION", bytes_, out=c.quantized("int8", 2**-7), fused_activation_function=0)
    c.check("SOFTMAX", bytes_, out=c.quantized("int16", 2**-16, -(2**15)), beta=0.5, slack=1)
    c.check("SOFTMAX", words, out=c.quantized("int16", 2**-15), beta=1.0)
    c.check("SOFTMAX", x, beta=1.0)
    mod, params = relay.frontend.from_tflite(c.build(), c.open_shapes)
    found = calls(mod)
    assert [call.op.name.rpartition(".")[2] for call in found] == [
        *("l2_norm", "local_response_norm", "quantized_l2_norm"),
        *("quantized_softmax", "quantized_softmax", "softmax"),
    ]
    assert (found[1].attrs.radius, found[1].attrs.alpha, found[3].attrs.beta) == (2, 0.25, 0.5)
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(mod)), mod)
    c.assert_matches()
    c.assert_same(run_on_plain_tvm(mod, params, c.arrays), c.interpreter()(*c.arrays))


def test_a_norm_checks_its_operand():
    with pytest.raises(TypeError, match="l2_norm: data must be float32, not int32"):
        norm.l2_norm(relay.const([1, 2]), attrs=norm.L2NormAttrs(1e-6))


def rms_norm(is_composite=True, outputs=1):
    def decomposition(b, x, gamma):
        mean = b.op("MEAN", b.op("SQUARE", x), [-1], keep_dims=True)
        inverse = b.op("RSQRT", b.op("ADD", mean, 0.25, fused_activation_function=0))
        scaled = b.op("MUL", x, inverse, fused_activation_function=0)
        return [b.op("MUL", scaled, gamma, fused_activation_function=0), scaled][:outputs]

    c = Case()
    x, gamma = c.data([3, 8]), c.constant(c.random([8]))
    if is_composite:
        inner = c.subgraph()
        inner.output(*decomposition(inner, inner.input([3, 8]), inner.input([8])))
        results = c.op(
            "STABLEHLO_COMPOSITE",
            *(x, gamma),
            out=["float32"] * outputs,
            name="odml.rms_norm",
            decomposition_subgraph_index=inner.index,
            composite_attributes=list(flexbuffers.Dumps({"epsilon": 0.25})),
        )
    else:
        results = decomposition(c, x, gamma)
    for result in results:
        c.check("TANH", result)
    return c


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_composite_keeps_its_name_and_runs_as_its_decomposition(outputs):
    c = rms_norm(outputs=outputs)
    mod, params = relay.frontend.from_tflite(c.build())
    named = [call for call in calls(mod) if call.op == composite.op]
    assert [(x.attrs.name, x.attrs.output, attributes_of(x)) for x in named] == [
        ("odml.rms_norm", output, {"epsilon": 0.25}) for output in range(outputs)
    ]
    assert len(params) == 1
    c.assert_matches()
    c.assert_same(run_on_plain_tvm(mod, params, c.arrays), c.interpreter()(*c.arrays))


def test_a_composite_costs_no_kernel():
    def kernels(c):
        mod, params = relay.frontend.from_tflite(c.build())
        return len(relay.build(mod, "llvm", params=params).kernels)

    assert kernels(rms_norm()) == kernels(rms_norm(is_composite=False))


def test_a_rule_that_takes_a_composite_whole_leaves_nothing_of_its_decomposition():
    def plan(graph):
        (var,) = (var for var in graph.values if graph.op_name(var).endswith("composite"))
        call = graph.values[var]
        epsilon = attributes_of(call)["epsilon"]
        return {var: lambda _: tvm.relax.op.nn.rms_norm(*call.args[0].fields, -1, epsilon)}

    c = rms_norm()
    mod, params = relay.frontend.from_tflite(c.build())
    mod = rewrite(mod, plan)
    assert [call.op.name for call in calls(mod)] == ["relax.nn.rms_norm", "relax.tanh"]
    (actual,), (expected,) = run_on_plain_tvm(mod, params, c.arrays), c.interpreter()(*c.arrays)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
