"""One decoding step of attention: the heads' norms and rotation, the write to the cache, and attention over it."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tilewright.kernels.attention  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import float32, int32
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.options import options
from tilewright.catalog.arguments.outputs import check_output
from tilewright.catalog.machine import Machine
from tilewright.catalog.selection import plan_of
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import INPUTS, NO_FUNCTIONS, AttentionArguments
from tilewright.kernels.attention.cached.append import append_token
from tilewright.kernels.attention.cached.configs import CLUSTER_SIZES, FusedConfig, fused_config, split_keys
from tilewright.kernels.attention.cached.fused import attend_cached
from tilewright.kernels.attention.cached.merge import PADDING, merge_clusters
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.rope.heads import HeadsConfig, Part, Treatment
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.ops.heads import (
    TABLES_AND_NORMS,
    HeadsSettings,
    check_part,
    has_aligned_rows,
    heads_config,
    launch,
    split_projection,
    spread_table,
    swap_tokens_and_heads,
)
from tilewright.ops.operator import Operator, Request
from tilewright.runtime import builds
from tilewright.runtime.call import Call, part_of
from tilewright.runtime.plans import Plan, chained


class CachedSettings(NamedTuple):
    heads: HeadsSettings
    scale: float | None
    softcap: float | None


class Step(NamedTuple):
    """The operator's values. Those from `out` on are its outputs, and the last two of them are scratch memory."""

    qkv: View
    positions: View
    sinks: View | None
    cos: View | None
    sin: View | None
    q_weight: View | None
    q_bias: View | None
    k_weight: View | None
    k_bias: View | None
    out: View
    keys: View
    values: View
    queries: View
    lengths: View

    @property
    def tables_and_norms(self) -> tuple[View | None, ...]:
        return self.cos, self.sin, self.q_weight, self.q_bias, self.k_weight, self.k_bias


class CachedAttention(Operator[CachedSettings]):
    """`qkv` has a row for each sequence, and so have `out` and `queries`. The caches are (B, Hkv, T, D)."""

    Settings = CachedSettings

    def plan(self, call: Call, request: Request[CachedSettings]) -> Plan:
        step, (heads, scale, softcap) = Step(*call.items), request.settings
        _check_step(call, step, heads)
        q, out = (split_projection(x.with_axis(1), heads)[0] for x in (step.queries, step.out))
        given = {"k": step.keys, "v": step.values, "sinks": step.sinks, "kv_lengths": step.lengths}
        part = part_of(call, swap_tokens_and_heads(q), *map(given.get, INPUTS[1:]), swap_tokens_and_heads(out))
        rules = checks.rules_of(False, None, scale, softcap)
        args = AttentionArguments.from_call(part, rules, NO_FUNCTIONS, len(INPUTS), ("out",), reads_lengths=False)
        if args.is_empty:
            return Plan()
        outputs = q, swap_tokens_and_heads(step.keys), swap_tokens_and_heads(step.values)
        norms = (step.q_weight, step.q_bias), (step.k_weight, step.k_bias), (None, None)
        sources = split_projection(step.qkv.with_axis(1), heads)
        parts = [Part(x, y, None, *norm) for x, y, norm in zip(sources, outputs, norms, strict=True)]
        for x in parts:
            check_part(x._replace(out=x.source), heads.size)
        is_full = step.cos is not None and step.cos.shape[1] == heads.width
        shape = heads.size, heads.size, heads.width // 2, is_full
        per_head = heads_config(args.machine, *shape, False, q.dtype.itemsize, False)._replace(is_persistent=False)
        if config := _fused_config(step, heads, per_head, args.machine):
            return _fused(call, step, args, config, (out, *sources))
        return chained(_append(call, step, heads, per_head, parts), plan_of(args, call))

    def input_names(self, settings: CachedSettings, count: int) -> Sequence[str]:
        return "the projection", "positions", "sinks", *TABLES_AND_NORMS

    def output_names(self, settings: CachedSettings, count: int) -> Sequence[str]:
        return Step._fields[-count:]


