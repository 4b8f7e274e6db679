import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from tilewright.arrays.dtypes import BY_NAME, as_dtype, promote
from tilewright.arrays.frameworks.numpy import numpy_dtype

from support.matmuls import refused


@pytest.mark.parametrize("name", BY_NAME)
def test_every_spelling_gives_one_object(name):
    dtype, theirs = BY_NAME[name], numpy_dtype(BY_NAME[name])
    for spelling in (name, getattr(torch, name), theirs, theirs.type, pickle.loads(pickle.dumps(dtype))):
        assert as_dtype(spelling) is dtype
    assert dtype.itemsize == theirs.itemsize
    if name != "bool":
        limits = (ml_dtypes.finfo if dtype.is_float else np.iinfo)(theirs)
        number = float if dtype.is_float else int
        assert (dtype.smallest, dtype.largest) == (number(limits.min), number(limits.max))


@pytest.mark.parametrize("spelling", [torch.complex64, np.dtype(">f4"), np.dtype(object), "half", None, float])
def test_other_dtypes_are_refused(spelling):
    with refused(TypeError, "^out_dtype is .*the dtypes are"):
        as_dtype(spelling, "out_dtype")


def test_promotion_follows_pytorch():
    names = [name for name in BY_NAME if not name.startswith(("float8", "uint16", "uint32", "uint64"))]
    for a, b in itertools.product(names, repeat=2):
        assert promote(BY_NAME[a], BY_NAME[b]) is as_dtype(torch.promote_types(getattr(torch, a), getattr(torch, b)))


def test_wide_unsigned_integers_promote_as_in_numpy_or_not_at_all():
    for a, b in itertools.product(("uint16", "uint32"), ("int8", "int32", "int64", "uint8", "uint64")):
        assert promote(BY_NAME[a], BY_NAME[b]) is as_dtype(np.promote_types(a, b))
    with refused(TypeError, "no dtype holds both"):
        promote(BY_NAME["uint64"], BY_NAME["int8"])
