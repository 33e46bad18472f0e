import pytest
import tvm

from relay_sparse.backends.targets import cpu_features, resolve_target
from relay_sparse.runtime.host import host_features


@pytest.mark.parametrize(
    "spec", ["llvm", "llvm -mcpu=native", {"kind": "llvm"}, tvm.target.Target("llvm")]
)
def test_plain_llvm_is_this_cpu(spec):
    assert cpu_features(resolve_target(spec)) == host_features()


def test_relays_strings():
    haswell = cpu_features(resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2"))
    assert "avx2" in haswell and "avx512f" not in haswell
    assert "neon" in cpu_features(resolve_target("llvm -mtriple=aarch64-linux-gnu -mattr=+neon"))
    assert resolve_target("cuda -arch=sm_90").attrs["arch"] == "sm_90"
    assert resolve_target("nvidia/nvidia-h100").kind.name == "cuda"


def test_features_are_extensions_and_not_tuning_flags():
    def features(triple, cpu):
        return cpu_features(resolve_target(f"llvm -mtriple={triple}-linux-gnu -mcpu={cpu}"))

    assert features("x86_64", "x86-64") == set()
    assert features("x86_64", "x86-64-v2") == {"popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"}
    assert {"ndd", "avx10.2", "amx-int8", "avxvnniint8"} <= features("x86_64", "diamondrapids")
    assert features("aarch64", "cortex-a72") == {"neon"}
    assert features("aarch64", "neoverse-n1") == {"neon", "dotprod", "fullfp16", "lse", "rdm"}


@pytest.mark.parametrize("spec", ["", "gpu", "llvm -mcpu=nonsense"])
def test_a_mistake_is_named(spec):
    with pytest.raises(ValueError, match=repr(spec.rpartition("=")[2])):
        resolve_target(spec)
