"""Reductions. A `sum` or `mean` of all arrives as one over axes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright.arrays.view import View
from tilewright.catalog.arguments.axes import axes_named
from tilewright.ops.rows.steps import Step, plan_rows
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import Scalar
from tilewright.torch.takeover.entries import Entry, Job, Read, require, row_major
from tilewright.torch.takeover.rules import require_defined_cast, require_supported

Dtypes = tuple[torch.dtype, ...]
DtypeRule = Callable[[torch.Tensor, Any], Dtypes]  # It gives the results' dtypes for a tensor and a `dtype=`.


def require_floats(first: torch.Tensor, *others: Any) -> None:
    """Declines tensors that are not all of one float dtype. Any but the first may be None."""
    require(first.is_floating_point(), f"{first.dtype} is not supported")
    require(all(x is None or x.dtype is first.dtype for x in others), "the tensors differ in dtype")


def _read(x: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Read:
    return (tuple(dim) if type(dim) is list else dim, keepdim, dtype, None), (x,)


def _read_truth(x: torch.Tensor, dim: list[int] | None = None, keepdim: bool = False) -> Read:
    require(dim != [], "no axis is reduced")  # Elsewhere an empty list means all.
    return _read(x, dim, keepdim)


def _read_logsumexp(x: torch.Tensor, dim: list[int], keepdim: bool = False) -> Read:
    require(dim, "no axis is named")
    return _read(x, dim, keepdim)


def _read_spread(x: Any, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Read:
    return ((dim and tuple(dim)) or None, keepdim, None, 1.0 if correction is None else float(correction)), (x,)


def _read_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Read:
    require(ord == 2, "the norm is not the Euclidean one")
    return _read(x, dim, keepdim, dtype=dtype)


def _reduction(name: str, function: str, dtypes: DtypeRule, read: Callable[..., Read] = _read) -> Entry:
    """The entry for an overload that is one function of the reduction family."""

    def prepare(settings: Any, x: torch.Tensor) -> Job:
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

        def plan(call: Call, x: View, *outputs: View) -> Plan:
            inputs = (x,) if correction is None else (x, Scalar(correction, -1))
            return plan_rows(call, Step(function, dim, inputs, outputs, keepdim))

        return Job([row_major(shape, result) for result in dtypes(x, dtype)], plan)

    return Entry(name, read, prepare)


def _total(x: torch.Tensor, dtype: torch.dtype | None) -> Dtypes:
    require(dtype is not torch.bool, "torch.bool is not supported")
    return (dtype or (x.dtype if x.is_floating_point() else torch.int64),)


def _average(x: torch.Tensor, dtype: torch.dtype | None) -> Dtypes:
    require((dtype or x.dtype).is_floating_point, f"{dtype or x.dtype} is not supported")
    return (dtype or x.dtype,)


def _same(x: torch.Tensor, dtype: None) -> Dtypes:
    return (x.dtype,)


def _same_float(x: torch.Tensor, dtype: torch.dtype | None) -> Dtypes:
    require_floats(x)
    require(dtype in (None, x.dtype), "a norm in another dtype is not supported")
    return (x.dtype,)


def _two_floats(x: torch.Tensor, dtype: None) -> Dtypes:
    return _same_float(x, dtype) * 2


def _position(x: torch.Tensor, dtype: None) -> Dtypes:
    require(x.dtype is not torch.bool, "torch.bool is not supported")
    return (torch.int64,)


def _value_and_position(x: torch.Tensor, dtype: None) -> Dtypes:
    return x.dtype, torch.int64


def _truth(x: torch.Tensor, dtype: None) -> Dtypes:
    return (torch.uint8 if x.dtype is torch.uint8 else torch.bool,)


ENTRIES = [
    _reduction("sum.dim_IntList", "sum", _total),
    _reduction("prod", "prod", _total),
    _reduction("prod.dim_int", "prod", _total),
    _reduction("mean.dim", "mean", _average),
    _reduction("amax", "amax", _same),
    _reduction("amin", "amin", _same),
    _reduction("max", "amax", _same),
    _reduction("min", "amin", _same),
    _reduction("max.dim", "max", _value_and_position),
    _reduction("min.dim", "min", _value_and_position),
    _reduction("argmax", "argmax", _position),
    _reduction("argmin", "argmin", _position),
    *(_reduction(f"any{overload}", "any", _truth, _read_truth) for overload in ("", ".dim", ".dims")),
    *(_reduction(f"all{overload}", "all", _truth, _read_truth) for overload in ("", ".dim", ".dims")),
    _reduction("var.correction", "var", _same_float, _read_spread),
    _reduction("std.correction", "std", _same_float, _read_spread),
    _reduction("var_mean.correction", "var", _two_floats, _read_spread),
    _reduction("std_mean.correction", "std", _two_floats, _read_spread),
    _reduction("linalg_vector_norm", "norm", _same_float, _read_norm),
    _reduction("logsumexp", "logsumexp", _same_float, _read_logsumexp),
]
