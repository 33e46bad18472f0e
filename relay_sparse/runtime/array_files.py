"""A model's inputs from NumPy's files or from a seed, and its outputs to a file."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import convert_safely
from .files import PathLike, replacing
from .manifest import Names, TensorSpec
from .model import order_arguments
from .strings import STRING

SUFFIXES = (".npz", ".npy")
_POSITIONAL_KEY = re.compile(r"(?:arr_|in)([0-9]+)")


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays of an .npz by key. That of an .npy is keyed as an .npz's first unnamed one."""
    with open(path, "rb") as file:
        try:
            loaded = np.load(file)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        # Damage surfaces as whatever NumPy's header parser, zipfile or a decompressor raises.
        except Exception as error:
            cause = "is damaged, or is not an .npz or .npy file"
            if isinstance(error, MemoryError):
                cause = "is damaged, or is too large for this machine's memory"
            elif "Object arrays" in str(error):
                cause = "holds Python objects, such as a dict; save it as np.savez(path, **arrays)"
            raise ValueError(f"{path} {cause}") from error
    return {key: array for key, array in arrays.items() if isinstance(array, np.ndarray)}


def inputs_for(specs: Sequence[TensorSpec], given: Any, seed: int = 0) -> list[np.ndarray]:
    return random_inputs(specs, seed) if given is None else match_inputs(given, specs)


def match_inputs(given: Any, specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    """One array of the right dtype per input, from a file, an array, a sequence or a mapping.

    A key is a tensor name, a signature name, or a position as in "arr_0" or "in0". Once every
    input has its array, other keys are ignored, so a file may also hold labels or outputs.
    """
    names = Names(specs, "input")
    if isinstance(given, str | Path):
        given = read_arrays(given)
    if isinstance(given, Mapping):
        arrays = _by_key(given, names)
    else:
        arrays = order_arguments(
            names, tuple(given) if type(given) in (list, tuple) else (given,), {}
        )
    return [
        convert_safely(np.asarray(array), spec.dtype, key)
        for array, spec, key in zip(arrays, specs, names.keys, strict=True)
    ]


def _by_key(given: Mapping[Any, Any], names: Names) -> tuple[Any, ...]:
    keys: dict[int, Any] = {}
    for key in given:
        if not isinstance(key, str) or key in names.positions:
            position = names.position(key)
        elif numbered := _POSITIONAL_KEY.fullmatch(key):
            position = int(numbered[1])
            if position >= len(names.keys):
                raise ValueError(
                    f"there is an array {key!r}, but the inputs are {list(names.keys)}"
                )
        else:
            continue
        if position in keys:
            raise ValueError(
                f"input {names.keys[position]!r} is given both as {keys[position]!r} and as {key!r}"
            )
        keys[position] = key
    if missing := [key for position, key in enumerate(names.keys) if position not in keys]:
        raise ValueError(f"no array is given for the inputs {missing}; the keys are {list(given)}")
    return tuple(given[keys[position]] for position in range(len(names.keys)))


def random_inputs(specs: Sequence[TensorSpec], seed: int = 0) -> list[np.ndarray]:
    """Floats in [0, 1), and the whole range of 8- and 16-bit integers, which hold quantised values.

    Wider integers are usually indices, so they are 0 or 1. An open dimension has length 1.
    """
    generator = np.random.default_rng(seed)
    arrays = []
    for spec in specs:
        shape = tuple(1 if extent is None else extent for extent in spec.shape or ())
        dtype = np.dtype("S" if spec.dtype == STRING else spec.dtype)
        values: np.ndarray
        if dtype.kind == "S":
            values = generator.integers(0, 100, shape)
        elif dtype.kind not in "iub":
            values = generator.random(shape)
        elif dtype.kind != "b" and dtype.itemsize <= 2:
            values = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        else:
            values = generator.integers(0, 2, shape)
        arrays.append(np.asarray(values).astype(dtype))
    return arrays


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz, or an .npy if the path asks for one."""
    single = Path(path).suffix.lower() == ".npy"
    if single and len(arrays) != 1:
        raise ValueError(f"an .npy holds one array and there are {len(arrays)}; write an .npz")
    # Arrays of objects, which hold strings, would be pickled.
    arrays = {key: x.astype("S") if x.dtype == object else x for key, x in arrays.items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        if single:
            np.save(file, next(iter(arrays.values())))
            return
        # np.savez takes names as keywords, so it cannot write a tensor that is named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for key, array in arrays.items():
                name = key.replace("\0", r"\x00") + ".npy"
                with archive.open(name, "w", force_zip64=True) as member:
                    np.save(member, array)


def files_in(folder: Path, suffixes: Sequence[str], pattern: str = "*") -> list[Path]:
    """Sorted, and without hidden files, such as the "._" companions that macOS leaves."""
    found = sorted(
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not found:
        raise ValueError(f"{folder} has no {' or '.join(suffixes)} files")
    return found
