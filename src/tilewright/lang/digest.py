"""Tells traces apart by the code that they stand for, whatever its names and source lines."""

import dataclasses
import hashlib
from typing import Any

from tilewright.lang import ir
from tilewright.lang.values import Value


@dataclasses.dataclass(frozen=True)
class Traced:
    """The key of a function that only its trace can identify."""

    digest: str


def digest_of(*parts: Any) -> str:
    """Returns a digest of statements, values and Python numbers, which is the same in every process."""
    numbers: dict[int, int] = {}

    def listed(x: Any) -> Any:
        if isinstance(x, ir.Symbol):
            kind = (x.dtype.name, x.lanes, x._weak) if isinstance(x, Value) else x.ctype
            return kind, x.text or numbers.setdefault(id(x), len(numbers))
        if isinstance(x, ir.Call):
            return x.intrinsic.cuda, listed(x.operands), listed(x.result)
        if dataclasses.is_dataclass(x):
            # Saved artifacts hold the digest, so it has no class's name. A statement's fields tell its kind.
            return tuple([listed(getattr(x, field.name)) for field in dataclasses.fields(x)])
        return list(map(listed, x)) if isinstance(x, tuple | list) else x

    return hashlib.sha256(repr(listed(parts)).encode()).hexdigest()[:32]
