"""Finds a user's kernel or function, and compiles a kernel for described arguments."""

import ast
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright import tma
from tilewright.arrays.dtypes import BY_NAME, as_dtype
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.base.errors import ArgumentError, Error
from tilewright.lang.origins import is_library
from tilewright.lang.parameters import Fixed, Spec
from tilewright.ops.pointwise.elementwise import ElementwiseFunction
from tilewright.runtime.compiled import CompiledKernel
from tilewright.runtime.kernel import KernelFunction, sort_argument
from tilewright.runtime.shapes import as_shape, check_block
from tilewright.runtime.specs import Scalar, spec_of
from tilewright.targets.target import Target
from tilewright.tma.descriptor import view_of
from tilewright.tma.spec import MapSpec

_ALIGNED_ADDRESS = 1024  # A described array has no memory, so nothing reads this address.
_MAPS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (tma.tensor_map, tma.im2col_map, tma.im2col_wide_map)}
_FORMS = (
    "write an array as float32[64,128] or float32[64,128].T, a tensor map as "
    "tensor_map(float16[512,512],(64,64),swizzle='128B'), or else a Python literal, a dtype or a name of the module"
)


class Array:
    """Passes for an array where a launch sorts its arguments."""

    __cuda_array_interface__ = None

    def __init__(self, view: View) -> None:
        self.view = view


def compile_user_kernel(
    reference: str, descriptions: Sequence[str], block: Sequence[int], cluster: Sequence[int], target: Target
) -> CompiledKernel:
    """Compiles `file.py:kernel` or `module:kernel` as a launch on such arguments would."""
    threads, blocks = as_shape(block, "--block", 1), as_shape(cluster, "--cluster", 1)
    check_block(threads, blocks)
    place, _, name = reference.rpartition(":")
    names = vars(_imported(place))
    if not isinstance(kernel := names.get(name), KernelFunction):
        kernels = ", ".join(key for key, value in names.items() if isinstance(value, KernelFunction)) or "none"
        raise ArgumentError(f"{place} has no @tw.kernel function named {name!r}; it has: {kernels}")
    parameters, defaults = kernel.bind(len(descriptions))
    arguments = [*(_described(text, names) for text in descriptions), *defaults]
    specs = tuple(_spec(argument, *parameter) for argument, parameter in zip(arguments, parameters, strict=True))
    for spec, (parameter, _) in zip(specs, parameters, strict=True):
        if isinstance(spec, MapSpec):
            needed = 10 if spec.kind == "im2col_wide" else 9
            if (target.capability or (0, 0)) < (needed, 0):
                raise ArgumentError(
                    f"{parameter} is a tensor map that needs compute capability {needed}.0, not {target.name}; "
                    f"pass --arch {needed}.0"
                )
    return kernel.specialized(specs, threads, blocks, target)


def function_named(reference: str | None) -> Any:
    """The function that `file.py:name` or `module:name` is, or that `tw.elementwise` has made an operator of."""
    if reference is None:
        return None
    place, _, name = reference.rpartition(":")
    if not place:
        raise ArgumentError(f"--function is {reference!r}; it must be FILE.py:NAME or MODULE:NAME")
    if not callable(function := getattr(_imported(place), name, None)):
        raise ArgumentError(f"{place} has no function named {name!r}")
    return function.__wrapped__ if isinstance(function, ElementwiseFunction) else function


def _spec(argument: Any, name: str, role: str | None) -> Spec:
    value, static = sort_argument(Array(argument) if isinstance(argument, View) else argument, name, role)
    if isinstance(static, Fixed | MapSpec):
        return static
    if isinstance(value, int | float):
        return spec_of(Scalar(value, 0))
    return spec_of(value.view if isinstance(value, Array) else view_of(value))


def _imported(place: str) -> ModuleType:
    """The module, with the search path that `python FILE` or `python -m MODULE` would give it."""
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise ArgumentError(f"there is no file {place}")
    sys.path.insert(0, str(Path(place).resolve().parent) if is_file else os.getcwd())
    try:
        return _executed(Path(place)) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [
            f"{f.f_code.co_filename}:{line}: " for f, line in frames if not is_library(f.f_globals.get("__name__"))
        ]
        raise ArgumentError(f"cannot import {place}: {''.join(lines[-1:])}{type(error).__name__}: {error}") from None


def _executed(path: Path) -> ModuleType:
    # Under its own name, a file such as copy.py would pass for the standard library's.
    spec: Any = importlib.util.spec_from_file_location(f"inspected_{path.stem}", path.resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _described(text: str, names: Mapping[str, Any]) -> Any:
    """Reads a value, with a `View` for an array, and executes nothing. `names` are those of the kernel's module."""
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
            return View(_ALIGNED_ADDRESS, shape, contiguous_strides(shape), as_dtype(dtype, "the dtype"), HOST)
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
