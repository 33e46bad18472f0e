"""Holding a compiled model to LiteRT's answers."""
