"""The checks on an output."""

from collections.abc import Container, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.overlap import overlap, overlaps_itself, same_elements
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.call import Call

MAX_OUTPUTS = 16

OutDtype = DType | tuple[DType, ...] | None  # This is an `out_dtype` argument once it has been checked.


def output_names(count: int) -> list[str]:
    """What errors and metadata call the outputs."""
    return ["out"] if count == 1 else [f"out[{i}]" for i in range(count)]


def require_outputs(outputs: Sequence[Any]) -> Sequence[Any]:
    """Refuses a tuple given as `out` that is too short or long, or has a gap."""
    if not 1 <= len(outputs) <= MAX_OUTPUTS:
        raise ArgumentError(f"there are {len(outputs)} outputs; there must be from 1 to {MAX_OUTPUTS}")
    if any(x is None for x in outputs):
        raise ArgumentTypeError("out holds None; give every output, or leave out out")
    return outputs


def as_dtypes(out_dtype: Any) -> OutDtype:
    """An `out_dtype` argument as None, a `DType` or a tuple of them."""
    if isinstance(out_dtype, tuple) and out_dtype:
        return tuple(as_dtype(x, "out_dtype") for x in out_dtype)
    return None if out_dtype is None else as_dtype(out_dtype, "out_dtype")


def asked_dtypes(out_dtype: OutDtype, count: int, role: str) -> tuple[DType, ...] | None:
    """The dtype that `out_dtype` gives each of the `count` results of the user's function, which errors call `role`."""
    if isinstance(out_dtype, tuple) and len(out_dtype) != count:
        raise ArgumentError(f"the {role} returns {count} values, and out_dtype names {len(out_dtype)}")
    return (out_dtype,) * count if isinstance(out_dtype, DType) else out_dtype


def listed(types: Sequence[DType]) -> str:
    """Some dtypes, for an error."""
    return " and ".join(map(str, types))


def require_dtypes(outputs: Sequence[View], out_dtype: OutDtype) -> None:
    """Refuses outputs that are not of the `out_dtype` from `as_dtypes`."""
    if out_dtype is not None:
        wanted = out_dtype if isinstance(out_dtype, tuple) else (out_dtype,) * len(outputs)
        if (given := tuple(x.dtype for x in outputs)) != wanted:
            raise ArgumentTypeError(f"out is {listed(given)}, and out_dtype is {listed(wanted)}")


def check_output(call: Call, out: View, shape: tuple[int, ...], elementwise: Container[int]) -> None:
    """Refuses an output that cannot take a result of `shape`, or that overlaps a value before it.

    An input whose slot is in `elementwise` is read only at the element being written, so it may be the output itself.
    """
    name = call.names[out.slot]
    if out.shape != shape:
        raise ArgumentError(f"{name} has shape {out.shape}, and the result has {shape}")
    if out.readonly:
        raise ArgumentError(f"{name} is read-only or immutable{'; leave it out to get a new array' * (name == 'out')}")
    if overlaps_itself(out):
        raise ArgumentError(f"{name} has elements that overlap each other (shape {out.shape}, strides {out.strides})")
    if call.apart:
        return
    start, end = out.extent()
    for item in call.items[: out.slot]:
        if type(item) is View and (extent := item.extent())[0] < end and start < extent[1] and overlap(item, out):
            stretched = item.broadcast_to(shape)
            if item.slot not in elementwise or stretched is None or not same_elements(stretched, out):
                raise ArgumentError(f"{name} overlaps {call.names[item.slot]} in memory; write to another array")


def holds(dtype: DType, result: DType) -> bool:
    """Whether an output of `dtype` takes every value of `result` with no more loss than a float's rounding."""
    return dtype.is_float or (
        not result.is_float and dtype.smallest <= result.smallest <= result.largest <= dtype.largest
    )


def require_holds(name: str, dtype: DType, result: DType, keyword: str = "out_dtype") -> None:
    """Refuses an output of `dtype` that would wrap or truncate a `result`. The caller asks for that with `keyword`."""
    if not holds(dtype, result):
        raise ArgumentTypeError(
            f"{name} is {dtype} and cannot hold a {result} result; pass {keyword}='{dtype}' to convert it"
        )
