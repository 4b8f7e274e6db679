import itertools

import numpy as np
import pytest

import tilewright as tw

from support.matmuls import K, M, N, refused

jax = pytest.importorskip("jax")
jnp = jax.numpy
random = np.random.default_rng(0)


@pytest.fixture
def integers(device):
    try:
        where = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {device} backend")
    return lambda *shape, dtype=np.float32: jax.device_put(random.integers(-3, 4, shape).astype(dtype), where)


def exact(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax_in_jax_out(integers, dtype):
    results = []
    for _ in range(3):
        x, w, bias = integers(M, K, dtype=dtype), integers(N, K, dtype=dtype), integers(N, dtype=dtype)
        results.append((tw.linear(x, w, bias), (exact(x) @ exact(w).T + exact(bias)).astype(dtype)))
    for result, expected in results:
        assert isinstance(result, jax.Array)
        assert (result.dtype, result.devices()) == (dtype, x.devices())
        np.testing.assert_array_equal(exact(-result), -exact(expected))


def test_results_without_axes_or_elements(integers):
    vectors = [integers(16) for _ in range(3)]
    results = [tw.matmul(v, v) for v in vectors]
    assert [float(x) for x in results] == [exact(v) @ exact(v) for v in vectors]
    assert float(jnp.zeros((), jnp.float32, device=vectors[0].device)) == 0
    assert tw.matmul(integers(0, 16), integers(16, 8)).shape == (0, 8)


def test_an_input_that_is_still_being_computed(integers):
    slowly_add = jax.jit(lambda x: x + jax.lax.fori_loop(0, 64, lambda _, y: y @ y / 512, jnp.ones((512, 512)))[0, 0])
    for _ in range(3):
        a, b = integers(M, K), integers(K, N)
        np.testing.assert_array_equal(tw.matmul(slowly_add(a), b), (exact(a) + 1) @ exact(b))


def test_out_is_refused(integers):
    a, b, out = integers(5, 16), integers(16, 8), integers(5, 8)
    before = exact(out + 0)
    for _ in ("cold", "warm"):
        with refused(ValueError, "^out is read-only or immutable"):
            tw.matmul(a, b, out=out)
        np.testing.assert_array_equal(out + 0, before)
        np.testing.assert_array_equal(tw.matmul(a, b), exact(a) @ exact(b))


def test_concrete_arrays_inside_jit(integers):
    a, b = integers(8, 16), integers(16, 8)
    np.testing.assert_array_equal(jax.jit(lambda x: tw.matmul(a, b) + x)(1.0), exact(a) @ exact(b) + 1)


@pytest.mark.parametrize("x64", [False, True])
def test_integer_results_have_the_default_width(integers, x64):
    x, small = integers(8, 16), integers(8, 16, dtype=np.int8)
    with jax.enable_x64(x64):
        for ours, theirs in ((tw.argmax(x, 1), jnp.argmax(x, 1)), (tw.sum(small, 1), jnp.sum(small, 1))):
            assert ours.dtype == theirs.dtype
            np.testing.assert_array_equal(ours, theirs)


def test_a_result_is_committed_only_if_an_input_is(integers):
    committed, device = integers(16, 16), integers().device
    with jax.default_device(device):
        free = jnp.ones((16, 16))
    for a, b in itertools.product((free, committed), repeat=2):
        result = tw.matmul(a, b)
        assert (result.committed, result.device) == (a.committed or b.committed, device)


def test_an_uncommitted_array_follows_a_committed_one():
    last = jax.devices("cpu")[-1]
    result = tw.matmul(jnp.ones((8, 16)), jax.device_put(np.ones((16, 8), np.float32), last))
    assert result.device == last
    np.testing.assert_array_equal(result, np.full((8, 8), 16))
    with refused(ValueError, "committed to .* and another to"):
        tw.matmul(result, jax.device_put(result, jax.devices("cpu")[0]))


def test_other_refusals(integers):
    a, b = integers(8, 16), integers(16, 8)
    with refused(TypeError, "b is from NumPy and a from JAX"):
        tw.matmul(a, np.asarray(b))
    with refused(TypeError, "float64.*jax_enable_x64"):
        tw.matmul(a, b, out_dtype="float64")
    with refused(TypeError, "^b is a PRNGKeyArray"):
        tw.matmul(a, jax.random.key(0))
    with refused(TypeError, "epilogue_args.0. is of type dict"):
        tw.matmul(a, b, epilogue=lambda acc, x: acc, epilogue_args=({1: 2, "3": 4},))
    deleted = b + 1
    deleted.delete()
    with refused(ValueError, "^b has been deleted"):
        tw.matmul(a, deleted)
