"""Checks a library's file before the system's loader sees it, which crashes on a damaged one.

An exported file ends in a checksum, which loaders ignore:

    what the linker wrote | mark | copy of the section table | mark | SHA-256 of all before it

The ELF header points to the copy. So a file that has lost its end still shows the first mark, and
cannot pass for one that never had a checksum. `strip` removes both marks.
"""

import hashlib
import mmap
import os
import platform
import struct
from pathlib import Path
from typing import BinaryIO

from ..errors import InvalidModelError
from .manifest import WEIGHTS_MARK

MAGIC = b"\x7fELF"
_HEADER_BYTES = 64
_MARK = b"\0relay-sparse 1\0"
_DIGEST_BYTES = hashlib.sha256().digest_size
_TRAILER_BYTES = len(_MARK) + _DIGEST_BYTES
_CHUNK_BYTES = 1 << 20
# Of a 64-bit section: its type, offset, size and alignment. Of a symbol: its section and value.
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQ8xQ8x"), struct.Struct("<4xBxHQQ")
_SYMBOL_TABLE, _OBJECT, _WEIGHTS_ALIGNMENT = 2, 1, 64
_MACHINES = {40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


def is_elf(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def add_checksum(path: Path) -> None:
    with path.open("r+b") as file:
        header = file.read(_HEADER_BYTES)
        start, length = _section_table(header)
        table = os.pread(file.fileno(), length, start)
        file.write(bytes(-file.seek(0, os.SEEK_END) % 8) + _MARK)
        moved_to = file.tell()
        file.write(table + _MARK)
        end = file.tell()
        layout, position = _table_offset_field(header)
        file.seek(position)
        file.write(struct.pack(layout, moved_to))
        file.write(_digest(file, end))


def align_weights(path: Path) -> None:
    """Edit the object file that holds the VM's bytes, so that the weights in them end up aligned.

    Then they are used where the file is mapped. Their section is made to start a little earlier,
    at a multiple of 64 bytes before them, and its one symbol moves along by as much.
    """
    with path.open("r+b") as file:
        if not file.read(_HEADER_BYTES).startswith(MAGIC + b"\2\1"):
            return
        with mmap.mmap(file.fileno(), 0) as data:
            start, length = _section_table(data[:_HEADER_BYTES])
            headers = range(start, start + length, _SECTION.size)
            sections = [_SECTION.unpack_from(data, at) for at in headers]
            [(_, table, size, _)] = (x for x in sections if x[0] == _SYMBOL_TABLE)
            symbols = {
                at: _SYMBOL.unpack_from(data, at) for at in range(table, table + size, _SYMBOL.size)
            }
            objects = [(at, x) for at, x in symbols.items() if x[0] & 0xF == _OBJECT]
            weights = data.find(WEIGHTS_MARK.encode())
            if len(objects) != 1 or weights < 0:
                return
            [(symbol, (_, number, value, _))] = objects
            _, offset, size, _ = sections[number]
            padding = (offset - weights) % _WEIGHTS_ALIGNMENT
            struct.pack_into("<QQ", data, headers[number] + 24, offset - padding, size + padding)
            struct.pack_into("<Q", data, headers[number] + 48, _WEIGHTS_ALIGNMENT)
            struct.pack_into("<Q", data, symbol + 8, value + padding)


def require_intact(file: BinaryIO, name: Path, *, needs_checksum: bool = False) -> bool:
    """Returns whether it has a checksum, as old, stripped and hand-linked libraries do not."""
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES or not header.startswith(MAGIC):
        raise InvalidModelError(f"{name} is not a shared library; a .tar must be linked first")
    size = file.seek(0, os.SEEK_END)
    start, length = _section_table(header)
    if not _has_mark(file, size - _TRAILER_BYTES):
        if size < start + length:
            raise InvalidModelError(f"{name} is cut short; copy or build it again")
        # Linkers put the table last, so a little more than that is what is left of a checksum.
        had_checksum = 0 < size - start - length <= _TRAILER_BYTES
        if not (needs_checksum or had_checksum or _has_mark(file, start - len(_MARK))):
            return False
    if _digest(file, size - _DIGEST_BYTES) != file.read():
        raise InvalidModelError(
            f"{name} is damaged: it does not match its checksum; copy or build it again"
        )
    return True


def architecture(file: BinaryIO) -> str:
    (machine,) = struct.unpack("<H", os.pread(file.fileno(), 2, 18))
    return _MACHINES.get(machine, f"ELF machine {machine}")


def require_architecture(built_for: str) -> None:
    if built_for != platform.machine():
        raise InvalidModelError(
            f"the model is built for {built_for} and this machine is {platform.machine()}"
        )


def _table_offset_field(header: bytes) -> tuple[str, int]:
    """The `struct` layout and the position of e_shoff."""
    is_32_bit, is_big_endian = header[4] == 1, header[5] == 2
    order = ">" if is_big_endian else "<"
    return (order + "I", 32) if is_32_bit else (order + "Q", 40)


def _section_table(header: bytes) -> tuple[int, int]:
    """Its offset and its length."""
    layout, position = _table_offset_field(header)
    start, entry_bytes, entries = struct.unpack_from(layout + "10xHH", header, position)
    return start, entry_bytes * entries


def _has_mark(file: BinaryIO, position: int) -> bool:
    return position > 0 and os.pread(file.fileno(), len(_MARK), position) == _MARK


def _digest(file: BinaryIO, end: int) -> bytes:
    """Of the bytes before `end`, which is where it leaves the file's position."""
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(min(_CHUNK_BYTES, end - file.tell())):
        digest.update(chunk)
    return digest.digest()
