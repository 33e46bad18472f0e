"""Layers on row-major (NHWC) tensors, where vectors run over channels."""
