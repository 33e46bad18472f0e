"""Layers on channel-major tensors, where vectors run over pixels and a weight is one scalar."""
