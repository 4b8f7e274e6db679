"""Drops a batch's padding, so that the fused layers do no work on it."""

import dataclasses
import functools
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.errors import GradientError
from tilewright.torch.blocks.rows import MoveRows, gathered
from tilewright.torch.blocks.tape import Tensor, run
from tilewright.transformers.deferred.kept_operands import REMEDY
from tilewright.transformers.masks import TilewrightMask

_ROUNDING = 128  # The number of rows is a multiple of this, so that most batches find their launches planned.
_MOST_KEPT = 0.95  # Beyond this share, moving the rows costs more than it saves.


class Packing:
    """Keeps one span of each sequence, and lays the spans end to end as one row of a batch. Zeros follow them.

    A span has no gaps, so the distances between its tokens stay as they are.

    Attributes:
        shape: The batch's (B, S).
        rows: The `indices` and the `inverse` of the stage that drops the padding.
        has_holes: Whether some token in a span is hidden as a key.
    """

    def __init__(self, kept: Tensor, seen: Tensor, device: Any) -> None:
        """`kept` and `seen` are (B, S) on the host, and say which tokens are in a span and which are keys."""
        self.shape, total = tuple(kept.shape), kept.numel()
        taken = kept.flatten().nonzero().flatten()
        indices = taken.new_full((min(total, -(-len(taken) // _ROUNDING) * _ROUNDING),), -1)
        indices[: len(taken)] = taken
        inverse = taken.new_full((total,), -1).index_copy_(0, taken, torch.arange(len(taken), device="cpu"))
        boundaries = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
        self.rows = indices.int().to(device), inverse.int().to(device)
        self._boundaries = boundaries.int().to(device)
        self.has_holes = bool((kept & ~seen).any())
        self._seen = seen.flatten()[indices].view(1, 1, 1, -1).to(device) if self.has_holes else None
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def of(seen: Tensor, read: Tensor, device: Any) -> "Packing | None":
        """Takes the tokens that are keys and those whose results are read. Returns None if too few can be dropped."""
        needed = seen | read
        kept = needed.cummax(1).values & needed.flip(1).cummax(1).values.flip(1)
        return Packing(kept, seen, device) if 0 < kept.sum() <= _MOST_KEPT * kept.numel() else None

    def mask(self, whole: TilewrightMask) -> TilewrightMask:
        """Returns the packed form of a mask that has only causality, a window and the padding."""
        return dataclasses.replace(whole, array=self._seen, boundaries=(self._boundaries,) * 2, keys=None, padding=None)

    def restore(self, x: Tensor) -> Tensor:
        """Takes the rows that are kept, and returns (B * S, C) with zeros for the padding."""
        return run(MoveRows(*self.rows[::-1]), x.dtype, x)[0]

    def refuse_gradients(self, result: Tensor) -> None:
        """Has a backward pass raise an error if a loss has read the (B, S, C) `result` at dropped padding."""
        if torch.is_tensor(result) and result.requires_grad and result.shape[:-1] == self.shape:
            result.register_hook(functools.partial(_check_later, self.rows[1]))

    def table(self, table: Tensor) -> Tensor:
        """Returns the rows of a rotary table for the tokens that are kept. All layers share the result."""
        if id(table) not in self._tables:
            rows = table.expand(*self.shape, -1).flatten(0, 1)
            self._tables[id(table)] = table, gathered(rows, self.rows[0])[None]
        return self._tables[id(table)][1]


def _check_later(inverse: Tensor, gradient: Tensor | None) -> None:
    """The answer is awaited only once the whole backward pass has been launched."""
    if gradient is None:
        return
    is_read = torch.linalg.vector_norm(gradient, torch.inf, -1).flatten() > 0
    answer, done = (is_read & (inverse < 0)).any().to("cpu", non_blocking=True), None
    if gradient.is_cuda:
        done = torch.cuda.current_stream(gradient.device).record_event()

    def check() -> None:
        if done is not None:
            done.synchronize()
        if answer:
            raise GradientError(
                "a loss has read the results at padding that has no label, which the model did not compute, so these "
                f"gradients are wrong; mask those positions, or {REMEDY}"
            )

    private.after_backward(check)
