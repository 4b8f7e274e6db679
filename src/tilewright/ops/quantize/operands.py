"""Quantizes matrices into the FP8 operands of a training step's matmuls. It is a step of other operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType, float32
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.kernels.common import ABSENT, ceil_div, supports_pdl
from tilewright.kernels.quantize.tiles import LINE, SCALES_ORDER, TILE, OperandSpec, TileTraits, quantize_tiles
from tilewright.lang.parameters import ANY, Fixed, TensorSpec
from tilewright.ops.arrays import Array
from tilewright.ops.operator import Operator, Request
from tilewright.runtime.call import Call, array_at
from tilewright.runtime.compiled import target_of
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import spec_of

# These are the threads, the rows that each loads at once and the blocks per SM, for one staged result and for several.
_CONFIGS = (256, 4, 4), (512, 2, 2)


def quantize_operands(
    inputs: Sequence[Any], specs: tuple[OperandSpec, ...], dtype: DType, function: Callable[..., Any] | None = None
) -> list[Quantized | Array]:
    """Returns a `Quantized` that stands for `dtype` for each of the `specs`, followed by its sums if it asks for them.

    `function` takes the elements of the `inputs`, which broadcast to the first. Without one, the inputs are matrices
    that lie under one another. Zeros pad the rows of a transposed operand to a multiple of 16.
    """
    made, found = iter(_LAUNCH.run(tuple(inputs), None, (specs, len(inputs)), function, None, True)), []
    for spec in specs:
        values = next(made)
        found.append(assemble(values, next(made), None, spec.fmt, tuple(values.shape), dtype))
        if spec.sums:
            found.append(next(made))
    return found


class OperandsSettings(NamedTuple):
    specs: tuple[OperandSpec, ...]
    inputs: int


class OperandsLaunch(Operator[OperandsSettings]):
    """The launch of `quantize_operands`, whose outputs are the operands' arrays."""

    Settings = OperandsSettings
    function_name = "function"

    def input_names(self, settings: OperandsSettings, count: int) -> Sequence[str]:
        return [f"input {i}" for i in range(count)]

    def plan(self, call: Call, request: Request[OperandsSettings]) -> Plan:
        (specs, count), function = request.settings, request.function
        inputs, rows, columns = _read_stack(call, count) if function is None else _read_broadcast(call, count)
        if columns % (multiple := TILE if any(len(x.results) > 1 for x in specs) else LINE):
            raise ArgumentError(f"the inputs have {columns} columns, which is not a multiple of {multiple}")
        outputs = []
        for spec in specs:
            width = columns * len(spec.results)
            shape = (width, ceil_div(rows, LINE) * LINE) if spec.transposed else (rows, width)
            outputs.append(call.allocate(shape, spec.fmt.storage))
            outputs.append(call.allocate(spec.fmt.scales_shape(shape), float32, SCALES_ORDER))
            if spec.sums:
                outputs.append(call.allocate((shape[0], ceil_div(shape[1], TILE)), float32, SCALES_ORDER))
        if call.is_dry or not rows * columns:
            return Plan()
        target, staged = target_of(call.device), len({i for x in specs for i in x.results})
        traits = TileTraits(specs, count, *_CONFIGS[staged > 1], supports_pdl(target))
        arguments = [Fixed(traits, traits), Fixed(function, request.key), *inputs, *outputs]
        classes = *map(spec_of, arguments[: -len(outputs)]), *map(_class_of, outputs)
        compiled = quantize_tiles.specialized(classes, (traits.threads, 1, 1), (1, 1, 1), target)
        return compiled.plan(arguments, (ceil_div(rows, TILE) * ceil_div(columns, TILE), 1, 1), call.device)


def _read_stack(call: Call, count: int) -> tuple[list[Any], int, int]:
    matrices = [array_at(call, slot) for slot in range(count)]
    if any(len(x.shape) != 2 or x.shape[1] != matrices[0].shape[1] for x in matrices):
        raise ArgumentError(f"the inputs have shapes {[x.shape for x in matrices]}; they must be matrices of one width")
    return matrices, sum(x.shape[0] for x in matrices), matrices[0].shape[1]


def _read_broadcast(call: Call, count: int) -> tuple[list[Any], int, int]:
    _, rows, columns = _read_stack(call, 1)
    inputs = []
    for name, x in zip(call.names, call.items[:count], strict=False):
        if type(x) is View and (x := x.broadcast_to((rows, columns))) is None:
            raise ArgumentError(f"{name} does not broadcast to {(rows, columns)}")
        inputs.append(ABSENT if x is None else x)
    return inputs, rows, columns


def _class_of(argument: Any) -> Any:
    """Scales and sums are stored one by one. Their strides depend on the sizes, and are not compiled in."""
    spec = spec_of(argument)
    assert isinstance(spec, TensorSpec)
    return spec._replace(strides=(ANY, ANY), aligned_rows=False) if spec.dtype is float32 else spec


_LAUNCH = OperandsLaunch("quantize_operands")
