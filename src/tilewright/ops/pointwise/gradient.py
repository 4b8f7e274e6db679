"""The gradient of a function of elements: one fused kernel, and a sum for each input that broadcasts."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, float16, float32, promote
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.quantized import REAL_DTYPES
from tilewright.base.bounded import BoundedDict
from tilewright.catalog.arguments.elements import signature_of
from tilewright.catalog.arguments.outputs import MAX_OUTPUTS
from tilewright.lang import operators
from tilewright.lang.conversions import working
from tilewright.lang.derivatives import live_values, pulled_back, with_tangents
from tilewright.lang.keys import Opaque
from tilewright.lang.parameters import Fixed
from tilewright.lang.values import Value, apply, cast
from tilewright.ops.arrays import Array, Arrays, dtype_of, number_dtype
from tilewright.ops.operator import Inputs
from tilewright.ops.pointwise import gradient_launches as launches
from tilewright.ops.pointwise.writes import copy_, zero_
from tilewright.runtime.call import Allocation

DTypes = tuple[DType | None, ...]


class _Analysis:
    """What tracing shows of a pullback. It holds no function, and stands for the kernel's in keys."""

    is_opaque = False

    def __init__(self) -> None:
        self.stored: list[int] = []  # The kernel has an output for each of these inputs.
        # Each input's gradient is zero, or the output for some input (True), or the gradient of some result (False).
        self.sources: list[tuple[bool, int] | None] = []
        self.is_read: list[bool] = []  # This has an item for each gradient, and then for each input.


_analyses: BoundedDict[Any, _Analysis] = BoundedDict(1024)


