"""The checks on attention's settings and arrays. Each refusal names the argument."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.attention.problem import UNBOUNDED, Functions
from tilewright.runtime.call import as_number, describe, host_integers

MAX_HEAD_SIZE = 256
MAX_SCORE_ARGUMENTS = 16

_DTYPES = dtypes.bfloat16, dtypes.float16, dtypes.float32, dtypes.float64
_LARGEST_FACTOR = 1e30  # This leaves room in float32 for the factors that kernels derive.


class Rules(NamedTuple):
    """The settings, once checked. Causality is a window with no keys `after`, and None is no limit."""

    before: int | None
    after: int | None
    top_left: bool
    scale: float | None
    softcap: float | None
    is_deterministic: bool = False  # The backward pass must add in the same order on every run.


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    page: int
    sequences: int


def rules_of(causal: Any, window: Any, scale: Any, softcap: Any) -> Rules:
    """Checks the keywords of those names."""
    top_left = isinstance(causal, str) and causal == "top_left"
    if not top_left and as_number(causal) not in (False, True):
        raise ArgumentError(f"causal is {causal!r}; it must be True, False or 'top_left'")
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise ArgumentTypeError(f"window is {window!r}; it must be (before, after), with None for no limit")
    before, after = (x if x is None else integer(f"window[{i}]", x, 0) for i, x in enumerate(window or (None, None)))
    scale, softcap = _factor("scale", scale, -_LARGEST_FACTOR), _factor("softcap", softcap, 1e-6)
    return Rules(before, 0 if causal else after, top_left, scale, softcap)


def scale_of(rules: Rules, dim: int) -> float:
    return 1 / math.sqrt(dim) if rules.scale is None else rules.scale


def as_score_args(score_args: Any) -> tuple[Any, ...]:
    if not isinstance(score_args, tuple | list):
        raise ArgumentTypeError(f"score_args is {describe(score_args)}; it must be a tuple of arrays and numbers")
    return tuple(score_args)


def require_score_args(items: Sequence[Any], functions: Functions, has_scores: bool) -> None:
    if items and not any(functions):
        raise ArgumentError("score_args is given without score_mod or a mask function")
    if len(items) > MAX_SCORE_ARGUMENTS:
        raise ArgumentError(f"score_args has {len(items)} items; the limit is {MAX_SCORE_ARGUMENTS}")
    for i, x in enumerate(items):
        if has_scores and type(x) is View and 0 in x.shape:
            raise ArgumentError(f"score_args[{i}] has shape {x.shape}; it must have an element to read")
    if None in items:
        raise ArgumentTypeError(f"score_args[{items.index(None)}] is None; it must be an array or a number")


def require_ranks(q: Any, k: Any, v: Any) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if len(x.shape) != 4:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must be (batch, heads, length, head size)")


def sizes_of(arrays: Mapping[str, View]) -> Sizes:
    """Checks that the arrays suit each other, and returns the problem's sizes."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    require_ranks(q, k, v)
    if q.dtype is not k.dtype or q.dtype is not v.dtype:
        raise ArgumentTypeError(f"q is {q.dtype}, k is {k.dtype} and v is {v.dtype}; they must have one dtype")
    if q.dtype not in _DTYPES:
        raise ArgumentTypeError(f"q, k and v are {q.dtype}; they must be one of {', '.join(map(str, _DTYPES))}")
    (batch, heads, queries, dim), (stored, kv_heads, keys, _) = q.shape, k.shape
    if k.shape[:3] != v.shape[:3]:
        raise ArgumentError(f"k has shape {k.shape} and v {v.shape}; they may differ only in the head size")
    if k.shape[3] != dim:
        raise ArgumentError(f"q has a head size of {dim} and k of {k.shape[3]}; they must be equal")
    for name, size in (("q", dim), ("v", v.shape[3])):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ArgumentError(f"{name} has a head size of {size}; it must be from 1 to {MAX_HEAD_SIZE}")
    if not kv_heads or heads % kv_heads:
        raise ArgumentError(f"q has {heads} heads, which is not a multiple of the {kv_heads} heads of k and v")
    if (sinks := arrays.get("sinks")) is not None:
        if not sinks.dtype.is_float:
            raise ArgumentTypeError(f"sinks is {sinks.dtype}; it must hold floats")
        if sinks.shape != (heads,):
            raise ArgumentError(f"sinks has shape {sinks.shape}; it must be ({heads},), one logit for each head of q")
    if "kv_lengths" in arrays:
        _require_indices(arrays, "kv_lengths", (batch,), f"({batch},), one length for each sequence")
    page = 0
    if "block_table" in arrays:
        _require_indices(arrays, "block_table", (batch, None), f"({batch}, pages), one row for each sequence")
        page, keys = keys, keys * arrays["block_table"].shape[1]
        if not page or (keys and not stored):
            raise ArgumentError(f"k has shape {k.shape}; with a block_table it needs pages that hold keys")
    elif stored != batch:
        raise ArgumentError(f"q has a batch of {batch} and k of {stored}; they must be equal, or k needs a block_table")
    if max(queries, keys, batch, heads) >= UNBOUNDED:
        raise ArgumentError(f"q has shape {q.shape}, and there are {keys} keys; each size must be below {UNBOUNDED}")
    return Sizes(batch, heads, kv_heads, queries, keys, page, _packed_sequences(arrays, batch) or batch)


