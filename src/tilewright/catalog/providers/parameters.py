"""The parameters of a kernel that another compiler has built, and whether a launch's arguments suit them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import BY_NAME, DType
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.parameters import Fixed
from tilewright.runtime.call import as_number
from tilewright.runtime.specs import Mapped, Scalar, any_wide
from tilewright.tma.descriptor import TensorMapDescriptor

# Saved artifacts hold these words, and the text of each constant.
ARRAY, NUMBER, MAP, NULL, CONSTANT = "an array", "a number", "a tensor map", "a null pointer", "a constant"


class Parameter(NamedTuple):
    """`type` is the name of a dtype, or a constant's text. `divisor` divides an integer, or an address in bytes."""

    name: str
    kind: str
    type: str = ""
    divisor: int = 1

    def misfit(self, x: Any) -> str | None:
        """Why `x` cannot be passed, or None. It names no size, because it is the key of the next specialization."""
        name, kind = self.name, kind_of(x)
        if self.kind == CONSTANT:
            text = constant_text(x) or f"{kind}{' of the call' * (kind == NUMBER)}"
            return None if text == self.type else f"{name} is {text}, not {self.type}"
        if kind != self.kind:
            return f"{name} takes {self.kind}, not {'None' if x is None else repr(x) if kind == CONSTANT else kind}"
        if kind == ARRAY and x.dtype.name != self.type:
            return f"{name} takes an array of {self.type}, not of {x.dtype}"
        if kind == ARRAY and x.address % self.divisor:
            return f"{name} is not aligned to {self.divisor} bytes"
        if kind == NUMBER and not (dtype := BY_NAME[self.type]).is_float:
            if type(x.value) is float:
                return f"{name} takes {dtype}, not a float"
            if not dtype.smallest <= x.value <= dtype.largest:
                return f"the value of {name} does not fit in {dtype}"
            if x.value % self.divisor:
                return f"{name} is not divisible by {self.divisor}"
        return None


def first_misfit(parameters: Sequence[Parameter], arguments: Sequence[Any], narrow: bool) -> str | None:
    """Why the flattened `arguments` do not suit `parameters`, or None. With `narrow`, offsets must fit in 32 bits."""
    if narrow and any_wide(arguments):
        return "an array needs 64-bit offsets"
    if len(parameters) != len(arguments):
        return f"it takes {len(parameters)} arguments, and the launch gives {len(arguments)}"
    return next(filter(None, map(Parameter.misfit, parameters, arguments)), None)


def kind_of(x: Any) -> str:
    """The kind of parameter that takes an argument from `normalized`."""
    return {View: ARRAY, Scalar: NUMBER, Mapped: MAP, type(None): NULL}.get(type(x), CONSTANT)


def normalized(x: Any) -> Any:
    """An argument of a launch, with each number as a `Scalar` and each tensor map as a `Mapped`. Tuples stay."""
    if isinstance(x, tuple):
        return tuple(map(normalized, x))
    if type(x) is Fixed:
        return normalized(x.value)
    if isinstance(x, TensorMapDescriptor):
        x = Mapped(x.view, x.spec)
    elif (number := as_number(x)) is not None:
        return Scalar(number, -1)
    if x.slot < 0 if type(x) in (View, Mapped) else hasattr(x, "shape"):
        raise ArgumentTypeError("the launch has an array that is not from its arguments, and a plan cannot keep it")
    return x


def flattened(x: Any) -> Iterator[Any]:
    """The items of nested tuples."""
    for item in x:
        yield from flattened(item) if type(item) is tuple else (item,)


def constant_text(x: Any) -> str | None:
    """What tells a compile-time value from all others in any process, or None if `x` can be no such value."""
    if type(x) is Scalar:
        return repr(x.value) if x.slot < 0 else None
    if isinstance(x, DType):
        return x.name
    if isinstance(x, str | None):
        return repr(x)
    if type(x).__module__.startswith("triton."):
        return f"{x!r} {getattr(x, 'cache_key', '')}".strip()
    return None
