"""The stages that a transformer's layer is made of. Their inputs and results are (tokens, features).

A stage that starts with a norm also returns its input, for the residual connection. That connection's gradient then
comes back to the stage, and the norm's backward kernel adds it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tilewright.ops.matmul.stacked import Finish
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.torch.blocks.activations import Activation
from tilewright.torch.blocks.heads import Heads
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import PLAIN, Projection, ProjectionGradient, as_operand
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors


class Normalize(NamedTuple):
    """Returns the norm of `x` in `dtype`, and `x`."""

    norm: Norm
    dtype: Any

    def parameters(self) -> Tensors:
        return self.norm.parameters()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        return self.norm.forward(tape, x, self.dtype), x

    def backward(self, tape: Tape, gradient: Tensor | None, of_residual: Tensor | None) -> Tensors:
        return [of_residual if gradient is None else self.norm.backward(tape, gradient, of_residual)[0]]


class Reshape(NamedTuple):
    """Gives `x` other leading axes."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def parameters(self) -> Tensors:
        return ()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        return (x.reshape(*self.after, x.shape[-1]),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        return [gradient.reshape(*self.before, gradient.shape[-1])]


class Add:
    """Returns `x + y`, where no matmul's epilogue can."""

    def parameters(self) -> Tensors:
        return ()

    def forward(self, tape: Tape, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return (_sum(x, y, out=x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, y.dtype))),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        return gradient, gradient


class Entry(NamedTuple):
    """The part with which a branch begins: any norm, whose result is not kept, and a projection."""

    norm: Norm | None
    projection: Projection

    def parameters(self) -> Iterator[Tensor | None]:
        yield from self.norm.parameters() if self.norm else ()
        yield from self.projection.parameters()

    def forward(self, tape: Tape, x: Tensor, finish: Finish = PLAIN) -> Any:
        if self.norm is not None:
            return self.projection.forward(tape, self._normalized(tape, self.norm, x), finish)
        operand = as_operand(x, tape.dtype)
        tape.save(self, operand if self.projection.reads_input(tape) else None, x.new_empty(0))
        return self.projection.forward(tape, operand, finish)

    def backward(self, tape: Tape, gradient: Tensor, of_residual: Tensor | None) -> Tensor:
        """Returns the gradient of `x` plus `of_residual`."""
        backward = self.projection.backward(tape, gradient)
        if self.norm is None:
            operand, like = tape.saved(self)
            found = backward.of_input(_adding(of_residual, like.dtype))
        else:
            found, operand = self._through_norm(tape, self.norm, backward.of_input(), of_residual)
        backward.give_parameters(operand)
        return found

    def _normalized(self, tape: Tape, norm: Norm, x: Tensor) -> Any:
        return norm.forward(tape, x, tape.dtype)

    def _through_norm(self, tape: Tape, norm: Norm, gradient: Tensor, of_residual: Tensor | None) -> tuple[Any, Any]:
        """Returns the gradient of `x`, and the norm's result again if the projection reads it."""
        return norm.backward(tape, gradient, of_residual, tape.dtype if self.projection.reads_input(tape) else None)


class Qkv(NamedTuple):
    """Returns the (B, H, S, D) q, k and v of `batch` sequences, and `x`."""

    entry: Entry
    heads: Heads
    batch: int

    def parameters(self) -> Tensors:
        return *self.entry.parameters(), *self.heads.parameters()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        return *self.heads.forward(tape, self.entry.forward(tape, x).unflatten(0, (self.batch, -1))), x

    def backward(self, tape: Tape, *gradients: Any) -> Tensors:
        *of_heads, of_residual = gradients
        if (given := next((x for x in of_heads if x is not None), None)) is None:
            return [of_residual]
        for i, count in enumerate((self.heads.queries, self.heads.keys, self.heads.keys)):
            if of_heads[i] is None:
                of_heads[i] = given.new_zeros((self.batch, count, *given.shape[2:]))
        return [self.entry.backward(tape, self.heads.backward(tape, *of_heads).flatten(0, 1), of_residual)]


class Output(NamedTuple):
    """Returns the projection of `x`, plus any residual."""

    entry: Entry

    def parameters(self) -> Iterator[Tensor | None]:
        return self.entry.parameters()

    def forward(self, tape: Tape, x: Tensor, residual: Tensor | None) -> tuple[Tensor, ...]:
        tape.save(self, None if residual is None else residual.new_empty(0))
        return (self.entry.forward(tape, x, _adding(residual, _sum_dtype(tape, residual))),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        return self.entry.backward(tape, gradient, None), None if tape.saved(self)[0] is None else gradient


class Mlp(NamedTuple):
    """Returns the MLP of `x`, plus `x` if it `adds_input`, and `x`.

    A gate keeps two of its three matrices: its inputs, or else its result and that one's partner.
    """

    entry: Entry
    activation: Activation
    down: Projection
    adds_input: bool

    def parameters(self) -> Tensors:
        return *self.entry.parameters(), *self.down.parameters()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        inner, residual = self._through_activation(tape, x), x if self.adds_input else None
        return self.down.forward(tape, inner, _adding(residual, _sum_dtype(tape, residual))), x

    def backward(self, tape: Tape, gradient: Tensor | None, of_residual: Tensor | None) -> Tensors:
        if gradient is None:
            return [of_residual]
        if self.adds_input:
            of_residual = gradient if of_residual is None else gradient + of_residual
        return [self.entry.backward(tape, self._through_down(tape, self.down.backward(tape, gradient)), of_residual)]

    def _through_activation(self, tape: Tape, x: Tensor) -> Any:
        """Returns the second matmul's input."""
        if self._keeps_partner(tape):
            inner, partner = self.entry.forward(tape, x, Finish(self.activation.with_partner))
            tape.save(self, inner, partner)
            return inner
        inner = self.entry.forward(tape, x, self._activating(tape))
        if tape.is_recording:
            inner, *inputs = inner
            tape.save(self, inner if not self.activation.is_gated and self.down.reads_input(tape) else None, *inputs)
        return inner

    def _keeps_partner(self, tape: Tape) -> bool:
        """Says whether the gate's result is kept, which spares each pass the writing of one matrix.

        Beside the matmul for a weight's gradient that gains nothing.
        """
        is_frozen = not any(tape.needs(linear.weight) for linear in self.down.linears)
        return self.activation.is_gated and tape.is_recording and tape.dtype is torch.bfloat16 and is_frozen

    def _activating(self, tape: Tape) -> Finish:
        """Applies the activation, and keeps its inputs for any backward pass."""
        activation = self.activation
        if activation.is_gated:
            return Finish(activation.function, keeps_halves=tape.is_recording)
        return Finish(epilogue=activation.with_input if tape.is_recording else activation.function)

    def _through_down(self, tape: Tape, backward: ProjectionGradient) -> Tensor:
        """Returns the gradient of the first matmul's result."""
        inner, *inputs = tape.saved(self)
        whole = inputs[0].new_empty((len(inputs[0]), self.entry.projection.width))
        if self._keeps_partner(tape):
            backward.give_parameters(inner)  # What `of_input` writes is then still in the L2 cache when it is read.
            function = self.activation.backward_from_partner
            backward.of_input(Finish(epilogue=function, epilogue_args=(inner, *inputs), out=whole.chunk(2, 1)))
            return whole
        outputs, function = whole.chunk(len(inputs), 1), self.activation.backward
        if inner is None and self.down.reads_input(tape):
            outputs, function = (*outputs, inner := torch.empty_like(inputs[0])), self.activation.backward_with_result
        backward.of_input(Finish(epilogue=function, epilogue_args=inputs, out=outputs if len(outputs) > 1 else whole))
        backward.give_parameters(inner)
        return whole


def _add(x: Any, residual: Any) -> Any:
    return x + residual


_sum = elementwise(_add)


def _adding(residual: Tensor | None, dtype: Any) -> Finish:
    return Finish(out_dtype=dtype) if residual is None else Finish(None, False, _add, (residual,), None, dtype)


def _sum_dtype(tape: Tape, residual: Tensor | None) -> Any:
    return tape.dtype if residual is None else torch.promote_types(tape.dtype, residual.dtype)
