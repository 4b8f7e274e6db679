"""The gradient of what follows a matmul's accumulator: the activation or gate, and the epilogue.

The forward kernel also writes the activation's inputs, if a derivative reads them. In the backward pass one elementwise
kernel gives their gradient, and those of the epilogue's arguments. What is left is the business of each kind of matmul.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, bfloat16, float16, float32, float64, promote
from tilewright.arrays.quantized import REAL_DTYPES
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import GradientError
from tilewright.catalog.arguments.elements import signature_of
from tilewright.kernels.gemm.epilogue import Keeping, fusion_of, gating_of, most_exact
from tilewright.lang import operators
from tilewright.lang.conversions import working
from tilewright.lang.derivatives import is_smooth
from tilewright.lang.keys import Opaque
from tilewright.lang.math import clamp
from tilewright.lang.parameters import Fixed
from tilewright.lang.trace import current
from tilewright.lang.values import NUMBER, Value, apply, cast, rounded
from tilewright.ops.arrays import Array, Arrays, dtype_of, dtype_of_input, number_dtype
from tilewright.ops.differentiating import Differentiating
from tilewright.ops.matmul.rules import GemmOperator, operand_count
from tilewright.ops.operator import Backward, Inputs, S
from tilewright.ops.pointwise import gradient as pointwise
from tilewright.ops.pointwise.gradient import DTypes, Pullback
from tilewright.ops.pointwise.writes import copy_, zero_
from tilewright.runtime.call import Allocation

_output_dtypes: BoundedDict[Any, tuple[DType, ...]] = BoundedDict(1024)


class DifferentiableGemm(Differentiating[S], GemmOperator[S]):
    """A matmul with a gradient. A subclass gives `operand_gradients`.

    The settings are a named tuple with `has_bias`, `activation` and `out_dtype`.
    """

    def save_operands(self, needed: Sequence[bool], inputs: Inputs, settings: S) -> Arrays:
        """Returns each operand if the other needs a gradient, and then the trailing inputs."""
        trailing = inputs[len(inputs) - len(self.trailing_names) :]
        return inputs[0] if needed[1] else None, inputs[1] if needed[0] else None, *trailing

    def gradient_order(self, strides: Sequence[int]) -> tuple[int, ...] | None:
        units = [type(x) is int and x == 1 for x in strides[-2:]]  # Comparing a symbol would fix it.
        rank = len(strides)
        return (*range(rank - 2), rank - 1, rank - 2) if units == [True, False] else None

    def operand_gradients(self, backward: Backward[S], gradient: Array, dtype: DType) -> Arrays:
        """Returns the gradients of the operands and of any bias, given that of their biased matmul.

        `backward.saved` is what `save_operands` gave, and the backward matmuls should take `dtype`.
        """
        raise NotImplementedError

    def argument(self, backward: Backward[S], x: Any) -> Any:
        """Returns an argument of the epilogue as something that broadcasts against the result."""
        return x

    def argument_gradient(
        self, backward: Backward[S], wanted: Allocation, unsummed: Array | None, like: Array
    ) -> Array:
        """Returns the gradient of an argument of the epilogue, given the part of it at each element of the result."""
        return pointwise.summed(backward.framework, wanted, unsummed, like)

    def output_dtypes(self, inputs: Inputs, settings: Any, training: bool) -> Sequence[DType]:
        """Returns the dtypes of the results and then, if `training`, of the activation's inputs where they are kept."""
        results = self.result_dtypes(inputs, settings)
        if not training or self._is_plain(settings):
            return results
        function, kinds = self.traced(inputs, settings)
        key = function.key, kinds, self.default_dtype(inputs), *results
        if (found := _output_dtypes.get(key)) is None:
            found = _output_dtypes[key] = *results, *self._kept_dtypes(inputs, settings, results)
        return found

    def forward(self, inputs: Inputs, settings: Any, training: bool) -> Arrays:
        if not training or self._is_plain(settings):
            return super().forward(inputs, settings, training)
        types, keeping = self.output_dtypes(inputs, settings, training), Keeping(settings.activation)
        if len(types) > (count := self.result_count(inputs, settings)):
            outputs = super().forward(inputs, settings._replace(activation=keeping, out_dtype=types), training)
        else:
            outputs = super().forward(inputs, settings, training)
        if type(self.key) is Opaque:
            self._require_same_trace(settings, self._kept(settings, outputs, count), self._arguments(inputs, settings))
        return outputs

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: Any) -> Arrays:
        operands = self.save_operands(needed, inputs, settings)
        if self._is_plain(settings):
            return operands
        count, arguments = self.result_count(inputs, settings), self._arguments(inputs, settings)
        kept, needs = self._kept(settings, outputs, count), self._arguments(needed, settings)
        if self.function is None:
            return *kept, *operands
        wanted = [dtype_of(x) if need else None for x, need in zip(arguments, needs, strict=True)]
        before = float32 if any(needed[: operand_count(settings.has_bias)]) else None
        gradients = pointwise.gradient_dtypes(outputs[:count])
        reads = self._pullback(settings, _dtypes(kept), arguments, gradients, before, wanted).reads
        return *kept, *pointwise.inputs_to_save(arguments, needs, reads[len(kept) :]), *operands

    def vjp(self, backward: Backward[Any]) -> Arrays:
        wanted, gradients, saved, numbers, settings, framework = backward
        if self._is_plain(settings):
            found = self.operand_gradients(backward, gradients[0], _matmul_dtype(wanted, gradients))
            return *found, *[None] * (len(wanted) - len(found))

        # Sort what was saved.
        first, width = operand_count(settings.has_bias), gating_of(settings.activation).width
        forms, dtype = self._arguments(wanted, settings), _matmul_dtype(wanted, gradients)
        kept, end, like = saved[:width], width + len(forms), next(x for x in gradients if x is not None)
        arguments = pointwise.restored_inputs(saved[width:end], self._arguments(numbers, settings), forms)
        backward = backward._replace(saved=saved[end:])
        self._require_same_trace(settings, kept, arguments)

        # One kernel takes the results' gradients to those of the activation's inputs and of the arguments.
        shape, before = tuple(like.shape), dtype if any(wanted[:first]) else None
        unsummed = [x and pointwise.unsummed_form(x, like) for x in forms]
        types = pointwise.gradient_dtypes(gradients), before, [x and x.dtype for x in unsummed]
        pullback = self._pullback(settings, _dtypes(kept, working(dtype)), arguments, *types)
        whole = framework.empty((*shape[:-1], 2 * shape[-1]), dtype, like) if width > 1 and before else None
        halves = [] if whole is None else _halves(whole)

        def make(i: int) -> Array:
            if i >= width:
                return unsummed[i - width].make(framework, like)
            return halves[i] if halves else framework.empty(shape, dtype, like)

        reads = zip(arguments, pullback.reads[width:], strict=True)
        values = *kept, *[self.argument(backward, x) if read else x for x, read in reads]
        bias, sums = self._column_sums(backward, like, width, unsummed)
        made, reduced = pullback(framework, values, gradients, make, sums, range(width))
        parts = zip(forms, reduced[width:], strict=True)
        of_arguments = [form and self.argument_gradient(backward, form, x, like) for form, x in parts]

        # The rest is the plain matmul's gradient.
        of_operands: Arrays = [None] * first
        if before:
            for half, x in zip(halves, made, strict=False):
                if x is not half:
                    zero_(half) if x is None else copy_(half, x)
            gradient = whole if halves else zero_(make(0)) if made[0] is None else made[0]
            if bias is not None:
                backward = backward._replace(wanted=[*wanted[:2], None, *wanted[3:]])
            of_operands = self.operand_gradients(backward, gradient, dtype)
        if bias is not None:
            of_operands = *of_operands[:2], (to_bias := bias.make(framework, like))
            for part, x in zip(_halves(to_bias) if halves else [to_bias], reduced, strict=False):
                zero_(part) if x is None else pointwise.sum_into(part, x)
        return *of_operands, *of_arguments, *[None] * len(self.trailing_names)

    def _column_sums(
        self, backward: Backward[Any], like: Array, width: int, unsummed: Sequence[Allocation | None]
    ) -> tuple[Allocation | None, list[int]]:
        """Returns the bias's gradient if the derivative's kernel can add it up, and the inputs that the kernel does."""
        wanted, settings = backward.wanted, backward.settings
        if self.trailing_names or any(x and x.order for x in unsummed):  # Groups have sums of their own.
            return None, []
        forms = self._arguments(wanted, settings)
        sums = [i for i, form in enumerate(forms, width) if pointwise.is_column_sum(form, like)]
        bias = wanted[2] if settings.has_bias and wanted[2] and wanted[2].shape else None
        if bias and pointwise.is_column_sum(bias._replace(shape=(*bias.shape[:-1], bias.shape[-1] // width)), like):
            return bias, [*range(width), *sums]
        return None, sums

    def _is_plain(self, settings: Any) -> bool:
        return settings.activation is None and self.function is None

    def _arguments(self, items: Sequence[Any], settings: Any) -> Sequence[Any]:
        """Of something for each input, returns those for the epilogue's arguments."""
        return items[operand_count(settings.has_bias) : len(items) - len(self.trailing_names)]

    def _kept(self, settings: Any, outputs: Arrays, results: int) -> Arrays:
        """Returns the activation's inputs, or None for each. ReLU has the same slope at its result."""
        if self.function is None and len(outputs) == 1:
            return outputs
        return outputs[results:] or [None] * gating_of(settings.activation).width

    def _kept_dtypes(self, inputs: Inputs, settings: Any, results: Sequence[DType]) -> Sequence[DType]:
        """They are as exact as the operands and the results, unless a user's function could tell that from float32."""
        floats = [x for x in (self.default_dtype(inputs), *results) if x in REAL_DTYPES]
        dtype = functools.reduce(promote, floats or [float32])
        width = gating_of(settings.activation).width
        if self.function is None:  # A narrower result may have rounded a positive number to zero.
            dtype = float32 if dtype is float16 and width > 1 else dtype  # A small half may hide the other's overflow.
            return () if settings.activation == "relu" and dtype is results[0] else [dtype] * width
        if not self.default_dtype(inputs).is_float:
            keeping = settings._replace(activation=Keeping(settings.activation))
            return signature_of(*self.traced(inputs, keeping)).dtypes[len(results) :]
        arguments, gradients = self._arguments(inputs, settings), _with_gradients(results)
        wanted = _with_gradients([None if number_dtype(x) else dtype_of_input(x) for x in arguments])
        with contextlib.suppress(GradientError):  # The argument at fault may need no gradient.
            if not any(self._pullback(settings, [dtype] * width, arguments, gradients, dtype, wanted).reads[:width]):
                return ()
        return [dtype if dtype is bfloat16 and self._is_smooth(settings, arguments) else working(dtype)] * width

    def _is_smooth(self, settings: Any, arguments: Sequence[Any]) -> bool:
        """A rounded accumulator could take another branch than the forward pass did, or land on a pole."""
        function, width = self._of_elements(settings, arguments, float32).value, gating_of(settings.activation).width

        def probe(*elements: Any) -> bool:
            return is_smooth(lambda: x if type(x := function(*elements)) is tuple else [x], elements[:width])

        return bool(signature_of(Fixed(probe, None), (*[float32] * width, *map(dtype_of_input, arguments))).code[1])

    def _pullback(
        self,
        settings: Any,
        kept: Sequence[DType],
        arguments: Sequence[Any],
        gradients: DTypes,
        before: DType | None,
        wanted: Sequence[DType | None],
    ) -> Pullback:
        """`before` is the dtype of the activation's inputs' gradient, and `wanted` has those of the arguments'."""
        outputs = (*[before] * len(kept), *wanted)
        precision = most_exact([x for x in (*outputs, *gradients) if x] or [float32])
        function = self._of_elements(settings, arguments, precision)
        return Pullback(function, (*kept, *map(dtype_of_input, arguments)), gradients, outputs)

    def _require_same_trace(self, settings: Any, kept: Arrays, arguments: Sequence[Any]) -> None:
        if type(self.key) is Opaque:
            types = (*_dtypes(kept), *map(dtype_of_input, arguments))
            self.require_same_trace(self._of_elements(settings, arguments, float64), types)

    def _of_elements(self, settings: Any, arguments: Sequence[Any], precision: DType) -> Fixed:
        """Returns the activation and the epilogue for an elementwise kernel, with the epilogue's promotion."""
        fusion = fusion_of(False, settings.activation, self.function, self.key, len(arguments))
        gating, floats = fusion.gating, tuple([number_dtype(x) is float64 for x in arguments])

        def function(*elements: Any) -> Any:
            parts = [_widened(x) for x in elements[: gating.width]]
            extras = [_as_extra(x, is_float) for x, is_float in zip(elements[gating.width :], floats, strict=True)]
            trace = current()
            trace.as_arrays, trace.result_dtype = False, precision
            return fusion.function.value(gating.joined(parts), *extras)

        return Fixed(function, (fusion.function.key, floats, precision))


def _halves(x: Array) -> list[Array]:
    return [x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]]


def _widened(x: Value) -> Value:
    """A float16 may have overflowed to -inf, where a named activation's slope is 0 and not NaN."""
    wide = cast(x, working(x.dtype))
    return clamp(wide, float16.smallest) if x.dtype is float16 else wide


def _as_extra(x: Value | None, is_python_float: bool) -> Value | None:
    if x is None:
        return None
    return rounded(apply(operators.COPY, x.dtype, x), x.dtype, NUMBER) if is_python_float else cast(x, working(x.dtype))


def _dtypes(kept: Arrays, default: DType = float32) -> list[DType]:
    return [default if x is None else dtype_of(x) for x in kept]


def _with_gradients(types: Sequence[DType | None]) -> DTypes:
    return tuple([x if x in REAL_DTYPES else None for x in types])


def _matmul_dtype(wanted: Sequence[Allocation | None], gradients: Arrays) -> DType:
    """Returns the dtype that the backward matmuls take: that of the operands, unless it lacks the gradients' range."""
    gradient = functools.reduce(promote, [dtype_of(x) for x in gradients if x is not None])
    if (operand := wanted[0] or wanted[1]) is None:
        return gradient
    if (operand.dtype, gradient) == (bfloat16, float32):  # These have the same exponents.
        return bfloat16
    return operand.dtype if gradient in (operand.dtype, float16) else promote(operand.dtype, gradient)
