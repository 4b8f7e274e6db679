"""Puts Tilewright's kernels in the place of ATen's, below autograd."""
