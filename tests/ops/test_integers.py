"""No integer is wrapped or cut unless the caller asks for it."""

import itertools
import operator

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm
from tilewright.kernels.pointwise.arguments import PointwiseArguments

from support.matmuls import options, refused

LONG, LONG_SUM = 140_000, 2_258_060_000
m = tw.math


def int8s(*shape, value=127, device="cpu"):
    return torch.full(shape, value, dtype=torch.int8, device=device)


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.float32, marks=pytest.mark.exhaustive)], ids=str)
def test_a_long_int8_sum_is_exact(device, dtype):
    a = int8s(2, LONG, device=device)
    assert torch.equal(tw.linear(a, a, out_dtype=dtype).cpu(), torch.full((2, 2), LONG_SUM).to(dtype))


def test_the_longest_int32_sum_and_the_next(device):
    a = int8s(1, 131_072, value=-128, device=device)
    assert tw.linear(a[:, 1:], a[:, 1:]).item() == 2**31 - 2**14
    assert tw.linear(a, a, out_dtype="int64").item() == 2**31


@pytest.mark.parametrize(
    "call",
    [
        lambda a, **keywords: tw.matmul(a, a.T, **keywords),
        lambda a, **keywords: tw.grouped_matmul(a, a.T[None], torch.tensor([1]), **keywords),
        lambda a, **keywords: tw.conv(a[:, :, None], a[:, :, None], **keywords),
    ],
    ids=["matmul", "grouped", "conv"],
)
def test_a_long_int8_sum_is_not_wrapped_into_int32(call):
    for keywords in ({}, {"out_dtype": "int32"}):
        with refused(TypeError, "K = 140000 is int32 and cannot hold .* out_dtype='int64'"):
            call(int8s(1, LONG), **keywords)
    assert call(int8s(1, LONG), out_dtype="int64").item() == LONG_SUM


@pytest.mark.exhaustive
@pytest.mark.parametrize("operation", ["matmul", "grouped", "conv", "composition"])
def test_every_kernel_that_takes_a_long_sum_is_exact(hopper, operation):
    a, out = int8s(1, LONG, device=hopper), torch.zeros(1, 1, dtype=torch.int64, device=hopper)
    if operation == "grouped":
        args = tw.GroupedArguments(a, a.T[None], torch.tensor([1], device=hopper), out)
    elif operation == "conv":
        args = tw.ConvArguments(a[:, :, None], a[:, :, None], out[:, :, None])
    else:
        args = tw.GemmArguments(a, a.T, out)
    own = gemm.Composition((64, 64, 128), gemm.AsyncCyclic(), gemm.AsyncCyclic(), gemm.Multistage(3), gemm.MmaTile())
    kernels = [own.kernel(args)] if operation == "composition" else tw.find_kernels(args)
    assert kernels
    for kernel in kernels if hopper == "cuda" else kernels[:1]:  # A simulated sum of this length takes seconds.
        out.zero_()
        kernel.run(args)
        assert out.item() == LONG_SUM, kernel


def test_kernels_that_sum_in_int32_refuse_a_long_sum():
    def arguments(k):
        a = tw.ArraySpec((256, k), "int8")
        return tw.GemmArguments(a, a.T, tw.ArraySpec((256, 256), "int64"))

    short, long = arguments(131_056), arguments(LONG)
    for kernel in tw.find_kernels(short, cc=90):
        assert "K is 140000" in str(kernel.supports(long))
    with options(batch_invariant=True):
        assert tw.find_kernels(long, cc=90)[0].metadata.name.startswith("ampere")


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_the_hosts_tallest_tile_has_room_for_64_bit_sums(dtype):
    a = tw.ArraySpec((528, LONG), dtype, device="cpu")
    args = tw.GemmArguments(a, a.T, tw.ArraySpec((528, 528), "float64", device="cpu"))
    assert max(tw.find_kernels(args), key=lambda kernel: kernel.metadata.design.tile).compile(args).payload


def test_a_float_result_goes_to_an_integer_out_only_when_asked():
    a, b, out = torch.full((1, 3), 100.0), torch.ones(3, 1), int8s(1, 1, value=7)
    args = tw.GemmArguments(a, b, out)
    for call in (
        lambda: tw.matmul(a, b, out=out),
        lambda: tw.matmul(a, b, out=out.bool()),
        lambda: tw.linear(a, b.T, 1, out=out),
        lambda: tw.matmul(a, b, epilogue=lambda acc: (acc, acc), out=(torch.ones(1, 1), out)),
        lambda: tw.matmul(tw.quantize(a, tw.QuantFormat("int8", block=(1, -1))), b, out=out),
        lambda: tw.grouped_matmul(a, b[None], torch.tensor([1]), out=out),
        lambda: tw.conv(a[:, :, None], b[None], out=out[None]),
        lambda: tw.elementwise(abs)(a[:, :1], out=out),
        lambda: tw.find_kernels(args)[0].run(args),
    ):
        with refused(TypeError, r"out(\[1\])? is (int8|bool) and cannot hold a float32 result; pass out_dtype"):
            call()
    assert out.item() == 7
    assert tw.matmul(a, b, out=out, out_dtype="int8").item() == 44
    asked = tw.GemmArguments(a / 100, b, out, out_dtype="int8")
    tw.find_kernels(asked)[0].run(asked)
    assert out.item() == 3


