"""Writes docs/opcodes.md from the opcode table: `python -m tests.conformance.opcode_page`."""

from collections import defaultdict
from pathlib import Path

from relay_sparse.frontends.schema import OPCODES
from relay_sparse.frontends.table import CONVERTERS

PAGE = Path(__file__).parents[2] / "docs/opcodes.md"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}


def _listed(opcodes):
    return ", ".join(f"`{opcode}`" for opcode in sorted(opcodes))


def text():
    families = defaultdict(list)
    for opcode, converter in CONVERTERS.items():
        families[converter.__module__.rpartition(".")[2]].append(opcode)
    rows = "\n".join(f"| {name} | {_listed(group)} |" for name, group in sorted(families.items()))
    builtin = set(OPCODES.values()) - NOT_OPERATORS
    return f"""# Opcodes

<!-- Written by `python -m tests.conformance.opcode_page`. -->

These {len(CONVERTERS)} opcodes have a converter, and a test runs each against LiteRT,
or against TensorFlow if it is a Flex operator.
A family is a file in `frontends/converters/`. Names that are not in capitals are custom operators.
[Importing TFLite models](tflite.md) lists the forms that are refused.

| Family | Opcodes |
|---|---|
{rows}

## Builtin opcodes with no converter

{_listed(builtin - set(CONVERTERS))}
"""


if __name__ == "__main__":
    PAGE.write_text(text())
