# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The Triton function that `triton_launch.py` launches both ways."""

import triton
import triton.language as tl


@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)
