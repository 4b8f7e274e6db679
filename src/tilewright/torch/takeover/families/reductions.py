"""Reductions over any axes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright.catalog.arguments.axes import axes_named
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import Scalar
from tilewright.torch.takeover.entries import Entry, Job, Read, require, row_major
from tilewright.torch.takeover.families.rows import Step, plan_rows, require_floats
from tilewright.torch.takeover.promotion import require_defined_cast, require_supported

Dtypes = Callable[[Any, Any], tuple[Any, ...]]  # It gives the results' dtypes for a tensor and a `dtype=`.


def _read(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Read:
    return (tuple(dim) if type(dim) is list else dim, keepdim, dtype, None), (x,)


def read_truth(x: Any, dim: list[int] | None = None, keepdim: bool = False) -> Read:
    require(dim != [], "no axis is reduced")  # Elsewhere an empty list means all.
    return _read(x, dim, keepdim)


def read_logsumexp(x: Any, dim: list[int], keepdim: bool = False) -> Read:
    require(dim, "no axis is named")
    return _read(x, dim, keepdim)


def read_spread(x: Any, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Read:
    return ((dim and tuple(dim)) or None, keepdim, None, 1.0 if correction is None else float(correction)), (x,)


def read_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Read:
    require(ord == 2, "the norm is not the Euclidean one")
    return _read(x, dim, keepdim, dtype=dtype)


def reduction(name: str, function: str, dtypes: Dtypes, read: Callable[..., Read] = _read) -> Entry:
    """The entry for an overload that is one function of the reduction family."""

    def prepare(settings: Any, x: Any) -> Job:
        dim, keepdim, dtype, correction = settings
        axes = axes_named(dim, x.dim(), "the tensor")
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
        if correction is not None:  # PyTorch warns
            require(correction < math.prod(x.shape[axis] for axis in axes), "no degree of freedom is left")
        require_supported(dtype or x.dtype)
        require_defined_cast(x.dtype, dtype or x.dtype)
        # PyTorch may round each element to that dtype first, and our kernels round only the result.
        narrows = dtype not in (None, x.dtype) and dtype.is_floating_point and dtype.itemsize <= x.itemsize
        require(not narrows, "the elements would be rounded to a narrower dtype")

        def plan(call: Call, x: Any, *outputs: Any) -> Plan:
            inputs = (x,) if correction is None else (x, Scalar(correction, -1))
            return plan_rows(call, Step(function, dim, inputs, outputs, keepdim))

        return Job([row_major(shape, result) for result in dtypes(x, dtype)], plan)

    return Entry(name, read, prepare)


def total(x: Any, dtype: Any) -> tuple[Any, ...]:
    require(dtype is not torch.bool, "torch.bool is not supported")
    return (dtype or (x.dtype if x.is_floating_point() else torch.int64),)


def average(x: Any, dtype: Any) -> tuple[Any, ...]:
    require((dtype or x.dtype).is_floating_point, f"{dtype or x.dtype} is not supported")
    return (dtype or x.dtype,)


def same(x: Any, dtype: None) -> tuple[Any, ...]:
    return (x.dtype,)


def same_float(x: Any, dtype: Any) -> tuple[Any, ...]:
    require_floats(x)
    require(dtype in (None, x.dtype), "a norm in another dtype is not supported")
    return (x.dtype,)


def two_floats(x: Any, dtype: None) -> tuple[Any, ...]:
    return same_float(x, dtype) * 2


def position(x: Any, dtype: None) -> tuple[Any, ...]:
    require(x.dtype is not torch.bool, "torch.bool is not supported")
    return (torch.int64,)


def value_and_position(x: Any, dtype: None) -> tuple[Any, ...]:
    return x.dtype, torch.int64


def truth(x: Any, dtype: None) -> tuple[Any, ...]:
    return (torch.uint8 if x.dtype is torch.uint8 else torch.bool,)
