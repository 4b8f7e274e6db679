import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

from support.matmuls import GUARD, K, M, N, refused

random = np.random.default_rng(0)


def integers(*shape, dtype=np.float32):
    return random.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_numpy_in_numpy_out(dtype):
    for _ in range(3):
        a, b = integers(M, K, dtype=dtype), integers(K, N, dtype=dtype)
        result = tw.matmul(a, b)
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous and result.flags.writeable
        np.testing.assert_array_equal(result, (a.astype(float) @ b.astype(float)).astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8(dtype):
    a, b = integers(M, K), integers(K, N)
    result = tw.matmul(a.astype(dtype), b.astype(dtype), out_dtype=np.float32)
    np.testing.assert_array_equal(result, a @ b, strict=True)


def test_scalars_are_numbers():
    a, b = integers(8, 16), integers(16, 8)
    for scalar in (ml_dtypes.bfloat16(2), np.float16(2), np.float64(2)):
        np.testing.assert_array_equal(tw.linear(a, b.T, scalar), a @ b + 2)


def test_a_read_only_array_is_an_input_and_never_an_output(tmp_path):
    a, b, out = integers(7, 16), integers(16, 8), np.full((7, 8), GUARD, np.float32)
    np.save(tmp_path / "a.npy", a)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for _ in ("cold", "warm"):
        out.flags.writeable = False
        with refused(ValueError, "^out is read-only"):
            tw.matmul(mapped, b, out=out)
        assert (out == GUARD).all()
        np.testing.assert_array_equal(tw.matmul(mapped, b, out=np.empty_like(out)), a @ b)


def unaligned(x):
    return np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def packed_field(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("flag", np.uint8)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize("name", ["a", "b", "out"])
@pytest.mark.parametrize(
    ("disguised", "builtin", "words"),
    [
        (lambda x: np.ma.masked_array(x, x > 0), TypeError, "^{} is a masked array"),
        (lambda x: x.astype(">f4"), TypeError, "dtype of {} is >f4"),
        (lambda x: x.astype(object), TypeError, "dtype of {} is object"),
        (lambda x: x.astype(ml_dtypes.float8_e4m3fnuz), TypeError, "dtype of {} is float8_e4m3fnuz"),
        (unaligned, ValueError, "^{} is not aligned"),
        (packed_field, ValueError, "^{} has a stride of 5 bytes"),
    ],
    ids=["masked", "big-endian", "object", "other float8", "unaligned", "packed field"],
)
def test_arrays_that_cannot_be_read_as_they_are_meant(name, disguised, builtin, words):
    for _ in range(2):
        arrays = {"a": integers(8, 8), "b": integers(8, 8), "out": np.full((8, 8), GUARD, np.float32)}
        bad = arrays | {name: disguised(arrays[name])}
        with refused(builtin, words.replace("{}", name)):
            tw.matmul(**bad)
        assert (np.asarray(bad["out"]).astype(float) == GUARD).all()
        np.testing.assert_array_equal(tw.matmul(**arrays), arrays["a"] @ arrays["b"])


def test_a_reversed_view_overlaps_its_original():
    a, b = integers(8, 8), integers(8, 8)
    np.testing.assert_array_equal(tw.matmul(a[::-1], b, out=np.empty_like(a)), a[::-1] @ b)
    before = a.copy()
    with refused(ValueError, "^out overlaps a"):
        tw.matmul(a[::-1], b, out=a)
    np.testing.assert_array_equal(a, before)
