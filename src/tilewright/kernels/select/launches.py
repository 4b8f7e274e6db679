"""Plans the launches of this package's kernels, on arrays whose last axis is the row and which have been checked."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.catalog.machine import machine_of
from tilewright.kernels.common import ceil_div, supports_pdl
from tilewright.kernels.select.configs import SelectConfig, config_for
from tilewright.kernels.select.largest import ShortRows, largest_of_rows, largest_of_short_rows, scatter_rows
from tilewright.kernels.select.sampling import sample_rows
from tilewright.lang.conversions import working
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, ZERO, Fixed, Spec, TensorSpec
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import target_of
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import NARROW_LIMIT, Scalar, spec_of
from tilewright.targets.cpu import CPU

LONGEST_ROW = 1 << 29  # Positions, and the sort's runs past the end, stay within int32.

_THREADS = 128
_SHORT = [ShortRows(1, 8), ShortRows(4, 8), ShortRows(16, 8), ShortRows(32, 8), ShortRows(32, 32)]
_MOST_SHORT_WORK = 320  # Up to this product of `k` and a thread's elements, taking one at a time is the faster.


def plan_sample(call: Call, logits: View, per_row: Sequence[View | Scalar], out: View) -> Plan:
    """`per_row` has the uniform numbers, the temperature, top-k and top-p, as numbers or in the shape of `out`."""
    rows = 1 if options.batch_invariant else math.prod(out.shape)  # The order of the sums follows the config.
    config = config_for(machine_of(call.device), working(logits.dtype), rows, logits.shape[-1])
    operands = _with_rows_merged([logits, *per_row, out], len(out.shape))
    grid = math.prod(out.shape) * config.cluster
    return _plan(call, sample_rows, [config], operands, grid, config.threads, config.cluster)


def plan_topk(call: Call, x: View, values: View, indices: View) -> Plan:
    target, rows, size, k = target_of(call.device), math.prod(x.shape[:-1]), x.shape[-1], values.shape[-1]
    operands = _with_rows_merged([x, values, indices], len(x.shape) - 1)
    for short in _SHORT:
        suits = short.threads == 1 or target is not CPU  # The host's shuffles are slow.
        if suits and size <= short.threads * short.elements and k * short.elements <= _MOST_SHORT_WORK:
            grid = ceil_div(rows * short.threads, _THREADS)
            return _plan(call, largest_of_short_rows, [short], operands, grid, _THREADS)
    config = config_for(machine_of(call.device), x.dtype, rows, size)
    return _plan(call, largest_of_rows, [config], operands, rows * config.cluster, config.threads, config.cluster)


def plan_scatter(call: Call, source: View, indices: View, out: View) -> Plan:
    operands = _with_rows_merged([source, indices, out], len(source.shape) - 1)
    return _plan(call, scatter_rows, [], operands, ceil_div(math.prod(source.shape), _THREADS), _THREADS)


def _with_rows_merged(operands: Sequence[View | Scalar], count: int) -> list[View | Scalar]:
    """Merges the first `count` axes, which the arrays share, into as few as their strides allow, and at least one."""
    leading = [x.restrided(x.shape[:count], x.strides[:count]) for x in operands if isinstance(x, View)]
    merged = iter(merge_axes(leading, leading[0]))
    return [
        x.restrided((y := next(merged)).shape + x.shape[count:], y.strides + x.strides[count:])
        if isinstance(x, View)
        else x
        for x in operands
    ]


def _plan(
    call: Call,
    function: KernelFunction,
    constants: Sequence[Any],
    operands: Sequence[View | Scalar],
    grid: int,
    threads: int,
    cluster: int = 1,
) -> Plan:
    target = target_of(call.device)
    fixed = [Fixed(x, x) for x in (supports_pdl(target), *constants)]
    in_lines, wide = SelectConfig in map(type, constants), grid * threads >= NARROW_LIMIT
    specs = (*fixed, _spec(operands[0], wide, in_lines), *(_spec(x, wide, False) for x in operands[1:]))
    compiled = function.specialized(specs, (threads, 1, 1), (cluster, 1, 1), target)
    return compiled.plan([*fixed, *operands], (grid, 1, 1), call.device)


def _spec(operand: View | Scalar, wide: bool, in_lines: bool) -> Spec:
    """Only an array that is read `in_lines` is compiled for its alignment, so no count of rows compiles anew."""
    if not isinstance(spec := spec_of(operand), TensorSpec):
        return spec
    assert isinstance(operand, View)
    kinds, others = spec.strides[:-1], len(spec.strides) - 1
    rows_align = all(kind in (ALIGNED, ZERO) or size == 1 for kind, size in zip(kinds, operand.shape, strict=False))
    if in_lines and spec.aligned_address and spec.aligned_rows and rows_align:
        return spec._replace(strides=(*[ALIGNED] * others, UNIT), wide=spec.wide or wide)
    return TensorSpec(spec.dtype, (ANY,) * (others + 1), False, False, spec.wide or wide)
