"""Kernels and schedules for GPUs. They use only what both CUDA and OpenCL offer."""
