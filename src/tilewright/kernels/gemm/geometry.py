"""The sizes, places and types that the components share.

Inside a kernel both operands have K as their last axis: A is (..., M, K) and B is (..., N, K). M or N is an operand's
outer axis, so one loader serves either.
"""

from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.lang.values import Index


class BlockShape(NamedTuple):
    """One block's output tile, and how much of K it takes in a step."""

    m: int
    n: int
    k: int


class Problem(NamedTuple):
    """The product's sizes at run time."""

    batch: tuple[Index, ...]
    m: Index
    n: Index
    k: Index


class Place(NamedTuple):
    """The first element of an output tile."""

    batch: tuple[Index, ...]
    row: Index
    column: Index


class Precision(NamedTuple):
    """The dtypes along the way from the operands to the output."""

    input: DType
    stage: DType
    accumulator: DType
    output: DType


def accumulator_dtype(operands: DType) -> DType:
    """The dtype that products of `operands` are summed in."""
    return dtypes.float64 if operands is dtypes.float64 else dtypes.float32


def ceil_div(size: Any, step: int) -> Any:
    """How many steps cover `size`."""
    return (size + (step - 1)) // step
