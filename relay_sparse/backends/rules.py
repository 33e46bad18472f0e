"""A backend is one ordered table of rules. The first rule that takes a layer writes its kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir.graph import Replacement, Var
from ..ir.origins import Origins
from ..layers.elementwise import Elementwise
from ..layers.layer import Layer, Weighted
from ..layers.product import Convolution


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """What a rule returns for a layer that it takes."""

    replacements: Mapping[Var, Replacement] = field(default_factory=dict)
    is_sparse: bool = False  # whether the kernel skips zero weights
    reason: str = ""  # if there is more to say than why earlier rules declined


@dataclass(frozen=True)
class Rule:
    """`lower(layer, setting)` returns a `Lowering`, or as text the reason why it has none.

    It is asked only about instances of `kinds`. The setting holds the backend's machine.
    """

    name: str
    kinds: Any
    lower: Callable[[Any, Any], Lowering | str]


# It replaces nothing, so each of the layer's operators gets its own portable loops.
PORTABLE = Rule("portable", object, lambda _layer, _setting: Lowering())


@dataclass(frozen=True)
class Choice:
    rule: Rule
    lowering: Lowering
    declined: tuple[tuple[str, str], ...]  # the rules before it, each with its reason

    @property
    def reason(self) -> str:
        """The best rule's reason; for portable loops, also that of the last resort."""
        reasons = [reason for _, reason in self.declined]
        shown = reasons[:1] + (reasons[-1:] if self.rule is PORTABLE else [])
        return self.lowering.reason or "; ".join(dict.fromkeys(shown))


def choose(rules: Sequence[Rule], subject: Any, setting: Any) -> Choice:
    """`rules` ends with `PORTABLE`, which takes everything."""
    declined: list[tuple[str, str]] = []
    for rule in (rule for rule in rules if isinstance(subject, rule.kinds)):
        outcome = rule.lower(subject, setting)
        if isinstance(outcome, Lowering):
            return Choice(rule, outcome, tuple(declined))
        declined.append((rule.name, outcome))
    raise LookupError(f"no rule takes {type(subject).__name__}")


def record(origins: Origins, layer: Layer, choice: Choice) -> None:
    """Keep the choice for `inspect` and the profile."""
    is_portable = choice.rule is PORTABLE
    if is_portable and isinstance(layer, Elementwise):
        return  # TVM fuses these with their neighbours, so they are no layer of their own.
    method = "portable" if is_portable else "tuned"
    if isinstance(layer, Convolution):
        method = "sparse" if choice.lowering.is_sparse else "dense"
    unopposed = "the target has no rule for it" if is_portable else "the first rule for it takes it"
    origins.choose(
        layer.anchor,
        choice.rule.name,
        method,
        choice.reason or unopposed,
        density=layer.density if isinstance(layer, Weighted) else None,
        declined=choice.declined,
    )
