"""Shared by the importer's tests: models with many operators, run here and in LiteRT."""

import itertools

import numpy as np

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.frontends.reader import read_model
from relay_sparse.tools.conformance import litert
from relay_sparse.tools.conformance.rounding import PRODUCTS


class Case(ModelBuilder):
    """A model that remembers its inputs' values, and how near each output must be to LiteRT's."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.arrays = []
        self.open_shapes = {}
        self.slack = []
        self.kernels = None  # Set it to hold every output to one of LiteRT's kernel sets.

    def random(self, shape, dtype="float32", low=None, high=None):
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        if "float" in dtype:
            return np.asarray(self.rng.uniform(low or -2, high or 2, shape), dtype)
        limits = np.iinfo(dtype)
        low = max(limits.min, -30_000) if low is None else low
        high = min(limits.max, 30_000) if high is None else high
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def feed(self, values, dtype=None, open_axes=(), **details):
        """An input that holds `values`. Python integers are int32 and Python floats float32."""
        array = np.asarray(values)
        if not isinstance(values, np.ndarray):
            dtype = dtype or {"i": "int32", "f": "float32", "b": "bool"}[array.dtype.kind]
        array = np.asarray(array, dtype)
        shape = [None if axis in open_axes else size for axis, size in enumerate(array.shape)]
        self.open_shapes[len(self.arrays)] = shape
        self.arrays.append(array)
        return self.input(shape, "string" if array.dtype == object else str(array.dtype), **details)

    def data(self, shape, dtype="float32", low=None, high=None, **details):
        return self.feed(self.random(shape, dtype, low, high), **details)

    def quantized(self, dtype, scale, zero_point=0):
        return self.tensor(dtype=dtype, scale=scale, zero_point=zero_point)

    def check(self, opcode, *inputs, slack=0, **options):
        """Adds an operator whose outputs are compared; integers may be off by `slack`."""
        result = self.op(opcode, *inputs, **options)
        for tensor in result if isinstance(result, list) else [result]:
            self.expect(tensor, opcode, slack)
        return result

    def expect(self, tensor, label="", slack=0):
        self.output(tensor)
        self.slack.append((f"output {len(self.slack)}: {label}", slack))

    def compile(self):
        return relay.compile(self.build(), cache=False, shape_dict=self.open_shapes)

    def interpreter(self):
        content = self.build()
        signature, shapes = read_model(content).signature(None), [x.shape for x in self.arrays]
        return litert.Interpreter(content, signature, shapes, self.kernels or "builtin")

    def assert_matches(self, runs=1):
        """As in `check`, a product follows LiteRT's default, and the rest may follow its builtins.

        Several runs show that state is carried as LiteRT carries it.
        """
        model, content, calls = self.compile(), self.build(), [self.arrays] * runs
        signature = read_model(content).signature(None)
        actual = [list(model(*arrays).values()) for arrays in calls]

        def problems(kernel_sets):
            answers = litert.answers(content, signature, calls, kernel_sets)
            found = itertools.starmap(self._problems, zip(actual, answers, strict=True))
            return dict(itertools.chain(*found))

        graph = signature.subgraph
        products = {i for op in graph.operators if op.opcode in PRODUCTS for i in op.outputs}
        wrong = problems([self.kernels] if self.kernels else litert.ORACLE)
        if wrong and not self.kernels:
            unlike_builtin = problems(["builtin"])
            wrong = {
                position: problem
                for position, problem in wrong.items()
                if position in unlike_builtin or graph.outputs[position] in products
            }
        assert not wrong, "\n".join(wrong.values())
        return model

    def assert_same(self, outputs, answers):
        problems = dict(self._problems(outputs, answers))
        assert not problems, "\n".join(problems.values())

    def _problems(self, outputs, answers):
        """The position of each wrong output, and what is wrong with it."""
        rows = enumerate(zip(outputs, answers, self.slack, strict=True))
        for position, (actual, expected, (label, slack)) in rows:
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                types = f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
                yield position, f"{label}: {types}"
                continue
            if expected.dtype.kind in "fc":
                close = np.isclose(actual, expected, 1e-4, slack or 1e-5, equal_nan=True)
            elif expected.dtype == object:
                close = np.asarray(actual == expected)
            else:
                close = np.asarray(abs(actual.astype(object) - expected.astype(object)) <= slack)
            if not close.all():
                wrong = f"{actual[~close][:5]} for {expected[~close][:5]}"
                yield position, f"{label}: {(~close).sum()} of {close.size} differ: {wrong}"
