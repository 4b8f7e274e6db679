"""Kernels that choose elements of a row by rank, with no sort of the row: `topk` and `sample`."""
