"""The instruction set extensions of this machine, under LLVM's names."""

import functools
import itertools
import platform
from collections.abc import Collection
from pathlib import Path

_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "uarch")
_SAME_NAME = (
    "ssse3 sse4a popcnt movbe avx avx2 fma f16c bmi2 gfni avx512f avx512cd avx512bw avx512dq "
    "avx512vl avx512ifma avx512vbmi fma4 xop tbm"
)

# LLVM's name -> Linux's, for the extensions that Linux reports. We build for no others by default.
EXTENSIONS: dict[str, dict[str, str]] = {
    "x86_64": {name: name for name in _SAME_NAME.split()}
    | {
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        "avx512vnni": "avx512_vnni",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512bitalg": "avx512_bitalg",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
        "amx-tile": "amx_tile",
        "amx-int8": "amx_int8",
        "amx-bf16": "amx_bf16",
    },
    "aarch64": {
        "neon": "asimd",
        "fullfp16": "asimdhp",
        "dotprod": "asimddp",
        "i8mm": "i8mm",
        "bf16": "bf16",
        "lse": "atomics",
        "rdm": "asimdrdm",
        "fp16fml": "asimdfhm",
        "complxnum": "fcma",
        "fptoint": "frint",
        "sha3": "sha3",
        "cssc": "cssc",
        "mops": "mops",
        "hbc": "hbc",
        "sve": "sve",
        "sve-bitperm": "svebitperm",
        "sve-sha3": "svesha3",
        "sve2": "sve2",
    },
}


@functools.cache
def _first_cpu() -> dict[str, str]:
    with Path("/proc/cpuinfo").open() as lines:
        fields = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        return {name.strip(): value.strip() for name, _, value in fields}


def cpu_identity() -> list[str]:
    """Everything by which LLVM and `host_features` tell one kind of CPU from another."""
    model = [_first_cpu().get(name, "") for name in _MODEL_FIELDS]
    return [platform.machine(), *model, *sorted(host_features())]


@functools.cache
def host_features() -> frozenset[str]:
    """The extensions that the kernel reports, which in a VM can differ from the CPU model's."""
    flags = (_first_cpu().get("flags") or _first_cpu().get("Features", "")).split()
    known = EXTENSIONS.get(platform.machine(), {})
    return frozenset(feature for feature, flag in known.items() if flag in flags)


def missing_features(features: Collection[str]) -> list[str]:
    """Those that this machine is not known to have.

    For one that Linux does not report, such as APX or AVX10, LLVM asks the CPU, if it is installed.
    """
    missing = set(features) - host_features()
    unreported = missing - EXTENSIONS.get(platform.machine(), {}).keys()
    if not unreported:
        return sorted(missing)
    try:
        import tvm
    except ImportError:  # In a bundle.
        return sorted(missing)
    if detect := tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures", allow_missing=True):
        missing -= unreported & {str(name) for name, has in detect().items() if has.value}
    return sorted(missing)


def with_unrecorded_features(features: tuple[str, ...]) -> tuple[str, ...]:
    """The first libraries recorded no FMA4 or XOP, but only a Bulldozer has this set of others."""
    is_bulldozer = {"sse4a", "avx", "lzcnt"} <= set(features) and "movbe" not in features
    return tuple(sorted({*features, "fma4", "xop"})) if is_bulldozer else features
