"""Tests whether views share memory. An answer of "may overlap" errs on the safe side."""

from types import SimpleNamespace

from tilewright.arrays.view import View

_SEARCH_EFFORT = 100_000


def overlaps_itself(view: View) -> bool:
    """Returns whether two elements of `view` may lie at one address."""
    shape, strides = view.shape, view.strides
    if (len(shape) == 2 and strides[1] == 1 and strides[0] >= shape[1]) or 0 in shape:
        return False
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def same_elements(a: View, b: View) -> bool:
    """Returns whether each element of `a` lies exactly on the element of `b` with the same index."""
    return (
        a.address == b.address
        and a.shape == b.shape
        and a.dtype.itemsize == b.dtype.itemsize
        and all(size == 1 or x == y for size, x, y in zip(a.shape, a.strides, b.strides, strict=True))
    )


def overlap(a: View, b: View) -> bool:
    """Returns whether `a` and `b` may share a byte. Interleaved views, such as two column blocks, do not."""
    (a_start, a_end), (b_start, b_end) = a.extent(), b.extent()
    if a_end <= b_start or b_end <= a_start or a_start == a_end or b_start == b_end:
        return False
    import numpy

    # NumPy solves this from addresses alone and never reads them, so device memory is fine.
    first, second = (numpy.asarray(_addresses_of(view)) for view in (a, b))
    return bool(numpy.may_share_memory(first, second, _SEARCH_EFFORT))  # type: ignore[arg-type, unused-ignore]


def _addresses_of(view: View) -> object:
    itemsize = view.dtype.itemsize
    interface = {
        "version": 3,
        "data": (view.address, True),
        "shape": view.shape,
        "strides": tuple(stride * itemsize for stride in view.strides),
        "typestr": f"<u{itemsize}",
    }
    return SimpleNamespace(__array_interface__=interface)
