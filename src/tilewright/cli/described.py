"""Reads a kernel's arguments from their descriptions on the command line. Nothing in a description is executed."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from tilewright import tma
from tilewright.arrays.dtypes import BY_NAME, DType, as_dtype
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.base.errors import ArgumentError, Error

_ALIGNED_ADDRESS = 1024
_MAPS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (tma.tensor_map, tma.im2col_map, tma.im2col_wide_map)}
_FORMS = (
    "write an array as float32[64,128] or float32[64,128].T, a tensor map as "
    "tensor_map(float16[512,512],(64,64),swizzle='128B'), or else a Python literal, a dtype or a name of the module"
)


def stand_in(dtype: DType, *shape: int) -> View:
    """An aligned, contiguous array that has no memory."""
    return View(_ALIGNED_ADDRESS, shape, contiguous_strides(shape), dtype, HOST)


def described(text: str, names: Mapping[str, Any]) -> Any:
    """The value that `text` describes, with a `View` for an array. `names` are those of the kernel's module."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, names)
    except Error as error:
        raise ArgumentError(f"the argument {text!r}: {error}") from None
    except (SyntaxError, TypeError, ValueError):
        raise ArgumentError(f"cannot read the argument {text!r}; {_FORMS}") from None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Subscript(value=ast.Name(id=dtype), slice=sizes):
            shape = shape if isinstance(shape := ast.literal_eval(sizes), tuple) else (shape,)
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ArgumentError("an array's sizes must be whole numbers, none negative")
            return stand_in(as_dtype(dtype, "the dtype"), *shape)
        case ast.Attribute(value=ast.Subscript() as array, attr="T"):
            view = _value(array, names)
            return view.restrided(view.shape[::-1], view.strides[::-1])
        case ast.Call(func=ast.Name(id=maker), args=arguments, keywords=keywords) if maker in _MAPS:
            options = {str(keyword.arg): _value(keyword.value, names) for keyword in keywords}
            try:
                return _MAPS[maker](*(_value(argument, names) for argument in arguments), **options)
            except TypeError as error:
                raise ArgumentError(str(error)) from None
        case ast.Name(id=name):
            if name not in names and name not in BY_NAME:
                raise ArgumentError(f"{name} is neither a dtype nor a name of the kernel's module; {_FORMS}")
            return names[name] if name in names else BY_NAME[name]
    return ast.literal_eval(node)
