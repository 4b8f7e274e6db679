"""NLL loss and embedding. An index out of range stops a GPU, as in PyTorch; on the host, PyTorch gets the call."""

from typing import Any

import torch

from tilewright.arrays.dtypes import float16, float32, int16
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.catalog.kernel import WORKSPACE_ALIGNMENT
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments
from tilewright.lang.keys import key_of
from tilewright.lang.values import where
from tilewright.ops.rows.losses import require_indices
from tilewright.ops.rows.steps import Step, plan_rows, workspace_bytes
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.torch.takeover.entries import Decline, Entry, Job, Read, require, retyped, row_major
from tilewright.torch.takeover.families.pointwise import plan_pointwise
from tilewright.torch.takeover.families.rows import require_floats

_NONE, _MEAN, _SUM = range(3)


def _check_on_host(indices: torch.Tensor, size: int, ignore_index: int | None = None) -> None:
    try:
        require_indices(indices, "indices", size, ignore_index)
    except ArgumentError:
        raise Decline("an index is out of range") from None


def _check_loss(reduction: int, x: torch.Tensor, target: torch.Tensor, weight: Any) -> None:
    require_floats(x, weight)
    require(x.dim() == 2, "a loss without a batch is not supported")
    require(target.dtype is torch.int64, f"a target of {target.dtype} is not supported")
    require(target.shape == x.shape[:1] and (weight is None or weight.shape == x.shape[1:]), "the shapes do not match")
    require(reduction in (_NONE, _MEAN, _SUM), "the reduction is unknown")


def read_loss(x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignore_index: int) -> Read:
    if x.is_cpu:
        _check_on_host(target, x.shape[-1], ignore_index)
    return reduction, (x, target, ignore_index, weight)


def prepare_loss(reduction: int, x: torch.Tensor, target: torch.Tensor, ignore_index: int, weight: Any) -> Job:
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
        *inputs, count, out = items  # The result stands in for x, which gives only its shape.
        return plan_rows(call, Step("nll_backward", 1, (out, *inputs, count if reduction == _MEAN else None), (out,)))

    may_overflow = x.dtype is torch.float16 and (weight is not None or len(x) > float16.largest)
    return Job([row_major(x.shape, x.dtype)], _plan_recounting if reduction == _MEAN and may_overflow else plan)


def _plan_recounting(call: Call, x: View, target: View, ignore: Any, weight: Any, *others: View) -> Plan:
    """The backward pass of a mean whose divisor, which PyTorch keeps in float16, may have overflowed.

    It adds the divisor up again in float32, at the end of the workspace.
    """
    grad, count, out = others

    def steps(loss: View, total: View) -> tuple[Step, Step]:
        recount = Step("nll_sum", None, (x, target, ignore, weight), (loss, total))
        return recount, Step("nll_backward", 1, (out, target, ignore, weight, grad, total), (out,))

    stand_in = _float32_at(out, 0)  # It serves only to choose the kernels.
    start = workspace_bytes(call, *steps(stand_in, stand_in))
    start += -start % WORKSPACE_ALIGNMENT
    workspace = call.lend(start + 2 * WORKSPACE_ALIGNMENT)
    total = _float32_at(workspace, start)
    recount, backward = steps(_float32_at(workspace, start + WORKSPACE_ALIGNMENT), total)
    divisor = _divisor, key_of(_divisor, "function"), float32
    choice = plan_pointwise(ElementwiseArguments, call, (total, count), total, *divisor)
    first, last = (plan_rows(call, step, workspace=workspace) for step in (recount, backward))
    return in_sequence([first, choice, last])


def _divisor(total: Any, given: Any) -> Any:
    """The given one stands unless it is the total rounded. A loss that spans several devices passes another."""
    return where(total.to(float16) == given, total, given.to(float32))


def _float32_at(view: View, offset: int) -> View:
    scalar = retyped(view.restrided((), ()), float32)
    scalar.address += offset
    return scalar


def read_embedding(table: torch.Tensor, indices: torch.Tensor, *for_the_backward: Any) -> Read:
    if table.is_cpu:
        _check_on_host(indices, table.shape[0])
    return None, (table, indices)


def prepare_embedding(settings: None, table: torch.Tensor, indices: torch.Tensor) -> Job:
    require(table.dim() == 2, "the table is not a matrix")
    require(indices.dtype in (torch.int32, torch.int64), f"indices of {indices.dtype} are not supported")
    result = row_major((*indices.shape, table.shape[1]), table.dtype)
    return Job([result], _plan_embedding)


def _plan_embedding(call: Call, table: View, indices: View, out: View) -> Plan:
    """16-bit floats travel as integers, since widening them would lose the bits of a NaN."""
    if table.dtype.itemsize == 2:
        table, out = retyped(table, int16), retyped(out, int16)
    return plan_rows(call, Step("embedding", -1, (table, indices), (out,)))


ENTRIES = [
    Entry("nll_loss_forward", read_loss, prepare_loss),
    Entry("nll_loss_backward", read_loss_backward, prepare_loss_backward),
    Entry("embedding", read_embedding, prepare_embedding),
]
