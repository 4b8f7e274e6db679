"""`Quantized`: narrow values and their scales, in the arrays of any library."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks import hook
from tilewright.arrays.quant_format import SCALE_DTYPES, QuantFormat, require_axes, require_format
from tilewright.base.errors import ArgumentError, ArgumentTypeError

PARTS = "values", "scales", "zero_points"
REAL_DTYPES = dtypes.bfloat16, dtypes.float16, dtypes.float32, dtypes.float64


class Quantized:
    """Stands for the array `(values - zero_points) * scales`. It holds the arrays that it is given, and copies none.

    Attributes:
        values: An array of `format.storage`. int4 has two values in each uint8.
        scales: One for each block: float32, bfloat16 or float16, under any strides.
        zero_points: None, or for int4 a uint8 from 0 to 15 for each block.
        format: The `QuantFormat`. Its `zero_points` says whether there are any.
        shape: The logical shape. Give it only where int4 has an odd length, whose last half byte is unused.
        dtype: The default dtype of the results of `dequantize` and of matmuls.
    """

    __slots__ = ("__weakref__", "dtype", "format", "scales", "shape", "values", "zero_points")

    values: Any
    scales: Any
    zero_points: Any
    format: QuantFormat
    shape: tuple[int, ...]
    dtype: DType

    def __init__(
        self,
        values: Any,
        scales: Any,
        fmt: QuantFormat,
        *,
        zero_points: Any = None,
        dtype: Any = "bfloat16",
        shape: Sequence[int] | None = None,
    ) -> None:
        require_format(fmt)
        if type(values).__module__.startswith("jax"):
            register_pytree()
        if zero_points is None and fmt.zero_points:
            raise ArgumentError(f"zero_points is None, and {fmt} has them")
        if zero_points is not None and not fmt.zero_points:
            fmt = QuantFormat(fmt.dtype, fmt.block, zero_points=True, packed_axis=fmt.packed_axis)
        if (real := as_dtype(dtype)) not in REAL_DTYPES:
            raise ArgumentTypeError(f"dtype is {real}; it must be one of {', '.join(map(str, REAL_DTYPES))}")
        self.values, self.scales, self.zero_points, self.format, self.dtype = values, scales, zero_points, fmt, real
        self.shape = _logical_shape(fmt, _shape_of(values, "values", (fmt.storage,), fmt), shape)
        require_blocks(fmt, self.shape, _shape_of(scales, "scales", SCALE_DTYPES, fmt), "scales")
        if zero_points is not None:
            require_blocks(fmt, self.shape, _shape_of(zero_points, "zero_points", (dtypes.uint8,), fmt), "zero_points")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def mT(self) -> "Quantized":
        """The view with its last two axes swapped."""
        if len(shape := self.shape) < 2:
            raise ArgumentError(f"mT needs two axes, and the shape is {shape}")
        scales, zero_points = self.scales, self.zero_points
        if self.format.block is not None:
            scales, zero_points = _swapped(scales), None if zero_points is None else _swapped(zero_points)
        shape = (*shape[:-2], shape[-1], shape[-2])
        return assemble(_swapped(self.values), scales, zero_points, self.format.mT, shape, self.dtype)

    def dequantize(self, *, out_dtype: Any = None, out: Any = None, kernel: Any = None) -> Any:
        """Returns the plain array. It is computed in float32, or float64 for that dtype, and rounded once.

        A product of finite numbers saturates at the ends of the result's dtype.
        """
        return hook.operators["dequantize"].apply(self, out_dtype, out, kernel)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, whole or not at all. It replaces only a file that this method has written."""
        from tilewright.arrays import quantized_file

        parts = self.values, self.scales, self.zero_points
        quantized_file.save(path, parts, self.format, self.shape, self.dtype, Quantized)

    @staticmethod
    def load(path: str | os.PathLike[str], library: str = "numpy", *, device: Any = None) -> "Quantized":
        """Reads what `save` wrote into arrays of "numpy", "torch", "cupy" or "jax", on a `device` of that library."""
        from tilewright.arrays import quantized_file

        return quantized_file.load(path, library, device, Quantized)

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, dtype={self.dtype}, format={self.format})"


def assemble(
    values: Any, scales: Any, zero_points: Any, fmt: QuantFormat, shape: tuple[int, ...], dtype: DType
) -> Quantized:
    """Makes a `Quantized` of parts that are known to fit."""
    q = object.__new__(Quantized)
    q.values, q.scales, q.zero_points, q.format, q.shape, q.dtype = values, scales, zero_points, fmt, shape, dtype
    return q


