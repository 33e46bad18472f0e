"""DYNAMIC_UPDATE_SLICE as copies, which can leave the rest of a large tensor where it is."""

import contextlib

from tvm import tirx

from ...kernels.scalars import as_index, ravel
from .code import Code, word
from .program import PlacedTensor, Program, byte_size, is_same


def update_slice(
    program: Program,
    data: PlacedTensor,
    update: PlacedTensor,
    starts: PlacedTensor,
    out: PlacedTensor,
) -> None:
    # From the last axis that the update does not fill, its elements are one run in `out`.
    partial = [a for a, n in enumerate(update.shape) if not is_same(n, out.shape[a])]
    outer = update.shape[: max(partial, default=0)]

    def write(code: Code) -> None:
        if data.block.root is not out.block.root:
            code.copy(program.address(out), program.address(data), data.size)
        corner = []
        for axis, (whole, part) in enumerate(zip(out.shape, update.shape, strict=True)):
            start = tirx.min(word(program.address(starts), axis), as_index(whole - part))
            corner.append(code.let(tirx.max(start, 0)))
        with contextlib.ExitStack() as loops:
            inside = [loops.enter_context(code.loop(extent)) for extent in outer]
            inside += [0] * (len(corner) - len(outer))
            place = [a + b for a, b in zip(corner, inside, strict=True)]
            item = byte_size((), out.dtype)
            code.copy(
                program.address(out) + ravel(place, out.shape) * item,
                program.address(update) + ravel(inside, update.shape) * item,
                byte_size(update.shape[len(outer) :], out.dtype),
            )

    program.step(write, [data, update, starts, out])
    if data.block.root not in (update.block.root, starts.block.root):
        out.block.overwrites = data.block.root, program.now
        program.scope.in_place.append(out.block)
