"""Names for some of the importer's plain loops, so that a rewrite can tell what they compute.

Each is a `composite`: unless a rewrite takes it, it becomes those loops again.
"""

from enum import StrEnum

from tvm import relax

from .composite import CompositeAttrs, composite


class Hint(StrEnum):
    BROADCAST = "relay_sparse.broadcast"  # (data), whose shape is already checked
    GATHER_ROWS = "relay_sparse.gather_rows"  # (table, ids)
    ONE_HOT = "relay_sparse.one_hot"  # (ids, on, off), along the last axis


def hinted(hint: Hint, result: relax.Expr, *operands: relax.Expr) -> relax.Call:
    return composite(relax.Tuple(list(operands)), result, attrs=CompositeAttrs(hint.value))


def hinted_operands(value: relax.Expr | None, hint: Hint) -> list[relax.Expr] | None:
    is_composite = isinstance(value, relax.Call) and value.op == composite.op
    if value is None or not is_composite or value.attrs.name != hint.value:
        return None
    return list(value.args[0].fields)
