import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import K, Kind, M, N, assert_equal, assert_wrote, each_kernel, exact, kinds, options, ref_matmul


@kinds(torch.bfloat16, torch.float32)
def test_bias_and_gelu_in_one_line(kind):
    x, w, bias = kind.normal(M, K, seed=0), kind.normal(N, K, seed=1) / 8, kind.normal(N, seed=2)
    y = tw.matmul(x, w.T, epilogue=lambda acc, bias: tw.math.gelu(acc + bias), epilogue_args=(bias,))
    expected = F.gelu(ref_matmul(x, w.T) + exact(bias))
    assert (exact(y) - expected).abs().max() <= 2 * (exact(F.gelu(x @ w.T + bias)) - expected).abs().max()


@each_kernel
def test_bias_then_activation_then_epilogue(kind):
    for _ in range(2):
        x, w, bias, skip = kind.integers(M, K), kind.integers(N, K), kind.integers(N), kind.integers(M, N)
        out = kind.out(M, N)
        tw.linear(x, w, bias, activation="relu", epilogue=lambda y, skip: skip - y, epilogue_args=(skip,), out=out)
        assert_wrote(out, exact(skip) - (ref_matmul(x, w.T) + exact(bias)).relu())


@each_kernel
def test_arguments_broadcast_against_the_result(kind):
    def epilogue(acc, row, column, full, single, per_batch):
        return acc * row + column * 2 + full * single - per_batch

    for batch in ((), (3,)):
        a, b = kind.integers(*batch, M, K), kind.integers(K, N)
        extras = [kind.integers(*shape) for shape in ((N,), (M, 1), (*batch, M, N), (), (*batch, 1, 1))]
        out = tw.matmul(a, b, epilogue=epilogue, epilogue_args=extras, out=kind.out(*batch, M, N))
        assert_wrote(out, epilogue(ref_matmul(a, b), *map(exact, extras)))


@pytest.mark.parametrize(("first", "second"), [((M, K), (K,)), ((K,), (3, K, N)), ((K,), (K,))], ids=str)
def test_arguments_of_a_matmul_with_a_vector_follow_the_result(device, first, second):
    kind = Kind(device)
    a, b = kind.integers(*first), kind.integers(*second)
    extra = kind.integers(*ref_matmul(a, b).shape)
    assert_equal(
        tw.matmul(a, b, epilogue=lambda acc, x: acc + x, epilogue_args=(extra,)), ref_matmul(a, b) + exact(extra)
    )


@each_kernel
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
        (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
        (torch.uint16, torch.uint32, torch.uint64),
    ],
    ids=["integers", "floats", "unsigned"],
)
def test_arguments_of_any_dtype(kind, dtypes):
    def epilogue(acc, *rest):
        for x in rest:
            acc = 2 * acc + x
        return acc

    a, b, host = kind.integers(M, K), kind.integers(K, N), Kind("cpu")
    shapes = ((N,), (M, N), (M, 1), (M, N), (), (N,))
    extras = [host.integers(*shape, dtype=dtype).to(kind.device) for shape, dtype in zip(shapes, dtypes, strict=False)]
    out = tw.matmul(a, b, epilogue=epilogue, epilogue_args=extras, out=kind.out(M, N))
    assert_wrote(out, epilogue(ref_matmul(a, b), *map(exact, extras)))


@each_kernel
def test_numbers_never_recompile(kind, tmp_path):
    def epilogue(acc, scale, shift, negate):
        return (-acc if negate else acc) * scale + shift

    a, b = kind.integers(M, K), kind.integers(K, N)
    tw.matmul(a, b, epilogue=epilogue, epilogue_args=(1.0, 1, True))
    with options(cache_dir=tmp_path, on_compile="error"):
        for numbers in [
            (0.0, 0, False),
            (-0.5, -7, True),
            (math.inf, 1, False),
            (math.nan, 1, False),
            (0.0, 2**40, False),
            (np.float32(4), np.int8(-3), np.True_),
            (np.float64(0.25), np.uint64(3), np.False_),
        ]:
            result = tw.matmul(a, b, epilogue=epilogue, epilogue_args=numbers)
            assert_equal(result, epilogue(ref_matmul(a, b), *map(float, numbers)))


