"""Converters by family. Importing this package fills the opcode table."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    convolution,
    creation,
    gathering,
    images,
    layout,
    products,
    reducers,
    slicing,
    sparse,
    spectral,
)
