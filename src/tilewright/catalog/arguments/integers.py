"""Refuses a call in which a number or a result would wrap, as far as the host can tell."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError, Error
from tilewright.catalog.arguments.elements import Signature
from tilewright.catalog.arguments.outputs import holds, require_holds
from tilewright.lang.intervals import Bounds, Interval
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Range
from tilewright.runtime.specs import Scalar

# A plan is kept for the first of these in which a number may vary. If there is none, a new number is planned anew.
_RANGES = (
    *map(Interval.of, (dtypes.int64, dtypes.uint32, dtypes.int32)),
    *(Interval(least * 2**bits, 2**bits - 1) for bits in (31, 30, 16, 15, 8, 7, 4) for least in (-1, 0)),
)


def interval_of(x: Any) -> Interval | None:
    """All that an element of a view, or a number of that type, can be. None if it is no integer or bool."""
    return Interval.of(x.dtype) if isinstance(x, View | Scalar) and not x.dtype.is_float else None


def require_no_wrap(
    call: Call,
    signature: Signature,
    inputs: Sequence[Interval | None],
    numbers: Mapping[int, tuple[int, int]],
    outputs: Mapping[int, tuple[str, DType]],
) -> None:
    """Refuses the call unless each integer fits where it goes, and notes in it the numbers for which that holds.

    Args:
        inputs: Bounds on each input of the function.
        numbers: By the position of an input that the host has read, its slot in the call and its value.
        outputs: By the position of a result that nobody has asked to convert, the name and dtype of its output.
    """
    narrow = {i: out for i, out in outputs.items() if not holds(out[1], signature.dtypes[i])}
    for i, (name, dtype) in narrow.items():
        if signature.dtypes[i].is_float:
            require_holds(name, dtype, signature.dtypes[i])
    if not narrow and not signature.flow.narrows:
        return
    given = {i: x for i, x in enumerate(inputs) if x} | {i: Interval(x, x) for i, (_, x) in numbers.items()}
    named = dict.fromkeys(f"{call.names[slot]} = {value}" for slot, value in numbers.values())
    exact = _bounds(signature, given)
    if error := _first_wrap(signature, exact, narrow, f"with {' and '.join(named)}, " if named else ""):
        raise error

    def is_safe(wider: Mapping[int, Interval]) -> bool:
        """A range must not hide from the analysis a narrowing that it could follow for the numbers themselves."""
        bounds = _bounds(signature, wider)
        return bounds.unfollowed <= exact.unfollowed and _first_wrap(signature, bounds, narrow, "") is None

    for i, (slot, value) in numbers.items():
        wider = (given | {i: x} for x in _RANGES if x.least <= value <= x.most)
        given = next(filter(is_safe, wider), given)
        # The launcher reads integers as int64, so a larger one gets an empty range.
        call.ranges.append(
            Range(slot, given[i].least, given[i].most) if given[i].fits(dtypes.int64) else Range(slot, 1, 0)
        )


def _bounds(signature: Signature, given: Mapping[int, Interval]) -> Bounds:
    return Bounds(signature.flow, [(signature.inputs[i], x) for i, x in given.items()])


def _first_wrap(
    signature: Signature, bounds: Bounds, outputs: Mapping[int, tuple[str, DType]], context: str
) -> Error | None:
    if bounds.wraps:
        interval, dtype = bounds.wraps[0]
        return ArgumentError(
            f"{context}the function would wrap {interval} into {dtype}; widen the other operand with .to(dtype)"
        )
    for i, (name, dtype) in outputs.items():
        if not (interval := bounds.of(signature.results[i])).fits(dtype):
            result = signature.dtypes[i]
            return ArgumentTypeError(
                f"{context}{name} is {dtype} and cannot hold the {result} result, which may have {interval}; "
                f"use out_dtype='{result}', or convert with .to('{dtype}') in the function"
            )
    return None
