"""The instruction set extensions of this machine, under LLVM's names."""

import functools
import platform
from pathlib import Path

_SAME_NAME = (
    "ssse3 sse4a popcnt movbe avx avx2 fma f16c bmi2 gfni avx512f avx512cd avx512bw avx512dq "
    "avx512vl avx512ifma avx512vbmi"
)

# LLVM's name -> Linux's, for each extension that LLVM may use in our kernels.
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
    },
    "aarch64": {
        "neon": "asimd",
        "fullfp16": "asimdhp",
        "dotprod": "asimddp",
        "i8mm": "i8mm",
        "sve": "sve",
        "sve2": "sve2",
    },
}


@functools.cache
def host_features() -> frozenset[str]:
    """The extensions that the kernel reports, which in a VM can differ from the CPU model's."""
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    known = EXTENSIONS.get(platform.machine(), {})
    return frozenset(feature for feature, flag in known.items() if flag in flags)
