"""Follow the input of a product back to the sparse tensors that it is made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tvm import relax, te

from ...ir.graph import RESHAPES, Dataflow, Var, dtype_name, extents_of
from ...kernels import bags
from ...kernels.grouping import Duplicates, Strays
from ...kernels.scalars import Expr, is_float, product, provably_equal, static
from ...kernels.sparse_to_dense import OUT_OF_RANGE
from ...ops.bags import GROUP_ENTRIES, EntriesAttrs, extents, fields
from ...ops.hints import Hint, hinted_operands
from ...ops.sparse_tensors import ROW_COORDINATES
from ...ops.sparse_to_dense import checked_arguments, is_mostly_default
from .one_hot import hot_ids


class Entries(NamedTuple):
    splits: relax.Expr
    ids: relax.Expr
    weights: relax.Expr


@dataclass(frozen=True)
class Sparse:
    """Columns of a matrix whose rows are bags. What no entry sets holds `default`."""

    width: int
    emit: Callable[[relax.BlockBuilder], Entries]
    default: np.ndarray
    chain: tuple[Var, ...]  # the dense tensors that it stands for, from the first one built

    def mapped(
        self, change: Callable[[relax.BlockBuilder, Entries], relax.Expr], default: np.ndarray
    ) -> "Sparse":
        """The same entries with other weights."""

        def emit(builder: relax.BlockBuilder) -> Entries:
            entries = self.emit(builder)
            return entries._replace(weights=builder.emit(change(builder, entries)))

        return replace(self, emit=emit, default=default)


@dataclass(frozen=True)
class Dense:
    width: int
    value: relax.Expr


Part = Sparse | Dense


def is_source(graph: Dataflow, var: Var) -> bool:
    """Whether `var` is a dense tensor that is built from a few entries."""
    is_one_hot = hinted_operands(graph.values.get(var), Hint.ONE_HOT) is not None
    return is_one_hot or graph.op_name(var) in ("sparse.sparse_to_dense", "sparse.bincount")


class Tracer:
    """`refusals` says, for each tensor at which it had to stop, why."""

    def __init__(self, graph: Dataflow) -> None:
        self._graph = graph
        self.refusals: dict[Var, str] = {}
        self._traced: dict[tuple[Var, int], list[Part]] = {}

    def parts(self, var: Var, rows: Expr, width: int) -> list[Part]:
        """`var`, reshaped to [rows, width], as blocks of columns."""
        if (var, width) not in self._traced:
            self._traced[var, width] = self._trace(var, rows, width)
        return self._traced[var, width]

    def _trace(self, var: Var, rows: Expr, width: int) -> list[Part]:
        found: list[Part] | Part | str | None = None
        name = self._graph.op_name(var)
        if extents_of(var) is None and name != "sparse.sparse_to_dense":
            found = None
        elif is_source(self._graph, var):
            found = self._source(var, rows, width)
        elif name in (*RESHAPES, "flatten", "memory.view"):
            found = self._sparse_only(self._graph.values[var].args[0], rows, width)
        elif name == "concat":
            found = self._concatenation(var, rows, width)
        elif name == "astype":
            found = self._cast(var, rows, width)
        elif name in ("multiply", "divide"):
            found = self._scaled(var, rows, width)
        if isinstance(found, str):
            self.refusals[var] = found
        if found is None or isinstance(found, str):
            return [Dense(width, var)]
        return [
            replace(part, chain=(*part.chain, var)) if isinstance(part, Sparse) else part
            for part in (found if isinstance(found, list) else [found])
        ]

    def _sparse_only(self, var: Var, rows: Expr, width: int) -> list[Part] | None:
        parts = self.parts(var, rows, width)
        return parts if any(isinstance(part, Sparse) for part in parts) else None

    def _single(self, var: Var, rows: Expr, width: int) -> Sparse | None:
        first, *others = self.parts(var, rows, width)
        return first if isinstance(first, Sparse) and not others else None

    def _source(self, var: Var, rows: Expr, width: int) -> Sparse | str:
        graph, call = self._graph, self._graph.values[var]
        default = np.zeros([], dtype_name(var))
        if graph.op_name(var) == "sparse.sparse_to_dense":
            given = graph.constant(call.args[3])
            if given is None or not np.isfinite(given):
                return "its default is not a finite constant"
            if not is_mostly_default(call):
                return "its entries fill too much of it for skipping the rest to pay"
            default, attrs = given, EntriesAttrs(problem=OUT_OF_RANGE)

            def operands(builder: relax.BlockBuilder) -> list[relax.Expr]:
                return checked_arguments(builder, call)[:3]

        elif graph.op_name(var) == "sparse.bincount":
            attrs = call.attrs

            def operands(builder: relax.BlockBuilder) -> list[relax.Expr]:
                return list(call.args)

        elif hot := hot_ids(graph, var):
            attrs = EntriesAttrs(Duplicates.KEEP.value, Strays.ALL.value, "one_hot: a bad row")

            def operands(builder: relax.BlockBuilder) -> list[relax.Expr]:
                ids = builder.emit(relax.op.expand_dims(hot[0], -1))
                return [builder.emit(ROW_COORDINATES(ids)), var.ty.shape, hot[1]]

        else:
            return "its off value is not the constant 0"
        if extents_of(var) == []:
            return "it is a scalar"

        def emit(builder: relax.BlockBuilder) -> Entries:
            grouped = GROUP_ENTRIES(*operands(builder), extents(rows, width), attrs=attrs)
            return Entries(*fields(builder, grouped))

        return Sparse(width, emit, default, ())

    def _concatenation(self, var: Var, rows: Expr, width: int) -> list[Part] | str | None:
        call, shape = self._graph.values[var], extents_of(var) or []
        pieces = self._graph.values.get(call.args[0], call.args[0])
        if not isinstance(pieces, relax.Tuple) or call.attrs.axis is None:
            return None
        widths = [static((extents_of(piece) or [var])[-1]) for piece in pieces.fields]
        if call.attrs.axis % len(shape) != len(shape) - 1 or static(shape[-1]) != width:
            return "it is joined along another axis than the product's"
        parts = [
            part
            for piece, size in zip(pieces.fields, widths, strict=True)
            if size
            for part in self.parts(piece, rows, size)
        ]
        return parts if any(isinstance(part, Sparse) for part in parts) else None

    def _cast(self, var: Var, rows: Expr, width: int) -> Sparse | None:
        source, dtype = self._single(self._graph.values[var].args[0], rows, width), dtype_name(var)
        if source is None or dtype not in ("float32", "float64"):
            return None
        return source.mapped(
            lambda _, entries: relax.op.astype(entries.weights, dtype), source.default.astype(dtype)
        )

    def _scaled(self, var: Var, rows: Expr, width: int) -> Sparse | str | None:
        graph, (left, right) = self._graph, self._graph.values[var].args
        is_product = graph.op_name(var) == "multiply"
        shape = extents_of(var) or []
        for data, factor in [(left, right), (right, left)][: 1 + is_product]:
            is_whole = provably_equal(product(extents_of(data) or [0]), product(shape))
            source = self._single(data, rows, width) if is_whole else None
            if source is None or extents_of(factor) is None:
                continue
            known = graph.constant(factor)
            if not is_product:
                if known is None or not is_float(dtype_name(var)) or not np.all(abs(known) > 1e-30):
                    return "it is divided by something other than nonzero float constants"
                factor = relax.const(known := 1 / known, dtype_name(var))
            if known is not None and known.size == 1 and np.isfinite(known).all():
                number = relax.const(known.reshape([]), dtype_name(var))
                return source.mapped(
                    lambda _, entries, by=number: relax.op.multiply(entries.weights, by),  # type: ignore[misc]
                    source.default * known.reshape([]),
                )
            return _scaled_entries(source, factor, shape, rows)
        return None


def _scaled_entries(
    source: Sparse, factor: relax.Expr, shape: list[Expr], rows: Expr
) -> Sparse | str:
    """`source` times a factor for each column, or for each row."""
    *outer, last = extents_of(factor) or [1]
    is_per_row = static(product(outer)) != 1
    fits = not is_per_row or (static(last) == 1 and provably_equal(product(outer), rows))
    if source.default or static(shape[-1]) != source.width or not fits:
        return "its factor is not one per row or per column, or its default is not 0"

    def scale(builder: relax.BlockBuilder, entries: Entries) -> relax.Expr:
        factors = builder.emit(relax.op.reshape(factor, extents(rows if is_per_row else 1, last)))
        return builder.call_te(bags.scale, *entries, factors, primfunc_name_hint="scale_bags")

    return source.mapped(scale, source.default)


def dense_entries(builder: relax.BlockBuilder, matrix: relax.Expr) -> Entries:
    """A narrow dense matrix as bags that hold every column."""

    def every_column(matrix: te.Tensor) -> list[te.Tensor]:
        rows, width = matrix.shape
        return [
            te.compute([rows + 1], lambda row: row * width),
            te.compute([rows * width], lambda entry: entry % width),
            te.compute([rows * width], lambda entry: matrix(entry // width, entry % width)),
        ]

    return Entries(*fields(builder, builder.call_te(every_column, matrix)))
