"""`rope`."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import tilewright.kernels.rope  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks import framework_of
from tilewright.base.errors import ArgumentTypeError, GradientError
from tilewright.catalog.selection import plan_of
from tilewright.kernels.attention.arguments import head_order
from tilewright.kernels.rope.arguments import RopeArguments
from tilewright.ops.arrays import Array, Arrays
from tilewright.ops.operator import Backward, Composite, Inputs, KernelChoice, Operator, Request, UserFunction, register
from tilewright.ops.rows.losses import require_indices
from tilewright.runtime.call import Allocation, Call, describe, lone_view
from tilewright.runtime.plans import Plan


def rope(
    x: Any,
    cos: Any,
    sin: Any,
    *,
    positions: Any = None,
    interleaved: bool = False,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """Rotates pairs of elements in each head of `x` by the angles of their token's position.

    A pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. The result lies in memory as `x` does.

    Args:
        x: Floats of shape (B, H, S, D). `out` may be `x` itself.
        cos, sin: Tables of shape (P, R / 2), with a row for each position. Elements past the first R are unchanged.
        positions: Integers of shape (B, S) or (S,), by default 0 to S - 1. One that is outside the tables is refused
            on the host, and makes its token's pairs NaN on a GPU.
        interleaved: Whether pair i is elements 2i and 2i + 1, as in GPT-J. Otherwise it is i and i + R / 2, as in
            GPT-NeoX and Hugging Face's Llama.
    """
    if type(interleaved) is not bool:
        raise ArgumentTypeError(f"interleaved is {describe(interleaved)}; it must be True or False")
    return _ROPE.run((x, cos, sin, positions), out, (interleaved, False, kernel))


class RopeSettings(NamedTuple):
    interleaved: bool
    inverse: bool
    kernel: KernelChoice


class Rotation(Operator[RopeSettings]):
    """The launch, which serves both passes. It does not look at the positions' values."""

    inputs: ClassVar = {"x": Array, "cos": Array, "sin": Array, "positions": Array | None}
    Settings = RopeSettings

    def run_cold(self, request: Request[RopeSettings], *others: Any) -> Any:
        if isinstance(request.out, tuple | list):
            raise ArgumentTypeError(f"out is {describe(request.out)}; it must be an array")
        return super().run_cold(request, *others)

    def plan(self, call: Call, request: Request[RopeSettings]) -> Plan:
        interleaved, inverse, kernel = request.settings
        return plan_of(RopeArguments.from_call(call, interleaved, inverse), call, kernel)

    def infer(self, inputs: Inputs, settings: RopeSettings, training: bool) -> Sequence[Allocation]:
        x = inputs[0]
        return [Allocation(tuple(x.shape), x.dtype, self.gradient_order(x.strides))]

    def gradient_order(self, strides: Sequence[int]) -> tuple[int, ...] | None:
        return head_order(strides) if len(strides) == 4 else None


class Rope(Composite[RopeSettings], Rotation):
    """The rotation, after a check of positions that are on the host. Its gradient is the inverse rotation."""

    def evaluate(self, inputs: Inputs, out: Any, settings: RopeSettings, function: UserFunction = None) -> Any:
        _, cos, _, positions = inputs
        framework = None if positions is None else framework_of(positions)
        on_host = framework is not None and framework.device(positions, "positions").kind == "cpu"
        if on_host and len(shape := lone_view(cos, "cos").shape) == 2:  # The plan refuses any other table.
            require_indices(positions, "positions", shape[0])
        return _ROTATION.run(inputs, out, settings, None, None, True)

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: RopeSettings) -> Arrays:
        for name, is_needed in zip(("cos", "sin"), needed[1:], strict=False):
            if is_needed:
                raise GradientError(
                    f"{name} needs a gradient, and rope gives only that of x; make the tables constants"
                )
        return inputs[1:]

    def vjp(self, backward: Backward[RopeSettings]) -> Arrays:
        (gradient,), wanted, (interleaved, inverse, _) = backward.gradients, backward.wanted[0], backward.settings
        assert wanted is not None  # `save` has refused all other gradients.
        out, settings = wanted.make(backward.framework, gradient), (interleaved, not inverse, None)
        return _ROTATION.run((gradient, *backward.saved), out, settings, None, None, True), None, None, None


_ROTATION = Rotation("rope")
_ROPE = register(Rope("rope"))
