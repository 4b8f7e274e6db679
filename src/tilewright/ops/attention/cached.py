"""One decoding step of attention: the heads' norms and rotation, the write to the cache, and attention over it."""

from collections.abc import Sequence
from typing import NamedTuple

import tilewright.kernels.attention  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import int32
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.outputs import check_output
from tilewright.catalog.machine import machine_of
from tilewright.catalog.selection import plan_of
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import INPUTS, NO_FUNCTIONS, AttentionArguments
from tilewright.kernels.attention.cached.append import append_token
from tilewright.kernels.common import ABSENT
from tilewright.kernels.rope.heads import Part, Treatment
from tilewright.lang.parameters import Fixed
from tilewright.ops.heads import _TABLES_AND_NORMS, HeadsSettings, _check, _config, _spec, _split, _swapped, _table
from tilewright.ops.operator import Operator, Request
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


class CachedAttention(Operator[CachedSettings]):
    """`qkv` has a row for each sequence, and so have `out` and `queries`. The caches are (B, Hkv, T, D)."""

    Settings = CachedSettings

    def plan(self, call: Call, request: Request[CachedSettings]) -> Plan:
        step, (heads, scale, softcap) = Step(*call.items), request.settings
        _check_step(call, step, heads)
        q, out = (_split(x.with_axis(1), heads)[0] for x in (step.queries, step.out))
        given = {"q": _transposed(q), "k": step.keys, "v": step.values, "sinks": step.sinks, "kv_lengths": step.lengths}
        part = part_of(call, *map(given.get, INPUTS), _transposed(out))
        rules = checks.rules_of(False, None, scale, softcap)
        args = AttentionArguments.from_call(part, rules, NO_FUNCTIONS, len(INPUTS), ("out",), reads_lengths=False)
        if args.is_empty:
            return Plan()
        outputs = q, _transposed(step.keys), _transposed(step.values)
        norms = (step.q_weight, step.q_bias), (step.k_weight, step.k_bias), (None, None)
        sources = _split(step.qkv.with_axis(1), heads)
        parts = [Part(x, y, None, *norm) for x, y, norm in zip(sources, outputs, norms, strict=True)]
        for x in parts:
            _check(x._replace(out=x.source), heads.size)
        return chained(_append(call, step, heads, parts), plan_of(args, call))

    def input_names(self, settings: CachedSettings, count: int) -> Sequence[str]:
        return "the projection", "positions", "sinks", *_TABLES_AND_NORMS

    def output_names(self, settings: CachedSettings, count: int) -> Sequence[str]:
        return Step._fields[-count:]


def _append(call: Call, step: Step, heads: HeadsSettings, parts: Sequence[Part]) -> Plan:
    machine, is_full = machine_of(call.device), step.cos is not None and step.cos.shape[1] == heads.width
    config = _config(machine, heads.size, heads.size, heads.width // 2, is_full, False, step.qkv.dtype.itemsize, False)
    config, treatments = config._replace(is_persistent=False), (heads.q, heads.k, Treatment())
    arrays = step.positions, step.lengths, step.cos, step.sin, *(x for part in parts for x in part)
    arguments = [Fixed(config, config), Fixed(treatments, treatments), *(x or ABSENT for x in arrays)]
    compiled = append_token.specialized(tuple(map(_spec, arguments)), (config.threads, 1, 1), (1, 1, 1), machine.target)
    return compiled.plan(arguments, (step.qkv.shape[0], len(parts), 1), call.device)


def _transposed(x: View) -> View:
    """Swaps the heads and the tokens."""
    return x.restrided(_swapped(x.shape), _swapped(x.strides))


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
            _table(x.with_axis(0), name, step.cos.shape, 1, step.cos.shape[0], heads)


CACHED_ATTENTION = CachedAttention("cached_attention")
