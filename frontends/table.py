"""The opcode table."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .node import Input
from .symbolic import require

Converter = Callable[..., Any]
_Registered = TypeVar("_Registered", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def register_operator(*opcodes: str) -> Callable[[_Registered], _Registered]:
    """Makes the decorated function the converter of `opcodes`: builtin names, or custom ones.

    It is called as `function(node, *operands)`, and returns a Relax expression or an array for
    each output (a list if there are several). A parameter that defaults to None is optional.
    """

    def register(function: _Registered) -> _Registered:
        CONVERTERS.update(dict.fromkeys(opcodes, function))
        return function

    return register


def has_user_operators() -> bool:
    """Whether the table holds a converter from outside this package."""
    return any(
        not getattr(f, "__module__", "").startswith(f"{__package__}.") for f in CONVERTERS.values()
    )


@functools.cache
def _parameters(converter: Converter) -> list[inspect.Parameter]:
    return list(inspect.signature(converter).parameters.values())[1:]


def check_operands(converter: Converter, operands: Sequence[Input | None]) -> None:
    """Refuses operands that do not fit the converter's signature."""
    named = [p for p in _parameters(converter) if p.kind == p.POSITIONAL_OR_KEYWORD]
    for position, parameter in enumerate(named):
        present = position < len(operands) and operands[position] is not None
        require(
            present or parameter.default is None,
            f"operand {position} ({parameter.name}) is missing",
        )
    if not any(p.kind == p.VAR_POSITIONAL for p in _parameters(converter)):
        require(len(operands) <= len(named), f"it takes {len(named)} operands, not {len(operands)}")
