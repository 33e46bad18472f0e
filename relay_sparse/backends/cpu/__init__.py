"""Vectorised, threaded kernels for CPUs."""
