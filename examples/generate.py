"""Generate text with a language model that `litert-torch export_hf` wrote.

pip install tokenizers
python examples/generate.py model.tflite HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time"
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import relay_sparse as relay

_HIDDEN = np.float32(-1e30)


def load(path: str, layers: int, **options: Any) -> Any:
    """Each cache is returned under the name that it is passed by, and is updated in place."""
    caches = [f"kv_cache_{kind}_{layer}" for kind in "kv" for layer in range(layers)]
    return relay.compile(path, carry={name: name for name in caches}, **options)


def step_inputs(signature: Any, tokens: Sequence[int], start: int) -> dict[str, np.ndarray]:
    """For `tokens` at positions from `start` on, padded to the signature's length."""
    *_, length, context = next(spec.shape for spec in signature.inputs if spec.alias == "mask")
    if start + length > context:
        raise ValueError(f"the model's cache holds only {context} tokens")
    positions = np.arange(start, start + length, dtype="int32")
    return {
        "tokens": np.pad(np.array(tokens, "int32"), (0, length - len(tokens)))[None],
        "input_pos": positions,
        "mask": np.where(np.arange(context) > positions[:, None], _HIDDEN, 0)[None, None],
    }


def generate(model: Any, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token, again and again."""
    key = next(key for key in model.signatures if key.startswith("prefill"))
    prefill, decode = model.signatures[key], model.signatures["decode"]
    *known, token = prompt
    length = int(key.removeprefix("prefill_"))
    for start in range(0, len(known), length):
        prefill(**step_inputs(prefill, known[start : start + length], start))
    for position in itertools.count(len(known)):
        token = int(decode(**step_inputs(decode, [token], position))["logits"].argmax())
        yield token


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate text with a TFLite language model.")
    parser.add_argument("model")
    parser.add_argument("tokenizer", help="its name on huggingface.co")
    parser.add_argument("prompt")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(options.tokenizer)
    tokens = generate(load(options.model, options.layers), tokenizer.encode(options.prompt).ids)
    print(options.prompt + tokenizer.decode(list(itertools.islice(tokens, options.tokens))))


if __name__ == "__main__":
    main()
