"""What the families of kernels share: index arithmetic, and the start of a kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.lang.threads import HOPPER
from tilewright.lang.values import Index, common_dtype, multiple_of, where
from tilewright.targets.target import Target


def supports_pdl(target: Target) -> bool:
    """Whether a kernel can be launched while the one before it is still running."""
    return (target.capability or (0, 0)) >= HOPPER


def pdl_sync(pdl: bool) -> None:
    """Comes before a kernel's first access to global memory.

    Under programmatic dependent launch (PDL), the next kernel may read whatever this one does not write before its own
    wait. So it must not start until the previous kernel has ended.
    """
    if pdl:
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()


def cluster_number(backwards: Any) -> Any:
    """The index of the cluster, or of a block that has none, counted from either end of the grid."""
    index = lang.cluster_index()
    return index if backwards is False else where(backwards, lang.grid_size() // lang.cluster_size() - 1 - index, index)


def pinned(x: Any) -> Any:
    """`x`, of 32 or 64 bits, as a value that the GPU's compiler can neither see into nor work with any earlier."""
    if not isinstance(x, lang.Value):
        return x
    return lang.ptx(f"mov.b{x.dtype.bits} %0, %1;", x, returns=x.dtype, host=lambda x: x)


def divide(a: Index, b: Index) -> tuple[Any, Any]:
    """`divmod` of numbers that are not negative. It is shorter, and keeps what is known of the remainder's factors."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int) and b & (b - 1) == 0:
        factor = multiple_of(a)
        return a // b, 0 if factor >= b else a // factor % (b // factor) * factor
    signed = common_dtype(a, b)[0]
    quotient = (lang.cast(a, f"uint{signed.bits}") // lang.cast(b, f"uint{signed.bits}")).to(signed)
    return quotient, a - quotient * b


def permuted(operands: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The operands with the axes of each tensor in another order."""
    return [
        dataclasses.replace(x, shape=tuple(x.shape[i] for i in order), strides=tuple(x.strides[i] for i in order))
        if isinstance(x, lang.Tensor)
        else x
        for x in operands
    ]


def is_constant(x: Index, number: int) -> bool:
    """Whether `x` is known while tracing to be `number`."""
    return isinstance(x, int) and x == number


def unravel(index: Index, shape: Sequence[Index]) -> tuple[Any, ...]:
    """The coordinates of a row-major index. The first is not reduced, so it shows an index past the end."""
    coordinates: tuple[Any, ...] = ()
    for size in reversed(shape[1:]):
        index, position = divide(index, size)
        coordinates = position, *coordinates
    return (index, *coordinates)[: len(shape)]
