"""Every public function of one parameter in the modules below is a model to check."""

import inspect

from tests.conformance import (
    control,
    elementwise,
    layers,
    movement,
    recurrences,
    reductions,
    stablehlo,
    strings,
)
from tests.frontends.support import Case

_MODULES = (control, elementwise, layers, movement, recurrences, reductions, stablehlo, strings)


def _takes_only_a_case(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty] == ["c"]


SCENARIOS = {
    name: function
    for module in _MODULES
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith("_") and _takes_only_a_case(function)
}


def make(name):
    case = Case()
    SCENARIOS[name](case)
    return case
