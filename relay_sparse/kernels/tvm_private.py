"""Every use of TVM's private API, so that a new release of TVM can break only this file."""

from collections.abc import Callable

import tvm
from tvm import relax


def dataflow_block(builder: relax.BlockBuilder, emit: Callable[[], None]) -> relax.BindingBlock:
    """The block of what `emit` adds to `builder`, which has no function open."""
    builder._begin_dataflow_block()
    emit()
    return builder._end_block()


def set_type(value: relax.Expr, kind: tvm.ir.Type) -> None:
    relax.expr._update_type(value, kind)
