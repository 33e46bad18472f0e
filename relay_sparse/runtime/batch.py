"""Runs a model over many input files, overlapping loading, inference and saving."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .array_files import match_inputs, write_arrays
from .engine import DependencyEngine, Variable
from .model import CompiledModel

# Enough to keep the three stages busy. More would only hold more arrays in memory.
_FILES_IN_FLIGHT = 4


@dataclass
class Job:
    source: Path
    destination: Path | None
    error: Exception | None = None
    data: Any = None


def run_files(
    model: CompiledModel, sources: Sequence[Path], output_folder: Path | None = None
) -> Iterator[Job]:
    """Yield each file's job when it is done, in order. A bad file does not stop the others.

    The outputs of NAME.npy or NAME.npz go to NAME.npz. Each file starts from the initial state.
    """
    jobs = [Job(path, output_folder and output_folder / f"{path.stem}.npz") for path in sources]
    _check_destinations(jobs)

    def load(job: Job) -> Any:
        return match_inputs(job.source, model.inputs)

    def infer(job: Job) -> Any:
        model.reset_state()
        return inference.submit(model, *job.data).result()

    def save(job: Job) -> None:
        if job.destination:
            write_arrays(job.destination, job.data)

    def attempt(stage: Any, job: Job) -> None:
        # Raising would cancel every later file, since all write the model's variable.
        try:
            job.data = None if job.error else stage(job)
        except Exception as error:
            job.error = error

    # Each thread that runs a model gets a pool of workers, so only one thread does.
    with ThreadPoolExecutor(1) as inference, DependencyEngine(workers=3) as engine:
        the_model = engine.new_variable("model")
        waiting: deque[tuple[Job, Variable]] = deque()
        for job in jobs:
            data = engine.new_variable(job.source.name)
            engine.push(partial(attempt, load, job), writes=[data])
            engine.push(partial(attempt, infer, job), writes=[data, the_model])
            engine.push(partial(attempt, save, job), reads=[data])
            waiting.append((job, data))
            while waiting and (len(waiting) >= _FILES_IN_FLIGHT or job is jobs[-1]):
                oldest, its_data = waiting.popleft()
                engine.wait_for(its_data)
                yield oldest


def _check_destinations(jobs: Sequence[Job]) -> None:
    destinations = Counter(job.destination.resolve() for job in jobs if job.destination)
    folders = {path.parent for path in destinations}
    for job in jobs:
        if job.source.parent.resolve() in folders or job.source.resolve() in destinations:
            raise ValueError(f"outputs would be written among the inputs in {job.source.parent}")
        if job.destination and destinations[job.destination.resolve()] > 1:
            raise ValueError(f"two input files would both write {job.destination}; rename one")
