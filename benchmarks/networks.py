"""Real vision models beside LiteRT and OpenVINO: latency, build time and memory."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from models.builder import serialize
from models.fetch import fetch
from relay_sparse.errors import UnsupportedOperatorError
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import random_inputs
from relay_sparse.tools import bench as measure

from . import runtimes
from .timing import OURS, Ratio, Settings, Table

# No kernel or threshold is tuned on these models, nor on the pruned ones at these sizes.
HELD_OUT = (
    "coco_ssd_mobilenet_v1_1.0_quant_2018_06_29",
    "face_landmark",
    "hand_landmark_full",
    "mobilenet_v1_0.25_224_1_default_1",
    "vww_96_float",
)
HELD_OUT_SIDES = (160, 320)
_SMALLEST_IMAGE = 32
_WIDEST_FILTER = 5


@dataclass(frozen=True)
class Case:
    name: str
    content: bytes


def _resized(content: bytes, side: int) -> bytes:
    """A detector for square images of another size, with the same weights."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, source = model.subgraphs[0], read_model(content).subgraphs[0]
    image = graph.tensors[graph.inputs[0]]
    scale = side / image.shape[1]
    for operator in source.operators:
        if operator.opcode in ("RESIZE_BILINEAR", "RESHAPE") and len(operator.inputs) > 1:
            old = source.tensors[operator.inputs[1]].data
            new = old * scale if operator.opcode != "RESHAPE" else np.array([1, -1, old[-1]])
            buffer = model.buffers[graph.tensors[operator.inputs[1]].buffer]
            buffer.data = new.round().astype("int32").view("uint8")
    for index in [*graph.inputs, *(op.outputs[0] for op in source.operators)]:
        shape = graph.tensors[index].shape = list(graph.tensors[index].shape)
        if len(shape) == 4 and shape[0] == 1 and shape[1] > _WIDEST_FILTER:
            shape[1:3] = (round(extent * scale) for extent in shape[1:3])
    return serialize(model)


def _cases(path: Path) -> Iterator[tuple[str, Case]]:
    """(table, case) for each way to time a file; none unless it takes one image."""
    content = path.read_bytes()
    graph = read_model(content).signature(None).subgraph
    shape = graph.tensors[graph.inputs[0]].shape
    convolutions = [op for op in graph.operators if op.opcode == "CONV_2D"]
    if not convolutions or len(shape) != 4 or sorted(shape)[2] < _SMALLEST_IMAGE:
        return
    if graph.tensors[convolutions[0].inputs[0]].quantization:
        family = "Quantised"
    elif any(tensor.sparsity for tensor in graph.tensors):
        family = "Pruned"
        for side in HELD_OUT_SIDES:
            yield "Pruned, held out", Case(f"{path.stem} at {side}", _resized(content, side))
    else:
        family = "Dense"
    yield family + ", held out" * (path.stem in HELD_OUT), Case(path.stem, content)


def _measure(case: Case, settings: Settings) -> dict[str, object]:
    started = time.perf_counter()
    library = runtimes.build(case.content, settings.threads)
    with tempfile.TemporaryDirectory() as folder:
        model, exported = Path(folder, "model.tflite"), Path(folder, "model.so")
        library.export_library(exported)
        build_seconds = time.perf_counter() - started
        model.write_bytes(case.content)
        inputs = random_inputs(library.manifest.inputs)
        memory = [
            measure.library_memory(exported, inputs, settings.threads),
            measure.litert_memory(model, None, inputs, settings.threads),
        ]
        openvino = runtimes.openvino(model, inputs, settings.threads)
    runners = runtimes.contestants(case.content, library, inputs, settings.threads)
    if openvino:
        runners["OpenVINO"] = openvino
    times = settings.race(runners)
    return runtimes.against_litert(times) | {
        "vs OpenVINO": Ratio(times["OpenVINO"] / times[OURS]) if openvino else "",
        "build": f"{build_seconds:.0f} s",
        "MB, ours / LiteRT": " / ".join(f"{size / 1e6:.1f}" for size in memory),
    }


def main(settings: Settings) -> None:
    paths = sorted(settings.models.glob("*.tflite")) if settings.models else fetch()
    tables: dict[str, list[Case]] = {}
    for path in paths:
        for title, case in _cases(path):
            if settings.includes(case.name):
                tables.setdefault(title, []).append(case)
    for title, cases in sorted(tables.items()):
        table = Table(title)
        for case in cases:
            try:
                table.add(case.name, _measure(case, settings))
            except UnsupportedOperatorError:
                continue  # LiteRT cannot run MediaPipe's own operators either.
        table.close()
