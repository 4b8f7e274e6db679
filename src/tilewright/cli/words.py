"""Sizes and dtypes, which every command spells alike."""

import re
from collections.abc import Collection

from tilewright.arrays.dtypes import BY_NAME, DType
from tilewright.base.errors import ArgumentError

TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_SHORT = {"bf16": "bfloat16", "half": "float16", "single": "float32", "double": "float64"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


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
    if (name := _SHORT.get(name, name)) not in known:
        raise ArgumentError(f"{what} is {text!r}; it must be one of {', '.join(known)}")
    return BY_NAME[name]
