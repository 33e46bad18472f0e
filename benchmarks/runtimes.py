"""One TFLite model, loaded into each runtime with the same inputs."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

import relay_sparse as relay
from relay_sparse.driver.compile import BuildOptions
from relay_sparse.frontends.model import SignatureDef
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.model import CompiledModel
from relay_sparse.tools.bench import disagreement
from relay_sparse.tools.conformance import litert

from .timing import OURS, Ratio, Runner, duration

LITERT, OPENVINO = "LiteRT", "OpenVINO"


def build(content: bytes, threads: int) -> Any:
    mod, params = relay.frontend.from_tflite(content)
    return relay.build(mod, params=params, threads=threads)


def contestants(
    content: bytes, library: Any, inputs: Sequence[np.ndarray], threads: int
) -> dict[str, Runner]:
    """`run()` and `invoke()` alone, and each whole call from NumPy to NumPy, checked first."""
    signature, shapes = read_model(content).signature(None), [array.shape for array in inputs]
    model = CompiledModel(library)
    problem = disagreement(model, content, BuildOptions(threads=threads), inputs)
    assert problem is None, problem
    module = relay.graph_executor.GraphModule(library["default"](tvm.cpu()))
    for position, array in enumerate(inputs):
        module.set_input(position, array)
    peer = litert.Interpreter(content, signature, shapes, threads=threads)
    peer(*inputs)  # `invoke` runs on the inputs of the last call.
    return {
        OURS: module.run,
        LITERT: peer.invoke,
        f"{OURS} call": lambda: model(*inputs),
        f"{LITERT} call": lambda: peer(*inputs),
    }


def against_litert(times: dict[str, float]) -> dict[str, object]:
    return {
        OURS: duration(times[OURS]),
        LITERT: duration(times[LITERT]),
        f"vs {LITERT}": Ratio(times[LITERT] / times[OURS]),
        "NumPy to NumPy": Ratio(times[f"{LITERT} call"] / times[f"{OURS} call"]),
    }


def openvino(
    path: Path, signature: SignatureDef, inputs: Sequence[np.ndarray], threads: int
) -> Callable[..., list[np.ndarray]] | None:
    """With inputs and outputs in the subgraph's order. None if OpenVINO cannot run the model."""
    # Importing OpenVINO's converter, which nothing here needs, would send usage statistics.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino as ov

    graph, core = signature.subgraph, ov.Core()
    if graph.index:
        return None
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    try:
        model = core.read_model(path)
        model.reshape({n: ov.PartialShape(list(x.shape)) for n, x in enumerate(inputs)})
        compiled = core.compile_model(model, "CPU", settings)
        outputs = [compiled.output(graph.tensors[index].name) for index in graph.outputs]
        request = compiled.create_infer_request()
        request.infer(list(inputs))
    except Exception:  # Its front end has several classes of error, with no common base.
        return None

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = request.infer(arrays, share_inputs=True)
        return [results[output] for output in outputs]

    return run
