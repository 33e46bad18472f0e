"""Reads a Relax module's `main` and writes the manifest that its library will carry."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..backends import targets
from ..errors import UnsupportedOperatorError
from ..runtime.manifest import (
    COMPLEX,
    FORMAT,
    FORMAT_FUNCTION,
    MANIFEST_FUNCTION,
    Manifest,
    StateSpec,
    TensorSpec,
)
from ..runtime.strings import STRING

MODEL_ATTRIBUTE = "relay_sparse.model"


def model_description(function: relax.Function) -> dict[str, Any] | None:
    """The importer's record of names and operators. A hand-written function has none."""
    if function.attrs and MODEL_ATTRIBUTE in function.attrs:
        return json.loads(str(function.attrs[MODEL_ATTRIBUTE]))
    return None


def bindings(function: relax.Function) -> Iterator[relax.Binding]:
    for block in function.body.blocks:
        yield from block.bindings


def make_manifest(function: relax.Function, target: Target, threads: int | None) -> Manifest:
    """Describe `function`, whose weights are already bound."""
    parameters = [(parameter.name, parameter.ty) for parameter in function.params]
    results = list(leaves(function.ret_ty))
    model = model_description(function) or {
        "inputs": [{"name": name} for name, _ in parameters],
        "outputs": [{"name": f"output_{i}"} for i in range(len(results))],
        "states": [],
    }
    remaining = iter(parameters)
    inputs = [TensorSpec(**_fields(entry, next(remaining)[1])) for entry in model["inputs"]]
    states = [
        StateSpec(
            **_fields(entry, next(remaining)[1]),
            initial=entry["initial"],
            key=entry.get("key", str(position)),
        )
        for position, entry in enumerate(model["states"])
    ]
    weights = [TensorSpec(**_fields({"name": name}, ty)) for name, ty in remaining]
    outputs = [
        TensorSpec(**_fields(entry, ty))
        for entry, ty in zip(model["outputs"], results[: len(results) - len(states)], strict=True)
    ]
    return Manifest(
        inputs=tuple(inputs),
        states=tuple(states),
        weights=tuple(weights),
        outputs=tuple(outputs),
        static=_is_static(function),
        target=str(target.kind.name),
        device_type=target.get_target_device_type(),
        architecture=targets.architecture(target if target.kind.name == "llvm" else target.host),
        cpu_features=tuple(sorted(targets.cpu_features(target))),
        threads=threads,
        signature=model.get("signature"),
        refused=tuple(model.get("refused", {}).items()),
    )


def library_manifest(mod: tvm.IRModule, target: Target, threads: int | None) -> Manifest:
    """Describe `main`, and the functions of the other signatures that it lists."""
    others = (
        replace(make_manifest(mod[name], target, threads), function=name)
        for name in (model_description(mod["main"]) or {}).get("others", ())
    )
    manifest = replace(make_manifest(mod["main"], target, threads), others=tuple(others))
    states = manifest.all_states()
    for spec in (spec for entry in manifest.entries for spec in entry.states):
        if spec.describe() != states[spec.key].describe():
            raise UnsupportedOperatorError(
                f"signatures give the variable {spec.name!r} different shapes or types; "
                "choose one of them with `signature`"
            )
    return manifest


def with_manifest(mod: tvm.IRModule, manifest: Manifest) -> tvm.IRModule:
    """`mod` plus the two functions through which a library describes itself."""
    builder = relax.BlockBuilder(mod.clone())
    values = {
        FORMAT_FUNCTION: tvm.tirx.IntImm("int64", FORMAT),
        MANIFEST_FUNCTION: tvm.ir.StringImm(manifest.to_json()),
    }
    for name, value in values.items():
        with builder.function(name, []):
            builder.emit_func_output(value)
    return builder.get()


def leaves(ty: tvm.ir.Type) -> Iterator[tvm.ir.Type]:
    if isinstance(ty, relax.TupleType):
        for field in ty.fields:
            yield from leaves(field)
    else:
        yield ty


def _fields(entry: dict[str, Any], ty: tvm.ir.Type) -> dict[str, Any]:
    if not isinstance(ty, relax.TensorType):
        raise TypeError(f"parameters must be tensors, and results tensors or tuples; got {ty}")
    shape, declared = _shape(ty), entry.get("dtype")
    return {
        "name": str(entry["name"]),
        "alias": entry.get("alias"),
        "shape": shape[:-1] if shape and declared == STRING else shape,
        "dtype": declared if declared in (COMPLEX, STRING) else str(ty.dtype),
    }


def _shape(ty: relax.TensorType) -> tuple[int | None, ...] | None:
    if isinstance(ty.shape, relax.ShapeExpr):
        return tuple(int(n) if isinstance(n, tvm.tirx.IntImm) else None for n in ty.shape.values)
    return None if ty.ndim < 0 else (None,) * ty.ndim


def _is_static(function: relax.Function) -> bool:
    """Whether every tensor that a run computes has a fixed size."""
    computed = (ty for binding in bindings(function) for ty in leaves(binding.var.ty))
    shapes = (_shape(ty) for ty in computed if isinstance(ty, relax.TensorType))
    return all(shape is not None and None not in shape for shape in shapes)
