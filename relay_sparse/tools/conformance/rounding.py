"""Where a model rounds to a few bits, so that a tiny difference can become a whole step."""

from dataclasses import dataclass

from ...frontends.converter import reachable_operators
from ...frontends.model import ABSENT, Model, OperatorDef, Subgraph, Tensor

# These follow LiteRT's default kernels. Any other operator may follow its builtin kernel instead.
PRODUCTS = frozenset(
    {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
)


def is_quantized(tensor: Tensor) -> bool:
    has_scales = tensor.quantization is not None or tensor.block_scales is not None
    return has_scales and tensor.dtype in ("int8", "uint8", "int16")


def is_real(tensor: Tensor) -> bool:
    """False for indices, class numbers and flags, whose distance says nothing about rounding."""
    return is_quantized(tensor) or tensor.dtype.startswith(("float", "complex"))


@dataclass(frozen=True)
class RoundingSites:
    """All fields but `operators` hold tensor indices, in the order of the operators."""

    operators: tuple[OperatorDef, ...]  # Quantised and dynamic-range ones.
    computed: tuple[int, ...]  # What operators write, unless it follows from constants.
    cuts: tuple[int, ...]  # The computed operands and results of `operators`.
    floats: tuple[int, ...]  # The computed floats that `operators` read.


def find_rounding(model: Model, subgraph: Subgraph) -> RoundingSites:
    tensors = subgraph.tensors
    varying = {t.index for t in tensors if t.is_variable or t.dtype == "resource"}
    varying.update(subgraph.inputs)
    operators, computed = [], []
    for operator in subgraph.operators:
        if varying.intersection(operator.inputs):
            varying.update(operator.outputs)
            computed += [i for i in operator.outputs if tensors[i].dtype != "resource"]
            if _has_quantized_operand(operator, subgraph) or _calls_rounding(operator, model):
                operators.append(operator)
    read = {index for operator in operators for index in operator.inputs}
    touched = read.union(*(operator.outputs for operator in operators))
    cuts = [index for index in computed if index in touched and is_real(tensors[index])]
    floats = [index for index in cuts if index in read and tensors[index].dtype == "float32"]
    return RoundingSites(tuple(operators), tuple(computed), tuple(cuts), tuple(floats))


def rounds_repeatedly(operator: OperatorDef, subgraph: Subgraph) -> bool:
    """Whether a rounding operator feeds its own results back, where no cut can reach them."""
    has_state = any(subgraph.tensors[i].is_variable for i in operator.inputs if i != ABSENT)
    return has_state or bool(_called(operator))


def _has_quantized_operand(operator: OperatorDef, subgraph: Subgraph) -> bool:
    operands = [index for index in operator.inputs + operator.outputs if index != ABSENT]
    return any(is_quantized(subgraph.tensors[index]) for index in operands)


def _called(operator: OperatorDef) -> list[int]:
    return [index for name, index in operator.options.items() if name.endswith("subgraph_index")]


def _calls_rounding(operator: OperatorDef, model: Model) -> bool:
    called = [model.subgraphs[index] for index in _called(operator)]
    inner = [op for subgraph in called for op in reachable_operators(model, subgraph)]
    called += [model.subgraphs[index] for op in inner for index in _called(op)]
    return any(is_quantized(tensor) for subgraph in called for tensor in subgraph.tensors)
