"""A bundle's C header: the library's functions, and tables of the model's inputs and outputs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...runtime.manifest import Manifest, Names, TensorSpec

_TABLES = "/* TABLES */"


def header(manifest: Manifest) -> str:
    lines, signatures = list[str](), []
    for number, entry in enumerate(manifest.entries):
        fields = [_string(entry.signature or "")]
        for role, specs in (("input", entry.inputs + entry.weights), ("output", entry.outputs)):
            table = f"relay_sparse_{role}s_{number}"
            lines += _ports(table, specs, role)
            fields += [str(len(specs)), table if specs else "NULL"]
        signatures.append(_braces(fields))
    lines.append(f"enum {{ RELAY_SPARSE_SIGNATURES = {len(signatures)} }};")
    lines.append(_array("relay_sparse_signature", "relay_sparse_signatures", signatures))
    return Path(__file__).with_name("model.h").read_text().replace(_TABLES, "\n".join(lines))


def _ports(table: str, specs: Sequence[TensorSpec], role: str) -> Iterator[str]:
    ports = []
    for position, (spec, key) in enumerate(zip(specs, Names(specs, role).keys, strict=True)):
        extents = [str(-1 if n is None else n) for n in spec.stored_shape or ()]
        shape, dtype = f"{table}_shape_{position}", spec.numpy_dtype
        if extents:
            yield f"static const int64_t {shape}[] = {_braces(extents)};"
        names = map(_string, (key, spec.alias or "", dtype.name))
        sizes = [str(dtype.itemsize), shape if extents else "NULL", str(len(extents))]
        ports.append(_braces([*names, *sizes]))
    if ports:
        yield _array("relay_sparse_port", table, ports)


def _array(kind: str, name: str, rows: Sequence[str]) -> str:
    return "\n".join([f"static const {kind} {name}[] = {{", *(f"  {row}," for row in rows), "};"])


def _braces(fields: Sequence[str]) -> str:
    return "{" + ", ".join(fields) + "}"


def _string(text: str) -> str:
    """A literal that is only text, whatever the model calls its tensors."""
    is_plain = (0x20 <= byte < 0x7F and byte not in b'"\\?' for byte in text.encode())
    pairs = zip(text.encode(), is_plain, strict=True)
    return '"' + "".join(chr(byte) if plain else f"\\{byte:03o}" for byte, plain in pairs) + '"'
