"""Bounds on what a file may ask for. Each is checked before anything is allocated."""

MAX_RANK = 16
MAX_TENSOR_ELEMENTS = 2**40
MAX_OPERATOR_TENSORS = 65_536
MAX_SUBGRAPH_NESTING = 32
MAX_INLINED_OPERATORS = 1_000_000

# Sparse and narrow weights grow when they are decoded; a tiny file must not fill the memory.
DECODED_BYTES_ALLOWANCE = 256 * 2**20
DECODED_BYTES_PER_FILE_BYTE = 256

# Flatbuffer tables can share their contents, so a small file can describe a huge graph.
ENTRIES_ALLOWANCE = 65_536
ENTRIES_PER_FILE_BYTE = 4


def decoded_bytes(file_bytes: int) -> int:
    return DECODED_BYTES_ALLOWANCE + DECODED_BYTES_PER_FILE_BYTE * file_bytes
