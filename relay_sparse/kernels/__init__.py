"""Compute, as TVM IR generated from Python; `cpu` and `gpu` hold what is tuned for each."""