def stretched_mask(mask: View, shape: tuple[int, ...]) -> View:
    if mask.dtype is not dtypes.bool_ and not mask.dtype.is_float:
        raise ArgumentTypeError(f"mask is {mask.dtype}; it must hold bools, or floats that are added to the scores")
    if (stretched := mask.broadcast_to(shape)) is None:
        raise ArgumentError(f"mask has shape {mask.shape}, which does not broadcast to (B, H, S, T) = {shape}")
    return stretched


def has_lengths(arrays: Mapping[str, View]) -> bool:
    """Returns whether `require_lengths` has anything to check."""
    return "cu_seqlens_q" in arrays or "kv_lengths" in arrays or "block_table" in arrays


def require_lengths(arrays: Mapping[str, View], queries: int, keys: int) -> None:
    """Checks the lengths and page numbers in the host's memory. On a GPU, the kernels clamp them instead."""
    for name, most in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
        if name in arrays:
            bounds = host_integers(arrays[name])
            if bounds[0] or bounds[-1] > most or any(a > b for a, b in itertools.pairwise(bounds)):
                raise ArgumentError(f"{name} must start with 0, never decrease and end at {most} or before")
    lengths = host_integers(arrays["kv_lengths"]) if "kv_lengths" in arrays else []
    for i, length in enumerate(lengths):
        if not 0 <= length <= keys:
            raise ArgumentError(f"kv_lengths[{i}] is {length}; it must be from 0 to {keys}")
    if (table := arrays.get("block_table")) is not None:
        pages, _, page, _ = arrays["k"].shape
        for i, length in enumerate(lengths or [keys] * table.shape[0]):
            row = table.restrided((math.ceil(length / page),), table.strides[1:])
            row.address += i * table.strides[0] * table.dtype.itemsize
            for j, number in enumerate(host_integers(row)):
                if not 0 <= number < pages:
                    raise ArgumentError(f"block_table[{i}, {j}] is {number}, and k has {pages} pages")


def _factor(name: str, value: Any, least: float) -> float | None:
    if value is None:
        return None
    if (number := as_number(value)) is None:
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be a number or None")
    if not least <= number <= _LARGEST_FACTOR:
        raise ArgumentError(f"{name} is {number}; it must be from {least:g} to {_LARGEST_FACTOR:g}, or None")
    return float(number)


def _require_indices(arrays: Mapping[str, View], name: str, shape: tuple[int | None, ...], wanted: str) -> None:
    """None in `shape` stands for any size."""
    view = arrays[name]
    if view.dtype not in (dtypes.int32, dtypes.int64):
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must be int32 or int64")
    if len(view.shape) != len(shape) or any(x not in (None, size) for x, size in zip(shape, view.shape, strict=True)):
        raise ArgumentError(f"{name} has shape {view.shape}; it must be {wanted}")


def _packed_sequences(arrays: Mapping[str, View], batch: int) -> int:
    """Returns how many packed sequences there are, with the padding as one more, or 0 if there are none."""
    if ("cu_seqlens_q" in arrays) != ("cu_seqlens_k" in arrays):
        raise ArgumentError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
    if "cu_seqlens_q" not in arrays:
        return 0
    for name in ("kv_lengths", "block_table"):
        if name in arrays:
            raise ArgumentError(f"{name} cannot be given with cu_seqlens_k, which already says where the keys are")
    if batch != 1:
        raise ArgumentError(f"with cu_seqlens_q the sequences lie in a batch of 1, and q has a batch of {batch}")
    _require_indices(arrays, "cu_seqlens_q", (None,), "(sequences + 1,)")
    shape = arrays["cu_seqlens_q"].shape
    if not 0 < shape[0] < UNBOUNDED:
        raise ArgumentError(f"cu_seqlens_q has {shape[0]} items; it must have a 0 and then one for each sequence")
    _require_indices(arrays, "cu_seqlens_k", shape, f"{shape}, as cu_seqlens_q is")
    return shape[0]
