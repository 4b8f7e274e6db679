"""`matmul` and `linear`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks import hook
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.base.bounded import Choices
from tilewright.catalog.arguments.outputs import as_dtypes, output_names, require_outputs
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.kernels.gemm.arguments import GemmArguments, extra_names, require_sequence
from tilewright.kernels.gemm.fusion import ACTIVATIONS, Fusion, fusion_of
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed
from tilewright.ops.quantized_products import quantized_product
from tilewright.runtime import dynamo
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher

_MATMUL, _LINEAR, _LINEAR_WITH_BIAS = ("a", "b"), ("x", "weight"), ("x", "weight", "bias")
_SEQUENCES = (tuple, list)

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: QuantFormat | None = None,
    kernel: Any = None,
) -> Any:
    """`epilogue(activation(a @ b), *epilogue_args)` in one kernel, with NumPy's rules for vectors and batches.

    Args:
        a, b: Arrays of one library, device and dtype, a float or int8. The result belongs to that library.
            Either may be `Quantized`, and the other then has any such dtype.
        out: An array to write to and return, or a tuple. It may be one of `epilogue_args`, and overlap nothing else.
        out_dtype: The result's dtype, or a tuple. By default that of `out`, or else that of `a`; int32 for int8.
            Without it, an integer or bool output that may not hold the result is refused.
        activation: "relu", "gelu", "gelu_tanh", "silu", or "swiglu": SiLU of the left half times the right half.
        epilogue: A function of one accumulated element and of the matching element of each of `epilogue_args`.
            If it returns a tuple, so does the product.
        epilogue_args: Numbers, and arrays that broadcast against the result.
        quantize: A format. The result, and any `out`, is then a `Quantized`, which stands for `out_dtype`.
        kernel: A kernel of the catalog, its name or a `Composition`, to use in place of the best.
    """
    return multiply(_MATMUL, (a, b), out, out_dtype, activation, epilogue, epilogue_args, kernel, quantize)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: QuantFormat | None = None,
    kernel: Any = None,
) -> Any:
    """`epilogue(activation(x @ weight.T + bias), *epilogue_args)` in one kernel. The keywords are those of `matmul`."""
    names, inputs = (_LINEAR, (x, weight)) if bias is None else (_LINEAR_WITH_BIAS, (x, weight, bias))
    return multiply(names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel, quantize)


def multiply(
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Any,
    kernel: Any,
    quantize: Any = None,
) -> Any:
    if quantize is not None or type(inputs[0]) is Quantized or type(inputs[1]) is Quantized:
        return _quantized(names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel, quantize)
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        call = names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel
        returned = hook.functions().product(*call)
        return dynamo.untraced(multiply, *call) if returned is NotImplemented else returned
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
        epilogue_args = tuple(epilogue_args)
    several = issubclass(type(out), _SEQUENCES)
    values = inputs + epilogue_args + (tuple(require_outputs(out)) if several else (out,))
    if type(out_dtype) is list:
        out_dtype = tuple(out_dtype)
    key = None if epilogue is None else key_of(epilogue, "epilogue")
    settings = names, activation, key, len(epilogue_args), len(values), out_dtype, kernel
    try:
        dispatcher = _dispatchers[settings]
    except (KeyError, TypeError):
        dispatcher = None
    unready = dispatcher is None or (out is None and hook.casting())
    if type(returned := UNREAD if unready else dispatcher.warm(values)) is Miss:  # type: ignore[union-attr]
        if returned is UNREAD and hook.wanted(values):
            call = names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel
            if (hooked := hook.functions().product(*call)) is not NotImplemented:
                return hooked
        returned = _cold(dispatcher, returned, values, settings, epilogue)
    return tuple(out) if several else returned


def _quantized(*call: Any) -> Any:
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        returned = hook.functions().quantized_product(*call)
        return dynamo.untraced(quantized_product, *call) if returned is NotImplemented else returned
    first = call[1][0]
    wanted = hook.wanted((first.values if type(first) is Quantized else first,))
    if wanted and (hooked := hook.functions().quantized_product(*call)) is not NotImplemented:
        return hooked
    return quantized_product(*call)


def _cold(dispatcher: Dispatcher | None, miss: Miss, values: tuple[Any, ...], settings: Any, epilogue: Any) -> Any:
    names, activation, key, count, _, out_dtype, kernel = settings
    inputs, wanted = len(names) + count, as_dtypes(out_dtype)
    if epilogue is with_sums:
        fusion = _with_sums(fusion_of(len(names) == 3, activation, None, None, 0), activation, key)
    else:
        fusion = fusion_of(len(names) == 3, activation, epilogue, key, count)
    if dispatcher is None:
        require_kernel(kernel)
        all_names = [*names, *extra_names(count), *output_names(len(values) - inputs)]
        dispatcher = _dispatchers[settings] = make_dispatcher(all_names)
    return dispatcher.cold(
        miss, values, lambda call: plan_of(GemmArguments.from_call(call, fusion, inputs, wanted), call, kernel)
    )


def with_sums() -> None:
    """As the epilogue of a product with an activation, asks for the activation's inputs too, after its result."""


def _with_sums(plain: Fusion, activation: str, key: Any) -> Fusion:
    def function(accumulator: Any, *biases: Any) -> Any:
        sums = accumulator if plain.gated else (accumulator,)
        if biases:
            sums = [x + bias for x, bias in zip(sums, biases, strict=True)]
        return ACTIVATIONS[activation](*sums), *sums

    return plain._replace(function=Fixed(function, (plain.has_bias, activation, key)), epilogue=with_sums, key=key)
