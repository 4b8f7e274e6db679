"""Copies, casts, fills and `cat`."""

import functools
from typing import Any

import torch

from tilewright.arrays.view import View
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.torch.takeover import rules
from tilewright.torch.takeover.entries import Entry, Job, Layout, Read, require, row_major
from tilewright.torch.takeover.families.pointwise import plan_pointwise

_NEGATED = "a tensor is lazily negated"  # Only copies get to see such a tensor.
_MOST_PIECES = 64


def _like(x: Any, dtype: Any = None, memory_format: Any = None) -> list[Layout]:
    return [Layout(tuple(x.shape), rules.in_format(x, memory_format), dtype or x.dtype)]


def _copy_last(call: Call, *items: Any) -> Plan:
    return plan_pointwise(ElementwiseArguments, call, items[-2:-1], items[-1])


def _read_copy(x: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Read:
    return x.is_neg() or source.is_neg(), (x, source)


def _prepare_copy(negated: bool, x: torch.Tensor, source: torch.Tensor) -> Job:
    require(not negated, _NEGATED)
    require(broadcast_shapes(tuple(x.shape), tuple(source.shape)) == x.shape, "the shapes do not broadcast")
    rules.require_defined_cast(source.dtype, x.dtype)
    return Job(_like(x), _copy_last, (0, 1))


def _read_cast(
    x: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Read:
    stays = (device is None or device == x.device) and layout in (None, torch.strided) and not pin_memory
    require(stays, "the copy is to another device or kind of memory")
    return (x.is_neg(), dtype, memory_format), (x,)


def _prepare_cast(settings: tuple[bool, Any, Any], x: torch.Tensor) -> Job:
    negated, dtype, memory_format = settings
    require(not negated, _NEGATED)
    rules.require_supported(dtype or x.dtype)
    rules.require_defined_cast(x.dtype, dtype or x.dtype)
    return Job(_like(x, dtype, memory_format), _copy_last)


def _prepare_fill(settings: int | None, x: torch.Tensor, *value: float) -> Job:
    """Without a value, it fills with zero."""
    for number in value:
        rules.require_fit(number, x.dtype)
    return Job(_like(x), lambda call, *items: plan_pointwise(FillArguments, call, items[1:-1], items[-1]), (0,))


def _prepare_fill_from_tensor(settings: None, x: torch.Tensor, value: Any) -> Job:
    require(isinstance(value, torch.Tensor) and value.dim() == 0, "the value is not a 0-d tensor")
    require(value.dtype is x.dtype, "the tensors differ in dtype")
    return Job(_like(x), _copy_last, (0,))


def _prepare_cat(settings: tuple[int, int], *tensors: torch.Tensor) -> Job:
    (count, dim), rank = settings, tensors[0].dim()
    require(count <= _MOST_PIECES, f"there are more than {_MOST_PIECES} tensors")
    require(-rank <= dim < rank, "the axis is out of range")
    dim %= rank
    others = {(x.dim(), *x.shape[:dim], *x.shape[dim + 1 :]) for x in tensors}
    require(len(others) == 1, "the shapes do not match")
    shape = (*tensors[0].shape[:dim], sum(x.shape[dim] for x in tensors), *tensors[0].shape[dim + 1 :])
    layout = row_major(shape, rules.common_dtype(tensors))
    if all(map(rules.suggests_channels_last, tensors)):
        layout = layout._replace(strides=rules.in_order(shape, rules.channels_last(rank)))
    return Job([layout], functools.partial(_plan_cat, dim))


def _plan_cat(dim: int, call: Call, *views: View) -> Plan:
    *sources, out = views
    plans, start = [], 0
    for source in sources:
        piece = out.restrided(source.shape, out.strides)
        piece.address += start * out.strides[dim] * out.dtype.itemsize
        plans.append(plan_pointwise(ElementwiseArguments, call, (source,), piece))
        start += source.shape[dim]
    return in_sequence(plans)


ENTRIES = [
    Entry("copy_", _read_copy, _prepare_copy),
    Entry("clone", _read_cast, _prepare_cast),
    Entry("_to_copy", _read_cast, _prepare_cast),
    Entry("cat", lambda tensors, dim=0: ((len(tensors), dim), tuple(tensors)), _prepare_cat),
    Entry("zero", lambda x: (None, (x,)), _prepare_fill, plain=1),
    Entry("fill.Scalar", lambda x, value: (rules.class_of(value), (x, value)), _prepare_fill),
    Entry("fill.Tensor", lambda x, value: (None, (x, value)), _prepare_fill_from_tensor, plain=2),
]
