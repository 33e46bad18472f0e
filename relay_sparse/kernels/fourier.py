"""The radix-2 fast Fourier transform."""

from tvm import te

from .builder import Array, Kernel, extern
from .scalars import Expr, as_index, product


def fourier_transform(data: te.Tensor, roots: te.Tensor, axis: int) -> te.Tensor:
    """The transform of `data`, whose last axis is (real, imaginary), along `axis`.

    The extent n of `axis` is a power of two; `roots` holds exp(-2 pi i k / n) for k < n / 2.
    """
    length = int(data.shape[axis])
    stages = length.bit_length() - 1

    def body(k: Kernel, source: Array, roots: Array, out: Array) -> None:
        inner = product(out.shape[axis + 1 : -1])

        def transform(line: Expr) -> None:
            def at(position: Expr) -> Expr:
                return ((line // inner * length + position) * inner + line % inner) * 2

            with k.loop(length) as i:
                mirrored = sum(((i >> bit) & 1) << (stages - 1 - bit) for bit in range(stages))
                for part in (0, 1):
                    out[at(mirrored) + part] = source[at(i) + part]
            with k.loop(stages) as stage, k.loop(length // 2) as pair:
                span = as_index(1) << stage
                offset = pair & (span - 1)
                first = k.let(at(2 * pair - offset))
                second = k.let(at(2 * pair - offset + span))
                root = k.let((offset << (stages - 1 - stage)) * 2)
                turned = [
                    k.let(out[second] * roots[root] - out[second + 1] * roots[root + 1]),
                    k.let(out[second] * roots[root + 1] + out[second + 1] * roots[root]),
                ]
                for part in (0, 1):
                    out[second + part] = out[first + part] - turned[part]
                    out[first + part] = out[first + part] + turned[part]

        k.each(product(out.shape[:axis]) * inner, out.size * stages, transform)

    return extern("fourier", [data, roots], [(list(data.shape), str(data.dtype))], body)[0]
