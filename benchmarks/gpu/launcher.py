"""The bundle's run.py. It needs only Python and NumPy, and `--help` lists its options."""

import ctypes
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder / "python"))
    # TVM's CUDA runtime needs this library, which the loader would not look for here.
    for library in folder.glob("libcudart.so.*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    from gpu import script

    sys.exit(script.main(folder))
