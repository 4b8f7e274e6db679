"""What the families share: programmatic dependent launch (PDL), index arithmetic and the base of components."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER
from tilewright.lang.values import Index, common_dtype, multiple_of, where
from tilewright.runtime.specs import Scalar
from tilewright.targets.target import Target

ABSENT = Fixed(None, None)  # A kernel function gets None for this argument.


def supports_pdl(target: Target) -> bool:
    """Returns whether a kernel can be launched while the one before it is still running."""
    return (target.capability or (0, 0)) >= HOPPER


def pdl_sync(pdl: bool) -> None:
    """Waits for the previous kernel, and lets the next one start. A kernel calls it before it touches global memory.

    Under PDL the next kernel may read whatever this one does not write, before its own wait. So it must not start until
    the previous kernel has ended.
    """
    if pdl:
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()


def cluster_number(backwards: lang.Value | bool) -> Any:
    """Returns the index of the cluster, or of a block that has none, counted from either end of the grid."""
    index = lang.cluster_index()
    return index if backwards is False else where(backwards, lang.grid_size() // lang.cluster_size() - 1 - index, index)


def pinned(x: Any) -> Any:
    """Hides `x`, of 32 or 64 bits, from the GPU's compiler, which can then neither recompute it nor hoist its uses."""
    if not isinstance(x, lang.Value):
        return x
    return lang.ptx(f"mov.b{x.dtype.bits} %0, %1;", x, returns=x.dtype, host=lambda x: x)


def ceil_div(size: Any, step: Any) -> Any:
    """Returns how many steps cover `size`."""
    return (size + (step - 1)) // step


def divide(a: Index, b: Index) -> tuple[Any, Any]:
    """Returns `divmod` of non-negative numbers, in fewer instructions, keeping the remainder's known factors."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int) and b & (b - 1) == 0:
        factor = multiple_of(a)
        return a // b, 0 if factor >= b else a // factor % (b // factor) * factor
    signed = common_dtype(a, b)[0]
    quotient = (lang.cast(a, f"uint{signed.bits}") // lang.cast(b, f"uint{signed.bits}")).to(signed)
    return quotient, a - quotient * b


def divisor(size: int) -> Scalar:
    """Returns the launch argument by which `fast_divide` divides by `size`. It has the size and its reciprocal."""
    size = max(size, 1)
    return Scalar(size << 32 | min(2**32 // size, 2**32 - 1), -1)


def fast_divide(a: Index, by: lang.Value) -> tuple[Any, Any]:
    """Works as `divide` on an int32 and a `divisor`, with a tenth of the latency."""
    size, estimate = (by >> 32).to(lang.int32), lang.cast(a, lang.uint32).to(lang.uint64) * by.to(lang.uint32) >> 32
    quotient = estimate.to(lang.int32)
    rest = a - quotient * size
    return where(rest >= size, quotient + 1, quotient), where(rest >= size, rest - size, rest)


def permuted(operands: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Returns the operands with the axes of each tensor in another order."""
    return [
        dataclasses.replace(x, shape=tuple(x.shape[i] for i in order), strides=tuple(x.strides[i] for i in order))
        if isinstance(x, lang.Tensor)
        else x
        for x in operands
    ]


def is_constant(x: Index, number: int) -> bool:
    """Returns whether `x` is known while tracing to be `number`."""
    return isinstance(x, int) and x == number


def unravel(index: Index, shape: Sequence[Index]) -> tuple[Any, ...]:
    """Returns the coordinates of a row-major index. The first is not reduced, so it shows an index past the end."""
    coordinates: tuple[Any, ...] = ()
    for size in reversed(shape[1:]):
        index, position = divide(index, size)
        coordinates = position, *coordinates
    return (index, *coordinates)[: len(shape)]


@dataclasses.dataclass(frozen=True)
class Component:
    """An integer field must be positive, unless it is `bounded` otherwise. A user's own fields are left alone.

    Whether the values suit the other components is for a `refusal` to say.
    """

    def __post_init__(self) -> None:
        owner: type = type(self)
        for field, kind in _own_fields(owner):
            name, value = f"{owner.__name__}'s {field.name}", getattr(self, field.name)
            vars(self)[field.name] = _checked(name, value, kind, **field.metadata)


def bounded(default: int, low: int, high: int | None = None, kw_only: bool = False) -> int:
    """Returns a field for an integer from `low` to `high`."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high}, kw_only=kw_only)


@functools.lru_cache(256)
def _own_fields(owner: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    """Returns the fields that Tilewright declares, with their types."""
    declared: dict[str, Any] = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("tilewright.kernels."):
            declared |= inspect.get_annotations(base)
    return [(x, declared[x.name]) for x in dataclasses.fields(owner) if x.name in declared]


def _checked(name: str, value: Any, kind: Any, low: int = 1, high: int | None = None, **_: Any) -> Any:
    if kind is int or (kind == int | None and value is not None):
        return integer(name, value, low, high)
    if kind == tuple[int, int]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ArgumentTypeError(f"{name} is {value!r}; it must be two integers")
        return tuple(integer(f"{name}[{i}]", x, 1) for i, x in enumerate(value))
    if (kind is bool or (isinstance(kind, type) and issubclass(kind, Component))) and not isinstance(value, kind):
        wanted = "True or False" if kind is bool else f"an instance of {kind.__name__}"
        raise ArgumentTypeError(f"{name} is {value!r}; it must be {wanted}")
    return value
