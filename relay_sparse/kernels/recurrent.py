"""Recurrent cells, each as one loop over time.

The products with the input do not depend on the state, so the caller computes them beforehand for
all steps. Matrices are stored with the output last, which lets their products vectorise.
For a single step the caller computes the product with the state too, and passes no "recurrent".
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from . import fixed_point
from .builder import Array, Kernel, extern
from .scalars import Expr, as_index

Factor = tuple[int, int]  # From `fixed_point.split_factor`.
Arrays = Mapping[str, Array]
Step = Callable[[Kernel, Arrays], None]
# Of a matrix. Each sum is then loaded and stored once for that many products.
_ROWS_AT_ONCE = 4


def scan(step: Step, tensors: Mapping[str, te.Tensor], states: Sequence[str]) -> list[te.Tensor]:
    """The first of `states` after every step, as [time, batch, size]; then each final state.

    `tensors["inputs"]` is [time, batch, size] and a state is [batch, size]. `step` sees one row of
    each under the same name, and updates the states in place.
    """
    time, batch, _ = tensors["inputs"].shape
    per_step = [name for name in ("inputs", "recurrent_sums") if name in tensors]
    finals = [(list(tensors[name].shape), str(tensors[name].dtype)) for name in states]

    def body(k: Kernel, *arrays: Array) -> None:
        given = dict(zip(tensors, arrays, strict=False))
        history, *lasts = arrays[len(tensors) :]

        def sequence(b: Expr) -> None:
            rows = {
                name: k.scratch(given[name].shape[-1:], given[name].dtype, name)
                for name in (*per_step, *states)
            }
            for name in states:
                with k.loop(rows[name].size) as i:
                    rows[name][i] = given[name][b, i]
            with k.loop(history.shape[0]) as t:
                for name in per_step:
                    with k.loop(rows[name].size) as i:
                        rows[name][i] = given[name][t, b, i]
                step(k, {**given, **rows})
                with k.loop(history.shape[2]) as i:
                    history[t, b, i] = rows[states[0]][i]
            for name, last in zip(states, lasts, strict=True):
                with k.loop(rows[name].size) as i:
                    last[b, i] = rows[name][i]

        k.each(history.shape[1], history.size * given["inputs"].shape[2], sequence)

    outputs = [([time, batch, finals[0][0][1]], finals[0][1]), *finals]
    return extern("recurrence", list(tensors.values()), outputs, body)


def _sums(k: Kernel, element: Callable[[Expr], Expr], matrix: Array, dtype: str) -> Array:
    """vector @ matrix, where the vector's elements are `element(row)`."""
    rows, columns = matrix.shape
    sums = k.scratch([columns], dtype, "sums")
    with k.loop(columns) as column:
        sums[column] = 0

    def add(first: Expr, count: int) -> None:
        factors = k.hold([element(first + row) for row in range(count)])
        if dtype != "float32":  # Nine bits; a CPU multiplies those faster when it knows.
            factors = [factor.astype("int16").astype(dtype) for factor in factors]
        with k.loop(columns) as column:
            terms = (x * matrix[first + row, column].astype(dtype) for row, x in enumerate(factors))
            sums[column] = sum(terms, sums[column])

    groups, rest = divmod(rows, _ROWS_AT_ONCE)
    if groups:
        with k.loop(groups) as group:
            add(group * _ROWS_AT_ONCE, _ROWS_AT_ONCE)
    if rest:
        add(groups * _ROWS_AT_ONCE, rest)
    return sums


