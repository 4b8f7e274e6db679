"""Specializes, compiles, caches and launches kernels."""