def test_an_integer_result_goes_to_a_narrower_out_only_if_it_must_fit():
    a, out = int8s(1, 4), int8s(1, 1)
    for call in (
        lambda: tw.linear(a, a, out=out),
        lambda: tw.linear(a, a, out=out.bool()),
        lambda: tw.linear(a, a, torch.tensor([2**40])),
        lambda: tw.linear(a, a, epilogue=lambda acc: m.minimum(acc, 127), out=out),
        lambda: tw.elementwise(operator.add)(out, out.long(), out=out),
        lambda: tw.elementwise(operator.pos)(out, out=out.to(torch.uint8)),
    ):
        with refused(TypeError, r"is \w+ and cannot hold the int\d+ result"):
            call()
    assert tw.linear(a, a, epilogue=lambda acc: m.clamp(acc >> 4, -128, 127), out=out).item() == 127
    assert tw.elementwise(lambda x: m.where(x > 0, 3, -1))(out, out=out).item() == 3


def test_a_number_in_an_epilogue_is_checked_at_every_call(device):
    a = int8s(1, 4, device=device)
    for bias in (5, 2**30 + 2**29, -(2**30)):
        result = tw.linear(a, a, bias)
        assert (result.item(), result.dtype) == (64516 + bias, torch.int32)
        for excess in (2**31 - 1, -(2**31) - 64517):
            with refused(TypeError, f"with bias = {excess}, the output is int32"):
                tw.linear(a, a, excess)
    with refused(TypeError, r"with epilogue_args\[0\] = 100000, the output is int32"):
        tw.linear(a, a, epilogue=operator.mul, epilogue_args=(100_000,))


def test_comparisons_with_integers_beyond_the_dtype(device):
    x = torch.tensor([10, 100, 255], dtype=torch.uint8, device=device)
    compare = tw.elementwise(lambda x, n: (x > n, x == n, n >= x, x > -1))
    for n in (-1, 100, 266, 2**32 + 10):
        expected = [[y > n for y in x.tolist()], [y == n for y in x.tolist()], [n >= y for y in x.tolist()], [True] * 3]
        for given in (n, torch.tensor(n, device=device)):
            assert [y.tolist() for y in compare(x, given)] == expected


def test_numpy_arrays_and_scalars():
    x, greater = np.array([10, 100, 255], np.uint8), tw.elementwise(lambda x, n: x > n)
    assert greater(x, -1).all() and greater(x, np.int8(-1)).all()
    assert not greater(x.astype(np.int32), 2**31).any()
    assert greater(x.astype(np.uint64), -1).all()
    assert not greater(x.astype(np.int8), np.array(2**63 + 5, np.uint64)).any()


def _branches(x, n):
    return x if x > 5 else n


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (operator.add, (3, -100, 0), (300, -129)),
        (m.maximum, (3, -300), (128,)),
        (lambda x, n: x + 2 * n, (3, 40, 41), (64,)),
        pytest.param(_branches, (3, -128), (300,)),
        pytest.param(operator.floordiv, (3, -2), (258,), marks=pytest.mark.exhaustive),
        pytest.param(lambda x, n: m.where(x > 5, x, n), (3,), (300,), marks=pytest.mark.exhaustive),
    ],
)
def test_a_number_that_would_wrap_is_refused_on_warm_calls_too(device, function, good, bad):
    x, apply = torch.tensor([1, 20], dtype=torch.int8, device=device), tw.elementwise(function)
    for n, excess in itertools.product(good, bad):
        expected = [max(y, n) if function is m.maximum else function(y, n) for y in (1, 20)]
        out = apply(x, n)
        assert apply(x, n, out=out).tolist() == expected
        for keywords in ({}, {"out": out}):
            with refused(ValueError, rf"with inputs\[1\] = {excess}, the function would wrap .* into int8"):
                apply(x, excess, **keywords)
        assert out.tolist() == expected


def test_a_number_that_changes_within_its_dtype_is_not_planned_again(monkeypatch):
    x, add = int8s(2, value=0), tw.elementwise(operator.add)
    add(x, 1)
    monkeypatch.delattr(PointwiseArguments, "from_call")
    assert [add(x, n)[0].item() for n in (-128, 0, 127)] == [-128, 0, 127]


def test_a_0_d_array_on_the_host_is_checked_like_a_number():
    x, n, add = int8s(2, value=1), torch.tensor(-3), tw.elementwise(operator.add)
    args = tw.ElementwiseArguments(x, n, torch.empty_like(x))
    kernel = tw.find_kernels(args)[0]
    kernel.run(args)
    assert add(x, n).tolist() == [-2, -2]
    n.fill_(300)
    for call in (lambda: add(x, n), lambda: kernel.run(args), lambda: tw.fill_(x, n)):
        with refused(ValueError, "300.* int8"):
            call()


