"""What a tuning file must hold. Only a process that finds such a file imports this module, and with it msgspec."""

import sys
from typing import Annotated, Any

from msgspec import Meta, Struct

from tilewright.base.documents import parsed, validated


class _Entry(Struct):
    kernel: str
    microseconds: dict[str, Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None] = {}


def checked(data: bytes, newest: int, kind: str) -> dict[str, Any]:
    """The whole document, with the fields that this version does not know."""
    document = parsed(data, newest, kind)
    # msgspec's errors name no key of a dict, so each entry is checked under its own name.
    for device, entries in validated(document.get("devices"), dict, "$.devices").items():
        for key, entry in validated(entries, dict, where := f"$.devices[{device!r}]").items():
            validated(entry, _Entry, f"{where}[{key!r}]")
    return document
