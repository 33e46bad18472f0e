"""Loops for any fused function that no rule has taken."""
