"""Showing text that came from a model or a file name, without letting it act."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: object) -> str:
    """Control characters, which a terminal would obey and XML forbids, become escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def spreadsheet_cell(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A header that ends in ">" marks a column of numbers, which is aligned to the right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        justify: Any = "right" if header.endswith(">") else "left"
        result.add_column(header.removesuffix(">"), justify=justify, overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def render(content: Table) -> str:
    """As plain text, with one line per row."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(content)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
