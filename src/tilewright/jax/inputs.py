"""An operator's inputs as a pytree."""

from collections.abc import Callable
from typing import Any

from tilewright.arrays.quantized import Quantized
from tilewright.ops.operator import Inputs


def closed_among(inputs: Inputs) -> Callable[[Any], bool]:
    """Returns an `is_leaf` that opens only a `Quantized`. Any other container is for the operator to refuse."""
    return lambda x: not (x is inputs or x is None or isinstance(x, Quantized))
