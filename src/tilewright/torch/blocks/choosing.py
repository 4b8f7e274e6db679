"""Chooses the next token of each sequence on the device, and keeps the sequences' state there."""

import math
from typing import Any, NamedTuple

import torch

from tilewright.kernels.generation import advance_sequences
from tilewright.kernels.head.compaction import THREADS
from tilewright.lang.values import where
from tilewright.ops.head.steps import NoSettings, Step
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.rows.reductions import argmax
from tilewright.ops.rows.selection import sample
from tilewright.torch.blocks.tape import Tensor

_ADVANCE = Step(
    advance_sequences,
    ("chosen", "scores", "is_end", "pad", "uniforms", "embedding", "scale", "places"),
    lambda views: views[0].shape[0] * THREADS,
)


class Rules(NamedTuple):
    """How tokens are chosen. A `top_k` of 0 is off, and no end token comes among the first `least` tokens."""

    samples: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    penalty: float = 1.0
    top_k: int = 0
    least: int = 0
    pad: int = 0

    @property
    def launches(self) -> tuple[bool, bool]:
        """Whether the logits are adjusted, and whether they are sampled. The kernels read all else from the device."""
        return self.penalty != 1 or self.least > 0, self.samples


class Embedding(NamedTuple):
    """A token's vector is its row of `weight` times `scale`, plus its position's row of any `places`."""

    weight: Tensor
    scale: float
    places: Tensor | None


class Chooser:
    """The state of `batch` sequences, for so many `steps`, under rules that have these `launches`.

    Attributes:
        x: The next step's input.
        positions: The position of that token in each sequence.
        logits, scores: The last step's, before and after the penalty and the least length.
        history: For each step, the tokens and then each sequence's state: 0, `FINISHED` or `FAILED`.
    """

    def __init__(self, launches: tuple[bool, bool], batch: int, vocabulary: int, steps: int, like: Tensor) -> None:
        (self._adjusts, self._samples), make = launches, like.new_zeros
        self.x, self.logits = make((batch, like.shape[1])), make((batch, vocabulary), dtype=torch.float32)
        self.scores = torch.zeros_like(self.logits) if self._adjusts else self.logits
        self.positions, self._steps = (make(batch, dtype=torch.int32) for _ in range(2))
        self.history = make((steps, 2, batch), dtype=torch.int64)
        self._uniforms, self._uniform = (make(x, dtype=torch.float32) for x in ((steps + 1, batch), batch))
        self._is_end, self._finished = (make(x, dtype=torch.bool) for x in (vocabulary, batch))
        self._seen = torch.zeros_like(self.logits, dtype=torch.bool)
        self._reals, self._integers = make(3, dtype=torch.float32), make(3, dtype=torch.int32)
        self._known: tuple[Rules, list[int]] | None = None

    def start(self, rules: Rules, ends: list[int], steps: int) -> None:
        """Readies it for at most `steps` more tokens. Random numbers come from PyTorch's generator."""
        if self._known != (rules, ends):
            self._known = None
            self._reals.copy_(torch.tensor(rules[1:4], dtype=torch.float32, device="cpu"))
            self._integers.copy_(torch.tensor([min(x, 2**31 - 1) for x in rules[4:]], device="cpu"))
            self._is_end.zero_()[[x for x in ends if 0 <= x < len(self._is_end)]] = True
            self._known = rules, ends
        self._steps.zero_()
        if self._samples:
            self._uniform.copy_(self._uniforms[:steps].uniform_()[0])

    def follow_prompts(self, x: Tensor, lengths: Tensor, seen: Tensor | None) -> None:
        """Takes the prompts' last hidden states, their lengths, and the tokens that a penalty is for."""
        self.x.copy_(x)
        torch.sub(lengths, 1, out=self.positions)
        self._finished.zero_()
        if seen is not None:
            self._seen.copy_(seen)

    def follow(self, other: "Chooser") -> None:
        """Takes over the sequences."""
        for name in ("x", "positions", "_finished", "_seen"):
            getattr(self, name).copy_(getattr(other, name))

    def choose(self, embedding: Embedding) -> None:
        """Chooses from `logits`, and advances the sequences. It only launches, so it can be recorded."""
        (temperature, top_p, penalty), (top_k, least, pad) = self._reals.split(1), self._integers.split(1)
        if self._adjusts:
            _adjusted(self.logits, self._seen, penalty, self._is_end, self._steps[:, None], least, out=self.scores)
        if self._samples:
            chosen = sample(self.scores, self._uniform, temperature=temperature, top_k=top_k, top_p=top_p)
        else:
            chosen = argmax(self.scores, axis=-1)
        scores = self.scores.flatten() if self._samples else None
        state = self._steps, self.positions, self._finished, self.history, self._seen, self._uniform, self.x
        _ADVANCE.evaluate(
            (chosen, scores, self._is_end, pad, self._uniforms.flatten(), *embedding), state, NoSettings()
        )


@elementwise
def _adjusted(logit: Any, is_seen: Any, penalty: Any, is_end: Any, step: Any, least: Any) -> Any:
    score = where(is_seen, where(logit < 0, logit * penalty, logit / penalty), logit)
    return where(is_end & (step < least), -math.inf, score)
