"""The GPU that kernels are planned for.

The sizes are CUDA's. Every threshold is an estimate for a large card: none has been measured.
"""

import dataclasses
from dataclasses import dataclass

from tvm.target import Target


@dataclass(frozen=True)
class Machine:
    # Sizes. Counts of threads are powers of two.
    warp_threads: int = 32
    block_threads: int = 256
    shared_bytes: int = 48 << 10  # per block
    load_bytes: int = 16  # the widest load of one thread

    # Occupancy (estimates).
    resident_threads: int = 1 << 18  # threads that the card keeps in flight
    busy_sparse_threads: int = 1 << 17  # threads that hide the latency of a CSR product
    busy_dense_threads: int = 1 << 16  # threads that hide the latency of a dense layer
    local_bytes: int = 256  # per thread; a larger private array goes to global memory

    # Reductions and prefix sums (estimates).
    split_reduction_above: int = 64  # elements per thread that pay for a second launch
    scan_blocks: int = 1024  # blocks among which a prefix sum is divided

    # sparse_to_dense takes one launch, whose every block reads every entry, up to (estimates):
    tiled_entries: int = 4096  # entries
    tiled_reads: int = 1 << 21  # entries times blocks

    # A scatter searches its entries, and does not sort them, up to (estimates):
    searched_entries: int = 512  # entries
    searched_tests: int = 1 << 24  # entries times output elements

    # A CSR row gets blocks of its own above both of (estimates):
    long_row_entries: int = 128  # entries per thread along the row
    long_row_over_mean: int = 4  # times the mean row's entries
    long_row_blocks: int = 512  # blocks that share those rows

    # A pruned layer skips its zeros at this density or less, from either size up (estimates):
    sparse_density: float = 0.2  # share of the weights that are nonzero
    sparse_products: int = 1 << 25  # multiplications of the dense layer
    sparse_weights: int = 1 << 20  # weights


LARGE_CARD = Machine()


def machine_for(target: Target) -> Machine:
    limits = target.attrs
    return dataclasses.replace(
        LARGE_CARD,
        block_threads=min(LARGE_CARD.block_threads, int(limits["max_num_threads"])),
        shared_bytes=int(limits.get("max_shared_memory_per_block", LARGE_CARD.shared_bytes)),
    )
