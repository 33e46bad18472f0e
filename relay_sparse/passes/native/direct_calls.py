"""Gives each kernel a second door, without the checks of a packed call. It is compiled once.

packed(args): checks; compute      ->      packed(args): checks; direct(...)
                                           direct(data..., extents..., scalars...): compute
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from ...kernels.scalars import INDEX, find_all
from .code import ALIGNMENT, Code, address_of, call, pointer

_ARGUMENT_VALUE = 15  # The field of `tvm_struct_get` that reads a packed argument.


def symbols_of(buffers: Sequence[Any], scalars: Sequence[tirx.Var]) -> list[tirx.Var]:
    """What a direct call passes after the addresses of `buffers`."""
    extents = (n for buffer in buffers for n in buffer.ty.shape if isinstance(n, tirx.Var))
    return list(dict.fromkeys([*extents, *scalars]))


def split(
    packed: tirx.PrimFunc, name: tvm.ir.GlobalVar, *, checks: bool
) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    """The packed function that calls `name`, and the function for that name.

    Without `checks` the packed function trusts its arguments, and takes less time to compile.
    """
    *prelude, compute = _up_to_compute(packed.body)
    buffers = [line.buffer for line in prelude if isinstance(line, tirx.DeclBuffer)]
    bindings = [line for line in prelude if isinstance(line, tirx.Bind)]
    symbols = symbols_of(buffers, [line.var for line in bindings if _reads_a_scalar(line)])

    direct, addresses = Code(), [tirx.Var(buffer.name, INDEX) for buffer in buffers]
    device = next((line.var for line in bindings if line.var.name == "dev_id"), None)
    if device is not None:
        direct.emit(tirx.Bind(device, tirx.const(0, "int32")))
    for buffer, address in zip(buffers, addresses, strict=True):
        direct.emit(tirx.DeclBuffer(buffer, data=pointer(address, buffer.data.ty)))
    body = compute
    for key, value in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    for buffer in buffers:
        body = tirx.AttrStmt(buffer, "storage_alignment", tirx.const(ALIGNMENT, "int32"), body)
    direct.emit(body)

    caller = Code()
    caller.run(call(name, *(address_of(buffer.data) for buffer in buffers), *symbols))
    function = direct.function([*addresses, *symbols])
    return packed.with_body(_with_compute(packed.body, caller.finish(), checks)), function


def _reads_a_scalar(binding: tirx.Bind) -> bool:
    return isinstance(binding.var.ty, tvm.ir.PrimType) and any(
        getattr(read.op, "name", "") == "tirx.tvm_struct_get"
        and read.args[2].value == _ARGUMENT_VALUE
        for read in find_all(binding.value, tvm.ir.Call)
    )


def _is_compute(statement: Any) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == "compute_scope"


def _up_to_compute(body: Any) -> list[Any]:
    def flat(statement: Any) -> Iterator[Any]:
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                yield from flat(part)
        elif isinstance(statement, tirx.AttrStmt) and not _is_compute(statement):
            yield from flat(statement.body)
        else:
            yield statement

    return [line for line in flat(body) if not isinstance(line, tirx.Return)]


def _with_compute(statement: Any, replacement: Any, checks: bool) -> Any:
    if isinstance(statement, tirx.SeqStmt):
        parts = (_with_compute(part, replacement, checks) for part in statement.seq)
        return tirx.stmt_seq(*parts)
    if _is_compute(statement):
        return replacement
    if isinstance(statement, tirx.AttrStmt):
        body = _with_compute(statement.body, replacement, checks)
        return tirx.AttrStmt(statement.node, statement.attr_key, statement.value, body)
    is_check = isinstance(statement, tirx.AssertStmt | tirx.IfThenElse)
    return tirx.Evaluate(0) if is_check and not checks else statement
