import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

from support.matmuls import GUARD, K, M, N, refused

pytestmark = pytest.mark.gpu

random = np.random.default_rng(0)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def integers(*shape, dtype):
    return random.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_cupy_in_cupy_out(cupy, dtype):
    if dtype is ml_dtypes.bfloat16 and int(cupy.__version__.split(".")[0]) < 14:
        pytest.skip("needs CuPy 14")
    for _ in range(3):
        x, w, bias = (integers(*shape, dtype=dtype) for shape in ((M, K), (N, K), (N,)))
        result = tw.linear(*map(cupy.asarray, (x, w, bias)))
        assert type(result) is cupy.ndarray
        expected = x.astype(float) @ w.astype(float).T + bias.astype(float)
        np.testing.assert_array_equal(result.get(), expected.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("flip", [np.s_[::-1], np.s_[:, ::-1]], ids=["rows", "columns"])
def test_reversed_arrays(cupy, dtype, flip):
    a, b = integers(M, K, dtype=dtype), integers(K, N, dtype=dtype)
    expected = np.full((M + 2, N), GUARD, dtype)
    whole = cupy.asarray(expected)
    expected[1:-1][flip] = a[flip].astype(float) @ b[flip].astype(float)
    tw.matmul(cupy.asarray(a)[flip], cupy.asarray(b)[flip], out=whole[1:-1][flip])
    np.testing.assert_array_equal(whole.get(), expected)


def test_empty_arrays(cupy):
    assert tw.matmul(cupy.empty((0, 8), "f"), cupy.empty((8, 8), "f")).shape == (0, 8)
    np.testing.assert_array_equal(tw.matmul(cupy.empty((3, 0), "f"), cupy.empty((0, 5), "f")).get(), np.zeros((3, 5)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_current_stream_is_used(cupy, dtype):
    source = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 100000000;); }'
    spin = cupy.RawKernel(source, "spin")
    a, b, out = cupy.zeros((M, K), dtype), cupy.ones((K, N), dtype), cupy.zeros((M, N), dtype)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for value in (1, 2, 3):
            spin((1,), (1,), ())
            a.fill(value)
            tw.matmul(a, b, out=out)
            stream.synchronize()
            assert (out.get() == value * K).all()


def test_numpy_is_not_mixed_in(cupy):
    with refused(TypeError, "b is from NumPy and a from CuPy"):
        tw.matmul(cupy.ones((8, 8)), np.ones((8, 8)))
