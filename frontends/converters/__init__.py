"""Converters by family. Importing this package fills the opcode table."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    convolution,
    creation,
    detection,
    gathering,
    images,
    layout,
    lstm,
    products,
    recurrent,
    reducers,
    slicing,
    sparse,
    spectral,
)
