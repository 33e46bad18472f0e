"""A language model with its caches carried: prefill, decode, and the tokens that it picks."""

import itertools
from functools import partial

import numpy as np

from examples import generate

from .runtimes import LITERT
from .timing import OURS, Ratio, Settings, Table, duration

_MODEL, _LAYERS = "smollm2_135m_dyn8.tflite", 30
_TOKENS = 32


class _LiteRTSignature:
    """Called as ours is. It passes the caches back in, as LiteRT's users do."""

    def __init__(self, runner, inputs, caches):
        self._runner, self.inputs, self._caches = runner, inputs, caches
        for name, detail in runner.get_input_details().items():
            if name.startswith("kv_cache"):
                caches[name] = np.zeros(detail["shape"], detail["dtype"])

    def __call__(self, **inputs):
        outputs = self._runner(**inputs, **self._caches)
        self._caches.update({name: outputs[name] for name in self._caches})
        return outputs


class _LiteRTModel:
    def __init__(self, path, threads, like):
        from ai_edge_litert.interpreter import Interpreter

        interpreter, caches = Interpreter(str(path), num_threads=threads), {}
        self.signatures = {
            key: _LiteRTSignature(interpreter.get_signature_runner(key), ours.inputs, caches)
            for key, ours in like.signatures.items()
        }


def main(settings: Settings) -> None:
    path = next((f / _MODEL for f in settings.folders if (f / _MODEL).is_file()), None)
    if path is None:
        print(f"{_MODEL} is missing: run `make models`")
        return
    ours = generate.load(str(path), _LAYERS, threads=settings.threads)
    models = {OURS: ours, LITERT: _LiteRTModel(path, settings.threads, ours)}
    prompt = np.load(path.with_suffix(".npz"))["in0"].ravel().tolist()
    picked = [
        list(itertools.islice(generate.generate(m, prompt), _TOKENS)) for m in models.values()
    ]
    same = next((n for n, (a, b) in enumerate(zip(*picked, strict=True)) if a != b), _TOKENS)
    print(f"The first {same} of {_TOKENS} tokens are LiteRT's.")
    table, weights = Table("Step"), np.ones(path.stat().st_size // 8, "int64")
    for key, tokens, start in [("prefill_128", prompt, 0), ("decode", picked[0][:1], len(prompt))]:
        inputs = generate.step_inputs(ours.signatures[key], tokens, start)
        runners = {name: partial(m.signatures[key], **inputs) for name, m in models.items()}
        seconds = settings.race({**runners, "read": weights.max})
        cells = {
            "Time": duration(seconds[OURS]),
            "vs LiteRT": Ratio(seconds[LITERT] / seconds[OURS]),
            "One thread's read of the weights": duration(seconds["read"]),
        }
        table.add(key, cells)
