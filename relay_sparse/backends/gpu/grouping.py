"""Prefix sums and a stable sort, from which the kernels that scatter take their order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tvm import tirx

from ...kernels.builder import Array
from ...kernels.grouping import bisect
from ...kernels.scalars import INDEX, Expr, as_index, ceil_div, larger, smaller, static
from .launch import DeviceKernel, Team, add_fields

_TERMS_PER_THREAD = 4
_DIGIT_BITS = 4
_KEYS_PER_THREAD = 16

# Called with a group inside a launch, it opens a loop over that group's entries, in order.
Members = Callable[[Expr], AbstractContextManager[Expr]]


def scan(
    k: DeviceKernel,
    count: Expr,
    term: Callable[[Expr], Expr],
    visit: Callable[[Expr, Expr], None],
) -> None:
    """Call `visit(i, the sum of the terms before i)` for each i. It may overwrite term i."""
    threads = k.machine.block_threads
    tile = threads * _TERMS_PER_THREAD
    blocks = smaller(larger(ceil_div(count, tile), 1), k.machine.scan_blocks)
    tiles = ceil_div(count, blocks * tile)
    totals = k.scratch([k.machine.scan_blocks], INDEX, "totals")

    def block_sum(thread: Expr, first: Expr, stop: Expr, load: Callable[[Expr], Expr]) -> Expr:
        """The sum of `load(i)` from `first` to `stop`. Only thread 0 gets it."""
        total = k.cell(0)
        with k.loop(ceil_div(stop - first - thread, threads)) as step:
            total.value += as_index(load(first + step * threads + thread))
        k.gather([total], add_fields, Team(thread, threads, threads))
        return total.value

    if static(blocks) != 1:
        with k.launch(blocks) as (block, thread):
            stop = smaller((block + 1) * tiles * tile, count)
            total = block_sum(thread, block * tiles * tile, stop, term)
            with k.when(thread == 0):
                totals[block] = total

    with k.launch(blocks) as (block, thread):
        sums = k.shared([threads], INDEX)
        # Thread 0 carries the sum of all that came before the tile.
        carry = k.cell(0 if static(blocks) == 1 else block_sum(thread, 0, block, totals.load))
        with k.loop(tiles) as number:
            first = (block * tiles + number) * tile + thread * _TERMS_PER_THREAD
            places = [first + offset for offset in range(_TERMS_PER_THREAD)]
            zero = as_index(0)
            terms = k.hold([tirx.if_then_else(i < count, as_index(term(i)), zero) for i in places])
            running = k.cell(sum(terms, tirx.Select(thread == 0, carry.value, zero)))
            for level in range(threads.bit_length() - 1):
                sums[thread] = running.value
                k.barrier()
                with k.when(thread >= 1 << level):
                    running.value += sums[thread - (1 << level)]
                k.barrier()
            sums[thread] = running.value
            k.barrier()
            carry.value = sums[threads - 1]
            k.barrier()
            for place, value in reversed(list(zip(places, terms, strict=True))):
                running.value -= value
                with k.when(place < count):
                    visit(place, running.value)


def sort_by(
    k: DeviceKernel, count: Expr, groups: Expr, key: Callable[[Expr], Expr]
) -> tuple[Callable[[Expr], Expr], Array]:
    """Radix-sort entries by `key(entry)`, from 0 to `groups`, which stands for none.

    Gives the entry at each place, and the place where each group starts.
    """
    size = larger(count, 1)
    # Each pass reads one of the two rows and writes the other.
    keys, entries = (k.scratch([2, size], INDEX, name) for name in ("keys", "entries"))
    chunks, digits = ceil_div(count, _KEYS_PER_THREAD), 1 << _DIGIT_BITS
    starts = k.scratch([digits, larger(chunks, 1)], INDEX, "starts")
    with k.grid(count) as entry:
        keys[0, entry], entries[0, entry] = as_index(key(entry)), entry

    shifts = range(0, 64, _DIGIT_BITS)
    passes = sum(as_index(as_index(groups) >> shift > 0) for shift in shifts)
    with k.loop(passes) as turn:
        source = turn % 2

        @contextmanager
        def chunk_keys(chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
            first = chunk * _KEYS_PER_THREAD
            with k.loop(first, smaller(first + _KEYS_PER_THREAD, count)) as i:
                yield i, k.hold([(keys[source, i] >> turn * _DIGIT_BITS) % digits])[0]

        with k.grid(chunks) as chunk:
            with k.loop(digits) as digit:
                starts[digit, chunk] = 0
            with chunk_keys(chunk) as (_, digit):
                starts[digit, chunk] += 1
        scan(k, digits * chunks, starts.load, starts.__setitem__)
        with k.grid(chunks) as chunk, chunk_keys(chunk) as (i, digit):
            (place,) = k.hold([starts[digit, chunk]])
            keys[1 - source, place] = keys[source, i]
            entries[1 - source, place] = entries[source, i]
            starts[digit, chunk] = place + 1

    bounds = k.scratch([groups + 1], INDEX, "bounds")
    with k.grid(groups + 1) as group:
        bounds[group] = bisect(k, count, lambda place: keys[passes % 2, place] < group)
    return lambda place: entries[passes % 2, place], bounds


def group_by(k: DeviceKernel, count: Expr, groups: Expr, key: Callable[[Expr], Expr]) -> Members:
    entry_at, bounds = sort_by(k, count, groups, key)

    @contextmanager
    def members(group: Expr) -> Iterator[Expr]:
        with k.loop(bounds[group], bounds[group + 1]) as place:
            yield k.hold([entry_at(place)])[0]

    return members
