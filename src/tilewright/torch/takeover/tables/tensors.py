"""Copies, fills and matmuls."""

from tilewright.torch.takeover.entries import Entry
from tilewright.torch.takeover.families import copies
from tilewright.torch.takeover.families.matmuls import matmul, matmul_and_term

ENTRIES = [
    Entry("copy_", copies.read_copy, copies.prepare_copy),
    Entry("clone", copies.read_clone, copies.prepare_cast),
    Entry("_to_copy", copies.read_cast, copies.prepare_cast),
    Entry("cat", copies.read_cat, copies.prepare_cat),
    Entry("zero", lambda x: (None, (x,)), copies.prepare_zero, plain=1),
    Entry("fill.Scalar", copies.read_fill, copies.prepare_fill),
    Entry("fill.Tensor", lambda x, value: (None, (x, value)), copies.prepare_fill_from_tensor, plain=2),
    matmul("mm", 2),
    matmul("bmm", 3),
    matmul_and_term("addmm", 2),
    matmul_and_term("baddbmm", 3),
]
