"""LiteRT's interpreter, run on one entry point with inputs and outputs in the subgraph's order."""

import importlib.util
from collections.abc import Sequence

import numpy as np

from ...frontends.model import Signature
from ...runtime.noise import without_lines

# LiteRT's sets of kernels, in the order that they are trusted as the oracle.
KERNEL_SETS = {
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
    "reference": "BUILTIN_REF",
}
LOG_MARKER = b"INFO: "


def is_installed() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def require() -> None:
    if not is_installed():
        raise ModuleNotFoundError("comparing with LiteRT needs it: pip install ai-edge-litert")


class Interpreter:
    def __init__(
        self,
        content: bytes,
        signature: Signature,
        shapes: Sequence[Sequence[int]],
        kernels: str = "builtin",
        threads: int = 1,
        keep_all_tensors: bool = False,
    ) -> None:
        from ai_edge_litert import interpreter

        self._signature = signature
        self._subgraph = subgraph = signature.subgraph
        with without_lines(LOG_MARKER):
            self._interpreter = interpreter.Interpreter(
                model_content=content,
                num_threads=threads,
                experimental_op_resolver_type=interpreter.OpResolverType[KERNEL_SETS[kernels]],
                experimental_preserve_all_tensors=keep_all_tensors,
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
            self._runner(**{self._signature.inputs[index]: array for index, array in pairs})
        else:
            for index, array in pairs:
                self._interpreter.set_tensor(index, array)
            self._interpreter.invoke()
        return [self.tensor(index) for index in self._subgraph.outputs]

    def tensor(self, index: int) -> np.ndarray:
        try:
            return np.asarray(self._interpreter.get_tensor(index, self._subgraph.index))
        except ValueError:
            # A tensor with no elements has no memory, and get_tensor refuses it.
            details = self._interpreter.get_tensor_details(self._subgraph.index)
            for detail in details:
                if detail["index"] == index and 0 in detail["shape"]:
                    return np.empty(detail["shape"], detail["dtype"])
            raise
