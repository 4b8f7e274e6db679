"""Matmuls with several weights that act as one, such as a layer's q, k and v, and with a low-rank term.

They have no gradient, and are steps of other operators. The weights are (N_i, K), and `W` below is their stack.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.frameworks import framework_of
from tilewright.base.bounded import Choices
from tilewright.base.options import options
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.selection import by_cost, plan_of
from tilewright.kernels.gemm.arguments import extra_names, sum_dtype
from tilewright.kernels.gemm.epilogue import GATE, Keeping, fusion_of
from tilewright.kernels.gemm.kernel import A
from tilewright.kernels.gemm.shortlist import Shortlist, shortlist
from tilewright.kernels.gemm.stacked import StackedGemmArguments
from tilewright.lang.keys import key_of
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of
from tilewright.ops.matmul.dense import _LINEAR, _MATMUL
from tilewright.ops.matmul.rules import operand_count
from tilewright.ops.operator import KernelChoice, Operator, Request, S
from tilewright.ops.pointwise.writes import copy_
from tilewright.runtime import simulation
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


class Finish(NamedTuple):
    """What becomes of the accumulators, as `linear` takes it. With `keeps_halves`, a gate's inputs are results too.

    A function must always compute the same, since what it refers to is looked at only once.
    """

    gate: Callable[..., Any] | None = None
    keeps_halves: bool = False
    epilogue: Callable[..., Any] | None = None
    epilogue_args: Sequence[Any] = ()
    out: Any = None
    out_dtype: DTypeLike = None

    def fused(self) -> tuple[Any, Any, Any]:
        """Returns an operator's activation, its function and that function's key."""
        if self.gate is None:
            return None, self.epilogue, self.epilogue and _key_of(self.epilogue)
        function = self.gate, self.epilogue
        return _KEEPING_HALVES if self.keeps_halves else GATE, function, _key_of(function)


LowRank = tuple[Array, Array]

_MAX_WEIGHTS = 3  # One launch takes this many.
_KEEPING_HALVES = Keeping(GATE)
_key_of = functools.lru_cache(256)(functools.partial(key_of, name="epilogue"))  # A closure's key takes microseconds.


def stacked_linear(
    x: Array, weights: Arrays, bias: Array | None, low_rank: LowRank | None, finish: Finish, kernel: KernelChoice = None
) -> Any:
    """Returns `finish(x @ W.T + t @ u.T + bias)` for (M, K) `x`, where `low_rank` is (M, R) `t` and (N, R) `u`."""
    return _run(True, x, weights, bias, low_rank, finish, kernel)


def stacked_matmul(
    x: Array, weights: Arrays, low_rank: LowRank | None, finish: Finish, kernel: KernelChoice = None
) -> Any:
    """Returns `finish(x @ W + t @ u)` for (M, N) `x`, where `low_rank` is (M, R) `t` and (R, K) `u`."""
    return _run(False, x, weights, None, low_rank, finish, kernel)


def _run(
    is_linear: bool,
    x: Array,
    weights: Arrays,
    bias: Array | None,
    low_rank: LowRank | None,
    finish: Finish,
    kernel: KernelChoice = None,
) -> Any:
    (activation, function, key), (extras, out, out_dtype) = finish.fused(), finish[3:]
    inputs = (x, weights[0], *extras) if bias is None else (x, weights[0], bias, *extras)
    settings = bias is not None, activation, out_dtype, kernel or shortlist()
    if low_rank is None and len(weights) == 1:
        return (_LINEAR if is_linear else _MATMUL).run(inputs, out, settings, function, key, True)
    inputs += (*weights[1:], *(low_rank or ()))
    try:
        return _STACKED.run(inputs, out, (*settings, is_linear, len(weights), bool(low_rank)), function, key, True)
    except NoKernel:
        pass
    return _in_parts(is_linear, x, weights, bias, low_rank, finish)


class StackedSettings(NamedTuple):
    has_bias: bool
    activation: str | Keeping | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice
    is_linear: bool
    weights: int
    has_low_rank: bool

    @property
    def trailing_names(self) -> list[str]:
        """These inputs follow the epilogue's arguments."""
        return [*(f"weights[{i}]" for i in range(1, self.weights)), *("tu" if self.has_low_rank else "")]


class NoKernel(Exception):
    """The arguments are right, but no one kernel takes them."""