def _fused_config(step: Step, heads: HeadsSettings, per_head: HeadsConfig, machine: Machine) -> FusedConfig | None:
    fits = step.qkv.dtype.bits == 16 and has_aligned_rows(step.keys) and has_aligned_rows(step.values)
    if not fits or machine.target.capability != HOPPER:
        return None
    return fused_config(heads.queries // heads.keys, per_head, heads.q, heads.k)


def _fused(call: Call, step: Step, args: AttentionArguments, config: FusedConfig, rows: Sequence[View]) -> Plan:
    """`rows` are the heads of the result, and those of q, k and v."""
    across, size, threads = args.kv_heads * config.parts, config.size, config.heads.threads
    blocks, clusters = split_keys(args.batch * across, args.keys, size, args.machine.units)
    if options.batch_invariant:
        blocks = clusters = 1
    shape = args.batch, args.heads, clusters, size + PADDING
    memory = call.lend(math.prod(shape) * float32.itemsize) if clusters > 1 else step.queries  # One cluster uses none.
    partials = memory.restrided(shape, contiguous_strides(shape))
    partials.dtype = float32
    problem = Problem.of(args.problem())._replace(kv_lengths=step.positions)  # type: ignore[arg-type]
    values = Fixed(config, config), step.keys, step.values, partials, *rows, *step.tables_and_norms, *problem[:-1]
    merged = Fixed(size, size), problem.unit_log2, partials, rows[0]
    merge = functools.partial(launch, merge_clusters, merged, (args.batch, args.heads, 1), WARP_SIZE, call)
    attend = {
        x: functools.partial(launch, attend_cached, values, (args.batch * x, across, clusters), threads, call, x)
        for x in CLUSTER_SIZES
    }

    # Another batch or capacity may choose another of these kernels, so the first call compiles them all for a GPU.
    if args.machine.target.kind == "cuda" and options.on_compile == "allow":
        for context in builds.only_compiling, contextlib.nullcontext:
            with context():
                for planner in *attend.values(), merge:
                    planner()
    return chained(attend[blocks](), merge()) if clusters > 1 else attend[blocks]()


def _append(call: Call, step: Step, heads: HeadsSettings, config: HeadsConfig, parts: Sequence[Part]) -> Plan:
    fixed = [Fixed(x, x) for x in (config, (heads.q, heads.k, Treatment()))]
    values = *fixed, step.positions, step.lengths, step.cos, step.sin, *(x for part in parts for x in part)
    return launch(append_token, values, (step.qkv.shape[0], len(parts), 1), config.threads, call)


def _check_step(call: Call, step: Step, heads: HeadsSettings) -> None:
    """Attention's own checks follow these."""
    width = (heads.queries + 2 * heads.keys) * heads.size
    if len(step.qkv.shape) != 2 or step.qkv.shape[1] != width:
        raise ArgumentError(f"the projection has shape {step.qkv.shape}; it must be (batch, {width})")
    batch = step.qkv.shape[0]
    if step.positions.dtype is not int32:
        raise ArgumentTypeError(f"positions is {step.positions.dtype}; it must be int32")
    if step.positions.shape != (batch,):
        raise ArgumentError(f"positions has shape {step.positions.shape}; it must be ({batch},)")
    for name, x in ("keys", step.keys), ("values", step.values):
        if x.shape[:2] + x.shape[3:] != (batch, heads.keys, heads.size) or not x.shape[2]:
            raise ArgumentError(f"{name} has shape {x.shape}; it must be ({batch}, {heads.keys}, T > 0, {heads.size})")
        check_output(call, x, step.keys.shape, ())
    if step.cos is not None and step.sin is not None:
        if len(step.cos.shape) != 2 or not step.cos.shape[0]:
            raise ArgumentError(f"cos has shape {step.cos.shape}; it must have a row for each position")
        for name, x in ("cos", step.cos), ("sin", step.sin):
            spread_table(x.with_axis(0), name, step.cos.shape, 1, step.cos.shape[0], heads)


CACHED_ATTENTION = CachedAttention("cached_attention")
