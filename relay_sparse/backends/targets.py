"""From what users write as a target to a TVM `Target`."""

import functools
import json
import platform
import shlex
from collections.abc import Mapping
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from ..runtime.host import EXTENSIONS, host_features
from .cpu_features import required_features

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

_LIST_OPTIONS = frozenset({"mattr", "keys", "libs", "cl-opt"})
_CPU_OPTIONS = frozenset({"mcpu", "mattr", "mtriple"})


def resolve_target(spec: TargetLike = "llvm") -> Target:
    """Accept Relay's strings, TVM's tags, dicts and `Target`s. Plain "llvm" means this CPU."""
    options = _options(spec)
    if options["kind"] == "llvm":
        if options.get("mcpu") == "native":
            del options["mcpu"]
        if options.keys().isdisjoint(_CPU_OPTIONS):
            options |= _this_cpu()
        known = codegen.llvm_get_cpu_archlist(Target({**options, "mcpu": "generic"}))
        if options.setdefault("mcpu", "generic") not in ["generic", *known]:
            raise ValueError(f"LLVM knows no CPU called {options['mcpu']!r} for this architecture")
        return Target(options)
    if options["kind"] == "cuda" and "arch" not in options:
        options["arch"] = _this_gpu()
    # Host code only launches kernels, so it stays generic and the library runs on any CPU.
    options.setdefault("host", {"kind": "llvm"})
    return Target(options)


def cpu_features(target: Target) -> frozenset[str]:
    """The extensions that CPU code built for `target` may use."""
    cpu = target if target.kind.name == "llvm" else target.host
    return required_features(cpu, architecture(cpu))


def architecture(target: Target) -> str:
    """The first part of an LLVM target's triple, such as "x86_64"."""
    return str(target.attrs.get("mtriple") or _this_triple()).split("-")[0]


def _options(spec: TargetLike) -> dict[str, Any]:
    if isinstance(spec, Mapping):
        return dict(spec) if "kind" in spec else _options(Target(dict(spec)))
    if isinstance(spec, Target):
        options = dict(json.loads(str(spec)))
        # TVM fills in this machine's triple, so that `Target("llvm")` seems to name a CPU.
        if options.keys() & _CPU_OPTIONS == {"mtriple"} and options["mtriple"] == _this_triple():
            del options["mtriple"]
        return options
    if spec.lstrip().startswith("{"):
        return _options(json.loads(spec))
    kind, *flags = shlex.split(spec) or [""]
    if kind not in Target.list_kinds():
        if flags or kind not in tvm.target.list_tags():
            raise ValueError(f'unknown target {spec!r}; try "llvm" or "cuda -arch=sm_90"')
        return _options(Target(kind))
    options = {"kind": kind}
    for flag in flags:
        name, has_value, value = flag.lstrip("-").partition("=")
        if name in _LIST_OPTIONS:
            options[name] = value.split(",")
        else:
            options[name] = (int(value) if value.isdigit() else value) if has_value else True
    return options


def _this_triple() -> str:
    return str(codegen.llvm_get_system_triple())


@functools.cache
def _this_cpu() -> dict[str, Any]:
    """LLVM's name for this CPU, with exactly the extensions that the kernel reports."""
    model = {"mtriple": _this_triple(), "mcpu": str(codegen.llvm_get_system_cpu())}
    implied = cpu_features(Target({"kind": "llvm", **model}))
    absent = implied.union(EXTENSIONS.get(platform.machine(), {})) - host_features()
    flags = [f"-{name}" for name in sorted(absent)] + [
        f"+{name}" for name in sorted(host_features())
    ]
    return model | {"mattr": flags}


def _this_gpu() -> str:
    device = tvm.cuda()
    if not device.exist:
        raise ValueError('no CUDA GPU was found; name one to build for, as in "cuda -arch=sm_90"')
    return "sm_" + str(device.compute_version).replace(".", "")
