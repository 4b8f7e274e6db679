"""The array between the two calls of an operator that is made of two."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.frameworks.foreign import FOREIGN


def intermediate(shape: tuple[int, ...], dtype: DType, inputs: Sequence[Any], out: Any) -> Any:
    """None if the first call can allocate it. It cannot on a GPU, unless an input is of a known library."""
    if framework_of(inputs[0]) is not FOREIGN or any(framework_of(x) not in (None, FOREIGN) for x in inputs):
        return None
    framework = framework_of(out) or FOREIGN
    return framework.temporary(shape, dtype, inputs[0] if framework is FOREIGN else out)
