"""Relay's sparse layers."""

from .ops.csr import sparse_add, sparse_dense, sparse_transpose

__all__ = ["sparse_add", "sparse_dense", "sparse_transpose"]