def test_a_0_d_array_is_not_wrapped_where_the_result_fits(device):
    x, n = torch.tensor([10, 255], dtype=torch.uint8, device=device), torch.tensor(258, device=device)
    results = tw.elementwise(lambda x, n: (x // n, x % n, x >> n, m.minimum(x, n)))(x, n)
    assert [y.tolist() for y in results] == [[0, 0], [10, 255], [0, 0], [10, 255]]


@pytest.mark.parametrize("write", [tw.fill_, tw.copy_])
def test_a_number_that_is_written_must_fit(write):
    x = torch.zeros(2, dtype=torch.uint8)
    assert write(x, 255).tolist() == [255, 255] and write(x, 7.0).tolist() == [7, 7]
    for number in (-1, 256, 2.5, float("nan")):
        with refused(ValueError, f"is {number}, which does not fit in uint8"):
            write(x, number)
    assert write(np.zeros(1, np.uint64), 2**64 - 1).item() == 2**64 - 1
    with refused(ValueError, "does not fit in float16"):
        write(x.half(), 1e6)


@pytest.mark.parametrize("use_tvm_ffi", [True, False])
def test_bad_ends_on_the_host_are_refused_on_warm_calls_too(use_tvm_ffi):
    x, w, ends, out = torch.ones(6, 1), torch.ones(3, 1, 1), torch.tensor([9, 9, 9]), torch.ones(6, 1)
    with options(use_tvm_ffi=use_tvm_ffi):
        args = tw.GroupedArguments(x, w, ends, out)  # The ends need to be right only when a kernel runs.
        kernel = tw.find_kernels(args)[0]
        calls = (
            lambda: tw.grouped_matmul(x, w, ends),
            lambda: tw.grouped_matmul(x.numpy(), w.numpy(), ends.numpy()[::-1].astype(np.int32)[::-1]),
            lambda: kernel.run(args) or out,
        )
        for call, (bad, place) in itertools.product(calls, [([2, 9, 4], 1), ([-1, 4, 6], 0), ([3, 4, 2], 2)]):
            ends.copy_(torch.tensor([2, 2, 5]))
            assert call().sum() == 5
            ends.copy_(torch.tensor(bad))
            with refused(ValueError, rf"ends\[{place}\] is {bad[place]}; it must be from"):
                call()


@pytest.mark.exhaustive
def test_a_function_is_refused_or_right_for_every_number():
    """Each function is exact in int64, so an int8 output must get Python's value whenever the call is not refused."""
    functions = [
        lambda x, n: x + n,
        lambda x, n: n - x,
        lambda x, n: x * n >> 3,
        lambda x, n: x // (abs(n) + 1),
        lambda x, n: x % (n | 1),
        lambda x, n: x & n,
        lambda x, n: ~x ^ n,
        lambda x, n: m.clamp(x * 9, -n, n),
        lambda x, n: m.where(x > n, x, n - x),
        lambda x, n: m.where(n > 0, -x, x + 200),
    ]
    x, out = torch.arange(-128, 128).to(torch.int8), int8s(256)
    served = 0
    for function in functions:
        apply = tw.elementwise(lambda x, n, function=function: function(x.to("int64") >> 1, n))
        for n in range(-300, 300, 7):
            try:
                apply(x, n, out=out)
            except tw.Error:
                continue
            served += 1
            assert out.tolist() == [function(y >> 1, n) for y in x.tolist()], (functions.index(function), n)
    assert served > 200


def test_an_int32_bias_does_not_wrap_the_accumulator(device):
    x, bias = int8s(1, 4, device=device), torch.tensor([2**31 - 1], dtype=torch.int32, device=device)
    assert tw.linear(x, x, bias, out_dtype="int64", activation="relu").item() == 2**31 - 1 + 4 * 127**2
    assert tw.linear(x, x, -bias).item() == 1 - 2**31 + 4 * 127**2


@pytest.mark.parametrize(
    ("function", "fits", "expected", "wraps"),
    [
        (lambda x, n: x + (1 << n), 1, 12, 9),
        (lambda x, n: x + 1000 // n, 100, 20, 2),
        (lambda x, n: x + (n ^ 1), 2, 13, 300),
    ],
)
def test_a_warm_plan_checks_a_number_whose_range_cannot_be_followed(function, fits, expected, wraps):
    x, add = np.array([10], np.uint8), tw.elementwise(function)
    assert add(x, fits).item() == expected
    with refused(ValueError, "the function would wrap"):
        add(x, wraps)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 300.0), ("uint8", 2.5), ("float16", 1e6)])
def test_a_fill_from_a_float_on_the_host_is_checked_as_a_number_is(dtype, value):
    x = np.zeros(2, dtype)
    assert tw.fill_(x, np.array(3.0)).tolist() == [3, 3]
    with refused(ValueError, f"does not fit in {dtype}"):
        tw.fill_(x, np.array(value))
