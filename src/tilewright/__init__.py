"""Tilewright: GPU kernels written in Python."""
