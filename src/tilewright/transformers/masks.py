"""The mask function. It turns the masks that transformers describes into arguments of `attention`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from transformers import masking_utils

from tilewright.base.errors import ArgumentTypeError
from tilewright.transformers.tensors import is_being_captured

Window = tuple[int, int]

# With these, a mask function of transformers' never returns None.
NEVER_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

_NOT_A_TENSOR = (
    "this model uses the attention mask in its own code, and Tilewright's mask is not a tensor; "
    'use attn_implementation="eager" or "sdpa"'
)


class _NotATensorError(ArgumentTypeError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` gives False."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _NotATensorError(_NOT_A_TENSOR)


@dataclasses.dataclass(frozen=True, eq=False)
class TilewrightMask:
    """Which keys each query sees. A model hands it from the mask function to each layer's attention.

    It is never None or a tensor, so a model that applies masks in its own code raises an error. Given a tensor that
    held only the padding, such a model would silently lose causality.

    Attributes:
        causal, window, kv_lengths: As `attention` takes them.
        array: A bool or additive mask that broadcasts to (B, H, S, T). For padding it is (B, 1, 1, T).
        boundaries: Those of the packed queries and of the packed keys, counted through the rows of the batch.
        keys: How many keys it was made for, if that matters.
        padding: The model's (B, T) padding mask, if it got one. `array` already hides those keys.
    """

    causal: bool = False
    window: Window | None = None
    array: torch.Tensor | None = None
    kv_lengths: torch.Tensor | None = None
    boundaries: tuple[torch.Tensor, torch.Tensor] | None = None
    keys: int | None = None
    padding: torch.Tensor | None = None

    ndim: ClassVar[int] = 4  # By this, transformers knows a mask that has been prepared.

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = _refuse
    __torch_function__ = classmethod(_refuse)

    def __getattr__(self, name: str) -> NoReturn:
        # Dynamo's `hasattr` catches no subclass of `AttributeError`.
        raise (AttributeError if torch.compiler.is_dynamo_compiling() else _NotATensorError)(_NOT_A_TENSOR)

    def to(self, device: Any = None, non_blocking: bool = False, **others: Any) -> "TilewrightMask":
        """Returns the mask on another device. A model that is spread over several calls this."""
        if others or not isinstance(device, torch.device | str | int) or not isinstance(non_blocking, bool):
            _refuse()  # Another dtype would turn a bool mask into an additive one.
        array, lengths, padding = (
            x if x is None else x.to(device) for x in (self.array, self.kv_lengths, self.padding)
        )
        boundaries = self.boundaries and (self.boundaries[0].to(device), self.boundaries[1].to(device))
        return TilewrightMask(self.causal, self.window, array, lengths, boundaries, self.keys, padding)

    def dense(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
        """Returns the same mask as one array, or None if it hides nothing."""
        if not self.causal and self.window is None and self.boundaries is None:
            return self.array
        (batch, _, queries, _), keys = query.shape, key.shape[2]
        b, i, j = (torch.arange(x, device=query.device) for x in (batch, queries, keys))
        b, i = b.view(-1, 1, 1, 1), i.view(1, 1, -1, 1)
        if self.boundaries is None:
            ends = keys if self.kv_lengths is None else self.kv_lengths[b]
            seen, distance = j < ends, (j - ends) - (i - queries)
        else:
            (of_queries, of_keys), i, j = self.boundaries, b * queries + i, b * keys + j
            sequence = torch.bucketize(i, of_queries, right=True).clamp(max=len(of_queries) - 1)
            seen = (of_keys[sequence - 1] <= j) & (j < of_keys[sequence])
            distance = (j - of_keys[sequence]) - (i - of_queries[sequence])
        before, after = self.window or (keys, queries + keys)
        seen = seen & (distance >= -before) & (distance <= (0 if self.causal else after))
        return seen if self.array is None else restricted(self.array, seen)


def restricted(mask: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """Returns a bool or additive mask that also hides the keys where `seen` is false."""
    return mask & seen if mask.dtype is torch.bool else torch.where(seen, mask, -torch.inf)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    device: Any = "cpu",
    **others: Any,
) -> TilewrightMask:
    """Takes what `sdpa_mask` does. Query i is at position `q_offset + i`, and key j at `kv_offset + j`."""
    if isinstance(attention_mask, TilewrightMask):  # With a static cache, `generate` has made it already.
        return attention_mask
    given = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    if mask := mask_by_rules(*given, device):
        return mask
    array = masking_utils.sdpa_mask(*given, **others | NEVER_SKIP, device=device)
    return TilewrightMask(array=array, padding=attention_mask)


def mask_by_rules(
    batch: int, queries: int, keys: int, q_offset: Any, kv_offset: int, function: Any, padding: Any, device: Any
) -> TilewrightMask | None:
    """Returns the mask if it needs no array but for the padding's, and otherwise None."""
    rules = _Rules()
    if not rules.read(function) or not (mask := rules.mask(batch, queries, keys, q_offset - kv_offset, device)):
        return None
    if padding is None:
        return mask
    if mask.boundaries is not None:
        return None
    array = masking_utils.prepare_padding_mask(padding, keys, kv_offset)[:, None, None, kv_offset : kv_offset + keys]
    return dataclasses.replace(mask, array=array.bool(), padding=padding)


