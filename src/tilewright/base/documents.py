"""Reads the versioned JSON formats. Importing msgspec takes time, so `import tilewright` must not reach this module."""

import json
from typing import Annotated, Any

import msgspec


class DocumentError(ValueError):
    """A document is unusable. The message follows the name of the file, as in "is damaged: ..."."""


class _Header(msgspec.Struct):
    version: Annotated[float, msgspec.Meta(ge=1)]


def parsed(data: str | bytes, newest: int, kind: str | None = None) -> dict[str, Any]:
    """Parses a document whose version is at most `newest`, and whose "format" is `kind` if that is given."""
    try:  # msgspec's parser would let a repeated key pass, and refuse the byte-order mark that editors add
        document: dict[str, Any] = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DocumentError(f"is damaged: {error if data.strip() else 'it is empty'}") from None
    if kind and not (isinstance(document, dict) and document.get("format") == kind):
        raise DocumentError(f'is damaged or something else: it lacks "format": "{kind}"')
    if (version := validated(document, _Header).version) > newest:
        raise DocumentError(f"has the newer format {version:g} (upgrade Tilewright, which reads up to {newest})")
    return document


def validated(value: object, schema: Any, where: str = "$") -> Any:
    """Converts `value` to an instance of `schema`. `where` is its path in the document, for errors."""
    try:
        return msgspec.convert(value, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        fault, _, path = str(error).partition(" - at `$")
        raise DocumentError(f"is damaged: {fault} at `{where}{path.removesuffix('`')}`") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is given twice")
        found[name] = value
    return found
