"""Philox4x32-10, the counter-based generator behind TensorFlow's random operators."""

from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import Expr, as_index

WORDS = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def random_words(position: te.Tensor, blocks: Expr, key: int, stream: int) -> te.Tensor:
    """`blocks` times WORDS uint32 values, from block `position` on. The seeds have 64 bits."""

    def body(k: Kernel, start: Array, out: Array) -> None:
        def block(number: Expr) -> None:
            counter = (start[0] + number).astype("uint64")
            words = [k.cell(word) for word in (*_halves(counter), *_constant_halves(stream))]
            keys = [k.cell(word) for word in _constant_halves(key)]
            with k.loop(_ROUNDS):
                (low0, high0), (low1, high1) = (
                    _halves(word.value.astype("uint64") * tirx.const(factor, "uint64"))
                    for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
                )
                first = high1 ^ words[1].value ^ keys[0].value
                third = high0 ^ words[3].value ^ keys[1].value
                for word, value in zip(words, k.hold([first, low1, third, low0]), strict=True):
                    word.value = value
                for part, step in zip(keys, _KEY_STEPS, strict=True):
                    # TVM tells LLVM that a 32-bit sum never wraps.
                    part.value = (as_index(part.value) + step).astype("uint32")
            for lane, word in enumerate(words):
                out[number * WORDS + lane] = word.value

        k.each(blocks, out.size * _ROUNDS, block)

    return extern("philox", [position], [([as_index(blocks * WORDS)], "uint32")], body)[0]


def _halves(value: Expr) -> tuple[Expr, Expr]:
    return value.astype("uint32"), (value >> tirx.const(32, "uint64")).astype("uint32")


def _constant_halves(value: int) -> list[Expr]:
    return [tirx.const((value >> shift) % 2**32, "uint32") for shift in (0, 32)]