def test_one_argument_as_none_a_number_and_an_array(device):
    kind = Kind(device)
    a, b, bias = kind.integers(M, K), kind.integers(K, N), kind.integers(N)
    for given, added in [(None, 0), (2, 2), (2.5, 2.5), (bias, exact(bias))] * 2:
        result = tw.matmul(a, b, epilogue=lambda acc, x: acc if x is None else acc + x, epilogue_args=(given,))
        assert_equal(result, ref_matmul(a, b) + added)


@each_kernel
def test_python_branches_and_loops(kind):
    def epilogue(acc, limit):
        if acc > 50 and limit != 0:
            return 50
        while acc < -16:
            acc = acc / 2
        return acc * limit if -2 < limit <= 2 else -acc

    a, b, limits = kind.integers(M, K), kind.integers(K, N), kind.integers(N)
    out = tw.matmul(a, b, epilogue=epilogue, epilogue_args=(limits,), out=kind.out(M, N))
    expected = np.vectorize(epilogue, [np.float64])(ref_matmul(a, b).numpy(), exact(limits).numpy())
    assert_wrote(out, torch.from_numpy(expected))


@each_kernel
def test_out_may_be_an_epilogue_argument(kind):
    a, b, c = kind.ones(M, K), kind.ones(K, N), kind.out(M, N).fill_(2)
    for step in (1, 2, 3):
        tw.matmul(a, b, epilogue=lambda acc, c: acc + c, epilogue_args=(c,), out=c)
        assert_wrote(c, torch.full((M, N), 2 + step * K))
    other = kind.integers(M, N)
    tw.matmul(a, b, epilogue=lambda acc, c: acc + c, epilogue_args=(other,), out=c)
    assert_wrote(c, exact(other) + K)


@each_kernel
def test_out_may_be_the_bias(kind):
    x, w, c = kind.integers(M, K), kind.integers(N, K), kind.out(M, N, layout="transposed").copy_(kind.integers(M, N))
    expected = ref_matmul(x, w.T) + exact(c)
    assert_wrote(tw.linear(x, w, c, out=c), expected)


def test_a_changed_captured_constant_runs_new_code_and_an_unchanged_one_does_not(device, tmp_path):
    a, b, settings = Kind(device).integers(8, 16), Kind(device).integers(16, 8), {}

    def check(scale):
        settings["scale"] = scale
        assert_equal(tw.matmul(a, b, epilogue=lambda acc: acc * settings["scale"]), ref_matmul(a, b) * scale)

    check(2)
    check(3)
    with options(cache_dir=tmp_path, on_compile="error"):
        check(2)


class Shift:
    def __call__(self, acc):
        return acc + 2 if acc > 0 else acc

    def method(self, acc):
        return self(acc)


def given_two(function):
    @functools.wraps(function)
    def wrapper(acc):
        return function(acc, 2)

    return wrapper


def shift(acc, by):
    return acc + by if acc > 0 else acc


@pytest.mark.parametrize(
    "epilogue",
    [Shift(), Shift().method, functools.partial(shift, by=2), given_two(shift)],
    ids=["object", "method", "partial", "decorated"],
)
def test_any_callable(epilogue):
    a, b = Kind("cpu").integers(4, 16), Kind("cpu").integers(16, 8)
    assert_equal(tw.matmul(a, b, epilogue=epilogue), ref_matmul(a, b) + 2 * (ref_matmul(a, b) > 0))


def test_results_that_are_no_floats(device):
    a, b = Kind(device).integers(4, 16), Kind(device).integers(16, 8)
    assert_equal(tw.matmul(a, b, epilogue=lambda acc: acc > 0, out_dtype=torch.bool), ref_matmul(a, b) > 0)
    assert_equal(tw.matmul(a, b, epilogue=lambda acc: np.True_), torch.ones(4, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("k", [K, 2056])
def test_an_update_in_place_over_several_waves_of_large_tiles(dtype, k):
    kind, m, n = Kind("cuda", dtype), 2056, 4104
    x, w, bias, c = kind.integers(m, k), kind.integers(n, k), kind.integers(n), kind.out(m, n)
    expected = (x.double() @ w.double().T + bias).cpu() + exact(c.copy_(kind.integers(m, n)))
    assert_wrote(tw.linear(x, w, bias, epilogue=lambda y, c: y + c, epilogue_args=(c,), out=c), expected)
