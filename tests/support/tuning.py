"""Matmuls on the host that need no compiler, and whose speed, faults and limits a test decides."""

import ctypes
import json

import numpy as np

import tilewright as tw
from tilewright import catalog


def array_of(view):
    start, end = view.extent()
    memory = (ctypes.c_char * (end - start)).from_address(start)
    return np.ndarray(view.shape, np.float32, memory, view.address - start, [4 * x for x in view.strides])


class Staged(catalog.Kernel):
    """`first`, `second` and `third`, preferred in that order. `runs` has names and output addresses."""

    operation, fuses = tw.GemmArguments, True
    runs, spoilers, most_rows = None, None, None

    @classmethod
    def generate_kernels(cls, args):
        return (cls(tw.KernelMetadata(name, cls, {})) for name in ("first", "second", "third"))

    def refusal(self, args):
        return "too many rows" if args.m > self.most_rows.get(self.metadata.name, args.m) else None

    def compile(self, args):
        return tw.Artifact()

    def execute(self, args, artifact, stream, workspace):
        self.runs.append((self.metadata.name, args.out.address))
        spoil = self.spoilers.get(self.metadata.name, np.copyto)
        spoil(array_of(args.out), array_of(args.a) @ array_of(args.b))


def ones(*shape):
    return np.ones(shape, np.float32)


def chosen(a, b, **keywords):
    out = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    return tw.find_kernels(tw.GemmArguments(a, b, out, **keywords))[0].metadata.name


def entries(path):
    """The winners of the file's only device."""
    (found,) = json.loads(path.read_text())["devices"].values()
    return found
