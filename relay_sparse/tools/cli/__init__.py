"""The `relay-sparse` command. Each verb parses its options, calls the library and prints."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from ... import __version__, errors
from . import display, examining, running

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_VERBS: dict[str, Callable[..., None]] = {
    "run": running.run,
    "compile": running.compile_to_file,
    "inspect": examining.inspect,
    "check": examining.check,
    "bench": examining.bench,
    "profile": examining.profile,
}
for _name, _verb in _VERBS.items():
    app.command(_name)(_verb)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"relay-sparse {__version__}")
        raise typer.Exit


@app.callback()
def _shared_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile and run TFLite models, above all sparse and pruned ones, with Apache TVM."""


def _is_a_mistake(error: Exception) -> bool:
    """Whether a user can cause it. Anything else is a fault of ours, and keeps its traceback."""
    is_common = isinstance(error, OSError | ValueError | IndexError | ModuleNotFoundError)
    return is_common or isinstance(error, errors.UnsupportedOperatorError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 1 if a model or a file failed its check or run, and with 2 after a mistake."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: display.note(f"warning: {message}")
        try:
            app(arguments, prog_name="relay-sparse")
        except Exception as error:
            if not _is_a_mistake(error):
                raise
            display.note(f"error: {display.explain(error)}")
            sys.exit(2)
