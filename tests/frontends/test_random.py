import numpy as np

import relay_sparse as relay
from models.builder import ModelBuilder


def test_only_a_seeded_generator_repeats(tmp_path):
    b = ModelBuilder()
    content = b.build(
        *(b.op("RANDOM_UNIFORM", [500], out="float32", seed=seed) for seed in (7, 0, 0))
    )
    model = relay.compile(content)
    runs = [model()]
    model.reset_state()
    runs += [model(), relay.compile(content)()]
    mod, params = relay.frontend.from_tflite(content)
    relay.build(mod, "llvm", params=params).export_library(tmp_path / "random.so")
    runs += [relay.compile(tmp_path / "random.so")() for _ in range(2)]

    draws = np.array([list(run.values()) for run in runs])
    assert len(np.unique(draws[:, 0], axis=0)) == 1
    unseeded = draws[:, 1:].reshape(-1, 500)
    assert len(np.unique(unseeded, axis=0)) == len(unseeded)
    assert unseeded.min() >= 0 and unseeded.max() < 1
    assert abs(unseeded.mean() - 0.5) < 0.05  # Twelve standard deviations.
