"""Joins stages into one, so that a whole layer is one node of the autograd graph."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.torch.blocks.projection import pack_adapters
from tilewright.torch.blocks.replays import replayed
from tilewright.torch.blocks.tape import Stage, Tape, Tensor, Tensors

Names = tuple[str, ...]


class Link(NamedTuple):
    """A stage, with names for its inputs and results. A result may take over a name, and an unknown input is None."""

    stage: Stage
    inputs: Names
    outputs: Names


class Chain(NamedTuple):
    """Runs the links in order, and their backward passes in reverse."""

    links: Sequence[Link]
    inputs: Names
    outputs: Names

    def parameters(self) -> Tensors:
        return [x for link in self.links for x in link.stage.parameters()]

    def forward(self, tape: Tape, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.inputs, inputs, strict=True))
        pack_adapters(tape, parts_of(self.links))
        for stage, takes, gives in self.links:
            values.update(zip(gives, stage.forward(tape, *map(values.get, takes)), strict=True))
        return tuple([values[name] for name in self.outputs])

    def backward(self, tape: Tape, *gradients: Tensor | None) -> Tensors:
        found = {name: x for name, x in zip(self.outputs, gradients, strict=True) if x is not None}
        for stage, takes, gives in reversed(self.links):
            if not found.keys().isdisjoint(gives):
                for name, x in zip(takes, stage.backward(tape, *[found.pop(x, None) for x in gives]), strict=True):
                    if x is not None:
                        found[name] = found[name] + x if name in found else x
        return list(map(found.get, self.inputs))


class Replayed:
    """A stage that is built only when its passes must be recorded. Otherwise each pass is one native call.

    Args:
        key: All that the stage depends on, but for the layouts of the tensors. Layers that are alike share it.
        build: It makes the stage from `held` and the inputs. For the backward pass there are no inputs.
        held: The stage's parameters. Its other tensors are inputs, so that a graph lets go of them after use.
    """

    __slots__ = ("_build", "_held", "_key", "_places")

    def __init__(self, key: Hashable, build: Callable[[Tensors, Tensors], Stage], held: Tensors) -> None:
        self._key, self._build, self._held = key, build, held

    def parameters(self) -> Tensors:
        return self._held

    def forward(self, tape: Tape, *inputs: Tensor) -> tuple[Tensor, ...]:
        count, needs = len(inputs), tuple(map(tape.needs, self._held))

        def run(values: Tensors) -> tuple[Tensors, Any]:
            stage, inner = self._build(values[count:], values[:count]), _tape_for(tape, values[count:], needs)
            results = stage.forward(inner, *values[:count])
            places = tuple([inner.places.get(id(part)) for part in parts_of(stage)])
            return (*results, *inner.tensors), (len(results), _Places(places, needs))

        key = self._key, tape.dtype, tape.is_recording, needs
        found, (results, self._places) = replayed(key, (*inputs, *self._held), run)
        tape.save(self, *found[results:])
        return tuple([x.detach() for x in found[:results]])  # Autograd forbids writes to a view that a node has made.

    def backward(self, tape: Tape, *gradients: Tensor | None) -> Tensors:
        saved, count, (places, needs) = tape.saved(self), len(gradients), self._places
        end = count + len(saved)

        def run(values: Tensors) -> tuple[Tensors, Any]:
            stage, inner = self._build(values[end:], ()), _tape_for(tape, values[end:], needs)
            inner.places = {id(part): x for part, x in zip(parts_of(stage), places, strict=True) if x is not None}
            inner.tensors = list(values[count:end])
            return (*stage.backward(inner, *values[:count]), *map(inner.take, values[end:])), None

        found, _ = replayed((self._key, tape.dtype, self._places), (*gradients, *saved, *self._held), run)
        first = len(found) - len(self._held)
        for parameter, gradient in zip(self._held, found[first:], strict=True):
            tape.give(parameter, gradient)
        return found[:first]


class _Places(NamedTuple):
    """Where each of a stage's `parts_of` has its saved tensors, and which held tensors need a gradient."""

    places: tuple[tuple[int, int] | None, ...]
    needs: tuple[bool, ...]


def _tape_for(outer: Tape, held: Tensors, needs: Sequence[bool]) -> Tape:
    tape = Tape(outer.dtype, [x for x, is_needed in zip(held, needs, strict=True) if is_needed])
    tape.is_recording = outer.is_recording
    return tape


def parts_of(part: Any) -> Iterator[Any]:
    """Yields all that may save tensors, in an order that is the same each time that the stage is built."""
    if hasattr(part, "parameters"):
        yield part
    if isinstance(part, tuple | list):
        for each in part:
            yield from parts_of(each)
