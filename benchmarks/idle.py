"""CPU time per call when calls are far apart, beside LiteRT's.

Each figure comes from a fresh process, since a thread pool is set up once in each.
"""

import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path

import relay_sparse as relay
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import random_inputs
from relay_sparse.tools import isolation
from relay_sparse.tools.conformance import litert

from .timing import Ratio, Settings, Table, duration

_CALLS = 20
_PAUSE_SECONDS = 0.1
_DEMO = Path(__file__).parent.parent / "models" / "demo.tflite"


def main(settings: Settings) -> None:
    table = Table("CPU time per call")
    for path in sorted(settings.models.glob("*.tflite")) if settings.models else [_DEMO]:
        if not settings.includes(path.stem):
            continue
        ours, theirs = (
            isolation.call(cpu_seconds, path, settings.threads, use_litert)
            for use_litert in (False, True)
        )
        for pattern in ours:
            cells = {"ours": duration(ours[pattern]), "LiteRT": duration(theirs[pattern])}
            table.add(
                f"{path.stem}, {pattern}", cells | {"ratio": Ratio(theirs[pattern] / ours[pattern])}
            )
    table.close()


def cpu_seconds(path: Path, threads: int, use_litert: bool) -> dict[str, float]:
    model = relay.compile(path, threads=threads)
    inputs = random_inputs(model.inputs)
    if use_litert:
        entry, shapes = read_model(path).signature(None), [array.shape for array in inputs]
        model = litert.Interpreter(path.read_bytes(), entry, shapes, threads=threads)
    call = functools.partial(model, *inputs)

    def on_a_new_thread() -> None:
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    return {"10 calls a second": _spaced(call), "a thread per call": _spaced(on_a_new_thread)}


def _spaced(call: Callable[[], object]) -> float:
    call()
    time.sleep(1)
    before = time.process_time()
    for _ in range(_CALLS):
        call()
        time.sleep(_PAUSE_SECONDS)
    return (time.process_time() - before) / _CALLS
