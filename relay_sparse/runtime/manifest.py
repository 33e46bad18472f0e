"""What a compiled library says about itself. docs/deployment.md describes the format."""

import json
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from ..errors import InvalidModelError
from .strings import STORAGE, STRING

FORMAT = 2
# Two functions of every library, beside `main`: one returns FORMAT, the other the manifest's JSON.
FORMAT_FUNCTION = "relay_sparse_format"
MANIFEST_FUNCTION = "relay_sparse_manifest"
# A library with native entries has this function too, and C functions with this prefix.
WEIGHTS_FUNCTION, NATIVE_PREFIX = "relay_sparse_weights", "relay_sparse_"
# The weights start with this. The manifest is JSON, so no name in it has a raw tab.
WEIGHTS_MARK = "relay-sparse\tweights\t"

# TVM has no complex numbers, so `main` takes and returns their bits as integers.
COMPLEX, COMPLEX_BITS = "complex64", "int64"


@dataclass(frozen=True)
class TensorSpec:
    """An input, output or weight. None stands for a dimension or rank known only at run time."""

    name: str
    alias: str | None
    shape: tuple[int | None, ...] | None
    dtype: str

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or None in self.shape:
            return None
        return tuple(extent for extent in self.shape if extent is not None)

    @property
    def stored_shape(self) -> tuple[int | None, ...] | None:
        """As compiled code sees it."""
        return (*(self.shape or ()), None) if self.dtype == STRING else self.shape

    @property
    def numpy_dtype(self) -> np.dtype:
        """Of the stored elements."""
        if self.dtype == STRING:
            return np.dtype(STORAGE)
        if self.dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  # It teaches NumPy bfloat16, and is slow to import.
        return np.dtype(self.dtype)

    def accepts(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(want in (None, got) for want, got in zip(self.shape, shape, strict=True))
        )

    def describe(self) -> str:
        return describe(self.dtype, self.shape)


@dataclass(frozen=True)
class StateSpec(TensorSpec):
    """A tensor that each run hands to the next, and that starts filled with `initial`.

    None stands for fresh random bits, which seed a random operator. Signatures share the states
    that have the same `key`.
    """

    initial: float | None
    key: str


@dataclass(frozen=True)
class Manifest:
    """`function` takes inputs, states, then weights, and returns outputs, then the new states.

    A library's manifest describes its default signature, and holds those of the `others`.
    `refused` pairs the key of each signature that could not be built with the reason.
    """

    inputs: tuple[TensorSpec, ...]
    states: tuple[StateSpec, ...]
    weights: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    static: bool
    target: str
    device_type: int
    architecture: str
    cpu_features: tuple[str, ...]
    threads: int | None
    signature: str | None = None
    function: str = "main"
    others: tuple["Manifest", ...] = ()
    refused: tuple[tuple[str, str], ...] = ()

    @property
    def entries(self) -> tuple["Manifest", ...]:
        return self, *self.others

    def with_default(self, signature: str) -> "Manifest":
        """The same library, with another signature first."""
        entries = [replace(entry, others=(), refused=()) for entry in self.entries]
        keys = [entry.signature for entry in entries]
        if signature not in keys:
            reason = dict(self.refused).get(signature, f"it has {list(filter(None, keys))}")
            raise UnknownNameError(f"the library has no signature {signature!r}; {reason}")
        first = entries.pop(keys.index(signature))
        return replace(first, others=tuple(entries), refused=self.refused)

    def all_states(self) -> dict[str, StateSpec]:
        return {spec.key: spec for entry in self.entries for spec in entry.states}

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        return cls._from_fields(json.loads(text))

    @classmethod
    def _from_fields(cls, fields: dict) -> "Manifest":
        kinds = {
            "inputs": TensorSpec,
            "states": StateSpec,
            "weights": TensorSpec,
            "outputs": TensorSpec,
        }
        for position, state in enumerate(fields["states"]):
            state.setdefault("key", str(position))  # Format 1 has none.
        fields["others"] = list(map(cls._from_fields, fields.get("others", ())))
        fields["refused"] = list(map(tuple, fields.get("refused", ())))
        for group, kind in kinds.items():
            fields[group] = tuple(kind(**_lists_to_tuples(spec)) for spec in fields[group])
        return cls(**_lists_to_tuples(fields))


def check_format(found: int) -> None:
    if not 1 <= found <= FORMAT:
        raise InvalidModelError(
            f"the library has format {found} and this relay-sparse reads up to {FORMAT}; "
            "build it again, or load it with the version that built it"
        )


def describe(dtype: object, shape: Sequence[int | None] | None) -> str:
    """A tensor's type as messages show it, such as float32[1, ?, 3]."""
    extents = "..." if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{dtype}[{extents}]"


def _lists_to_tuples(fields: dict) -> dict:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}


class Names:
    """Finds a tensor by position, tensor name or signature name.

    A model's names may repeat or be empty, so `keys` gives each tensor one that is its alone: its
    name, failing that its signature name, failing that its name and position, as in "x#1".
    """

    def __init__(self, specs: Sequence[TensorSpec], role: str) -> None:
        self.role = role
        names = Counter(spec.name for spec in specs)
        aliases = Counter(spec.alias for spec in specs)
        self.positions: dict[str, int] = {}
        keys = []
        for position, spec in enumerate(specs):
            own = [spec.name] if spec.name and names[spec.name] == 1 else []
            if spec.alias and aliases[spec.alias] == 1 and spec.alias not in names:
                own.append(spec.alias)
            if not own:
                key = f"{spec.name or role}#{position}"
                while key in names or key in aliases or key in self.positions:
                    key += "#"
                own.append(key)
            keys.append(own[0])
            self.positions |= dict.fromkeys(own, position)
        self.keys = tuple(keys)
        self._repeated = {name for name, count in names.items() if count > 1}

    def position(self, key: int | str) -> int:
        if isinstance(key, str):
            if key in self.positions:
                return self.positions[key]
            cause = "several are" if key in self._repeated else "none is"
            choices = ", ".join(map(repr, self.positions)) or "none"
            raise UnknownNameError(
                f"of the model's {self.role}s, {cause} named {key!r}; expected one of: {choices}"
            )
        if not 0 <= operator.index(key) < len(self.keys):
            raise IndexError(f"no {self.role} {key}: the model has {len(self.keys)}")
        return key


class UnknownNameError(KeyError, ValueError):
    """A name that picks out no tensor. It is a KeyError for mappings, printed as a sentence."""

    __str__ = ValueError.__str__
