"""What the operators of the reduction family share: a plan made of its functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright.kernels.reduce  # noqa: F401  (registers the kernels)
from tilewright.arrays.view import View
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.selection import select
from tilewright.kernels.reduce.arguments import ReductionArguments, Request
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.torch.takeover.entries import part_of, require


class Step(NamedTuple):
    """A function of `SIGNATURES` along `axis`, with an item of the call or None for each of its inputs."""

    function: str
    axis: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    keepdims: bool | None = None


def plan_rows(call: Call, *steps: Step, workspace: View | None = None) -> Plan:
    """The steps one after another. They share one workspace, which the call lends unless it is given."""
    chosen = _choose(call, steps)
    if workspace is None and (nbytes := max(kernel.workspace_bytes(arguments) for kernel, arguments in chosen)):
        workspace = call.lend(nbytes)
    return in_sequence([kernel.plan_supported(arguments, call, None, workspace) for kernel, arguments in chosen])


def workspace_bytes(call: Call, *steps: Step) -> int:
    """The size of the workspace that the steps share."""
    return max(kernel.workspace_bytes(arguments) for kernel, arguments in _choose(call, steps))


def _choose(call: Call, steps: Sequence[Step]) -> list[tuple[Kernel[ReductionArguments], ReductionArguments]]:
    chosen = []
    for function, axis, inputs, outputs, keepdims in steps:
        request = Request(function, axis, keepdims, outputs[0].dtype)
        arguments = ReductionArguments.from_call(part_of(call, *inputs, *outputs), request)
        arguments.output_slots = [out.slot for out in outputs]
        chosen.append((select(arguments), arguments))
    return chosen


def require_floats(first: Any, *others: Any) -> None:
    """Declines tensors that are not all of one float dtype. Any but the first may be None."""
    require(first.is_floating_point(), f"{first.dtype} is not supported")
    require(all(x is None or x.dtype is first.dtype for x in others), "the tensors differ in dtype")
