"""Describes a call in words, as the command line does, and builds its arguments from stand-ins.

Each family registers a `Template` for each of its operations. The commands `kernels`, `inspect`, `tune` and
`cache build` take their operations and their options from `TEMPLATES`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import BY_NAME, DType
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.metadata import KernelMetadata

TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_SHORT_DTYPES = {"bf16": "bfloat16", "half": "float16", "single": "float32", "double": "float64"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


class Option(NamedTuple):
    """An option of the command line. A switch has no `metavar`."""

    metavar: str | None
    help: str
    default: str | None = None
    labeled: bool = True  # A summary of the call gives the option's name before its value.
    changes_kernels: bool = False  # The operation has other kernels when this option is given.


DTYPE = Option("NAME", "the inputs' dtype", "bfloat16")
OUT_DTYPE = Option("NAME", "the result's dtype, if not the operation's own")


class Problem(NamedTuple):
    """One call of an operation. `words` has the text of each option that is given or has a default."""

    words: Mapping[str, str]
    device: str
    load_function: Callable[[str | None], Callable[..., Any] | None]  # It imports FILE.py:NAME or MODULE:NAME.
    batch: tuple[int, ...] = ()  # Only a table of shapes gives it.

    @property
    def dtype(self) -> DType:
        return BY_NAME[self.words["dtype"]]

    @property
    def out_dtype(self) -> DType | None:
        return BY_NAME[self.words["out_dtype"]] if "out_dtype" in self.words else None

    def sizes(self, option: str, least: int = 1) -> tuple[int, ...]:
        return sizes(self.words[option], flag_of(option), least)

    def number(self, option: str) -> int:
        if len(numbers := self.sizes(option)) != 1:
            raise ArgumentError(f"{flag_of(option)} is {self.words[option]!r}; it must be one number")
        return numbers[0]

    def layout(self, *allowed: str) -> str:
        if (layout := self.words["layout"]) not in allowed:
            choices = " or ".join(allowed) if len(allowed) == 2 else f"one of {', '.join(allowed)}"
            raise ArgumentError(f"--layout is {layout!r}; it must be {choices}")
        return layout

    def array(self, shape: tuple[int, ...], dtype: DType, letter: str = "n") -> ArraySpec:
        """A stand-in in the layout that a letter of --layout names."""
        if letter == "c":
            stored = self.array((shape[0], *shape[2:], shape[1]), dtype)
            return ArraySpec(shape, dtype, (stored.strides[0], 1, *stored.strides[1:-1]), self.device)
        if letter == "t":
            if len(shape) < 2:
                raise ArgumentError("--layout has a t, which needs a --shape of two sizes or more")
            return self.array((*shape[:-2], shape[-1], shape[-2]), dtype).mT
        return ArraySpec(shape[-1:] if letter == "r" else shape, dtype, device=self.device)


class Template(NamedTuple):
    """How the command line describes one operation. `options` has at least `dtype`, `shape` and `layout`."""

    operation: type[Arguments]
    build: Callable[[Problem], Arguments]
    options: Mapping[str, Option]
    other_layouts: tuple[str, ...] = ()  # These have kernels that the default layout lacks.
    shape_for: Callable[[KernelMetadata], str] | None = None  # It gives a shape that a kernel takes, if not all do.
    takes_tables: bool = False  # Its shape is M,N,K, so a table of shapes can describe it.


TEMPLATES: dict[str, Template] = {}


def register_template(template: Template) -> None:
    """Makes an operation known to the command line."""
    TEMPLATES[template.operation.name] = template


def flag_of(option: str) -> str:
    """How an option is spelled on the command line."""
    return f"--{option.replace('_', '-')}"


def sizes(text: str, flag: str, least: int = 1) -> tuple[int, ...]:
    """Reads 64,128 or 64x128."""
    parts = [part.strip() for part in re.split(f",|{TIMES}", text)]
    if not all(re.fullmatch("[0-9]{1,18}", part) and int(part) >= least for part in parts):
        kind = "positive integers" if least else "whole numbers"
        raise ArgumentError(f"{flag} is {text!r}; it must be {kind} with commas between them")
    return tuple(map(int, parts))


def dtype_named(text: str, what: str, known: Collection[str] = BY_NAME) -> DType:
    """Reads bfloat16, BF16 or torch.bfloat16."""
    name = text.lower().removeprefix("torch.")
    if (name := _SHORT_DTYPES.get(name, name)) not in known:
        raise ArgumentError(f"{what} is {text!r}; it must be one of {', '.join(known)}")
    return BY_NAME[name]
