"""Real vision models beside LiteRT and OpenVINO: latency, build time and memory."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from models.fetch import fetch
from relay_sparse import measure
from relay_sparse.errors import UnsupportedOperatorError
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import random_inputs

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


@dataclass(frozen=True)
class Case:
    name: str
    content: bytes
    shapes: dict[int, tuple[int, ...]] | None = None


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
            resized = {0: (shape[0], side, side, shape[3])}
            yield "Pruned, held out", Case(f"{path.stem} at {side}", content, resized)
    else:
        family = "Dense"
    yield family + ", held out" * (path.stem in HELD_OUT), Case(path.stem, content)


def _measure(case: Case, settings: Settings) -> dict[str, object]:
    started = time.perf_counter()
    library = runtimes.build(case.content, settings.threads, case.shapes)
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
    runners = runtimes.contestants(case.content, library, inputs, settings.threads)
    if openvino := runtimes.openvino(case.content, inputs, settings.threads):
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
