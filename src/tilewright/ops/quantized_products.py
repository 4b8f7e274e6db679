"""The products' road when an operand or the result is `Quantized`, or when a product has inputs of its own."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat, require_axes, require_format
from tilewright.arrays.quantized import REAL_DTYPES, Quantized, assemble
from tilewright.arrays.view import View
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.options import options
from tilewright.catalog.arguments.outputs import as_dtypes, output_names, require_outputs
from tilewright.catalog.arguments.stand_ins import ArraySpec, stand_in_view
from tilewright.catalog.selection import by_cost, plan_of, require_kernel
from tilewright.kernels.gemm.arguments import GemmArguments, extra_names, require_sequence
from tilewright.kernels.gemm.fusion import Fusion, fusion_of
from tilewright.kernels.gemm.quantized.arguments import OUT_NAMES, ScaledGemmArguments, can_fuse, default_dtype
from tilewright.kernels.gemm.quantized.schemes import Scheme, array_names, taken_apart
from tilewright.lang.keys import key_of
from tilewright.ops import quantize as quantizing
from tilewright.ops.intermediates import intermediate
from tilewright.runtime.call import Call, describe, lone_view
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher
from tilewright.runtime.plans import Plan

_FEW_ROWS = 64  # for which a kernel made for them and a second pass beat a fused one
_NOTHING: Mapping[str, Any] = MappingProxyType({})

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)


class _Settings(NamedTuple):
    """All that a plan depends on beside the values. `outputs` counts the last of those, a closing None too."""

    operations: tuple[Any, Any]
    names: tuple[str, ...]
    schemes: tuple[Scheme | None, Scheme | None]
    activation: Any
    key: Any
    extras: int
    outputs: int
    out_dtype: Any
    kernel: Any
    quantize: QuantFormat | None


def quantized_product(
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Sequence[Any],
    kernel: Any,
    quantize: Any = None,
    own: Mapping[str, Any] = _NOTHING,
    operations: tuple[Any, Any] = (GemmArguments, ScaledGemmArguments),
) -> Any:
    """The product whose factors and bias are `inputs`, and whose `own` inputs follow the epilogue's arguments.

    `operations` are its classes of arguments, for plain arrays and for the rest.
    """
    require_sequence(epilogue_args)
    (a, of_a, first), (b, of_b, second) = taken_apart(inputs[0]), taken_apart(inputs[1])
    several, real = isinstance(out, tuple | list), None
    if quantize is not None or type(out) is Quantized:
        outputs, real, out_dtype = *_quantized_outputs(out, quantize, out_dtype), None
    else:
        outputs = tuple(require_outputs(out)) if several else (out,)
        out_dtype = tuple(out_dtype) if type(out_dtype) is list else out_dtype
    values = a, b, *inputs[2:], *epilogue_args, *own.values(), *of_a, *of_b, *outputs
    key, schemes = None if epilogue is None else key_of(epilogue, "epilogue"), (first, second)
    fields = operations, names, schemes, activation, key, len(epilogue_args), len(outputs), out_dtype, kernel, quantize
    try:
        dispatcher = _dispatchers[fields]
    except (KeyError, TypeError):
        dispatcher = None
    if type(returned := UNREAD if dispatcher is None else dispatcher.warm(values)) is Miss:
        returned = _cold(dispatcher, returned, values, _Settings(*fields), epilogue, tuple(own))
    if quantize is None:
        return outputs if several else returned
    if (shape := getattr(returned, "shape", None)) is not None:  # of an array that is still to be quantized
        require_axes(quantize, shape, "the result")
    if out is not None:
        return out if returned is None else quantizing.quantize(returned, quantize, out=out)
    real = real or stood_for([_dtype_of(x) for x in inputs[:2] if type(x) is not Quantized], schemes)
    if type(returned) is tuple:
        return assemble(returned[0], returned[1], None, quantize, tuple(returned[0].shape), real)
    made = quantizing.quantize(returned, quantize)
    made.dtype = real
    return made


def quantized_afterwards(
    product: Callable[[Any], Any], inputs: Sequence[Any], out: Any, out_dtype: Any, quantize: Any
) -> Any:
    """`quantize=` for a product of plain arrays that has no store for it. It takes an `out`, and gives float32."""
    _, real = _quantized_outputs(out, quantize, out_dtype)
    sums = None if out is None else intermediate(out.shape, dtypes.float32, inputs, out.values)
    if isinstance(result := product(sums), tuple):
        raise ArgumentError(f"the epilogue returns {len(result)} values, and quantize= takes one")
    made = quantizing.quantize(result, quantize, out=out)
    if out is None:
        made.dtype = real or stood_for([dtypes.as_dtype(inputs[0].dtype)], (None, None))
    return made


def _quantized_outputs(out: Any, quantize: Any, out_dtype: Any) -> tuple[tuple[Any, ...], DType | None]:
    """The last values of a call with `quantize=`, and the dtype that its result is asked to stand for."""
    if quantize is None:
        raise ArgumentError("out is a Quantized; pass its format as quantize=")
    require_format(quantize, "quantize")
    real = None if out_dtype is None else quantizing.require_dtype(out_dtype, "out_dtype", REAL_DTYPES)
    if out is None:
        return (None,), real
    if type(out) is not Quantized:
        raise ArgumentTypeError(f"out is {describe(out)}; with quantize= it must be a tw.Quantized")
    if out.format != quantize:
        raise ArgumentError(f"out has the format {out.format}, and the one asked for is {quantize}")
    if real not in (None, out.dtype):
        raise ArgumentTypeError(f"out stands for {out.dtype}, and out_dtype is {real}")
    return (out.values, out.scales, None), real


def stood_for(plain: Sequence[DType], schemes: Sequence[Scheme | None]) -> DType:
    """The `dtype` of a quantized result, given those of the plain operands and the schemes of the others."""
    return dtype if (dtype := default_dtype(plain, schemes)) in REAL_DTYPES else dtypes.float32


def _dtype_of(array: Any) -> DType:
    try:
        return _dtype_named(array.dtype)
    except (AttributeError, TypeError):  # it may offer only DLPack
        return lone_view(array, "an operand").dtype


_dtype_named = functools.lru_cache(64)(dtypes.as_dtype)


def _cold(
    dispatcher: Dispatcher | None, miss: Miss, values: Any, settings: _Settings, epilogue: Any, own: tuple[str, ...]
) -> Any:
    fusion = fusion_of(len(settings.names) == 3, settings.activation, epilogue, settings.key, settings.extras)
    settings, key = settings._replace(out_dtype=as_dtypes(settings.out_dtype)), tuple(settings)
    if dispatcher is None:
        require_kernel(settings.kernel)
        last = output_names(settings.outputs) if settings.quantize is None else [*OUT_NAMES, "out"][-settings.outputs :]
        more = *extra_names(settings.extras), *own, *array_names(settings.names, settings.schemes), *last
        dispatcher = _dispatchers[key] = make_dispatcher([*settings.names, *more])
    return dispatcher.cold(miss, values, functools.partial(_plan, settings, fusion))


def _plan(settings: _Settings, fusion: Fusion, call: Call) -> Plan:
    """With `quantize=`, a plan that cannot quantize makes a new float32 array, which tells the caller to."""
    (plain, scaled), inputs = settings.operations, len(call.items) - settings.outputs
    operation = scaled if any(settings.schemes) else plain
    attributes: dict[str, Any] = {"schemes": settings.schemes}
    if settings.quantize is None:
        args = operation.from_call(call, fusion, inputs, settings.out_dtype, **attributes)
    elif _fuses(settings, fusion, call, inputs):
        args = scaled.from_call(call, fusion, inputs, None, schemes=settings.schemes, out_format=settings.quantize)
    else:
        spare, call.temporary = settings.outputs - 1, settings.outputs > 1
        attributes |= {"spare_inputs": spare, "trailing_inputs": plain.trailing_inputs + spare}
        args = operation.from_call(call, fusion, inputs + spare, dtypes.float32, **attributes)
        if len(args.outputs) > 1:
            raise ArgumentError(f"the epilogue returns {len(args.outputs)} values, and quantize= takes one")
    return plan_of(args, call, settings.kernel)


class _Rehearsal(Call):
    """A call that only pretends to allocate."""

    __slots__ = ()

    def __init__(self, call: Call) -> None:
        for name in Call.__slots__:
            setattr(self, name, copy.copy(x) if type(x := getattr(call, name)) is list else x)

    def append(self, allocation: Any) -> View:
        self.items.append(view := stand_in_view(ArraySpec(allocation.shape, allocation.dtype), len(self.items)))
        return view


def _fuses(settings: _Settings, fusion: Fusion, call: Call, inputs: int) -> bool:
    """Whether to quantize in the store. What is wrong with a call is left for the other road to say."""
    if not can_fuse(settings.quantize) or options.batch_invariant:
        return False
    attributes, wanted = {"schemes": settings.schemes, "out_format": settings.quantize}, settings.kernel
    try:
        args = settings.operations[1].from_call(_Rehearsal(call), fusion, inputs, None, **attributes)
    except ArgumentError:
        return False
    if wanted is None:
        return args.m > _FEW_ROWS and not args.is_empty and any(x.supports(args) for x in by_cost(args))
    return any(wanted in (x.metadata.name, x) for x in by_cost(args) if getattr(x, "quantizes", False))
