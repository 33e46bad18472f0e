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


@pytest.mark.parametrize("spec", ["", "gpu", "llvm -mcpu=nonsense"])
def test_a_mistake_is_named(spec):
    with pytest.raises(ValueError, match=repr(spec.rpartition("=")[2])):
        resolve_target(spec)
