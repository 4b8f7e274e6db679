"""NLL loss and embedding. An index out of range stops a GPU, as in PyTorch; on the host, PyTorch gets the call."""

from typing import Any

import torch

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.elementwise import FillArguments
from tilewright.ops.losses import require_indices
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.torch.takeover.entries import Decline, Job, Read, require, row_major
from tilewright.torch.takeover.families.pointwise import plan_pointwise
from tilewright.torch.takeover.families.rows import Step, plan_rows, require_floats

_NONE, _MEAN, _SUM = range(3)


def _check_on_host(indices: Any, size: int, ignore_index: int | None = None) -> None:
    try:
        require_indices(indices, "indices", size, ignore_index)
    except ArgumentError:
        raise Decline("an index is out of range") from None


def _check_loss(reduction: int, x: Any, target: Any, weight: Any) -> None:
    require_floats(x, weight)
    require(x.dim() == 2, "a loss without a batch is not supported")
    require(target.dtype is torch.int64, f"a target of {target.dtype} is not supported")
    require(target.shape == x.shape[:1] and (weight is None or weight.shape == x.shape[1:]), "the shapes do not match")
    require(reduction in (_NONE, _MEAN, _SUM), "the reduction is unknown")


def read_loss(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Read:
    if x.is_cpu:
        _check_on_host(target, x.shape[-1], ignore_index)
    return reduction, (x, target, ignore_index, weight)


def prepare_loss(reduction: int, x: Any, target: Any, ignore_index: int, weight: Any) -> Job:
    _check_loss(reduction, x, target, weight)

    def plan(call: Call, *items: Any) -> Plan:
        *inputs, out, count = items
        if reduction != _NONE:
            return plan_rows(call, Step("nll_mean" if reduction == _MEAN else "nll_sum", None, inputs, (out, count)))
        zeroed = plan_pointwise(FillArguments, call, (), count)
        return in_sequence([zeroed, plan_rows(call, Step("nll_each", None, inputs, (out,)))])

    return Job([row_major(target.shape if reduction == _NONE else (), x.dtype), row_major((), x.dtype)], plan)


def read_loss_backward(grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignore: int, count: Any) -> Read:
    return reduction, (*read_loss(x, target, weight, reduction, ignore)[1], grad, count)


def prepare_loss_backward(reduction: int, x: Any, target: Any, ignore: int, weight: Any, grad: Any, count: Any) -> Job:
    _check_loss(reduction, x, target, weight)
    require_floats(x, grad, count)
    require(grad.shape == (target.shape if reduction == _NONE else ()) and not count.dim(), "the shapes do not match")

    def plan(call: Call, x: View, *items: Any) -> Plan:
        *inputs, count, out = items  # the result stands in for x, which gives only its shape
        return plan_rows(call, Step("nll_backward", 1, (out, *inputs, count if reduction == _MEAN else None), (out,)))

    return Job([row_major(x.shape, x.dtype)], plan)


def read_embedding(table: Any, indices: Any, *for_the_backward: Any) -> Read:
    if table.is_cpu:
        _check_on_host(indices, table.shape[0])
    return None, (table, indices)


def prepare_embedding(settings: None, table: Any, indices: Any) -> Job:
    require(table.dim() == 2, "the table is not a matrix")
    require(indices.dtype in (torch.int32, torch.int64), f"indices of {indices.dtype} are not supported")
    result = row_major((*indices.shape, table.shape[1]), table.dtype)
    return Job([result], lambda call, *items: plan_rows(call, Step("embedding", -1, items[:2], items[2:])))
