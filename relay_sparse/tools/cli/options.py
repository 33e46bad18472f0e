"""The options that verbs share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ...driver.compile import BuildOptions

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A .tflite file.")]
ModelOrLibrary = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file, or a library from `compile`.")
]
Target = Annotated[
    str,
    typer.Option(help='What to build for, such as "llvm -mcpu=core-avx2" or "cuda -arch=sm_90".'),
]
InputShapes = Annotated[
    str | None,
    typer.Option(help='Other shapes than the stored ones, as in "x:[8,128] y:[?]". ? stays open.'),
]
Signature = Annotated[str | None, typer.Option(help="The entry point, if not the model's first.")]
Carry = Annotated[
    list[str] | None,
    typer.Option(metavar="OUTPUT=INPUT", help="Feed an output to an input at the next call."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, help="CPU threads, if not TVM_NUM_THREADS or every core.")
]
Inputs = Annotated[
    Path | None, typer.Option("--inputs", "-i", help="An .npz or .npy file. Without it, random.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of random inputs.")]
Cache = Annotated[bool, typer.Option(help="Reuse an earlier build, and keep this one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for a program to read.")]

_SHAPE = re.compile(r"[\s,;]*(.+?)\s*:\s*[\[(]([-\w\s,?]*)[\])][\s,;]*")
_OPEN_EXTENTS = ("?", "-1", "None")


def build_options(
    target: str,
    input_shapes: str | None,
    signature: str | None,
    threads: int | None,
    carry: list[str] | None = None,
) -> "BuildOptions":
    from ...driver.compile import BuildOptions

    shapes = None if input_shapes is None else parse_shapes(input_shapes)
    pairs = {output: fed for output, _, fed in (pair.partition("=") for pair in carry or ())}
    if not all(pairs.values()) or len(pairs) != len(carry or ()):
        raise ValueError(f"each --carry must be OUTPUT=INPUT, with its own output; got {carry}")
    return BuildOptions(target, shapes, signature=signature, threads=threads, carry=pairs or None)


def parse_shapes(text: str) -> dict[str | int, list[int | None]]:
    """Read "name:[1,2] other:[?,3]". The name "#0" stands for the first input."""
    shapes: dict[str | int, list[int | None]] = {}
    rest = text
    while rest or not shapes:
        match = _SHAPE.match(rest)
        extents = match[2].replace(",", " ").split() if match else []
        if not match or not all(size.isdecimal() or size in _OPEN_EXTENTS for size in extents):
            raise ValueError(f'--input-shapes must look like "x:[1,224,224,3] y:[?]", got {text!r}')
        key = int(match[1][1:]) if re.fullmatch("#[0-9]+", match[1]) else match[1]
        if key in shapes:
            raise ValueError(f"--input-shapes names {match[1]!r} twice")
        shapes[key] = [None if size in _OPEN_EXTENTS else int(size) for size in extents]
        rest = rest[match.end() :]
    return shapes


def refuse_overwrite(output: Path | None, *sources: Path | None) -> None:
    for source in sources:
        if output and source and output.exists() and source.exists() and output.samefile(source):
            raise ValueError(f"writing {output} would overwrite an input of this command")
