"""Builds the stand-in CUDA driver, and kernels for it."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import tvm

HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{HERE}"]


def environment(folder):
    """That of a process which finds the stand-in, built in `folder`, in place of CUDA."""
    for name, source in (("libcudart.so.13", HERE / "driver.cc"), ("libcuda.so.1", os.devnull)):
        link = f"-Wl,-soname,{name},--default-symver"
        subprocess.run([*_COMPILE, link, "-xc++", source, "-o", folder / name], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def compile_kernels_into(folder):
    """In that process, have TVM give its CUDA source to g++."""

    def compile_source(source):
        kernels = str(source)[str(source).index('extern "C" __global__') :]
        names = set(re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", kernels))
        text = "\n".join(['#include "kernels.h"', kernels, *(f"EXPORT({n})" for n in names)])
        path = Path(tempfile.mkdtemp(dir=folder), "kernels.so")
        subprocess.run([*_COMPILE, "-xc++", "-", "-o", path], input=text, text=True, check=True)
        return os.fsencode(path)

    tvm.register_global_func("tvm_callback_cuda_compile", compile_source, override=True)
