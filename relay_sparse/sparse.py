"""The names of Relay's `tvm.contrib.sparse`."""

from .driver.csr_arrays import CSRNDArray, CSRPlaceholder, array, placeholder

__all__ = ["CSRNDArray", "CSRPlaceholder", "array", "placeholder"]
