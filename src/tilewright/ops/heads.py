"""The two passes over the heads of q, k and v in a fused block. Each plans the one kernel, on given outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import float64
from tilewright.arrays.overlap import same_elements
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.errors import ArgumentError
from tilewright.catalog.machine import Machine, machine_of
from tilewright.kernels.attention import dq_sums
from tilewright.kernels.common import ABSENT, ceil_div, supports_pdl
from tilewright.kernels.reduce.configs import SCALAR, RowConfig
from tilewright.kernels.reduce.norm_gradients import FINAL, add_partials
from tilewright.kernels.rope.heads import HeadsConfig, Part, Treatment, transform_heads
from tilewright.lang.conversions import working
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.tracing import Shape
from tilewright.ops.operator import Operator, Request
from tilewright.runtime.call import Call
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan, chained
from tilewright.runtime.specs import EITHER_WAY, Scalar, is_wide, spec_of
from tilewright.targets.cpu import CPU

# Each of these is the heads and the threads of a step, the blocks on an SM, and whether the blocks are persistent.
_STREAMING, _NORM_BACKWARD, _ON_HOST = (1, 128, 8, False), (2, 512, 1, True), (1, WARP_SIZE, 1, True)
TABLES_AND_NORMS = "cos", "sin", "q's norm's weight", "q's norm's bias", "k's norm's weight", "k's norm's bias"


class HeadsSettings(NamedTuple):
    """`queries` and `keys` count heads of `size` elements, of which the first `width` rotate."""

    queries: int
    keys: int
    size: int
    width: int
    q: Treatment
    k: Treatment


class HeadsForward(Operator[HeadsSettings]):
    """Takes the (B, S, all heads * size) projection. The output is that itself, or has only the heads of q and k."""

    Settings = HeadsSettings

    def plan(self, call: Call, request: Request[HeadsSettings]) -> Plan:
        qkv, *others, out = call.items
        settings = request.settings
        sources, outputs = split_projection(qkv, settings), split_projection(out, settings)
        parts = [Part(sources[i], outputs[i], None, *others[2 + 2 * i : 4 + 2 * i]) for i in range(2)]
        return _plan(call, settings, False, others[:2], parts, ())

    def input_names(self, settings: HeadsSettings, count: int) -> Sequence[str]:
        return "the projection", *TABLES_AND_NORMS


class HeadsBackward(Operator[HeadsSettings]):
    """Takes (B, H, S, size) gradients, and the projection if there is a norm.

    The outputs are the projection's gradient, which may be where the gradients lie, and then those of the parameters.
    """

    Settings = HeadsSettings

    def plan(self, call: Call, request: Request[HeadsSettings]) -> Plan:
        settings, count = request.settings, len(request.inputs)
        dq, dk, dv, qkv, cos, sin, q_weight, _, k_weight, _ = call.items[:count]
        whole, *vectors = call.items[count:]
        sources = [swap_tokens_and_heads(x) for x in (dq, dk, dv)]
        sources[0] = sources[0] if settings.q.scale is None else dq
        saved = [None if x.eps is None else split_projection(qkv, settings)[i] for i, x in enumerate(settings[-2:])]
        outputs = split_projection(whole, settings)
        parts = map(Part, sources, outputs, [*saved, None], (q_weight, k_weight, None), [None] * 3)
        return _plan(call, settings, True, (cos, sin), list(parts), vectors)

    def input_names(self, settings: HeadsSettings, count: int) -> Sequence[str]:
        return "q's gradient", "k's gradient", "v's gradient", "the projection", *TABLES_AND_NORMS


def _plan(
    call: Call,
    settings: HeadsSettings,
    inverse: bool,
    tables: Sequence[View],
    parts: Sequence[Part],
    vectors: Sequence[View],
) -> Plan:
    """`vectors` get the parameters' gradients."""
    (batch, length, _, size), machine = parts[0].out.shape, machine_of(call.device)
    spread = [
        x and spread_table(x, name, tables[0].shape, batch, length, settings)
        for name, x in zip(("cos", "sin"), tables, strict=True)
    ]
    for part in parts:
        check_part(part, size)
    work = [
        (part, treatment)
        for part, treatment in zip(parts, (settings.q, settings.k, Treatment()), strict=False)
        if treatment != Treatment() or not same_elements(part.source, part.out)
    ]
    if not work:
        return Plan()
    parts, treatments = zip(*work, strict=True)
    only_rotates = all(x.eps is None and same_elements(part.source, part.out) for part, x in work)
    shape = size, settings.width if only_rotates else size, settings.width // 2
    is_full = bool(settings.width) and tables[0].shape[2] == settings.width
    config = heads_config(machine, *shape, is_full, inverse, parts[0].out.dtype.itemsize, any(x.x for x in parts))
    if settings.q.scale is not None:  # Two heads of float32 sums would not fit in a thread's registers.
        config = config._replace(heads=1)
    tokens_per_block = _tokens_per_block(machine, config, batch * length, settings.keys)
    blocks, partials = ceil_div(batch * length, tokens_per_block), None
    if vectors:
        dtype, sizes = float64 if machine.target is CPU else working(parts[0].out.dtype), (len(vectors), blocks, size)
        partials = call.lend(max(dtype.itemsize * math.prod(sizes), 1)).restrided(sizes, contiguous_strides(sizes))
        partials.dtype = dtype
    # The order of a sum must not depend on the launch before.
    numbers = Scalar(False, -1) if vectors else EITHER_WAY, Scalar(tokens_per_block, -1)
    arguments = Fixed(config, config), Fixed(treatments, treatments), *numbers, *spread, partials
    operands = [x for part in parts for x in part]
    plan = launch(transform_heads, [*arguments, *operands], (blocks, 1, 1), config.threads, call)
    if not vectors:
        return plan
    final = RowConfig(1, 1, 4, across=True, mode=SCALAR) if machine.target is CPU else FINAL
    fixed = Fixed(config.pdl, config.pdl), Fixed(final, final)
    adding = launch(add_partials, [*fixed, partials, *vectors], (final.row_tiles(size), 1, 1), final.threads, call)
    return chained(plan, adding)


