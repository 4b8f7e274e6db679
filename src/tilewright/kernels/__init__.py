"""Kernels written in the language, with their metadata."""
