"""Native entries: their loops, branches and reuse of memory, against NumPy."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm import relax

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.passes.native.memory import Allocation, Home, Layout
from relay_sparse.runtime.model import CompiledModel
from relay_sparse.runtime.runners import VmRunner
from tests.runtime import samples
from tests.streaming_samples import add, repeat, subgraph, variable

COUNT = 3


def random_program(random, depth):
    """Steps that add to a list of vectors, and which COUNT of that list come out."""
    steps, size = [], COUNT
    for _ in range(random.integers(2, 5)):
        kind = random.choice(["add", "update", "update", *["loop", "branch"] * bool(depth)])
        inner = [random_program(random, depth - 1) for _ in range(2 * (kind in ("loop", "branch")))]
        steps.append((kind, random.integers(size, size=COUNT), inner))
        size += COUNT if inner else 1
    picks = np.where(random.random(COUNT) < 0.6, random.integers(size, size=COUNT), range(COUNT))
    return steps, [size - 1, *picks[1:]]


def evaluate(program, values):
    values, (steps, picks) = list(values), program
    for kind, chosen, inner in steps:
        operands = [values[i] for i in chosen]
        if kind == "add":
            values.append(operands[0] + operands[1])
        elif kind == "update":
            values.append(np.concatenate([operands[0][:1], operands[1][:1], operands[0][2:]]))
        elif kind == "branch":
            values += evaluate(inner[int(operands[0].sum() >= operands[1].sum())], operands)
        else:
            for _ in range(3):
                operands = evaluate(inner[0], operands)
            values += operands
    return [values[i] for i in picks]


def emit(b, program, values, shape):
    values, (steps, picks), kinds = list(values), program, [(shape, "float32")] * COUNT
    for kind, chosen, inner in steps:
        operands = [values[i] for i in chosen]
        if kind == "add":
            values.append(add(b, *operands[:2]))
        elif kind == "update":
            first = b.op("SLICE", operands[1], [0], [1])
            values.append(b.op("DYNAMIC_UPDATE_SLICE", operands[0], first, [1]))
        elif kind == "branch":
            less = b.op("LESS", *(b.op("SUM", x, [0]) for x in operands[:2]), out="bool")
            ways = {
                f"{name}_subgraph_index": subgraph(
                    b, kinds, lambda s, *x, p=p: emit(s, p, x, shape)
                )
                for name, p in zip(("then", "else"), inner, strict=True)
            }
            values += b.op("IF", less, *operands, out=["float32"] * COUNT, **ways)
        else:
            body = lambda s, _, *x, p=inner[0]: emit(s, p, x, shape)  # noqa: E731
            values += repeat(b, b.constant(3), operands, kinds, body)
    return [values[i] for i in picks]


@pytest.mark.parametrize("seed", [*range(12), 69])
def test_random_programs_of_loops_branches_and_updates(seed):
    """Even seeds keep two of the vectors as variables, and odd ones leave the size open."""
    random, is_open = np.random.default_rng(seed), seed % 2
    program, b, shape = random_program(random, 2), ModelBuilder(), [None if is_open else 4]
    held = [] if is_open else [variable(b, name, shape) for name in "ab"]
    inputs = [b.input(shape) for _ in range(COUNT - len(held))]
    results = emit(b, program, [*(value for _, value in held), *inputs], shape)
    for (handle, _), result in zip(held, results, strict=False):
        b.op("ASSIGN_VARIABLE", handle, result, out=[])
    shapes = dict.fromkeys(range(len(inputs)), shape)
    model = relay.compile(b.build(*results[len(held) :]), shape_dict=shapes, cache=False)
    assert model.library.native
    on_the_vm = VmRunner(model.library.instantiate_vm())
    state = [np.zeros(4, "float32")] * len(held)
    for size in (2, 40, 3, 700) if is_open else [4] * 4:
        given = random.integers(-3, 4, (len(inputs), size)).astype("float32")
        expected = evaluate(program, [*state, *given])
        state = expected[: len(held)]
        for outputs in (model(*given), on_the_vm.run(given)):
            assert_array_equal(list(outputs.values()), expected[len(held) :])


def test_blocks_that_live_at_once_never_share_memory():
    random = np.random.default_rng(0)
    blocks = [
        Allocation(random.choice([Home.ARENA, Home.SLOT]), size, first=first, last=first + life)
        for size, first, life in random.integers([1, 0, 0], [999, 200, 20], (300, 3)).tolist()
    ]
    layout = Layout()
    layout.plan(blocks)
    for a in blocks:
        for b in blocks:
            if a is not b and a.home is b.home and a.first <= b.first <= a.last:
                sizes = (1, 1) if a.home is Home.SLOT else (a.size, b.size)
                assert a.place + sizes[0] <= b.place or b.place + sizes[1] <= a.place
    assert layout.size < sum(block.size for block in blocks) / 8


def test_a_failed_run_leaves_the_state_as_it_was():
    b = ModelBuilder()
    index = b.input([], "int32")
    handle, old = variable(b, "count", [2])
    b.op("ASSIGN_VARIABLE", handle, new := add(b, old, [1.0, 2.0]), out=[])
    model = relay.compile(b.build(b.op("GATHER", new, index)), cache=False)
    assert model(1)[0] == 2
    with pytest.raises(IndexError, match="GATHER"):
        model(2)
    assert model(1)[0] == 4


def test_inputs_that_share_an_extent_must_agree():
    with pytest.raises(ValueError, match="input 'values' has a wrong shape"):
        CompiledModel(samples.scatter())([1, 2], [1.0])


def test_a_function_that_needs_the_vm_still_runs():
    x, builder = relay.var("x", shape=(4,)), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.unique(x))
    library = relay.build(builder.get())
    assert library.native is None
    assert CompiledModel(library)([3, 1, 3, 1])[0].tolist() == [1, 3]


def test_the_aot_executor():
    result = relay.create_executor("aot").evaluate(samples.scale_function())(samples.X, samples.W)
    assert result[0].device == tvm.cpu()
    assert_array_equal(result[0].numpy(), samples.X * samples.W)


def test_llvm_knows_that_a_kernels_tensors_do_not_overlap():
    code = samples.scale().runtime_module.imports[0].inspect_source("ll")
    kernels = [
        line for line in code.splitlines() if line.startswith("define") and "_compute_" in line
    ]
    assert kernels
    assert all("noalias" in line for line in kernels)
