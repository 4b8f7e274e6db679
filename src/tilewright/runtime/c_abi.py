"""Calls the launcher's functions through TVM-FFI's C ABI, where PyTorch is installed but not imported.

Importing the package `tvm_ffi` would import PyTorch, which takes seconds and brings its own CUDA libraries. This
passes all that the launcher takes but tensors: None, numbers, bytes, and Python objects that it only hands back.
"""

import builtins
import ctypes
import functools
import importlib.util
import os
import struct
import weakref
from collections.abc import Callable
from typing import Any

from tilewright.base.errors import SetupError

# These are type indices and layouts of tvm/ffi/c_api.h, which every release of 0.1 keeps.
_NONE, _INT, _BOOL, _FLOAT, _BYTE_ARRAY, _SMALL_BYTES, _BYTES, _FUNCTION, _OPAQUE = 0, 1, 2, 3, 9, 12, 66, 68, 74
_FIRST_OBJECT, _OBJECT_HEADER_BYTES = 64, 24
_ANY, _ANY_FLOAT = struct.Struct("<iIq"), struct.Struct("<iId")
_Result = ctypes.c_char * _ANY.size

_held: dict[int, list[object]] = {}  # this keeps alive the Python objects that native code refers to, boxed, by id
_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_held.pop)


class _ByteArray(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))


class Object:
    """A reference to a native object, which can be called if it is a function."""

    def __init__(self, type_index: int, address: int) -> None:
        self.type_index, self.address, self._handle = type_index, address, ctypes.c_void_p(address)
        weakref.finalize(self, library().TVMFFIObjectDecRef, self._handle).atexit = False

    def __call__(self, *values: object) -> Any:
        return call(library().TVMFFIFunctionCall, self._handle, values)

    def __getitem__(self, index: int) -> Any:
        name, found = b"ffi.ArrayGetItem", ctypes.c_void_p()
        library().TVMFFIFunctionGetGlobal(ctypes.byref(_ByteArray(name, len(name))), ctypes.byref(found))
        return Object(_FUNCTION, found.value or 0)(self, index)


@functools.cache
def library() -> ctypes.CDLL:
    """Returns tVM-FFI's own library, which the launcher links to."""
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or not spec.submodule_search_locations:
        raise SetupError("the launcher's library needs TVM-FFI's; run: pip install apache-tvm-ffi")
    return ctypes.CDLL(os.path.join(spec.submodule_search_locations[0], "lib", "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)


def call(entry: Callable[..., int], handle: ctypes.c_void_p | None, values: tuple[object, ...]) -> Any:
    """Calls a C function with TVM-FFI's calling convention."""
    alive: list[object] = []
    arguments, result = b"".join([_encoded(x, alive) for x in values]), _Result()
    if entry(handle, arguments, len(values), result):
        raise _raised()
    return _decoded(result.raw)


def _encoded(x: Any, alive: list[object]) -> bytes:
    kind = type(x)
    if kind is bytes:
        alive.append(array := _ByteArray(x, len(x)))
        return _ANY.pack(_BYTE_ARRAY, 0, ctypes.addressof(array))
    if x is None:
        return _ANY.pack(_NONE, 0, 0)
    if kind is float:
        return _ANY_FLOAT.pack(_FLOAT, 0, x)
    if kind is int or kind is bool:
        return _ANY.pack(_INT if kind is int else _BOOL, 0, x)
    if kind is not Object:
        box, made = [x], ctypes.c_void_p()
        _held[id(box)] = box
        library().TVMFFIObjectCreateOpaque(ctypes.c_void_p(id(box)), _OPAQUE, _release, ctypes.byref(made))
        alive.append(x := Object(_OPAQUE, made.value or 0))
    return _ANY.pack(x.type_index, 0, x.address)


def _decoded(result: bytes) -> Any:
    type_index, length, word = _ANY.unpack(result)
    if type_index < _FIRST_OBJECT:
        return result[8 : 8 + length] if type_index == _SMALL_BYTES else None if type_index == _NONE else word
    if type_index == _OPAQUE:
        value = _held[ctypes.c_uint64.from_address(word + _OBJECT_HEADER_BYTES).value][0]
    elif type_index == _BYTES:
        value = _bytes_in(word, 0)
    else:
        return Object(type_index, word)
    library().TVMFFIObjectDecRef(ctypes.c_void_p(word))
    return value


def _raised() -> Exception:
    library().TVMFFIErrorMoveFromRaised(ctypes.byref(error := ctypes.c_void_p()))
    kind, message = (_bytes_in(error.value or 0, field).decode() for field in range(2))
    library().TVMFFIObjectDecRef(error)
    error_class: type[Exception] = getattr(builtins, kind, RuntimeError)
    return error_class(message)


def _bytes_in(address: int, field: int) -> bytes:
    """Returns one of the byte arrays with which an object's fields begin."""
    start = address + _OBJECT_HEADER_BYTES + field * ctypes.sizeof(_ByteArray)
    return ctypes.string_at(*(ctypes.c_uint64 * 2).from_address(start))
