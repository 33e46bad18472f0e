"""The C functions that a library exports. docs/deployment.md describes them."""

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import tirx

from ...kernels import signals
from ...kernels.scalars import Expr, as_index
from ...runtime import manifest as names
from ...runtime.manifest import NATIVE_PREFIX, Manifest, StateSpec
from ...runtime.native import ERRORS, INTERRUPTED, MESSAGE_BYTES, OTHER_ERROR
from . import memory
from .code import (
    ALIGNMENT,
    STATUS,
    WORD,
    Code,
    Functions,
    aligned,
    c,
    call,
    define,
    parameter_names,
    text,
    word,
)
from .translate import Shared

_MAX_BYTES = float(1 << 46)
_SIGNAL_NANOSECONDS = 50_000_000
_RTLD_DEFAULT, _RTLD_LAZY_NOLOAD = 0, 5
_BLOB = "__tvm_ffi__library_bin"
# Kernels call these through pointers, which TVM's loader fills. It would also copy the weights.
_RUNTIME_FUNCTIONS = (
    "TVMFFIFunctionCall TVMFFIHandleInitOnce TVMFFIErrorSetRaisedFromCStr TVMBackendParallelLaunch "
    "TVMBackendParallelBarrier TVMBackendAllocWorkspace TVMBackendFreeWorkspace"
)
_PACKED_INTEGER = 1
_LOOK_UP = "relay_sparse_look_up"
_ERROR_KIND, _ERROR_MESSAGE = 3, 5  # Words of a TVM error object.
_CODES = {kind.__name__: code for code, kind in ERRORS.items()} | {signals.INTERRUPTED: INTERRUPTED}


def reserve(code: Code, slot: Expr, size: Expr) -> None:
    """Make a slot hold `size` bytes. Its content is lost if it grows."""
    code.require(size >= 0.0, "ValueError", "a tensor has a negative extent")
    with code.when(size >= word(slot, 1).astype("float64")):
        code.require(size < _MAX_BYTES, "MemoryError", "a tensor is too large")
        code.do(c("free", word(slot)))
        code.store(slot, 1, 0)
        # A tensor that grows a little at each step then moves seldom.
        capacity = code.let(aligned(as_index(size * 1.25) + 1))
        code.store(slot, 0, c("aligned_alloc", ALIGNMENT, capacity + ALIGNMENT))
        code.require(word(slot) != 0, "MemoryError", "there is not enough memory for a tensor")
        code.store(slot, 1, capacity)


def handle_signals(code: Code, model: Expr) -> None:
    read, now = signals.read_clock()
    code.emit(read)
    with code.when(now >= word(model, memory.NEXT_SIGNAL_CHECK)):
        code.store(model, memory.NEXT_SIGNAL_CHECK, now + _SIGNAL_NANOSECONDS)
        code.emit(signals.handle_signals())


def add_interface(
    functions: Functions, shared: Shared, manifest: Manifest, entries: Sequence[tvm.ir.GlobalVar]
) -> None:
    layout, weights = shared.layout, shared.weights

    def export(body: Callable[..., None]) -> tvm.ir.GlobalVar:
        function = functions.private(body)
        _export(functions, body.__name__, function, parameter_names(body))
        return function

    def export_with_error(body: Callable[..., None]) -> tuple[tvm.ir.GlobalVar, tvm.ir.GlobalVar]:
        """The function, and the one that takes a `relay_sparse_error` too, which is exported."""
        function, parameters = functions.private(body), [*parameter_names(body), "error"]

        def reporting(code: Code, *arguments: Expr) -> None:
            with code.when(call(function, *arguments[:-1]) != 0):
                code.run(call(report, arguments[-1]))

        outer = functions.add(f"reporting.{body.__name__}", define(reporting, parameters))
        _export(functions, body.__name__, outer, parameters)
        return function, outer

    report = functions.private(_report)

    @export
    def describe(code: Code, description: Expr) -> None:
        """It runs before the CPU is checked, so it must stay a few plain stores."""
        uses_threads = any(kernel.uses_threads for kernel in shared.kernels.values())
        for at, value in enumerate([names.FORMAT, text(manifest.to_json()), uses_threads]):
            code.store(description, at, value)

    @export
    def reset(code: Code, model: Expr) -> None:
        for key, spec in manifest.all_states().items():
            offset, size = layout.states[key]
            _fill(code, model + (layout.states_offset + offset), size, spec)

    @export
    def close(code: Code, model: Expr) -> None:
        with code.when(model != 0):
            with code.loop(layout.slot_count) as number:
                code.do(c("free", word(layout.slot(model, number))))
            code.do(c("free", word(model, memory.COPIED_WEIGHTS)))
            code.do(c("free", model))

    @export_with_error
    def open_with(code: Code, pool: Expr, result: Expr) -> None:
        model = code.let(c("aligned_alloc", ALIGNMENT, aligned(layout.size)))
        code.require(model != 0, "MemoryError", "there is not enough memory for the model")
        code.do(c("memset", model, 0, layout.states_offset))
        code.store(model, memory.WEIGHTS, pool)
        with code.when(pool % ALIGNMENT != 0):  # Not every linker keeps their alignment.
            copy = code.let(c("aligned_alloc", ALIGNMENT, weights.size))
            with code.when(copy == 0):
                code.do(c("free", model))
            code.require(copy != 0, "MemoryError", "there is not enough memory for the weights")
            code.copy(copy, pool, weights.size)
            code.store(model, memory.WEIGHTS, copy)
            code.store(model, memory.COPIED_WEIGHTS, copy)
        code.run(call(reset, model))
        code.store(result, 0, model)

    @export_with_error
    def open(code: Code, result: Expr) -> None:
        code.store(result, 0, 0)
        _connect(code)
        code.run(call(open_with[0], _find_weights(code, weights.tag), result))

    @export_with_error
    def run(code: Code, model: Expr, signature: Expr, inputs: Expr, outputs: Expr) -> None:
        is_known = tirx.all(signature >= 0, signature < len(entries))
        code.require(is_known, "ValueError", "the model has no such signature")
        for number, entry in enumerate(entries):
            with code.when(signature == number):
                code.run(call(entry, model, inputs, outputs))

    def run_from_array(code: Code, arguments: Expr) -> None:
        """Each argument of a call from Python costs as much as a small kernel."""
        code.run(call(run[1], *(word(arguments, position) for position in range(5))))

    _export(functions, "call", functions.private(run_from_array), ["arguments"])
    functions.public(_LOOK_UP, _look_up, parameter_names(_look_up))


