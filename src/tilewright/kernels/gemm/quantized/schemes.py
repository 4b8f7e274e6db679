"""How a quantized operand enters a matmul: its arrays among the call's values, and its scales as kernels see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.arrays.quantized import Quantized, is_odd
from tilewright.arrays.view import View
from tilewright.kernels.quantize.arguments import shape_of_parts
from tilewright.runtime.call import Call

STAND_IN_BLOCK = 128  # This block stands for a whole axis, along which the scales then have a stride of 0.


class Scheme(NamedTuple):
    """What the arrays of a `Quantized` do not tell. `odd` says that the last half byte of int4 is unused."""

    format: QuantFormat
    dtype: DType
    odd: bool

    @property
    def arrays(self) -> int:
        """How many arrays there are beside the values."""
        return 1 + self.format.zero_points


class Scaling(NamedTuple):
    """Scales and zero points of (..., outer blocks, K blocks), for each `block` of (outer, K). Outer is M or N."""

    scales: View
    zero_points: View | None
    block: tuple[int, int]


def taken_apart(x: Any) -> tuple[Any, tuple[Any, ...], Scheme | None]:
    """An operand's values, its other arrays and its scheme. A plain array has only the first."""
    if type(x) is not Quantized:
        return x, (), None
    fmt = x.format
    scheme = Scheme(fmt, x.dtype, is_odd(x))
    return x.values, (x.scales, x.zero_points) if fmt.zero_points else (x.scales,), scheme


def array_names(names: Sequence[str], schemes: Sequence[Scheme | None]) -> list[str]:
    """What errors call the other arrays of some operands."""
    pairs = zip(names, schemes, strict=False)
    return [f"{name}.{part}" for name, x in pairs if x for part in ("scales", "zero_points")[: x.arrays]]


def read_scaling(call: Call, slot: int, first: int, scheme: Scheme, transposed: bool) -> Scaling:
    """Checks the operand whose values are at `slot`, and whose other arrays start at `first`.

    It is `transposed` if its last axes are (K, outer). A whole axis is still `WHOLE` in the result, with one scale.
    """
    fmt = scheme.format
    shape_of_parts(call, slot, first, fmt, scheme.odd)

    def oriented(view: View) -> View:
        if fmt.block is None:
            return view.restrided((1, 1), (0, 0))
        return view.with_axis(0) if len(view.shape) == 1 else view.transposed() if transposed else view

    scales, (rows, columns) = oriented(call.items[first]), fmt.block or (WHOLE, WHOLE)
    zero_points = oriented(call.items[first + 1]) if fmt.zero_points else None
    return Scaling(scales, zero_points, (columns, rows) if transposed else (rows, columns))


def spread(scaling: Scaling, batch: tuple[int, ...], sizes: tuple[int, int], outer_block: int) -> Scaling:
    """Stretches scales over `batch`, and over a whole axis as blocks, which are `outer_block` long on the outer one."""
    block = tuple(y if x == WHOLE else x for x, y in zip(scaling.block, (outer_block, STAND_IN_BLOCK), strict=True))
    shape = (*batch, *((size + step - 1) // step for size, step in zip(sizes, block, strict=True)))
    scales, zero_points = (x and x.broadcast_to(shape) for x in scaling[:2])
    assert scales is not None
    return Scaling(scales, zero_points, (block[0], block[1]))
