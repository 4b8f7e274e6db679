"""Reads a tensor map's options, in whichever form they come."""

import dataclasses
import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.tma import enums
from tilewright.tma.spec import data_type_of


@dataclasses.dataclass(frozen=True)
class TensorMapDescriptorOptions:
    """The keywords of `tensor_map` as one reusable value. For an im2col map, leave `box_dim` out.

    A `swizzle` of None is the map's default: "128B" for a wide map, and "none" for the others.
    """

    box_dim: Sequence[int] | None = None
    element_strides: Sequence[int] | None = None
    data_type: object = None
    interleave: str = "none"
    swizzle: str | None = None
    l2_promotion: str = "none"
    oob_fill: str = "zero"

    def __post_init__(self) -> None:
        values = self.__dict__
        for name in ("box_dim", "element_strides"):
            if values[name] is not None:
                values[name] = integers(name, values[name])
        if self.data_type is not None:
            values["data_type"] = _data_type(self.data_type)
        if self.swizzle is not None:
            values["swizzle"] = choice("swizzle", self.swizzle, enums.TensorMapSwizzle)
        values["interleave"] = choice("interleave", self.interleave, enums.TensorMapInterleave)
        values["l2_promotion"] = choice("l2_promotion", self.l2_promotion, enums.TensorMapL2Promotion)
        values["oob_fill"] = choice("oob_fill", self.oob_fill, enums.TensorMapOOBFill)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TensorMapDescriptorOptions)}
NAMES = tuple(_DEFAULTS)


def unbundle(options: object) -> tuple[Any, ...]:
    """Returns the values of an options object or a mapping, in the order of `NAMES`."""
    if isinstance(options, TensorMapDescriptorOptions):
        return tuple(vars(options).values())
    if not isinstance(options, dict | Mapping):
        raise ArgumentTypeError(
            f"options is a {type(options).__name__}; it must be a mapping or a TensorMapDescriptorOptions"
        )
    values = {**_DEFAULTS, **options}
    if len(values) > len(NAMES):
        unknown = next(name for name in options if name not in NAMES)
        raise ArgumentTypeError(f"there is no tensor map option {unknown!r}; the options are {', '.join(NAMES)}")
    return tuple(values.values())


def integers(name: str, values: Any) -> tuple[int, ...]:
    """Returns a sequence of Python or NumPy integers as a tuple of ints."""
    try:
        if not isinstance(values, (set, frozenset, dict)):  # their order is not the caller's
            return tuple(map(operator.index, values))
    except TypeError:
        pass
    raise ArgumentTypeError(f"{name} is {values!r}; it must be a sequence of integers")


def choice(name: str, value: object, choices: type[enum.StrEnum]) -> str:
    """Returns the plain string for a member of `choices`, or for its string."""
    if isinstance(value, str) and value in list(choices):
        return str(value)
    kind = ArgumentError if isinstance(value, str) else ArgumentTypeError
    strings = ", ".join(repr(member.value) for member in choices)
    raise kind(f"{name} is {value!r}; it must be a {choices.__name__} or one of {strings}")


def _data_type(value: object) -> str:
    if isinstance(value, str) and value in list(enums.TensorMapDataType):
        return str(value)
    try:
        return data_type_of(as_dtype(value))
    except ArgumentTypeError:
        names = ", ".join(enums.TensorMapDataType)
        raise ArgumentTypeError(f"data_type is {value!r}; it must be a supported dtype or one of {names}") from None
