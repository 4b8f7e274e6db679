"""The call of a model that was given labels. Its head, its tied embedding and its masks ask for it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.modules import Module


@dataclasses.dataclass(eq=False)
class _Labelled:
    """A call of a model with labels.

    Attributes:
        shared: By its id, each tied weight and the alias for the head to use.
        operands: Those of each head's call, with their history. Deferred logits may outlive the call, and these do not.
    """

    model: Module
    arguments: dict[str, Any]
    shared: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)
    operands: dict[object, tuple[Tensor, ...]] = dataclasses.field(default_factory=dict)


_labelled: contextvars.ContextVar[_Labelled | None] = contextvars.ContextVar("labelled", default=None)


def current_call() -> _Labelled | None:
    """Returns the call of the running model, if that was given labels."""
    return _labelled.get()


@contextlib.contextmanager
def calling(model: Module, arguments: dict[str, Any]) -> Iterator[None]:
    """Makes this the current call, or makes none current if it has no labels."""
    token = _labelled.set(_Labelled(model, arguments) if torch.is_tensor(arguments.get("labels")) else None)
    try:
        yield
    finally:
        _labelled.reset(token)
