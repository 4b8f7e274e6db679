"""The arguments of a rotary position embedding."""

from typing import Any, Self

from tilewright.arrays.overlap import same_elements
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.arguments.outputs import check_output
from tilewright.kernels.attention.arguments import head_order
from tilewright.lang.parameters import Fixed
from tilewright.runtime.call import Call, array_at

NAMES = "x", "cos", "sin", "positions", "out"
_POSITIONS, _OUT = 3, 4


class RopeArguments(Arguments):
    """`out = rope(x, cos, sin, positions=positions)`. With `inverse` the angles are negated, as the gradient needs.

    Kernels see `positions`, if there are any, with the shape (B, S).
    """

    name = "rope"
    function = None
    input_count = _OUT

    def __init__(self, x: Any, cos: Any, sin: Any, out: Any, *, positions: Any = None, interleaved: bool = False):
        self._ask(interleaved, False)
        self._build((x, cos, sin, positions, out), NAMES, None, None)

    @classmethod
    def from_call(cls, call: Call, interleaved: bool, inverse: bool) -> Self:
        """The arguments of an array function's call, whose last value is the output or None."""
        self = object.__new__(cls)
        self._ask(interleaved, inverse)
        self._bind(call)
        if call.items[_OUT] is None:
            x = _floats(call, 0, 4)
            call.allocate(x.shape, x.dtype, head_order(x.strides))
        self._read(call, len(NAMES))
        return self

    def _ask(self, interleaved: bool, inverse: bool) -> None:
        self.interleaved, self.inverse = interleaved, inverse
        self.fixed_function = Fixed(None, (interleaved, inverse))

    def _read(self, call: Call, count: int) -> None:
        x, cos, sin, out = (_floats(call, slot, rank) for slot, rank in ((0, 4), (1, 2), (2, 2), (_OUT, 4)))
        (batch, _, length, size), (table_rows, pairs) = x.shape, cos.shape
        if sin.shape != cos.shape:
            raise ArgumentError(f"sin has shape {sin.shape}, and cos has {cos.shape}; they must be the same")
        if 2 * pairs > size:
            raise ArgumentError(
                f"cos has {pairs} columns, one for each pair, and a head of x has only {size} elements; "
                f"of a table that repeats each angle, pass half"
            )
        check_output(call, out, x.shape, (0,))
        self.operands = {"x": x, "cos": cos, "sin": sin}
        if call.items[_POSITIONS] is not None:
            self.operands["positions"] = _positions(call, batch, length)
        elif table_rows < length:
            raise ArgumentError(f"cos has {table_rows} rows, and x has {length} positions")
        self.operands["out"] = out
        self.output_slots, self.is_empty = (_OUT,), 0 in x.shape
        # In place, the elements that are not rotated need no copy.
        self.width = 2 * pairs if pairs and x.dtype is out.dtype and same_elements(x, out) else size
        layouts = [(name, view.dtype, view.strides[-1] == 1) for name, view in self.operands.items()]
        self.kind = self.name, self.interleaved, *layouts


def _floats(call: Call, slot: int, rank: int) -> View:
    view, name = array_at(call, slot), call.names[slot]
    if not view.dtype.is_float:
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must hold floats")
    if len(view.shape) != rank:
        axes = "(batch, heads, length, head size)" if rank == 4 else "(positions, pairs)"
        raise ArgumentError(f"{name} has shape {view.shape}; it must be {axes}")
    return view


def _positions(call: Call, batch: int, length: int) -> View:
    view = array_at(call, _POSITIONS)
    if not view.dtype.is_integer:
        raise ArgumentTypeError(f"positions is {view.dtype}; it must hold integers")
    if view.shape[-1:] != (length,) or (spread := view.broadcast_to((batch, length))) is None:
        raise ArgumentError(f"positions has shape {view.shape}; it must be {(batch, length)} or {(length,)}")
    return spread
