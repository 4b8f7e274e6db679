"""Intrinsics of compute capability 9.0."""

from tilewright.lang.inline import assembly
from tilewright.lang.ir import Intrinsic
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import emit
from tilewright.lang.values import Value


def instruction(name: str, text: str, simulated: str, *operands: Value) -> None:
    """Adds PTX that has no result and that only Hopper runs. `simulated` is the simulator's form."""
    emit(Intrinsic(name, assembly(text, operands), None, capability=HOPPER, simulated=simulated), *operands)
