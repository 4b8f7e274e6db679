"""What the operators need of an array of any library, outside a launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.arrays.dtypes import DType, as_dtype, bool_, float64, int64
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentTypeError
from tilewright.runtime.call import as_number, describe, lone_view

Array: TypeAlias = Any  # An array of any library.
Arrays: TypeAlias = Sequence[Array]
DTypeLike: TypeAlias = Any  # A dtype's name, or any library's dtype.

_NUMBERS = {"bool": bool_, "int": int64, "float": float64}
_dtypes: BoundedDict[Any, DType] = BoundedDict(256)  # The keys are the libraries' dtypes, which are slow to spell.


class ShapedArray(NamedTuple):
    """What `Operator.infer` sees of an array. Its sizes and strides may be symbolic."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]


def is_array(x: Any) -> bool:
    """Tells an array from a number or None, in a way that `torch.compile` can trace."""
    return not isinstance(x, (int, float)) and hasattr(x, "shape")


def are_integers(x: Any) -> bool:
    """Says whether `x` is a tuple or list of Python's integers. True and 1.0 would pass for 1 in a key."""
    if not isinstance(x, (tuple, list)):
        return False
    for item in x:  # noqa: SIM110  (a generator would slow the warm path)
        if type(item) is not int:
            return False
    return True


def dtype_of(x: Array, name: str = "x") -> DType:
    """Returns the dtype of an array, which may offer only DLPack."""
    try:
        return _dtypes[x.dtype]
    except (AttributeError, TypeError):
        return lone_view(x, name).dtype
    except KeyError:
        dtype = _dtypes[x.dtype] = _spelled(x.dtype) or lone_view(x, name).dtype
        return dtype


def _spelled(dtype: object) -> DType | None:
    """This needs no memory, so it also serves the stand-ins that graphs are traced with."""
    try:
        return as_dtype(dtype)
    except ArgumentTypeError:
        return None


def dtype_of_input(x: Any) -> DType | None:
    """Returns the dtype in which a kernel gets an array, a number that may be symbolic, or None."""
    if x is None:
        return None
    if (dtype := number_dtype(x)) is not None:
        return dtype
    if not hasattr(x, "dtype"):
        raise ArgumentTypeError(f"an argument of the function is {describe(x)}; it must be an array or a number")
    return dtype_of(x)


def number_dtype(x: Any) -> DType | None:
    """Returns the dtype in which a kernel gets `x`, if that is a number."""
    if hasattr(x, "shape") and (x := as_number(x)) is None:
        return None
    return _NUMBERS.get(type(x).__name__.removeprefix("Sym").lower())


def intermediate(shape: tuple[int, ...], dtype: DType, inputs: Sequence[Any], out: Array) -> Array | None:
    """Returns the array between two calls, or None if the first call can allocate it.

    That call cannot allocate on a GPU, unless one of its `inputs` is of a known library.
    """
    if framework_of(inputs[0]) is not FOREIGN or any(framework_of(x) not in (None, FOREIGN) for x in inputs):
        return None
    framework = framework_of(out) or FOREIGN
    return framework.temporary(shape, dtype, inputs[0] if framework is FOREIGN else out)
