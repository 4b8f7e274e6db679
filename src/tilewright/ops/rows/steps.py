"""Plans that are made of several functions of rows. The operators and the takeover share them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright.kernels.reduce  # noqa: F401  (registers the kernels)
from tilewright.arrays.view import View
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.selection import find_kernels, select
from tilewright.kernels.reduce.arguments import ReductionArguments, Request
from tilewright.runtime.call import Call, part_of
from tilewright.runtime.plans import Plan, in_sequence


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


def plan_norm_backward(call: Call, outer: int, inputs: Sequence[Any], outputs: Sequence[View | None]) -> Plan:
    """The backward pass of a norm along all axes but the first `outer`. It reads the inputs once if a kernel can.

    The `inputs` and `outputs` are those of "norm_gradients", with None for a gradient that is not wanted.
    """
    out, twin, normed, of_weight, of_bias = outputs
    axes, steps = tuple(range(outer, len(inputs[0].shape))), []
    if out is not None:
        if of_weight is not None or of_bias is not None:
            arguments = _arguments(call, Step("norm_gradients", axes, inputs, outputs))
            for kernel in find_kernels(arguments):
                return kernel.plan_supported(arguments, call)
        steps.append(Step("norm_backward", axes, inputs, (out, twin, normed)))

    # With an axis in front there is always one to reduce, where none would mean all.
    views, rows = [view and view.with_axis(0) for view in inputs[:4]], tuple(range(outer + 1))
    if of_weight is not None:
        steps.append(Step("norm_parameters_backward", rows, views, [x for x in (of_weight, of_bias) if x], False))
    elif of_bias is not None:
        steps.append(Step("sum", rows, views[1:2], [of_bias], False))
    return plan_rows(call, *steps)


def _choose(call: Call, steps: Sequence[Step]) -> list[tuple[Kernel[ReductionArguments], ReductionArguments]]:
    return [(select(arguments), arguments) for arguments in (_arguments(call, step) for step in steps)]


def _arguments(call: Call, step: Step) -> ReductionArguments:
    request = Request(step.function, step.axis, step.keepdims, step.outputs[0].dtype)
    arguments = ReductionArguments.from_call(part_of(call, *step.inputs, *step.outputs), request)
    arguments.output_slots = [out.slot for out in step.outputs if out is not None]
    return arguments
