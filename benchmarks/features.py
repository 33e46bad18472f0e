"""Sparse features: `python -m benchmarks.features [SECONDS for each runtime and case]`.

Each model is converted afresh, built once with its sizes open, and timed from NumPy to NumPy on one
thread. Its answers are checked first.
"""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import relay_sparse as relay
from models.builder import ModelBuilder
from models.convert.catalogue import FEATURE_MODELS, FLEX_FEATURE_MODELS
from models.convert.inputs import FEATURES_PER_ROW, sparse_features
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import match_inputs
from relay_sparse.tools.bench import resident_bytes
from relay_sparse.tools.conformance import litert, samples

from .timing import OURS, Ratio, Settings, Table, duration

VOCABULARY, UNITS, BATCHES = 50_000, 32, (1, 50)
GROWING, GROWING_UNITS = (10**3, 10**5, 10**7), 2
# Makes a peer's call for a request, which it gets by name and in the subgraph's order.
Peer = Callable[[dict[str, np.ndarray], Sequence[np.ndarray]], Callable[[], Any]]


def _compile(content: bytes) -> Any:
    specs = samples.input_specs(read_model(content).signature(None))
    shapes = dict(enumerate(spec.shape for spec in specs))
    return relay.compile(content, cache=False, threads=1, shape_dict=shapes)


def _litert(content: bytes) -> Peer:
    def prepare(_named: Any, inputs: Sequence[np.ndarray]) -> Callable[[], Any]:
        signature = read_model(content).signature(None)
        interpreter = litert.Interpreter(content, signature, [x.shape for x in inputs])
        return lambda: interpreter(*inputs)[0]

    return prepare


def _tensorflow(tf: Any, function: Callable[..., Any], specs: Sequence[Any]) -> Peer:
    traced = tf.function(function, input_signature=specs, autograph=False).get_concrete_function()

    def prepare(named: dict[str, np.ndarray], _inputs: Any) -> Callable[[], Any]:
        tensors = [tf.constant(named[spec.name]) for spec in specs]
        return lambda: traced(*tensors).numpy()

    return prepare


def _race(settings: Settings, table: Table, name: str, content: bytes, peer: Peer) -> None:
    model = _compile(content)
    for batch in BATCHES:
        named = sparse_features(batch, VOCABULARY)
        inputs = match_inputs(named, model.inputs)
        runners = {OURS: lambda inputs=inputs: model(*inputs), "peer": peer(named, inputs)}
        np.testing.assert_allclose(runners[OURS]()[0], runners["peer"](), atol=1e-4, err_msg=name)
        times = settings.race(runners)
        cells = {key: duration(seconds) for key, seconds in times.items()}
        label = f"{name.removeprefix('features_')}, batch {batch}"
        table.add(label, cells | {"speed-up": Ratio(times["peer"] / times[OURS])})


def beside_peers(settings: Settings) -> None:
    import tensorflow as tf

    from models.convert.embeddings import Embeddings, converted, scorer

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    embeddings = Embeddings(VOCABULARY, UNITS)
    for title, names in (("LiteRT", FEATURE_MODELS), ("TensorFlow", FLEX_FEATURE_MODELS)):
        table = Table(f"{VOCABULARY:,} x {UNITS}, beside {title}")
        for name in names:
            content = converted(embeddings, name)
            is_flex = name in FLEX_FEATURE_MODELS
            peer = _tensorflow(tf, *scorer(embeddings, name)) if is_flex else _litert(content)
            _race(settings, table, name, content, peer)
        table.close()


def _to_dense(b: ModelBuilder, weights: np.ndarray, indices: Any, dense_shape: Any) -> Any:
    dense = b.op("SPARSE_TO_DENSE", indices, dense_shape, 1.0, 0.0, out="float32")
    return b.op("FULLY_CONNECTED", dense, weights, None)


def _one_hot(b: ModelBuilder, weights: np.ndarray, padded: Any) -> Any:
    hot = b.op("ONE_HOT", padded, weights.shape[1], 1.0, 0.0, out="float32", axis=-1)
    return b.op("FULLY_CONNECTED", b.op("SUM", hot, [1]), weights, None)


def _segment_sum(b: ModelBuilder, weights: np.ndarray, ids: Any, segments: Any) -> Any:
    return b.op("SEGMENT_SUM", b.op("GATHER", weights.T, ids), segments)


def _one_size(settings: Settings, spelling: Callable[..., Any], vocabulary: int) -> str:
    weights = np.random.default_rng(0).random((GROWING_UNITS, vocabulary), "float32")
    named, b = sparse_features(BATCHES[-1], vocabulary), ModelBuilder()
    arrays = {key: named[key] for key in list(inspect.signature(spelling).parameters)[2:]}
    shapes = {
        key: [2] if key == "dense_shape" else [None, *x.shape[1:]] for key, x in arrays.items()
    }
    inputs = [b.input(shapes[key], str(x.dtype)) for key, x in arrays.items()]
    model = _compile(b.build(spelling(b, weights, *inputs)))
    before = resident_bytes()
    answer = model(*arrays.values())[0]
    added = resident_bytes() - before
    np.testing.assert_allclose(answer, weights.T[named["padded"]].sum(1), 1e-5)
    seconds = settings.race({OURS: lambda: model(*arrays.values())})[OURS]
    return f"{duration(seconds)}, {added // 1024} KiB"


def by_vocabulary(settings: Settings) -> None:
    request = f"{BATCHES[-1]} rows of {FEATURES_PER_ROW} ids"
    table = Table(f"{request}: time, and memory that the first request adds")
    for spelling in (_to_dense, _one_hot, _segment_sum):
        cells = {f"{size:,}": _one_size(settings, spelling, size) for size in GROWING}
        table.add(spelling.__name__.lstrip("_"), cells)


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    chosen = Settings(threads=1, seconds=float(sys.argv[1]) if sys.argv[1:] else 0.1)
    beside_peers(chosen)
    by_vocabulary(chosen)
