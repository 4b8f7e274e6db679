"""The arguments of each operation, in the form that kernels take."""

import math
from collections.abc import Sequence

from tilewright.arrays.view import View
from tilewright.catalog.machine import Machine
from tilewright.lang.parameters import Fixed
from tilewright.runtime.specs import Scalar


class Arguments:
    """The base of the operations' argument classes."""

    machine: Machine


class GemmArguments(Arguments):
    """`out = epilogue(a @ b, *extras)`, where `a` is (..., M, K), `b` is (..., K, N) and `out` is (..., M, N).

    All views share the batch axes, and those among `extras` have the shape of `out`. The value of `epilogue` is a
    function in the kernel language.
    """

    def __init__(
        self, a: View, b: View, out: View, epilogue: Fixed, extras: Sequence[View | Scalar | Fixed], machine: Machine
    ) -> None:
        self.a, self.b, self.out, self.epilogue, self.extras, self.machine = a, b, out, epilogue, extras, machine
        self.m, self.k = a.shape[-2:]
        self.n = b.shape[-1]
        self.batches = math.prod(a.shape[:-2])
        # Each operand, or its transpose if that is the one whose rows are contiguous.
        self.a_as_stored = a = a.transposed() if a.strides[-2] == 1 and a.strides[-1] != 1 else a
        self.b_as_stored = b = b.transposed() if b.strides[-2] == 1 and b.strides[-1] != 1 else b
        self.common_pitch = math.gcd(a.strides[-2], b.strides[-2])
