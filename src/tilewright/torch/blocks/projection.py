"""Linear layers that share their input, with any LoRA adapters, as one matmul each way."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.ops.matmul.low_rank import RANK_ALIGNMENT, Block, Padded, pad, thin_matmuls
from tilewright.ops.matmul.stacked import Finish, stacked_linear, stacked_matmul
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.pointwise.writes import copy_, zero_
from tilewright.ops.rows.base import over_rows
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors

PLAIN = Finish()


class Adapter(NamedTuple):
    """Adds `scale * dropout(x) @ down.T @ up.T` to a linear layer's result. Dropout keeps `x` where `mask` is true."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float = 0.0
    mask: Tensor | None = None


class Linear(NamedTuple):
    """`x @ weight.T + bias`. The weight is (N, K), with any strides."""

    weight: Tensor
    bias: Tensor | None = None
    adapters: Sequence[Adapter] = ()


class Operands(NamedTuple):
    """A projection's parameters as its matmul takes them. Its adapters are one pair, whose `up` is block diagonal."""

    weights: Sequence[Tensor]
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None


class Projection:
    """Its result has the columns of all the `linears`, side by side. Inputs and results are (tokens, features)."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self.linears, self.width, self.rank = linears, 0, 0
        self.columns: list[slice] = []
        self.adapters: list[tuple[Adapter, slice, slice]] = []  # Each has its columns, and its part of the rank.
        for linear in linears:
            self.columns.append(columns := slice(self.width, self.width + len(linear.weight)))
            self.width = columns.stop
            for adapter in linear.adapters:
                self.adapters.append((adapter, columns, ranks := slice(self.rank, self.rank + len(adapter.down))))
                self.rank = ranks.stop

    def parameters(self) -> Iterator[Tensor | None]:
        for linear in self.linears:
            yield from linear[:2]
        for adapter, _, _ in self.adapters:
            yield from adapter[:2]

    def reads_input(self, tape: Tape) -> bool:
        """Says whether the parameters' gradients need the input, which the caller keeps or computes again."""
        return any(tape.needs(x.weight) for x in self.linears) or any(tape.needs(x.down) for x, _, _ in self.adapters)

    def forward(self, tape: Tape, x: Tensor, finish: Finish = PLAIN) -> Any:
        """Takes `x` in the tape's dtype."""
        factors = tape.prepared.pop(id(self), None)
        weights, bias, down, up = self.operands(x.dtype) if factors is None else self._operands_with(x.dtype, factors)
        low, *masks = (None,) if down is None else self._low(x, down)
        tape.save(self, low, down, up, *masks, *weights)
        return stacked_linear(x, weights, bias, None if down is None else (low, up), finish)

    def operands(self, dtype: Any) -> Operands:
        """Does the part of the forward pass that reads only parameters."""
        factors, jobs = self.unpacked_factors(dtype) if self.adapters else ((), ())
        pad(jobs)
        return self._operands_with(dtype, factors)

    def _operands_with(self, dtype: Any, factors: Sequence[Tensor]) -> Operands:
        weights = [linear.weight for linear in self.linears]
        if any(weight.dtype is not dtype for weight in weights):
            weights = [self._converted(weights, dtype)]
        return Operands(weights, self._bias(), *factors)

    def backward(self, tape: Tape, gradient: Tensor) -> "ProjectionGradient":
        """Takes the gradient of the result before its `finish`."""
        return ProjectionGradient(self, tape, as_operand(gradient, tape.dtype))

    def _converted(self, weights: Tensors, dtype: Any) -> Tensor:
        if len(weights) == 1:
            return copy_(torch.empty_like(weights[0], dtype=dtype), weights[0])
        whole = self.linears[0].weight.new_empty((self.width, self.linears[0].weight.shape[1]), dtype=dtype)
        for weight, columns in zip(weights, self.columns, strict=True):
            copy_(whole[columns], weight)
        return whole

    def _bias(self) -> Tensor | None:
        biases = [linear.bias for linear in self.linears]
        if len(biases) == 1 or (given := next((x for x in biases if x is not None), None)) is None:
            return biases[0]
        whole = given.new_empty(self.width, dtype=_widest([x for x in biases if x is not None]))
        for bias, columns in zip(biases, self.columns, strict=True):
            copy_(whole[columns], 0 if bias is None else bias)
        return whole

    def unpacked_factors(self, dtype: Any) -> tuple[Sequence[Tensor], Sequence[Padded]]:
        """Returns the operands `down` and `up`, which are still empty, and the jobs that fill them."""
        weight, rank = self.linears[0].weight, -(-self.rank // RANK_ALIGNMENT) * RANK_ALIGNMENT
        down, up = (weight.new_empty(shape, dtype=dtype) for shape in ((rank, weight.shape[1]), (self.width, rank)))
        jobs: list[Padded] = []
        for adapter, columns, ranks in self.adapters:
            places = slice(ranks.start, rank if ranks.stop == self.rank else ranks.stop)  # The last takes the padding.
            jobs += Padded(down[places], adapter.down), Padded(up[:, places], adapter.up, columns.start, adapter.scale)
        return (down, up), jobs

    def _low(self, x: Tensor, down: Tensor) -> Tensors:
        """Returns the result of the adapters' first matmul, and then their masks if any has dropout."""
        if not any(adapter.dropout for adapter, _, _ in self.adapters):
            return (_matmul(x, down.T),)
        low = zero_(x.new_empty((len(x), len(down))))
        for adapter, _, ranks in self.adapters:
            _matmul(_dropped(x, adapter.mask, adapter), down[ranks].T, low[:, ranks])
        return low, *(adapter.mask for adapter, _, _ in self.adapters)


def pack_adapters(tape: Tape, parts: Iterable[object]) -> None:
    """Packs the adapters of all the projections among `parts` in one launch. A subclass may have its own operands."""
    jobs: list[Padded] = []
    for part in parts:
        if type(part) is Projection and part.adapters:
            tape.prepared[id(part)], own = part.unpacked_factors(tape.dtype)
            jobs += own
    pad(jobs)


class ProjectionGradient:
    """One backward pass. The input's gradient comes first, since its kernel may also compute the input again."""

    def __init__(self, projection: Projection, tape: Tape, gradient: Tensor) -> None:
        self._projection, self._tape, self._gradient = projection, tape, gradient
        self._low, self._down, up, *rest = tape.saved(projection)
        count = len(projection.adapters) if any(x.dropout for x, _, _ in projection.adapters) else 0
        self._masks, self._weights = rest[:count], rest[count:]
        self._of_low: Any = None if up is None else self._through_up(up)

    def _through_up(self, up: Tensor) -> Tensor:
        """Returns the gradient of the adapters' first matmul's result, and gives the tape those of their `up`."""
        adapters, tape, gradient, low = self._projection.adapters, self._tape, self._gradient, self._low
        blocks = [Block(columns, ranks, x.scale, x.up.new_empty(x.up.shape)) for x, columns, ranks in adapters]
        needs, of_low = [tape.needs(adapter.up) for adapter, _, _ in adapters], low.new_empty(low.shape)
        if not (any(needs) and thin_matmuls(gradient, low, blocks, up, of_low)):
            _matmul(gradient, up, of_low)
            for columns, ranks, scale, out in itertools.compress(blocks, needs):
                scaling = Finish(epilogue=_times, epilogue_args=(scale,), out=out, out_dtype=out.dtype)
                stacked_matmul(gradient[:, columns].T, [low[:, ranks]], None, scaling)
        for (adapter, _, _), block in zip(adapters, blocks, strict=True):
            tape.give(adapter.up, block.out)
        return of_low

    def of_input(self, finish: Finish = PLAIN) -> Any:
        """Returns `finish` of the input's gradient."""
        if not self._masks:
            low_rank = None if self._of_low is None else (self._of_low, self._down)
            return stacked_matmul(self._gradient, self._weights, low_rank, finish)
        # Each adapter has its own mask, so their terms are added up first.
        total = None
        for (adapter, _, ranks), mask in zip(self._projection.adapters, self._masks, strict=True):
            masked = Finish(epilogue=_add_masked, epilogue_args=(total, mask, _inflation(adapter)), out=total)
            total = stacked_matmul(self._of_low[:, ranks], [self._down[ranks]], None, masked)
        adding = finish._replace(epilogue=_after_adding(finish.epilogue), epilogue_args=(total, *finish.epilogue_args))
        return stacked_matmul(self._gradient, self._weights, None, adding)

    def give_parameters(self, x: Tensor | None) -> None:
        """Gives the tape the parameters' gradients. It takes the input if the projection `reads_input`."""
        projection, tape, gradient = self._projection, self._tape, self._gradient
        weights, biases, _ = zip(*projection.linears, strict=True)
        self._give_rows(weights, projection.columns, gradient, x)
        if needed := [bias for bias in biases if tape.needs(bias)]:
            sums = self._sum_over_tokens(_widest(needed))
            for bias, columns in zip(biases, projection.columns, strict=True):
                tape.give(bias, sums[columns])
        if self._masks:
            for (adapter, _, ranks), mask in zip(projection.adapters, self._masks, strict=True):
                if tape.needs(adapter.down):
                    self._give_rows([adapter.down], [ranks], self._of_low, _dropped(x, mask, adapter))
        elif projection.adapters:
            adapters, _, places = zip(*projection.adapters, strict=True)
            self._give_rows([adapter.down for adapter in adapters], places, self._of_low, x)

    def _give_rows(self, weights: Sequence[Tensor], places: Sequence[slice], gradient: Tensor, x: Tensor) -> None:
        """Each weight's gradient is some rows of `gradient.T @ x`. One matmul makes them all, if all are needed."""
        tape = self._tape
        if len(weights) > 1 and all(map(tape.needs, weights)):
            whole = weights[0].new_empty((gradient.shape[1], weights[0].shape[1]), dtype=_widest(weights))
            self._outer(gradient, slice(0, len(whole)), x, whole)
            for weight, rows in zip(weights, places, strict=True):
                tape.give(weight, whole[rows])
            return
        for weight, rows in zip(weights, places, strict=True):
            if tape.needs(weight):
                tape.give(weight, self._outer(gradient, rows, x, torch.empty_like(weight)))

    def _outer(self, gradient: Any, rows: slice, x: Any, out: Tensor) -> Tensor:
        """Writes some rows of `gradient.T @ x` to `out`."""
        if gradient is self._of_low and thin_matmuls(x, gradient, [Block(slice(0, x.shape[1]), rows, 1.0, out.T)]):
            return out
        if out.stride(1) == 1:
            return _matmul(gradient[:, rows].T, x, out)
        _matmul(x.T, gradient[:, rows], out.T)
        return out

    def _sum_over_tokens(self, dtype: Any) -> Tensor:
        return over_rows("sum", (self._gradient,), 0, keepdims=False, dtype=dtype)


def as_operand(x: Tensor, dtype: Any) -> Tensor:
    """Returns a matrix in `dtype` and with contiguous rows, which the gradient of a sum lacks."""
    if x.dtype is dtype and x.stride(1) == 1 and x.stride(0):
        return x
    return copy_(x.new_empty(x.shape, dtype=dtype), x)


def _matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return stacked_matmul(a, [b], None, PLAIN if out is None else Finish(out=out, out_dtype=out.dtype))


def _widest(tensors: Sequence[Tensor]) -> Any:
    return max((x.dtype for x in tensors), key=lambda dtype: dtype.itemsize)


def _inflation(adapter: Adapter) -> float:
    return 1 / (1 - adapter.dropout) if adapter.dropout < 1 else 0.0


def _dropped(x: Tensor, mask: Tensor | None, adapter: Adapter) -> Tensor:
    return x if mask is None else _masked(x, mask, _inflation(adapter), out=torch.empty_like(x))


def _times(x: Any, scale: Any) -> Any:
    return x * scale


def _add_masked(x: Any, total: Any, mask: Any, scale: Any) -> Any:
    x = x if mask is None else x * mask * scale
    return x if total is None else total + x


def _after_adding(epilogue: Any) -> Any:
    return lambda x, term, *others: x + term if epilogue is None else epilogue(x + term, *others)


_masked = elementwise(lambda x, mask, scale: x * mask * scale)
