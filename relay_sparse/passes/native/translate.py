"""From a Relax function whose tensors are allocated explicitly, and its callees, to one program."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tvm
from tvm import relax, tirx

from ...kernels.builder import UPDATES_SLICE
from ...kernels.scalars import INDEX, Expr, as_index, find_all, folded, simplify, static, substitute
from ...kernels.signals import LOOP_ATTRIBUTE
from ...runtime.manifest import Manifest
from .code import ALIGNMENT, WORD, Code, call, word
from .direct_calls import symbols_of
from .memory import Allocation, Home, Layout
from .program import NotNativeError, PlacedTensor, Program, Scope, byte_size, is_same
from .update_slice import update_slice
from .weights import WeightTensor

# A Tensor, a tuple of values, a list of extents, a scalar or None.
Value = Any
# The words of a `relay_sparse_tensor`.
_DATA, _SHAPE, _RANK, _TENSOR_WORDS = range(4)
_MISMATCH = "the shapes of the tensors do not agree"


@dataclass(frozen=True)
class Callee:
    """A kernel, as a direct call sees it."""

    name: tvm.ir.GlobalVar
    parameters: list[Any]
    symbols: list[tirx.Var]
    can_fail: bool
    uses_threads: bool


@dataclass
class Shared:
    """What the entries of a library have in common."""

    mod: tvm.IRModule
    reserve: tvm.ir.GlobalVar
    handle_signals: tvm.ir.GlobalVar
    layout: Layout = field(default_factory=Layout)
    weights: WeightTensor = field(default_factory=WeightTensor)
    kernels: dict[str, Callee] = field(default_factory=dict)
    # The kernels whose arguments on the VM the compiler cannot vouch for.
    exposed: set[tvm.ir.GlobalVar] = field(default_factory=set)

    def kernel(self, name: str) -> Callee:
        if name not in self.kernels:
            function = self.mod[name]
            parameters = list(function.params)
            buffers = [x for x in parameters if tirx.is_buffer_var(x)]
            scalars = [x for x in parameters if not tirx.is_buffer_var(x)]
            is_plain = all(isinstance(x.ty, tvm.ir.PrimType) for x in scalars) and all(
                not x.ty.strides and static(x.ty.elem_offset) == 0 for x in buffers
            )
            if not is_plain or isinstance(function.ret_type, tvm.ir.PrimType):
                raise NotNativeError(name)
            self.kernels[name] = Callee(
                tvm.ir.GlobalVar(f"direct.{name}"),
                parameters,
                symbols_of(buffers, scalars),
                bool(find_all(function.body, tirx.AssertStmt)),
                any(x.kind == tirx.ForKind.PARALLEL for x in find_all(function.body, tirx.For)),
            )
        return self.kernels[name]


class EntryProgram(Program):
    """The function `(model, inputs, outputs)` that runs one signature."""

    def __init__(self, shared: Shared, manifest: Manifest) -> None:
        super().__init__(shared.layout, shared.reserve)
        self._shared = shared
        self._inputs, self._outputs = tirx.Var("inputs", INDEX), tirx.Var("outputs", INDEX)
        self._values: dict[Any, Value] = {}  # Of the variables and symbols in scope.
        self._active: list[str] = []
        self._has_control_flow = False

        function = shared.mod[manifest.function]
        parameters = list(function.params)
        first, count = len(manifest.inputs), len(manifest.states)
        states = [
            self._state(spec.key, parameter)
            for spec, parameter in zip(manifest.states, parameters[first:], strict=False)
        ]
        del parameters[first : first + count]
        self._take_inputs(parameters, [x.name for x in manifest.inputs + manifest.weights])
        results = list(_tensors(self._sequence(function.body)))
        self.finish(results)
        outputs = [self._give_output(*x) for x in enumerate(results[: len(results) - count])]
        # A run that fails must leave the state as it was.
        kept = {output.block.root for output in outputs}
        self.assign(states, results[len(outputs) :], self.last_failure, kept)
        self.use(outputs)
        self.layout.plan(self.blocks)

    def function(self) -> tirx.PrimFunc:
        code = Code()
        self.scope.write(code)
        return code.function([self.model, self._inputs, self._outputs])

    def _state(self, key: str, parameter: relax.Var) -> Allocation:
        shape, dtype = self._extents(parameter.ty.shape), str(parameter.ty.dtype)
        block = self.layout.state(key, byte_size(shape, dtype))
        self._values[parameter] = PlacedTensor(block, tuple(shape), dtype)
        return block

    def _take_inputs(self, parameters: Sequence[relax.Var], names: Sequence[str]) -> None:
        pairs = []
        for position, (parameter, name) in enumerate(zip(parameters, names, strict=True)):
            if (rank := parameter.ty.ndim) < 0:
                raise NotNativeError("an input of unknown rank")
            given, problem = _tensor_at(self._inputs, position), f"input {name!r} has a wrong shape"
            self.require(word(given, _RANK) == rank, problem)
            shape = [self.read(partial(word, word(given, _SHAPE), axis)) for axis in range(rank)]
            for extent in shape:
                self.require(extent >= 0, problem)
            block = Allocation(Home.INPUT, place=self.layout.new_cells(1))
            self._values[parameter] = PlacedTensor(block, tuple(shape), str(parameter.ty.dtype))
            pairs.append((parameter, problem))
        self._match_all(pairs)
        for position, parameter in enumerate(parameters):
            self._align(self._values[parameter], _tensor_at(self._inputs, position))

    def _align(self, tensor: PlacedTensor, given: Expr) -> None:
        """Read an input where it is, if kernels can, and else from a copy."""
        spare = replace(tensor, block=self.block(None))
        spare.block.last = 1 << 62

        def write(code: Code) -> None:
            code.store(self.model, tensor.block.place, word(given, _DATA))
            with code.when(word(given, _DATA) & (ALIGNMENT - 1) != 0):
                self.make_room(code, spare)
                code.copy(self.address(spare), word(given, _DATA), tensor.size)
                code.store(self.model, tensor.block.place, self.address(spare))

        self.step(write, can_fail=True)

    def _give_output(self, position: int, tensor: PlacedTensor) -> PlacedTensor:
        """An output of fixed size never moves. Its shape follows the last one's."""
        if tensor.block.root.home is not (Home.SLOT if static(tensor.size) is None else Home.ARENA):
            tensor = self.copy_of(tensor)
        given, cells = _tensor_at(self._outputs, position), self.layout.new_cells(len(tensor.shape))

        def write(code: Code) -> None:
            for axis, extent in enumerate(tensor.shape):
                code.store(self.model, cells + axis, extent)
            code.store(given, _DATA, self.address(tensor))
            code.store(given, _SHAPE, self.model + cells * WORD)
            code.store(given, _RANK, len(tensor.shape))

        self.step(write, [tensor])
        return tensor

    def _sequence(self, body: relax.SeqExpr) -> Value:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            self._values[binding.var] = self._value(binding.value, binding.var.ty)
            if isinstance(binding, relax.MatchCast):
                self._match_all([(binding.var, _MISMATCH)])
        return self._value(body.body)

    def _match_all(self, variables: Sequence[tuple[relax.Var, str]]) -> None:
        """Learn symbols from the variables' types, and check what else those promise."""
        pairs = [
            (wanted, found, problem)
            for variable, problem in variables
            for wanted, found in _extent_pairs(variable.ty, self._values[variable])
        ]
        for wanted, found, _ in pairs:
            if isinstance(wanted, tirx.Var):
                self._values.setdefault(wanted, found)
        for wanted, found, problem in pairs:
            self.require_equal(self._scalar(wanted), found, problem)
        for variable, _ in variables:
            value, shape = self._values[variable], getattr(variable.ty, "shape", None)
            if isinstance(shape, relax.ShapeExpr):
                self._values[variable] = replace(value, shape=tuple(self._extents(shape)))

    def _scalar(self, expr: Expr, values: dict[Any, Value] | None = None) -> Expr:
        values = self._values if values is None else values
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return folded(expr)
        symbols = find_all(expr, tirx.Var)
        if not all(symbol in values for symbol in symbols):
            raise NotNativeError(f"the extent {expr}")
        if isinstance(expr, tirx.Var):
            return values[expr]
        result = substitute(expr, {symbol: _like(symbol, values[symbol]) for symbol in symbols})
        return folded(simplify(result)) if "int" in str(expr.ty.dtype) else result

    def _extents(self, shape: relax.Expr) -> list[Expr]:
        return self._value(shape)

    def _value(self, expr: relax.Expr, ty: Any = None) -> Value:
        if isinstance(expr, relax.Var) and expr in self._values:
            return self._values[expr]
        if isinstance(expr.ty, tvm.ir.PrimType):
            return self._scalar(expr)
        if isinstance(expr, relax.ShapeExpr):
            return [self._scalar(extent) for extent in expr.values]
        if isinstance(expr, relax.Tuple):
            return tuple(self._value(part) for part in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            block = Allocation(Home.WEIGHTS, place=self._shared.weights.offset(expr.value))
            return PlacedTensor(block, tuple(expr.value.shape), str(expr.value.dtype))
        if isinstance(expr, relax.If):
            return self._branch(expr)
        if not isinstance(expr, relax.Call):
            raise NotNativeError(type(expr).__name__)
        if not isinstance(expr.op, tvm.ir.GlobalVar):
            return self._builtin(expr, ty)
        name, arguments = expr.op.name_hint, [self._value(x) for x in expr.args]
        if UPDATES_SLICE in self._shared.mod[name].attrs:
            update_slice(self, *(x for x in arguments if isinstance(x, PlacedTensor)))
            return ()
        if isinstance(self._shared.mod[name], tirx.PrimFunc):
            return self._call_kernel(self._shared.kernel(name), arguments)
        return self._inline(name, arguments)

    def _builtin(self, expr: relax.Call, ty: Any) -> Value:
        is_packed = isinstance(expr.op, relax.ExternFunc)
        name = str(expr.op.global_symbol if is_packed else getattr(expr.op, "name", ""))
        match name:
            case "relax.builtin.alloc_tensor":
                return self.allocate(self._extents(expr.args[0]), str(ty.dtype))
            case "relax.reshape" | "relax.memory.view":
                return self._view(expr, str(ty.dtype))
            case "relax.memory.ensure_zero_offset":
                return self._value(expr.args[0])
            case "relax.null_value":
                return None
            case "relax.shape_of":
                return list(self._value(expr.args[0]).shape)
            case "vm.builtin.tensor_to_shape" if str(expr.args[0].ty.dtype) == INDEX:
                vector = self._value(expr.args[0])
                return [
                    self.read(lambda at=at: word(self.address(vector), at), [vector])  # type: ignore[misc]
                    for at in range(ty.ndim)
                ]
        raise NotNativeError(name)

    def _view(self, expr: relax.Call, dtype: str) -> PlacedTensor:
        source, shape = self._value(expr.args[0]), self._value(expr.args[1])
        view = PlacedTensor(source.block, tuple(shape) if shape != () else source.shape, dtype)
        if len(expr.args) == 2:
            self.require_equal(view.size, source.size, "a reshape changes the number of elements")
            return view
        if not isinstance(offset := self._value(expr.args[3]), tuple):
            if static(offset):
                raise NotNativeError("a view at an offset")
            self.require_equal(offset, 0, "a view must start where its tensor does")
        if not is_same(view.size, source.size):
            self.require(view.size <= source.size, "a view is larger than its tensor")
        return view

    def _call_kernel(self, kernel: Callee, arguments: Sequence[Value]) -> tuple[()]:
        pairs: list[tuple[Expr, Expr]] = []
        for parameter, argument in zip(kernel.parameters, arguments, strict=True):
            if isinstance(argument, PlacedTensor):
                pairs += zip(parameter.ty.shape, argument.shape, strict=True)
            else:
                pairs.append((parameter, argument))
        known = {wanted: found for wanted, found in pairs if isinstance(wanted, tirx.Var)}
        for wanted, found in pairs:
            self.require_equal(self._scalar(wanted, known), found, _MISMATCH)
        tensors = [argument for argument in arguments if isinstance(argument, PlacedTensor)]
        # On the VM, a loop or a branch may hand on the caller's own tensor.
        is_given = any(x.block.home in (Home.INPUT, Home.STATE) for x in tensors)
        if is_given or self._has_control_flow or kernel.symbols:
            self._shared.exposed.add(kernel.name)
        symbols = [_like(symbol, known[symbol]) for symbol in kernel.symbols]
        self.step(
            lambda code: code.run(call(kernel.name, *map(self.address, tensors), *symbols)),
            tensors,
            can_fail=kernel.can_fail,
        )
        return ()

    def _inline(self, name: str, arguments: Sequence[Value]) -> Value:
        function = self._shared.mod[name]
        if name in self._active or not isinstance(function, relax.Function):
            raise NotNativeError(f"a call of {name}")
        self._active.append(name)
        self._has_control_flow = True
        outer, self._values = self._values, dict(zip(function.params, arguments, strict=True))
        if LOOP_ATTRIBUTE in function.attrs:
            result = self._loop(name, function)
        else:
            self._match_all([(parameter, _MISMATCH) for parameter in function.params])
            result = self._sequence(function.body)
        self._values = outer
        self._active.pop()
        return result

    def _truth(self, value: Value) -> Callable[[], Expr]:
        if not isinstance(value, PlacedTensor):
            return lambda: as_index(value) != 0
        if value.dtype != "bool":
            raise NotNativeError("a condition that is not a bool")
        return lambda: word(self.address(value)) & 0xFF != 0

    def _branch(self, choice: relax.If) -> Value:
        condition = self._value(choice.cond)
        truth, self._has_control_flow = self._truth(condition), True
        self.use([condition] if isinstance(condition, PlacedTensor) else [])
        start, outer, ways = self.now, self._values, []
        for body in (choice.true_branch, choice.false_branch):
            self._values = dict(outer)
            with self.inside(Scope(self.now)) as scope:
                value = self._sequence(body)
                self.finish(tensors := list(_tensors(value)))
            ways.append((scope, tensors))
        self._values = outer

        blocks, shapes = [], []
        for a, b in zip(ways[0][1], ways[1][1], strict=True):
            if len(a.shape) != len(b.shape) or a.dtype != b.dtype:
                raise NotNativeError("branches that disagree on a rank or a dtype")
            pairs = zip(a.shape, b.shape, strict=True)
            shapes.append([m if static(m) == static(n) is not None else None for m, n in pairs])
            blocks.append(a.block.root)
            if a.block.root is not b.block.root:
                blocks[-1] = self.block(_fixed_size(shapes[-1], a.dtype))
                blocks[-1].first = blocks[-1].last = start
        cells = [self.layout.new_cells(len(shape)) for shape in shapes]
        for scope, tensors in ways:
            with self.inside(scope):
                self._store_extents(cells, shapes, tensors)
                # A destination that one way has filled is still free for the other.
                for block in blocks:
                    block.last = start if block.first == start else block.last
                self.assign(blocks, tensors, scope.start)

        def write(code: Code) -> None:
            code.branch(truth(), *(partial(scope.write, code) for scope, _ in ways))

        self.step(write)
        results = self._load(cells, shapes, blocks, ways[0][1])
        return _shaped_like(value, iter(results))

    def _loop(self, name: str, function: relax.Function) -> Value:
        """The function calls the step and itself, until the first of its tensors is false."""
        carried = [x for x in function.params if isinstance(x.ty, relax.TensorType)]
        initial = [self._values[x] for x in carried]
        [step] = (
            x
            for x in find_all(function.body, relax.Call)
            if isinstance(x.op, tvm.ir.GlobalVar)
            and isinstance(x.ty, relax.TupleType)
            and x.op.name_hint != name
        )
        shapes = json.loads(str(function.attrs[LOOP_ATTRIBUTE]))
        cells = [self.layout.new_cells(len(shape)) for shape in shapes]
        blocks = [self.block(_fixed_size(n, x.dtype)) for n, x in zip(shapes, initial, strict=True)]
        self._store_extents(cells, shapes, initial)
        for block, tensor in zip(blocks, initial, strict=True):
            self.copy(tensor, block)

        with self.inside(Scope(self.now)) as body:
            self._values = dict(
                zip(carried, self._load(cells, shapes, blocks, initial), strict=True)
            )
            results = list(self._value(step))
            self.finish(results)
            self._store_extents(cells, shapes, results)
            unchanged = [x.block.root is b for x, b in zip(results, blocks, strict=True)]
            self.assign(blocks, results, body.start)
        for block, tensor, is_unchanged in zip(blocks, initial, unchanged, strict=True):
            if is_unchanged:
                block.merge_into(tensor.block.root)
        goes_on = self._truth(PlacedTensor(blocks[0], (), "bool"))

        def write(code: Code) -> None:
            with code.repeat_while(goes_on()):
                code.run(call(self._shared.handle_signals, self.model))
                body.write(code)

        # What an iteration reads from outside, the next one reads again.
        outside = [PlacedTensor(b, (), "") for b in body.used if b.root.first <= body.start]
        self.step(write, outside, can_fail=True)
        return tuple(self._load(cells, shapes, blocks, initial))

    def _store_extents(
        self, cells: list[int], shapes: list[Any], tensors: list[PlacedTensor]
    ) -> None:
        """Keep the extents that `shapes` leave open in cells, and check the others."""
        for cell, shape, tensor in zip(cells, shapes, tensors, strict=True):
            for axis, (fixed, extent) in enumerate(zip(shape, tensor.shape, strict=True)):
                if fixed is None:
                    store = partial(Code.store, address=self.model, index=cell + axis, value=extent)
                    self.step(store)
                else:
                    self.require_equal(fixed, extent, _MISMATCH)

    def _load(
        self,
        cells: list[int],
        shapes: list[Any],
        blocks: list[Allocation],
        like: list[PlacedTensor],
    ) -> list[PlacedTensor]:
        tensors = []
        for cell, shape, block, model in zip(cells, shapes, blocks, like, strict=True):
            extents = [
                self.read(partial(word, self.model, cell + axis)) if fixed is None else fixed
                for axis, fixed in enumerate(shape)
            ]
            tensors.append(PlacedTensor(block, tuple(extents), model.dtype))
        self.use(tensors)
        return tensors


def _tensor_at(array: Expr, position: int) -> Expr:
    return array + position * _TENSOR_WORDS * WORD


def _fixed_size(shape: Sequence[int | None], dtype: str) -> int | None:
    return None if None in shape else byte_size(shape, dtype)


def _like(symbol: tirx.Var, value: Expr) -> Expr:
    dtype = str(symbol.ty.dtype)
    return value.astype(dtype) if isinstance(value, tvm.ir.Expr) else tirx.const(value, dtype)


def _tensors(value: Value) -> Iterator[PlacedTensor]:
    if isinstance(value, PlacedTensor):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _tensors(part)
    else:
        raise NotNativeError("a result that is not a tensor")


def _shaped_like(value: Value, tensors: Iterator[PlacedTensor]) -> Value:
    if isinstance(value, tuple):
        return tuple(_shaped_like(part, tensors) for part in value)
    return next(tensors)


def _extent_pairs(ty: Any, value: Value) -> Iterator[tuple[Expr, Expr]]:
    """Each extent that a type names, with the value's."""
    if isinstance(ty, relax.TupleType):
        for part, its_value in zip(ty.fields, value, strict=True):
            yield from _extent_pairs(part, its_value)
        return
    if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
        wanted, found = ty.shape.values, value.shape
    elif isinstance(ty, relax.ShapeType) and ty.values is not None:
        wanted, found = ty.values, value
    else:
        return
    if len(wanted) != len(found):
        raise NotNativeError("a cast to another rank")
    yield from zip(wanted, found, strict=True)
