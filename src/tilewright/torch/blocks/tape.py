"""Runs a stage, which is a few parts with hand-fused passes, as one node of the autograd graph."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from tilewright.arrays.frameworks.pytorch_private import is_casting, without_autocast
from tilewright.base.errors import GradientError
from tilewright.torch.bridge.autograd import bare_apply, in_memory
from tilewright.torch.bridge.rehearsal import MetaRehearsal, gradients_like, on_meta

Tensor = Any
Tensors = Sequence[Tensor | None]


class Tape:
    """Carries what the parts of a stage save from its forward pass to its backward pass, and collects gradients.

    Attributes:
        dtype: The dtype of the matmuls' operands, which is autocast's if that is on.
        is_recording: Whether a backward pass may follow.
        tensors, places: All that has been saved, and where each part's tensors start and end, by the part's id.
        prepared: What has been computed for a part ahead of its forward pass, by the part's id.
    """

    __slots__ = ("_gradients", "_needed", "dtype", "is_recording", "places", "prepared", "tensors")

    def __init__(self, dtype: Any, needed: Iterable[Tensor] = ()) -> None:
        self.dtype, self._needed = dtype, set(map(id, needed))
        self.is_recording = bool(self._needed)
        self.tensors: list[Tensor | None] = []
        self.places: dict[int, tuple[int, int]] = {}
        self.prepared: dict[int, Sequence[Tensor]] = {}
        self._gradients: dict[int, Tensor] = {}

    def needs(self, parameter: Tensor | None) -> bool:
        """Says whether a parameter needs a gradient."""
        return id(parameter) in self._needed

    def save(self, part: object, *tensors: Tensor | None) -> None:
        """Keeps a part's tensors for the backward pass. A part saves once."""
        if self.is_recording:
            self.places[id(part)] = len(self.tensors), len(self.tensors) + len(tensors)
            self.tensors += tensors

    def saved(self, part: object) -> Sequence[Any]:
        """Returns what a part saved. It must not be written to, since a graph may be used again."""
        return self.tensors[slice(*self.places[id(part)])]

    def give(self, parameter: Tensor | None, gradient: Tensor | None) -> None:
        """Takes a parameter's gradient, in that parameter's dtype and shape."""
        if self.needs(parameter) and gradient is not None:
            earlier = self._gradients.get(id(parameter))
            self._gradients[id(parameter)] = gradient if earlier is None else earlier + gradient

    def take(self, parameter: Tensor | None) -> Tensor | None:
        """Hands over what has been given for a parameter."""
        return self._gradients.pop(id(parameter), None)


class Stage(Protocol):
    """Its passes run with autograd and autocast off. Neither may write to what it is given."""

    def parameters(self) -> Iterable[Tensor | None]:
        """Returns the tensors that it holds and that may need a gradient."""

    def forward(self, tape: Tape, *inputs: Any) -> tuple[Tensor, ...]:
        """Returns the results."""

    def backward(self, tape: Tape, *gradients: Any) -> Tensors:
        """Takes each result's gradient, or None for some, and returns each input's. The others go to the tape."""


def run(stage: Stage, dtype: Any, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the stage's results, with matmuls in `dtype`."""
    if torch.is_grad_enabled():
        parameters = {id(x): x for x in stage.parameters() if x is not None}.values()
        if any(x is not None and x.requires_grad for x in (*parameters, *inputs)):
            return _apply(stage, dtype, len(inputs), *inputs, *parameters)  # type: ignore[no-any-return]
    return _run_pass(stage, Tape(dtype), inputs)  # type: ignore[no-any-return]


def _run_pass(stage: Stage, tape: Tape, tensors: Tensors, backward: bool = False) -> Any:
    function = stage.backward if backward else stage.forward
    rehearsal = MetaRehearsal(functools.partial(_rehearse, stage, tape, backward), tensors, takes_substitutes=True)
    if not is_casting():
        return rehearsal.around(function, tape, *tensors)
    with without_autocast():
        return rehearsal.around(function, tape, *tensors)


def _rehearse(stage: Stage, real: Tape, backward: bool, *tensors: Any) -> None:
    """Runs what is left of the two passes on stand-ins and on a tape of its own, so that their kernels compile."""
    tape = copy.copy(real)
    tape._gradients = {}
    if backward:
        tape.tensors = [on_meta(x) for x in real.tensors]
        stage.backward(tape, *tensors)
        return
    tape.tensors, tape.places, tape.prepared = [], {}, {}
    results = stage.forward(tape, *tensors)
    if tape.is_recording:
        stage.backward(tape, *gradients_like(results))


class TilewrightBlock(torch.autograd.Function):  # type: ignore[misc]
    """The node. Its inputs are the stage's `count` inputs, and then its parameters."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, dtype: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        tape = Tape(dtype, [x for x in tensors[count:] if x is not None and x.requires_grad])
        tape.is_recording = True
        results: tuple[Tensor, ...] = _run_pass(stage, tape, tensors[:count])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tape.tensors)
        ctx.stage, ctx.tape, ctx.parameters, tape.tensors = stage, tape, tensors[count:], []
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GradientError(
                "a fused block has no second derivative; for create_graph=True, call restore_ on the model"
            )
        if all(x is None for x in gradients):
            return (None,) * len(ctx.needs_input_grad)
        tape = ctx.tape
        tape.tensors = ctx.saved_tensors
        try:
            found = _run_pass(ctx.stage, tape, [x if x is None else in_memory(x) for x in gradients], backward=True)
            return None, None, None, *found, *map(tape.take, ctx.parameters)
        finally:
            tape.tensors, tape._gradients = [], {}


_apply = bare_apply(TilewrightBlock)