def require_blocks(fmt: QuantFormat, shape: tuple[int, ...], found: tuple[int, ...], name: str) -> None:
    """Refuses scales or zero points, of the shape `found`, that are not one for each block of an array of `shape`."""
    if fmt.block is None:
        if math.prod(found) != 1:
            raise ArgumentError(f"{name} has shape {found}, and {fmt} needs a single element")
    elif found != (wanted := fmt.scales_shape(shape)):
        raise ArgumentError(f"{name} has shape {found}, and an array of shape {shape} in {fmt} needs {wanted}")


def _shape_of(array: Any, name: str, allowed: tuple[DType, ...], fmt: QuantFormat) -> tuple[int, ...]:
    if not hasattr(array, "shape") or not hasattr(array, "dtype") or isinstance(array, Quantized):
        raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; it must be an array")
    if "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].generic):
        raise ArgumentTypeError(f"{name} is a NumPy scalar; it must be an array, such as numpy.asarray gives")
    if (dtype := as_dtype(array.dtype, f"the dtype of {name}")) not in allowed:
        raise ArgumentTypeError(f"{name} is {dtype}, and {fmt} needs {' or '.join(map(str, allowed))}")
    return tuple(array.shape)


def is_odd(q: Quantized) -> bool:
    """Returns whether the last half byte of int4 is unused, which the arrays do not tell."""
    return q.format.dtype == "int4" and q.shape[q.format.packed_axis] % 2 == 1


def _logical_shape(fmt: QuantFormat, stored: tuple[int, ...], given: Any) -> tuple[int, ...]:
    require_axes(fmt, stored, "values")
    if given is None:
        return fmt.logical_shape(stored)
    if not isinstance(given, tuple | list) or not all(hasattr(x, "__index__") and x >= 0 for x in given):
        raise ArgumentTypeError(f"shape is {given!r}; it must be a tuple of sizes")
    if len(given) != len(stored) or fmt.values_shape(given) != stored:
        raise ArgumentError(f"values has shape {stored}, which does not hold an array of shape {tuple(given)} in {fmt}")
    return tuple(map(int, given))


def _swapped(array: Any) -> Any:
    return array.mT if hasattr(type(array), "mT") else array.swapaxes(-1, -2)


def _residues(fmt: QuantFormat, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns what is left of the last two sizes after whole blocks and bytes. A valid split keeps that as it is."""
    residues = []
    for axis, size, block in zip((-2, -1), (1, 1, *shape)[-2:], fmt.block or (1, 1), strict=True):
        step = math.lcm(max(block, 1), 2 if fmt.dtype == "int4" and axis == fmt.packed_axis else 1)
        is_odd_int4 = fmt.dtype == "int4" and axis == fmt.packed_axis and size % 2 == 1
        residues.append(size if is_odd_int4 else size % step)  # An axis that ends in half a byte cannot be split.
    return tuple(residues)


@functools.cache
def register_pytree() -> None:
    """Makes `Quantized` a pytree of JAX's. Its shape follows its values, so that `vmap` and `scan` can take an axis."""
    import jax

    keys = [jax.tree_util.GetAttrKey(name) for name in PARTS]

    def flatten(q: Quantized) -> tuple[Any, Any]:
        return [(key, getattr(q, key.name)) for key in keys], (q.format, q.dtype, _residues(q.format, q.shape))

    def unflatten(static: tuple[QuantFormat, DType, tuple[int, ...]], parts: Sequence[Any]) -> Quantized:
        (fmt, dtype, residues), (values, scales, zero_points) = static, parts
        shape, is_packed = tuple(getattr(values, "shape", ())), fmt.dtype == "int4"
        if len(shape) >= -fmt.packed_axis:
            shape = fmt.logical_shape(shape, is_packed and residues[fmt.packed_axis] % 2 == 1)
        if _residues(fmt, shape) != residues:
            # A leaf may be any object. A use refuses scales of the wrong shape, but could not tell that these are cut.
            is_array = isinstance(values, jax.Array) and values.ndim > 0
            if is_array and (fmt.block is None or getattr(scales, "shape", None) == fmt.scales_shape(shape)):
                raise ArgumentError(
                    f"a Quantized in {fmt} was split or joined inside a block or a byte, giving the shape {shape}; "
                    "each part must be a whole number of blocks"
                )
            shape = residues
        return assemble(values, scales, zero_points, fmt, shape, dtype)

    jax.tree_util.register_pytree_with_keys(Quantized, flatten, unflatten)


if sys.modules.get("jax") is not None:
    register_pytree()
