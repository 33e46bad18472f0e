"""Checks and timings for a GPU machine that has no network and no TVM compiler."""