class _Rules:
    """What a mask function says, where it is a conjunction of functions of transformers' that we know."""

    def __init__(self) -> None:
        self.causal = False
        self.window: Window | None = None
        self.sequences: torch.Tensor | None = None  # For each token, this numbers its sequence within its row.
        self.positions: torch.Tensor | None = None

    def read(self, function: Any) -> bool:
        """Takes in a function, and returns whether it is known. A closure is known by its code."""
        if function is masking_utils.causal_mask_function:
            self.causal = True
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        if torch.compiler.is_dynamo_compiling():  # It cannot look into a closure.
            return False
        if (maker := _MAKERS.get(getattr(function, "__code__", None))) is None:
            return False
        held = {
            name: x.cell_contents for name, x in zip(function.__code__.co_freevars, function.__closure__, strict=True)
        }
        if maker == "and_masks" and "mask_functions" in held:
            return all(self.read(x) for x in held["mask_functions"])
        if maker == "remap_positions_for_packed_sequence" and "position_ids" in held and self.positions is None:
            self.positions = held["position_ids"]
            return self.read(held.get("mask_function"))
        if maker == "packed_sequence_mask_function" and self.sequences is None:
            self.sequences = held.get("packed_sequence_mask")
            return self.sequences is not None
        if not isinstance(size := held.get("sliding_window"), int) or size < 1 or self.window is not None:
            return False
        # The one-sided overlay has no limit after the query, and `mask` takes it only beside causality.
        self.window = (size - 1, 0) if maker == "sliding_window_overlay" else (size, size)
        return True

    def mask(self, batch: int, queries: int, keys: int, diagonal: Any, device: Any) -> TilewrightMask | None:
        """Returns the mask, or None if it must be dense. Query i's own position is key i + `diagonal`."""
        if self.window is not None and not self.window[1] and not self.causal:
            return None
        if self.sequences is not None or self.positions is not None:
            fits = isinstance(diagonal, int) and not diagonal and queries == keys
            boundaries = self._boundaries(batch, queries) if fits else None
            return (
                None if boundaries is None else TilewrightMask(self.causal, self.window, None, None, (boundaries,) * 2)
            )
        if not self.causal and self.window is None:
            return TilewrightMask()
        # `attention` takes the queries for the last of a sequence's keys, so a static cache needs a length.
        if isinstance(length := diagonal + queries, torch.Tensor):
            lengths = length.expand(batch).contiguous()
        elif length == keys:
            return TilewrightMask(self.causal, self.window, keys=keys)
        elif 0 <= length < keys:
            lengths = torch.full((batch,), length, device=device)
        else:
            return None
        return TilewrightMask(True, self.window, kv_lengths=lengths, keys=keys) if self.causal else None

    def _boundaries(self, batch: int, length: int) -> torch.Tensor | None:
        """Their number is known only on the device. transformers has just waited for it, but a graph cannot."""
        if self.sequences is None or self.sequences.shape != (batch, length) or torch.compiler.is_compiling():
            return None
        if is_being_captured(self.sequences):
            return None
        steps = self.sequences.diff()
        is_odd = steps < 0  # A sequence must be in one piece, and its positions must count up by one.
        if self.positions is not None:
            is_odd |= (steps == 0) & (self.positions.diff() != 1)
        if is_odd.any():
            return None
        starts = torch.nn.functional.pad(steps != 0, (1, 0), value=True).flatten()
        return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten()


def _makers() -> dict[Any, str]:
    """Returns the name of the function that makes each kind of closure, by the closure's code."""
    samples = {
        "and_masks": (),
        "sliding_window_overlay": (1,),
        "sliding_window_bidirectional_overlay": (1,),
        "packed_sequence_mask_function": (None,),
        "remap_positions_for_packed_sequence": (None, None),
    }
    return {getattr(masking_utils, x)(*args).__code__: x for x, args in samples.items() if hasattr(masking_utils, x)}


_MAKERS = _makers()