@dataclass(frozen=True)
class FloatCell:
    """A cell with float state. A matrix NAME that has NAME_scales beside it is int8."""

    activation: Callable[[Expr], Expr]
    asymmetric: bool
    cell_clip: float = 0
    projection_clip: float = 0

    def _add_product(self, k: Kernel, a: Arrays, vector: Array, name: str, out: Array) -> None:
        if name not in a:
            return
        if f"{name}_scales" not in a:
            sums = _sums(k, vector.load, a[name], "float32")
            with k.loop(out.size) as i:
                out[i] += sums[i]
            return
        low, high = k.cell(tirx.const(0.0)), k.cell(tirx.const(0.0))
        with k.loop(vector.size) as i:
            low.value, high.value = tirx.min(low.value, vector[i]), tirx.max(high.value, vector[i])
        scale, zero_point = k.hold(
            fixed_point.dynamic_range(low.value, high.value, self.asymmetric)
        )

        def steps(i: Expr) -> Expr:
            stored = fixed_point.quantize_dynamic(vector[i], scale, zero_point)
            return stored.astype("int32") - zero_point

        sums = _sums(k, steps, a[name], "int32")
        with k.loop(out.size) as i:
            out[i] += sums[i].astype("float32") * (scale * a[f"{name}_scales"][i])

    def rnn(self, k: Kernel, a: Arrays) -> None:
        self._add_product(k, a, a["output"], "recurrent", a["inputs"])
        with k.loop(a["output"].size) as i:
            a["output"][i] = self.activation(a["inputs"][i])

    def lstm(self, k: Kernel, a: Arrays) -> None:
        """The gates lie side by side: input (unless coupled to forget), forget, cell, output."""
        gates, cell, output = a["inputs"], a["cell"], a["output"]
        size, count = cell.size, gates.size // cell.size
        self._add_product(k, a, output, "recurrent", gates)

        def finish(gate: int) -> None:
            start, is_cell_gate = gate * size, gate == count - 2
            if "peephole" in a and not is_cell_gate:
                with k.loop(size) as i:
                    gates[start + i] += a["peephole"][start + i] * cell[i]
            if "norm" in a:
                _normalize_floats(k, gates, start, size, a["norm"])
            with k.loop(size) as i:
                total = k.let(gates[start + i] + a["bias"][start + i])
                gates[start + i] = (self.activation if is_cell_gate else tirx.sigmoid)(total)

        for gate in range(count - 1):
            finish(gate)
        with k.loop(size) as i:
            forget, candidate = (gates[(count - back) * size + i] for back in (3, 2))
            admit = gates[i] if count == 4 else 1 - forget
            cell[i] = _clipped(cell[i] * forget + admit * candidate, self.cell_clip)
        finish(count - 1)
        hidden = k.scratch([size], "float32", "hidden") if "projection" in a else output
        with k.loop(size) as i:
            hidden[i] = gates[(count - 1) * size + i] * self.activation(cell[i])
        if "projection" in a:
            with k.loop(output.size) as i:
                output[i] = a["projection_bias"][i]
            self._add_product(k, a, hidden, "projection", output)
            with k.loop(output.size) as i:
                output[i] = _clipped(output[i], self.projection_clip)


def _clipped(value: Expr, limit: float) -> Expr:
    return fixed_point.clamp(value, -limit, limit) if limit > 0 else value


def _normalize_floats(k: Kernel, gates: Array, start: int, size: int, weights: Array) -> None:
    mean, squares = k.cell(tirx.const(0.0)), k.cell(tirx.const(0.0))
    with k.loop(start, start + size) as i:
        mean.value += gates[i]
    mean.value /= size
    with k.loop(start, start + size) as i:
        gates[i] -= mean.value
        squares.value += gates[i] * gates[i]
    with k.loop(start, start + size) as i:
        gates[i] = gates[i] / tirx.sqrt(squares.value / size + 1e-8) * weights[i]


@dataclass(frozen=True)
class IntegerGate:
    """The factors from each of a gate's sums to its 16-bit scale."""

    input: Factor
    recurrent: Factor
    peephole: Factor | None
    norm: Factor | None
    variance_guard: int


