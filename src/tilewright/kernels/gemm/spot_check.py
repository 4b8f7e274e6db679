"""Checks a tuning trial's matmul on the host. Only a trial imports this module, and with it NumPy."""

import numpy

from tilewright.catalog.tuning.scratch import HostArray

_SAMPLE = 48  # So many rows and so many columns are compared.


def is_matmul(a: HostArray, b: HostArray, out: HostArray) -> bool:
    """Whether a grid of elements of the last batch, which includes its corners, is exactly right."""
    a, b, out = (x[(-1,) * (x.ndim - 2)] for x in (a, b, out))
    rows, columns = (numpy.linspace(0, size - 1, min(size, _SAMPLE)).astype(int) for size in out.shape)
    exact = a[rows].astype(numpy.float64) @ b[:, columns].astype(numpy.float64)
    return bool(numpy.array_equal(exact.astype(out.dtype), out[numpy.ix_(rows, columns)]))
