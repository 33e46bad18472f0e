"""Single operators at sizes worth timing. Inputs come from a seed and answers from NumPy.

This file travels in the bundle, so only `expression` may use the compiler.
"""

import functools
from dataclasses import dataclass

import numpy as np

import relay_sparse as relay


@dataclass(frozen=True)
class Reduction:
    operator: str
    shape: tuple[int, ...]
    axis: int | None = None

    @property
    def name(self) -> str:
        return f"{self.operator}_{_size(self.shape)}_{'all' if self.axis is None else self.axis}"

    @property
    def bytes_moved(self) -> int:
        return 4 * int(np.prod(self.shape))

    @property
    def input_types(self):
        return [(self.shape, "float32")]

    def inputs(self):
        return [np.random.default_rng(0).random(self.shape, np.float32)]

    def expression(self, x):
        return getattr(relay, self.operator)(x, axis=self.axis)

    def answer(self, x):
        if self.operator == "sum":
            return x.sum(self.axis, np.float64).astype(np.float32)
        result = getattr(np, self.operator)(x, self.axis)
        return result.astype(np.int32) if self.operator == "argmax" else result

    def torch(self, torch, x):
        function = getattr(torch, {"max": "amax"}.get(self.operator, self.operator))
        return {"PyTorch": functools.partial(function, x, dim=self.axis)}


@dataclass(frozen=True)
class SparseToDense:
    shape: tuple[int, int]
    entries: int

    @property
    def name(self) -> str:
        return f"sparse_to_dense_{_size(self.shape)}_{self.entries}"

    @property
    def bytes_moved(self) -> int:
        return 4 * (self.shape[0] * self.shape[1] + 3 * self.entries)

    @property
    def input_types(self):
        return [((self.entries, 2), "int32"), ((self.entries,), "float32")]

    def inputs(self):
        random = np.random.default_rng(0)
        indices = random.integers(0, self.shape, (self.entries, 2), np.int32)
        return [indices, random.random(self.entries, np.float32)]

    def expression(self, indices, values):
        return relay.sparse_to_dense(indices, self.shape, values, relay.const(0.0))

    def answer(self, indices, values):
        last = np.full(self.shape, -1, np.int32)
        np.maximum.at(last, tuple(indices.T), np.arange(self.entries, dtype=np.int32))
        return np.append(values, np.float32(0))[last]

    def with_bad_index(self, indices, values):
        return [np.append(indices[1:], np.int32([[0, self.shape[1]]]), 0), values]

    def torch(self, torch, indices, values):
        columns = indices.T.long().contiguous()
        where = tuple(columns)

        def index_put():
            return torch.zeros(self.shape, device=values.device).index_put_(where, values)

        def in_order():
            torch.use_deterministic_algorithms(True)
            result = index_put()
            torch.use_deterministic_algorithms(False)
            return result

        torch.utils.deterministic.fill_uninitialized_memory = False
        matrix = torch.sparse_coo_tensor(columns, values, self.shape, check_invariants=False)
        # Only the first keeps the last duplicate; the second keeps any, and the third adds them.
        return {
            "PyTorch": in_order,
            "PyTorch, unordered": index_put,
            "PyTorch, to_dense": matrix.to_dense,
        }


@dataclass(frozen=True)
class Product:
    """sparse[rows, depth] @ dense[depth, columns]; a `layer` stores the dense sides transposed."""

    rows: int
    depth: int
    columns: int
    zeros: int  # percent
    skewed: bool = False
    layer: bool = False
    bound: int = 0  # How many of the inputs are constants of the library.

    @property
    def name(self) -> str:
        kind = "sparse_dense" if self.layer else "csrmm"
        size = _size((self.rows, self.depth, self.columns))
        return f"{kind}_{size}_{self.zeros}{'_skewed' * self.skewed}{'_bound' * (self.bound > 0)}"

    @property
    def bytes_moved(self) -> int:
        return 4 * (2 * self._entries + (self.rows + self.depth) * self.columns)

    @property
    def _entries(self) -> int:
        return self.rows * self.depth * (100 - self.zeros) // 100

    @property
    def input_types(self):
        dense = (self.columns, self.depth) if self.layer else (self.depth, self.columns)
        stored, pointers = (self._entries,), (self.rows + 1,)
        return [(stored, "float32"), (stored, "int32"), (pointers, "int32"), (dense, "float32")]

    def inputs(self):
        random = np.random.default_rng(0)
        scores = random.random((self.rows, self.depth), np.float32)
        if self.skewed:
            scores /= random.pareto(1.0, (self.rows, 1))
        kept = np.sort(np.argpartition(scores, self._entries, axis=None)[: self._entries])
        indptr = np.searchsorted(kept, np.arange(self.rows + 1) * self.depth)
        return [
            random.standard_normal(self._entries, np.float32),
            (kept % self.depth).astype(np.int32),
            indptr.astype(np.int32),
            random.standard_normal(self.input_types[3][0], np.float32),
        ]

    def expression(self, data, indices, indptr, dense):
        from relay_sparse.ops import csr

        form = csr.Product(dense_transposed=self.layer, out_transposed=self.layer)
        return csr.product(csr.Csr(data, indices, indptr), dense, form)

    def answer(self, data, indices, indptr, dense):
        matrix = np.zeros((self.rows, self.depth))
        matrix[np.repeat(np.arange(self.rows), np.diff(indptr)), indices] = data
        return (dense @ matrix.T if self.layer else matrix @ dense).astype(np.float32)

    def with_bad_index(self, data, indices, indptr, dense):
        return [data, np.append(indices[1:], np.int32(self.depth)), indptr, dense]

    def torch(self, torch, data, indices, indptr, dense):
        matrix = torch.sparse_csr_tensor(indptr, indices, data, (self.rows, self.depth))
        if self.layer:
            return {"PyTorch": lambda: (matrix @ dense.T).T}
        return {"PyTorch": lambda: matrix @ dense}

    def cupy(self, cupy, data, indices, indptr, dense):
        from . import cusparse

        out = cupy.empty(
            (self.columns, self.rows) if self.layer else (self.rows, self.columns), "f"
        )
        sides = (dense.T, out.T) if self.layer else (dense, out)
        products = cusparse.products(data, indices, indptr, *sides)
        return {name: lambda run=run: run() or out for name, run in products.items()}


def _size(shape) -> str:
    return "x".join(map(str, shape))


WORKLOADS = {
    workload.name: workload
    for workload in [
        *(Reduction(name, (10, 1027), 1) for name in ("sum", "argmax")),
        *(
            Reduction(name, (8192, 16384), axis)
            for name in ("sum", "max", "argmax")
            for axis in (None, 0, 1)
        ),
        Reduction("sum", (1 << 21, 64), 1),
        SparseToDense((64, 1024), 1000),
        SparseToDense((1024, 1024), 10_000),
        SparseToDense((4096, 4096), 1_000_000),
        SparseToDense((16384, 16384), 10_000),
        *(
            Product(*size, zeros)
            for size in [(1024, 1024, 1024), (4096, 4096, 128), (4096, 4096, 1024)]
            for zeros in (80, 90, 95)
        ),
        Product(4096, 4096, 1024, 90, skewed=True),
        Product(4096, 4096, 1024, 90, layer=True),
        Product(1024, 1024, 1024, 90, layer=True, bound=3),
        Product(8192, 8192, 1, 90),
    ]
}