class Pullback:
    """Takes the gradients of a function's results to those of its inputs. It refuses a function with no derivative.

    Args:
        function: It takes an element of each input, however weak, and returns a number or a tuple of them.
        inputs: The dtype of each input, or None for one that is None.
        gradients: The dtype of each result's gradient, or None for one that has none.
        outputs: The dtype in which each input's gradient is stored, or None for one that is not wanted.
    """

    def __init__(self, function: Fixed, inputs: DTypes, gradients: DTypes, outputs: DTypes) -> None:
        self._function, self._inputs, self._gradients, self._outputs = function, inputs, gradients, outputs
        key = function.key, inputs, gradients, outputs
        self._analysis = _analyses.get(key) or _analyses.setdefault(key, self._analyzed())

    @property
    def reads(self) -> Sequence[bool]:
        """Whether it reads each input. The others need not be kept for it."""
        return self._analysis.is_read[len(self._gradients) :]

    def __call__(
        self,
        framework: Framework,
        inputs: Inputs,
        gradients: Arrays,
        make: Callable[[int], Array],
        summed: Collection[int] = (),
        whole: Collection[int] = (),
    ) -> tuple[list[Array | None], list[Array | None]]:
        """Returns the inputs' gradients in the shape of the results, and again with those in `summed` partly added up.

        One that is zero or not wanted is None. Equal gradients share an array, which may be one of `gradients`.

        Args:
            make: It gives the array that the gradient of the input at some position is written to.
            summed: Only the column sums are needed of the inputs at these positions, unless they are also in `whole`.
        """
        analysis, made, partials = self._analysis, {}, {}
        values = tuple(itertools.compress((*gradients, *inputs), analysis.is_read))
        owners = {i: x[1] for i, x in enumerate(analysis.sources) if x and x[0]}
        sums = [x for x in analysis.stored if any(owners.get(i) == x for i in summed)]
        stored = [
            x for x in analysis.stored if any(y == x and (i in whole or i not in summed) for i, y in owners.items())
        ]
        if sums and len(stored) + len(sums) <= MAX_OUTPUTS and (matrices := launches.as_matrices(framework, values)):
            made = {position: make(position) for position in stored}
            types = [working(self._outputs[position]) for position in sums]  # type: ignore[arg-type]
            function, key = self._kernel_function(stored + sums)
            found = launches.with_column_sums(framework, matrices, list(made.values()), types, function, key)
            partials = dict(zip(sums, found, strict=True))
        else:
            made = {position: make(position) for position in analysis.stored}
            for start in range(0, len(made), MAX_OUTPUTS):
                part = analysis.stored[start : start + MAX_OUTPUTS]
                launches.plain(values, [made[position] for position in part], *self._kernel_function(part))
        full = [x and (made.get(x[1]) if x[0] else gradients[x[1]]) for x in analysis.sources]
        return full, [partials.get(owners.get(i, -1), x) if i in summed else x for i, x in enumerate(full)]

    def _kernel_function(self, positions: Sequence[int]) -> tuple[Callable[..., Any], Any]:
        """Returns the function that gives the gradients of some inputs, and its key."""
        key = Opaque() if self._analysis.is_opaque else (self._analysis, *positions)
        return functools.partial(self._stored, positions), key

    def _traced(self, values: Sequence[Any]) -> tuple[list[Value | None], list[Value | None]]:
        """Takes an element of each gradient and input. Returns the results' gradients, widened, and the inputs'."""
        count = len(self._gradients)
        gradients, inputs = [None if x is None else cast(x, working(x.dtype)) for x in values[:count]], values[count:]

        def used_results() -> list[Any]:
            results = self._function.value(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            return [None if gradient is None else x for x, gradient in zip(results, gradients, strict=True)]

        wanted = [None if dtype is None else x for x, dtype in zip(inputs, self._outputs, strict=True)]
        tangents = [x for _, x in with_tangents(used_results, wanted)]
        return gradients, pulled_back(tangents, gradients, len(inputs))

    def _analyzed(self) -> _Analysis:
        analysis, stored = _Analysis(), []

        def probe(*values: Any) -> int:
            gradients, found = self._traced(values)
            sources = {(id(x), dtype): (False, i) for i, x in enumerate(gradients) for dtype in self._outputs}
            for position, (x, dtype) in enumerate(zip(found, self._outputs, strict=True)):
                if x is not None and (id(x), dtype) not in sources:
                    sources[id(x), dtype] = True, position
                    analysis.stored.append(position)
                    stored.append(x)
                analysis.sources.append(None if x is None else sources[id(x), dtype])
            return 0

        signature = signature_of(Fixed(probe, None), (*self._gradients, *self._inputs))
        live = live_values(signature.code[0], stored) if stored else set()
        analysis.is_read, analysis.is_opaque = [id(x) in live for x in signature.inputs], _is_opaque(self._function.key)
        return analysis

    def _stored(self, part: Sequence[int], *values: Value) -> Any:
        """This is the kernel's function. An input that it does not read is taken for zero."""
        given = iter(values)
        whole = [
            next(given) if is_read else dtype and apply(operators.COPY, dtype, cast(0, dtype))
            for dtype, is_read in zip((*self._gradients, *self._inputs), self._analysis.is_read, strict=True)
        ]
        found = self._traced(whole)[1]
        return found[part[0]] if len(part) == 1 else tuple(found[position] for position in part)


def _is_opaque(key: Any) -> bool:
    return type(key) is Opaque or (type(key) is tuple and any(map(_is_opaque, key)))


def gradient_dtypes(arrays: Arrays) -> DTypes:
    """Returns the dtype of each result, or of its gradient. It is None where there is no gradient."""
    return tuple([dtype if x is not None and (dtype := dtype_of(x)) in REAL_DTYPES else None for x in arrays])


def inputs_to_save(inputs: Sequence[Any], needed: Sequence[bool], reads: Sequence[bool]) -> Arrays:
    """An array is left out if nothing reads it, and the gradient that is wanted for it tells its dtype and rank."""
    kept = zip(inputs, needed, reads, strict=True)
    return [None if number_dtype(x) or (need and not is_read) else x for x, need, is_read in kept]


def restored_inputs(saved: Arrays, numbers: Sequence[Any], wanted: Sequence[Allocation | None]) -> Inputs:
    """Reverses `inputs_to_save`. The wanted gradient stands in for an array that was left out."""
    found = zip(saved, numbers, wanted, strict=True)
    return tuple([(form if number is None else number) if x is None else x for x, number, form in found])


def unsummed_form(wanted: Allocation, gradient: Array) -> Allocation:
    """Returns the array that takes an input's gradient before any sum, given a result's gradient."""
    if wanted.shape == (shape := tuple(gradient.shape)):
        return wanted
    dtype = promote(wanted.dtype, dtype_of(gradient))
    return Allocation(shape, float32 if dtype is float16 else dtype)  # The terms may lie beyond the range of their sum.


def is_column_sum(wanted: Allocation | None, gradient: Array) -> bool:
    """Says whether an input has one element for each column of the results, given a result's gradient."""
    if wanted is None or not wanted.shape or wanted.shape == tuple(gradient.shape):
        return False
    return bool(math.prod(wanted.shape) == wanted.shape[-1] == gradient.shape[-1])


def summed(framework: Framework, wanted: Allocation, unsummed: Array | None, like: Array) -> Array:
    """Returns the gradient that is `wanted`, from what a `Pullback` gave for it. That may be the same array."""
    if unsummed is None:
        return zero_(wanted.make(framework, like))
    if tuple(unsummed.shape) == wanted.shape and dtype_of(unsummed) is wanted.dtype:
        return unsummed
    return sum_into(wanted.make(framework, like), unsummed)


def sum_into(out: Array, x: Array) -> Array:
    """Sums `x` over the axes along which `out` broadcasts to it, and returns `out`."""
    from tilewright.ops.rows import reductions  # Their own gradients are elementwise functions.

    stretched = out[(None,) * (x.ndim - out.ndim)] if x.ndim > out.ndim else out
    x = x[(None,) * (out.ndim - x.ndim)] if x.ndim < out.ndim else x
    if axes := tuple(axis for axis in range(x.ndim) if stretched.shape[axis] != x.shape[axis]):
        reductions.sum(x, axes, keepdims=True, out=stretched)
    else:
        copy_(stretched, x)
    return out
