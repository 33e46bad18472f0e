"""LiteRT's interpreter, run on one entry point with inputs and outputs in the subgraph's order."""

import importlib.util
from collections.abc import Sequence

import numpy as np

from ...frontends.model import SignatureDef
from ...runtime.noise import without_lines

# "xnnpack" is LiteRT's default: the delegate takes what it can, and builtin kernels run the rest.
KERNEL_SETS = {
    "xnnpack": "AUTO",
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
# Some files fail under the default, and run only with the delegate turned off.
ORACLE = ("xnnpack", "builtin")
LOG_MARKER = b"INFO: "

Arrays = Sequence[np.ndarray]  # The inputs, or the outputs, of one call.


class LiteRTRefusesError(RuntimeError):
    """There is no answer to compare with."""


def is_installed() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def require() -> None:
    if not is_installed():
        raise ModuleNotFoundError("comparing with LiteRT needs it: pip install ai-edge-litert")


def answers(
    content: bytes,
    signature: SignatureDef,
    calls: Sequence[Arrays],
    kernel_sets: Sequence[str] = ORACLE,
) -> list[Arrays]:
    """The outputs of successive calls, from the first of `kernel_sets` that can run them."""
    for kernels in kernel_sets:
        try:
            results, shapes = [], None
            for arrays in calls:
                if shapes != (shapes := [array.shape for array in arrays]):
                    interpreter = Interpreter(content, signature, shapes, kernels)
                results.append(interpreter(*arrays))
            return list(results)
        except (RuntimeError, ValueError) as error:
            refusal = str(error).strip().partition("\n")[0]
    raise LiteRTRefusesError(f"LiteRT cannot run the model: {refusal}")


def _typed(values: np.ndarray | bytes) -> np.ndarray:
    """Strings as objects, as we give them."""
    is_text = isinstance(values, bytes) or np.asarray(values).dtype.kind == "S"
    return np.asarray(values, object if is_text else None)


class Interpreter:
    def __init__(
        self,
        content: bytes,
        signature: SignatureDef,
        shapes: Sequence[Sequence[int]],
        kernels: str = "xnnpack",
        threads: int = 1,
    ) -> None:
        from ai_edge_litert import interpreter

        self._signature = signature
        self._subgraph = subgraph = signature.subgraph
        with without_lines(LOG_MARKER):
            self._interpreter = interpreter.Interpreter(
                model_content=content,
                num_threads=threads,
                experimental_op_resolver_type=interpreter.OpResolverType[KERNEL_SETS[kernels]],
            )
            # Only a signature runner reaches a subgraph other than the first.
            self._runner = subgraph.index and self._interpreter.get_signature_runner(signature.key)
            if not self._runner:
                for index, shape in zip(subgraph.inputs, shapes, strict=True):
                    if tuple(shape) != subgraph.tensors[index].shape:
                        self._interpreter.resize_tensor_input(index, list(shape))
                self._interpreter.allocate_tensors()
        self.invoke = self._interpreter.invoke  # The first subgraph again, on the same inputs.

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self._subgraph.inputs, inputs, strict=True)
        if self._runner:
            named = self._runner(**{self._signature.inputs[index]: x for index, x in pairs})
            known = {index: named[name] for index, name in self._signature.outputs}
            outputs = self._subgraph.outputs
            return [_typed(known[i]) if i in known else self.tensor(i) for i in outputs]
        for index, array in pairs:
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [self.tensor(index) for index in self._subgraph.outputs]

    def tensor(self, index: int) -> np.ndarray:
        try:
            return _typed(self._interpreter.get_tensor(index, self._subgraph.index))
        except ValueError:
            # A tensor with no elements has no memory, and get_tensor refuses it.
            details = self._interpreter.get_tensor_details(self._subgraph.index)
            for detail in details:
                if detail["index"] == index and 0 in detail["shape"]:
                    return _typed(np.empty(detail["shape"], detail["dtype"]))
            raise
