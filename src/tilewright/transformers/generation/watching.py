"""Follows the steps that a device has been given, from a distance that keeps it busy."""

import collections
from typing import Any

import torch

from tilewright.base.errors import Error
from tilewright.kernels.generation import FAILED
from tilewright.torch.blocks.tape import Tensor

_LEAD = 2  # So many steps are queued behind the one that the host reads. They are wasted if that one was the last.
_STRIDE = 16  # While no step can be the last, the host only keeps the queue short enough for an interrupt.


class LogitsError(Error, RuntimeError):
    """The logits give no distribution to sample from."""


class Watcher:
    """Reads a session's `history`, streams its tokens, and notices when every sequence has finished.

    Args:
        first: No step before this one needs to be read.
        is_close: Whether at most one step may follow the last. A second would overwrite a key that is to be returned.

    Attributes:
        count: How many steps there were up to the last, once that has been read.
    """

    def __init__(self, history: Tensor, streamer: Any, first: int, is_close: bool) -> None:
        self._history, self._streamer, self._first = history, streamer, 0 if streamer is not None else first
        self._lead, self._queued = 1 if is_close else _LEAD, 0
        self._pending: collections.deque[tuple[int, Any]] = collections.deque()
        self.count: int | None = None
        if history.is_cuda:
            self._stream = torch.cuda.current_stream(history.device)
            self._aside = torch.cuda.Stream(history.device, priority=-1)

    def note_step(self) -> None:
        """Call it after each step has been queued."""
        step, self._queued = self._queued, self._queued + 1
        if not self._history.is_cuda:
            self._read(step)
        elif step >= self._first or not self._queued % _STRIDE:
            self._pending.append((step, self._stream.record_event()))
            self._catch_up(self._lead)

    def finish(self) -> None:
        """Waits for all the steps."""
        self._catch_up(0)
        _require_distributions(self._history[: self.count or self._queued, 1].cpu())

    def _catch_up(self, lead: int) -> None:
        while self._pending and self.count is None and (len(self._pending) > lead or self._pending[0][1].query()):
            step, event = self._pending.popleft()
            event.synchronize()
            self._read(step)

    def _read(self, step: int) -> None:
        if step < self._first:
            return
        if self._history.is_cuda:
            with torch.cuda.stream(self._aside):  # On the steps' own stream the copy would wait for the later ones.
                tokens, states = self._history[step].cpu()
        else:
            tokens, states = self._history[step].clone()
        _require_distributions(states)
        if self._streamer is not None:
            self._streamer.put(tokens)
        if states.all():
            self.count = step + 1


def _require_distributions(states: Tensor) -> None:
    if (states.numpy() == FAILED).any():
        raise LogitsError("no token can be sampled, since the model's logits have NaN or +inf, or are all -inf")
