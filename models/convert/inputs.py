"""Inputs for the converted models. It needs only NumPy and LiteRT, as the benchmarks use it too."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

VOCABULARY, FEATURES_PER_ROW, DENSE_FEATURES, WORDS = 20_000, 20, 13, 2_000


def sparse_features(batch: int, vocabulary: int = VOCABULARY) -> dict[str, np.ndarray]:
    """One batch of sparse features, in each of the forms that the `features_*` models take."""
    rng = np.random.default_rng(batch)
    padded = np.sort([rng.choice(vocabulary, FEATURES_PER_ROW, False) for _ in range(batch)])
    rows, places = np.indices(padded.shape).reshape(2, -1)
    return {
        "padded": padded,
        "ids": padded.ravel(),
        "indices": np.column_stack([rows, padded[rows, places]]),
        "segments": rows.astype("int32"),
        "splits": np.arange(0, padded.size + 1, FEATURES_PER_ROW),
        "values": rng.random(padded.size, "float32"),
        "dense": rng.random((batch, DENSE_FEATURES), "float32"),
        "dense_shape": np.array([batch, vocabulary]),
        "text": (padded % (WORDS * 5 // 4)).astype("S"),
    }


def save_inputs(model: Path, arrays: Mapping[str, np.ndarray], key: str | None = None) -> None:
    """Write NAME.npz, or NAME.KEY.npz, under the signature's names, quantised as needed."""
    runner = Interpreter(model_path=str(model)).get_signature_runner(key)
    stored = {}
    for name, details in runner.get_input_details().items():
        stored[name] = arrays[name]
        scale, zero_point = details["quantization"]
        if scale:
            limits = np.iinfo(details["dtype"])
            steps = np.rint(arrays[name] / scale) + zero_point
            stored[name] = steps.clip(limits.min, limits.max).astype(limits.dtype)
    np.savez_compressed(model.with_suffix(f".{key}.npz" if key else ".npz"), **stored)