def heads_config(
    machine: Machine, size: int, width: int, pairs: int, is_full: bool, inverse: bool, itemsize: int, has_saved: bool
) -> HeadsConfig:
    problem = size, width, pairs, is_full, inverse
    lanes = math.gcd(VECTOR_BYTES // itemsize, width, pairs)
    threads = min(1 << max((ceil_div(width, 2 * lanes) - 1).bit_length(), 1), WARP_SIZE)
    shape = _ON_HOST if machine.target is CPU else _NORM_BACKWARD if has_saved else _STREAMING
    return HeadsConfig(*problem, lanes, threads, *shape, supports_pdl(machine.target))


def _tokens_per_block(machine: Machine, config: HeadsConfig, tokens: int, keys: int) -> int:
    """A block has enough tokens for their k to fill a step. Persistent blocks run in one wave."""
    least = ceil_div(config.thread_rows, ceil_div(keys, config.heads) or 1)
    if config.is_persistent:
        return int(max(least, ceil_div(tokens, machine.units * config.blocks_per_sm)))
    return int(least)


def launch(
    function: KernelFunction, values: Sequence[Any], grid: Shape, threads: int, call: Call, cluster: int = 1
) -> Plan:
    """Plans a launch whose kernel no size changes."""
    arguments = [ABSENT if x is None else x for x in values]
    target = machine_of(call.device).target
    compiled = function.specialized(tuple(map(_spec, arguments)), (threads, 1, 1), (cluster, 1, 1), target)
    return compiled.plan(arguments, grid, call.device)


def has_aligned_rows(x: View) -> bool:
    outer = [stride * x.dtype.itemsize for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1]
    return x.strides[-1] == 1 and math.gcd(VECTOR_BYTES, x.address, *outer) == VECTOR_BYTES


def _spec(x: Any) -> Spec:
    """An array either has aligned rows or may lie in any way, so no number of tokens compiles anew."""
    if type(x) is not View:
        return spec_of(x)
    if has_aligned_rows(x):
        return TensorSpec(x.dtype, (*[ALIGNED] * (len(x.shape) - 1), UNIT), True, False, is_wide(x))
    return TensorSpec(x.dtype, (ANY,) * len(x.shape), False, False, is_wide(x))


def split_projection(matrix: View, settings: HeadsSettings) -> list[View]:
    """Returns the (B, S, H, size) heads of q, k and v."""
    *outer, step = matrix.strides
    first, parts = 0, []
    for heads in (settings.queries, settings.keys, settings.keys):
        part = matrix.restrided((*matrix.shape[:2], heads, settings.size), (*outer, step * settings.size, step))
        part.address += first * settings.size * step * matrix.dtype.itemsize
        parts.append(part)
        first += heads
    return parts


def swap_tokens_and_heads(x: View) -> View:
    return x.restrided(*((axes[0], axes[2], axes[1], axes[3]) for axes in (x.shape, x.strides)))


def spread_table(x: View, name: str, of_cos: tuple[int, ...], batch: int, length: int, settings: HeadsSettings) -> View:
    """Returns a table with a row for every token."""
    width = settings.width
    if width % 2 or not 0 < width <= settings.size:
        raise ArgumentError(f"the rotary width is {width}; it must be even, and from 2 to the head's {settings.size}")
    spread = x.broadcast_to((batch, length, *x.shape[-1:]))
    if spread is None or x.shape[1:] not in ((length, width // 2), (length, width)) or x.shape[2] != of_cos[-1]:
        raise ArgumentError(
            f"{name} has shape {x.shape}; both tables must be ({batch} or 1, {length}, {width // 2} or {width})"
        )
    return spread


def check_part(part: Part, size: int) -> None:
    if part.source.shape not in (part.out.shape, dq_sums.shape_of(swap_tokens_and_heads(part.out).shape)):
        raise ArgumentError(f"a gradient's tokens and heads have shape {part.source.shape}, and not {part.out.shape}")
    for x in part.weight, part.bias:
        if x is not None and x.shape != (size,):
            raise ArgumentError(f"a parameter of a head's norm has shape {x.shape}; it must be {(size,)}")


HEADS_FORWARD, HEADS_BACKWARD = HeadsForward("heads"), HeadsBackward("heads_backward")
