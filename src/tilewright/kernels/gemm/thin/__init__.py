"""Hopper's matmul of a few rows, whose time is that of reading its weights."""
