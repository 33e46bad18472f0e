"""Reading and rewriting Relax functions."""