class SeveralWeights(Operator[S]):
    """Its inputs are those of `linear` with the first weight, and then its settings' `trailing_names`."""

    def input_names(self, settings: Any, count: int) -> Sequence[str]:
        operands = ["x", "weights[0]", "bias"][: operand_count(settings.has_bias)]
        return [*operands, *extra_names(_extra_count(settings, count)), *settings.trailing_names]

    def arguments(self, kind: type[A], call: Call, request: Request[Any], **attributes: Any) -> A:
        """Reads the call as arguments of that kind."""
        inputs, _, settings, function, key = request
        fusion = fusion_of(settings.has_bias, settings.activation, function, key, _extra_count(settings, len(inputs)))
        attributes["trailing_inputs"] = len(settings.trailing_names)
        return kind.from_call(call, fusion, len(inputs), as_dtypes(settings.out_dtype), **attributes)


def _extra_count(settings: Any, inputs: int) -> int:
    return inputs - operand_count(settings.has_bias) - len(settings.trailing_names)


class StackedMatmul(SeveralWeights[StackedSettings]):
    """The one launch for several weights, or for a low-rank term."""

    Settings = StackedSettings

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._unserved: Choices[Any, bool] = Choices(1024)  # These calls are right, and no layout of them has a kernel.

    def run_cold(self, request: Request[StackedSettings], *others: Any) -> Any:
        if self._unserved and _class_of(request) in self._unserved:
            raise NoKernel
        return super().run_cold(request, *others)

    def plan(self, call: Call, request: Request[StackedSettings]) -> Plan:
        settings = request.settings
        args = self.arguments(
            StackedGemmArguments, call, request, is_linear=settings.is_linear, has_low_rank=settings.has_low_rank
        )
        if isinstance(settings.kernel, Shortlist | None) and not args.is_empty:
            if not (kernels := by_cost(args)):
                self._unserved[_class_of(request)] = True
            if settings.weights > _MAX_WEIGHTS or all(x.operand_refusal(args) for x in kernels):
                raise NoKernel
        return plan_of(args, call, settings.kernel)


_STACKED = StackedMatmul("stacked_matmul")


def _class_of(request: Request[StackedSettings]) -> Any:
    forms = [(x.shape, x.dtype, str(getattr(x, "device", ""))) for x in request.inputs if hasattr(x, "shape")]
    return request.settings, simulation.active.get() is None, *forms


def _in_parts(
    is_linear: bool, x: Array, weights: Arrays, bias: Array | None, low_rank: LowRank | None, finish: Finish
) -> Any:
    """Does the work with plain matmuls. It copies the weights or stores the accumulators, whichever is smaller."""
    framework, dtype = framework_of(x), dtype_of(x)
    assert framework is not None
    ends = list(itertools.accumulate(weight.shape[0] for weight in weights))
    places = list(map(slice, [0, *ends], ends))
    shape, wide = (x.shape[0], ends[-1] if is_linear else weights[0].shape[1]), sum_dtype(dtype, x.shape[1])
    if shape[0] * wide.itemsize > x.shape[1] * dtype.itemsize and not (options.batch_invariant or shortlist()):
        axis, lefts, rights = int(is_linear), [x], [_joined(weights, 0)]
        if low_rank:
            lefts, rights = [x, low_rank[0]], [*rights, low_rank[1]]
        return _run(is_linear, _joined(lefts, 1), [_joined(rights, axis)], bias, None, finish)

    # The last matmul takes the sum of the others as its bias.
    total, terms = framework.empty(shape, wide, x), [low_rank] if low_rank else []
    if is_linear:
        for weight, columns in zip(weights, places, strict=True):
            part = bias if bias is None or bias.shape[-1:] != shape[1:] else bias[..., columns]
            _run(True, x, [weight], part, None, Finish(out=total[:, columns], out_dtype=wide))
        terms = terms or [(x[:, :0], framework.empty((shape[1], 0), dtype, x))]
    else:
        terms = [*((x[:, rows], weight) for weight, rows in zip(weights, places, strict=True)), *terms]
        for i, (a, b) in enumerate(terms[:-1]):
            _run(False, a, [b], total if i else None, None, Finish(out=total, out_dtype=wide))
    return _run(is_linear, terms[-1][0], [terms[-1][1]], total, None, finish)


def _joined(parts: Arrays, axis: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    framework, shape, start = framework_of(parts[0]), list(parts[0].shape), 0
    assert framework is not None
    shape[axis] = sum(x.shape[axis] for x in parts)
    whole = framework.empty(tuple(shape), dtype_of(parts[0]), parts[0])
    for x in parts:
        copy_(whole[(slice(None),) * axis + (slice(start, start := start + x.shape[axis]),)], x)
    return whole