@dataclass(frozen=True)
class IntegerCell:
    """An LSTM with int8 output and int16 cell state, whose scale is 2^`cell_exponent`.

    The tables "logistic", "gate_tanh" and "cell_tanh" come from `transcendental`.
    """

    gates: Sequence[IntegerGate]
    cell_exponent: int
    hidden: Factor
    hidden_zero_point: int
    output_zero_point: int
    projection: Factor | None
    cell_clip: int
    projection_clip: int

    def lstm(self, k: Kernel, a: Arrays) -> None:
        gates, cell, output = a["inputs"], a["cell"], a["output"]
        size, count = cell.size, len(self.gates)

        def centred(i: Expr) -> Expr:
            return output[i].astype("int32") - self.output_zero_point

        is_given = "recurrent_sums" in a
        recurrent = a["recurrent_sums"] if is_given else _sums(k, centred, a["recurrent"], "int32")

        def finish(position: int) -> None:
            gate, start = self.gates[position], position * size
            with k.loop(start, start + size) as i:
                # With a layer norm, the bias is added after normalising.
                total = gates[i] if gate.norm else gates[i] + a["bias"][i]
                gates[i] = _int16(fixed_point.rescale(total, *gate.input))
                gates[i] = _int16(gates[i] + fixed_point.rescale(recurrent[i], *gate.recurrent))
                if gate.peephole:
                    seen = as_index(a["peephole"][i]) * as_index(cell[i - start])
                    gates[i] = _int16(gates[i] + fixed_point.rescale(seen, *gate.peephole))
            if gate.norm:
                _normalize_integers(k, a, start, size, gate.norm, gate.variance_guard)
            table = a["gate_tanh" if position == count - 2 else "logistic"]
            with k.loop(start, start + size) as i:
                gates[i] = _look_up(table, gates[i])

        for position in range(count - 1):
            finish(position)
        with k.loop(size) as i:
            forget, candidate = (gates[(count - back) * size + i] for back in (3, 2))
            admit = gates[i] if count == 4 else 2**15 - 1 - forget
            kept = fixed_point.shift_half_away(forget * cell[i].astype("int32"), 15)
            added = fixed_point.shift_half_away(admit * candidate, 30 + self.cell_exponent)
            cell[i] = _clipped(_int16(kept + added), self.cell_clip).astype("int16")
        finish(count - 1)

        def hidden(i: Expr, zero_point: int) -> Expr:
            opened = gates[(count - 1) * size + i] * _look_up(a["cell_tanh"], cell[i])
            return fixed_point.saturate(
                fixed_point.rescale(opened, *self.hidden) + zero_point, "int8"
            )

        if self.projection is None:
            with k.loop(size) as i:
                output[i] = hidden(i, self.hidden_zero_point)
            return
        shift = self.hidden_zero_point  # LiteRT subtracts it here, and adds it back in the product.
        sums = _sums(
            k, lambda i: hidden(i, -shift).astype("int32") + shift, a["projection"], "int32"
        )
        with k.loop(output.size) as i:
            steps = fixed_point.rescale(sums[i] + a["projection_bias"][i], *self.projection)
            stored = fixed_point.saturate(steps + self.output_zero_point, "int8")
            output[i] = _clipped(stored, self.projection_clip)


def _int16(value: Expr) -> Expr:
    return fixed_point.saturate(value, "int16").astype("int32")


def _look_up(table: Array, value: Expr) -> Expr:
    return table[as_index(value) + 2**15].astype("int32")


def _normalize_integers(
    k: Kernel, a: Arrays, start: int, size: int, factor: Factor, variance_guard: int
) -> None:
    gates, mean, variance = a["inputs"], k.cell(0), k.cell(0)
    with k.loop(start, start + size) as i:
        mean.value += as_index(gates[i])
        variance.value += as_index(gates[i] * gates[i])
    mean.value = tirx.truncdiv(mean.value * 1024, size)
    variance.value = tirx.truncdiv(
        variance.value * (2**20 // size) - mean.value * mean.value, 2**20
    )
    variance.value = tirx.Select(variance.value < 1, as_index(variance_guard), variance.value)
    inverse = _inverse_square_root(k, variance.value)
    with k.loop(start, start + size) as i:
        value = k.cell(fixed_point.rescale(1024 * as_index(gates[i]) - mean.value, *inverse))
        value.value = value.value * as_index(a["norm"][i]) + as_index(a["bias"][i])
        value.value = fixed_point.shift_half_away(value.value, 10)
        gates[i] = _int16(fixed_point.rescale(value.value, factor[0], factor[1] + 12))


def _inverse_square_root(k: Kernel, value: Expr) -> list[Any]:
    """1 / sqrt(value) as a multiplier and an exponent, by LiteRT's five Newton steps in Q3.28."""

    def times(a: Expr, b: Expr) -> Expr:
        return fixed_point.shift_half_up(as_index(a) * as_index(b), 31)

    def scaled(a: Expr, bits: int) -> Expr:
        return as_index(fixed_point.saturate(a << bits, "int32"))

    x, exponent = k.cell(value), k.cell(-11)
    with k.repeat_while(x.value >= 2**29):
        x.value, exponent.value = x.value >> 2, exponent.value - 1
    with k.repeat_while(x.value < 2**27):
        x.value, exponent.value = x.value << 2, exponent.value + 1
    x.value = fixed_point.shift_half_away(x.value >> 1, 1)
    root = k.cell(2**28)
    with k.loop(5):
        (cube,) = k.hold([scaled(times(times(root.value, root.value), root.value), 6)])
        root.value = scaled(times(3 * 2**27, root.value) - times(x.value, cube), 3)
    multiplier = times(root.value, round(2**30.5)) << tirx.max(exponent.value, 0)
    is_tiny = value <= 1
    return k.hold(
        [
            tirx.Select(is_tiny, as_index(2**31 - 1), multiplier),
            tirx.Select(is_tiny, as_index(0), tirx.min(exponent.value, 0)),
        ]
    )
