"""Saves and loads a `Quantized` as a safetensors file. `docs/quantization.md` gives the layout."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_named, framework_of
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.quant_format import QuantFormat
from tilewright.base.documents import DocumentError, parsed, validated
from tilewright.base.errors import ArgumentError, ArgumentTypeError, Error, SetupError
from tilewright.base.files import save_file, spelled

Q = TypeVar("Q")
Builder = Callable[..., Q]  # It is the constructor of `Quantized`, which checks that the arrays fit.
FORMAT_VERSION = 1

_DESCRIPTION, _CHECKSUM = "tilewright.quantized", "tilewright.sha256"
_ARRAYS = "values", "scales", "zero_points"
_DTYPES = {
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E5M2": dtypes.float8_e5m2,
    "I8": dtypes.int8,
    "U8": dtypes.uint8,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
}


class _Description(msgspec.Struct):
    format: dict[str, Any]  # `QuantFormat` checks these
    shape: tuple[int, ...]


def description_of(fmt: QuantFormat, shape: tuple[int, ...], **more: Any) -> str:
    """Returns, as JSON, what the arrays do not tell."""
    return json.dumps({"version": FORMAT_VERSION, "format": vars(fmt), "shape": shape, **more})


def read_description(text: str | bytes, name: str) -> dict[str, Any]:
    """Returns the fields of `description_of`, with the format as a `QuantFormat`. Errors start with `name`."""
    try:
        description = validated(fields := parsed(text, FORMAT_VERSION), _Description)
        return fields | {"format": QuantFormat(**description.format), "shape": description.shape}
    except DocumentError as error:
        raise ArgumentError(f"{name} {error}") from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is damaged: {error} at `$.format`") from None


def save(
    path: Any, parts: Sequence[Any], fmt: QuantFormat, shape: tuple[int, ...], dtype: DType, build: Builder[Q]
) -> None:
    """Writes the arrays that `_ARRAYS` names, once `build` has accepted them."""
    library, name = _safetensors(), spelled(path)
    arrays = {part: _on_host(x, part) for part, x in zip(_ARRAYS, parts, strict=True) if x is not None}
    _checked(build, arrays, fmt, shape, dtype)  # The attributes of a `Quantized` may have been replaced.
    description = description_of(fmt, shape, dtype=dtype.name)
    data = library.numpy.save(arrays, {_DESCRIPTION: description, _CHECKSUM: _checksum(description, arrays)})
    save_file(name, data, _require_replaceable)


def load(path: Any, library: str, device: Any, build: Builder[Q]) -> Q:
    """Returns what `build` makes of the file's arrays."""
    reader, name, framework = _safetensors(), spelled(path), framework_named(library)
    try:
        with open(name, "rb") as file:
            metadata, fields, _ = _header(Path(name), name)  # it comes first: a foreign file may be a whole model
            tensors = dict(reader.deserialize(file.read()))
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror or error}") from error
    except reader.SafetensorError as error:
        raise ArgumentError(f"{name} is damaged: {error}") from None
    try:
        arrays = {
            part: numpy.frombuffer(x["data"], numpy_dtype(_DTYPES[x["dtype"]])).reshape(x["shape"]).copy()
            for part, x in tensors.items()
        }
        settings = fields["format"], fields["shape"], fields["dtype"]
        _checked(build, arrays, *settings)
    except (Error, KeyError) as error:
        raise ArgumentError(f"{name} is damaged: its arrays do not fit its description ({error})") from None
    if metadata.get(_CHECKSUM) != _checksum(metadata[_DESCRIPTION], arrays):
        raise ArgumentError(f"{name} is damaged: its checksum is wrong")
    try:
        placed = {part: framework.from_host(x, device) for part, x in arrays.items()}
    except (Error, MemoryError):
        raise
    except Exception as error:  # each library has classes of its own, and PyTorch even asserts
        raise ArgumentError(f"device is {device!r}, and {library} cannot put {name} there: {error}") from error
    return _checked(build, placed, *settings)


def _checked(build: Builder[Q], arrays: dict[str, Any], fmt: QuantFormat, shape: tuple[int, ...], dtype: Any) -> Q:
    if arrays.keys() != set(wanted := _ARRAYS[: 2 + fmt.zero_points]):
        raise ArgumentError(f"the arrays are {', '.join(sorted(arrays)) or 'none'}, and {fmt} has {', '.join(wanted)}")
    return build(fmt=fmt, dtype=dtype, shape=shape, **arrays)


def _header(place: Path, name: str) -> tuple[dict[str, str], dict[str, Any], list[str]]:
    """Returns the metadata, the fields of the description, and the names of the arrays."""
    library = _safetensors()
    try:
        with library.safe_open(place, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
    except library.SafetensorError as error:
        raise ArgumentError(f"{name} is damaged, or is not a safetensors file: {error}") from None
    if _DESCRIPTION not in metadata:
        raise ArgumentError(
            f"{name} is a safetensors file that Quantized.save did not write; to use its arrays, load them with "
            "safetensors and wrap them in tw.Quantized"
        )
    return metadata, read_description(metadata[_DESCRIPTION], name), names


def _require_replaceable(place: Path, name: str) -> None:
    try:
        if others := set(_header(place, name)[2]) - set(_ARRAYS):
            raise ArgumentError(f"{name} also holds {', '.join(sorted(others))}")
    except ArgumentError as error:
        raise ArgumentError(f"{error}. To save under that name, delete the file first") from None


def _checksum(description: str, arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256(description.encode())
    for part in sorted(arrays):
        digest.update(arrays[part].dtype.name.encode())
        digest.update(arrays[part].reshape(-1).view(numpy.uint8))
    return digest.hexdigest()


def _on_host(array: Any, name: str) -> Any:
    if (framework := framework_of(array)) is None:
        raise ArgumentTypeError(f"{name} is of type {type(array).__name__}, which has no memory to save")
    return numpy.asarray(framework.to_host(array, name), order="C")


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise SetupError("saving and loading need safetensors: pip install 'tilewright[safetensors]'") from error
    return safetensors