def _export(
    functions: Functions, name: str, function: tvm.ir.GlobalVar, parameters: Sequence[str]
) -> None:
    """For C, and as a packed function, which is the only way into code that is not in a file."""

    def packed(code: Code, _self: Expr, arguments: Expr, _count: Expr, result: Expr) -> None:
        values = (word(arguments, 2 * position + 1) for position in range(len(parameters)))
        code.store(result, 1, call(function, *values))
        code.store(result, 0, _PACKED_INTEGER)

    symbol = NATIVE_PREFIX + name
    functions.public(symbol, lambda code, *values: code.run(call(function, *values)), parameters)
    functions.public(f"__tvm_ffi_{symbol}", packed, parameter_names(packed))


def _report(code: Code, error: Expr) -> None:
    """Move the error that TVM holds for this thread to a `relay_sparse_error`, and fail."""
    holder = code.stack(1)
    code.do(c("TVMFFIErrorMoveFromRaised", holder))
    raised = code.let(word(holder))
    with code.when(error != 0):
        code.store(error, 0, OTHER_ERROR)
        code.do(c("memset", error + WORD, 0, MESSAGE_BYTES))
        with code.when(raised != 0):
            for kind, number in _CODES.items():
                with code.when(c("strcmp", word(raised, _ERROR_KIND), kind, returns=STATUS) == 0):
                    code.store(error, 0, number)
            size = tirx.min(word(raised, _ERROR_MESSAGE + 1), MESSAGE_BYTES - 1)
            code.copy(error + WORD, word(raised, _ERROR_MESSAGE), size)
    code.do(c("TVMFFIObjectDecRef", raised))
    code.run(tirx.const(-1, STATUS))


def _look_up(code: Code, _library: Expr, name: Expr, result: Expr) -> None:
    """What a kernel calls to find a function of TVM's runtime."""
    sized = code.stack(2)
    code.store(sized, 0, name)
    code.store(sized, 1, c("strlen", name))
    code.run(c("TVMFFIFunctionGetGlobal", sized, result, returns=STATUS))
    code.require(word(result) != 0, "RuntimeError", "TVM's runtime lacks a function")


def _connect(code: Code) -> None:
    targets = {name: name for name in _RUNTIME_FUNCTIONS.split()}
    for name, target in (targets | {"TVMFFIEnvModLookupFromImports": _LOOK_UP}).items():
        variable = code.let(c("dlsym", _RTLD_DEFAULT, f"__{name}"))
        with code.when(variable != 0):
            function = code.let(c("dlsym", _RTLD_DEFAULT, target))
            code.require(function != 0, "RuntimeError", "libtvm_runtime.so is not loaded")
            code.store(variable, 0, function)


def _find_weights(code: Code, tag: str) -> Expr:
    """They are in the VM's part of this same file, which starts with its length."""
    found = code.stack(4)
    code.do(c("dladdr", tag, found))
    library = code.let(c("dlopen", word(found), _RTLD_LAZY_NOLOAD))
    code.require(library != 0, "RuntimeError", "the library must be a shared one")
    blob = code.let(c("dlsym", library, _BLOB))
    code.do(c("dlclose", library))
    code.require(blob != 0, "RuntimeError", "the library was linked without its weights")
    code.copy(found, blob, WORD)
    weights = code.let(c("memmem", blob + WORD, word(found), tag, len(tag)))
    code.require(weights != 0, "RuntimeError", "the library was linked with other weights")
    return weights


def _fill(code: Code, start: Expr, size: int, spec: StateSpec) -> None:
    if spec.initial is None:
        code.do(c("getrandom", start, size, 0))
        return
    # A state is padded, so whole words can be written.
    pattern = np.full(WORD // spec.numpy_dtype.itemsize, spec.initial, spec.numpy_dtype)
    with code.loop(aligned(size) // WORD) as position:
        code.store(start, position, int(pattern.view(np.int64)[0]))
