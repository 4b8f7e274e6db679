"""Elementwise functions under every layout, on the host, in the simulator and on the GPU."""

import contextlib
import itertools
import operator
import random

import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import (
    LAYOUTS,
    Kind,
    assert_equal,
    assert_untouched,
    assert_wrote,
    exact,
    options,
    refused,
)

add = tw.elementwise(operator.add)
mix = tw.elementwise(lambda x, y, z: x * 4 + y * 2 - z)


@pytest.fixture(params=["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    with tw.simulate() if request.param == "simulator" else contextlib.nullcontext():
        yield Kind("cuda" if request.param == "cuda" else "cpu", torch.float16)


@pytest.mark.parametrize("size", [1, 7, 8, 4095, 4097, 70001])
def test_vectors_with_every_kind_of_tail(kind, size):
    for layout in ("dense", "offset"):
        a, b, out = kind.integers(size), kind.integers(size, layout=layout), kind.out(size)
        assert add(a, b, out=out) is out
        assert_wrote(out, exact(a) + exact(b))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["input", "output"])
def test_any_operand_in_any_layout(kind, layout, which):
    layouts = (layout, "pitched") if which == "input" else ("pitched", layout)
    for shape in [(72, 136), (130, 67), (3, 1100), (700, 3)]:
        a, b = kind.integers(*shape, layout=layouts[0]), kind.integers(*shape, layout="pitched")
        assert_wrote(add(a, b, out=kind.out(*shape, layout=layouts[1])), exact(a) + exact(b))


@pytest.mark.parametrize(
    "shapes", [[(33, 72), (72,), (33, 1)], [(3, 1, 40), (5, 1), ()], [(2, 1, 4, 1), (3, 1, 5), (1,)]]
)
def test_inputs_broadcast(kind, shapes):
    x, y, z = (kind.integers(*shape) for shape in shapes)
    assert_equal(mix(x, y, z), exact(x) * 4 + exact(y) * 2 - exact(z))


def test_inputs_broadcast_to_a_larger_output(kind):
    a = kind.integers(24)
    assert_wrote(add(a, 2, out=kind.out(5, 24)), (exact(a) + 2).expand(5, 24))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_every_kernel_that_fits_a_transpose_is_right(kind, dtype):
    a, b = kind.integers(2, 80, 144, layout="transposed", dtype=dtype), kind.integers(144, dtype=dtype)
    kernels = tw.find_kernels(tw.ElementwiseArguments(a, b, kind.out(2, 80, 144, dtype=dtype)))
    assert len(kernels) == (2 if kernels[0].metadata.design.tile == (1 << 15,) else 4)
    for kernel in kernels:
        out = kind.out(2, 80, 144, dtype=dtype)
        kernel.run(tw.ElementwiseArguments(a, b, out))
        assert_wrote(out, exact(a) + exact(b))


def test_a_tiled_vector_kernel_takes_ragged_edges(kind):
    a, b = (kind.integers(75, 131, layout="pitched").T for _ in range(2))
    out = kind.out(131, 75, layout="pitched")
    assert_wrote(mix(a, 1, b, out=out), exact(a) * 4 + 2 - exact(b))


def test_more_transposed_inputs_than_are_staged(kind):
    inputs = [kind.integers(40, 72, layout="transposed") for _ in range(6)]
    out = tw.elementwise(lambda *xs: sum(x * (i + 1) for i, x in enumerate(xs)))(*inputs, out=kind.out(40, 72))
    assert_wrote(out, sum(exact(x) * (i + 1) for i, x in enumerate(inputs)))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (((4096, 4096), (4096, 1)), (4096,), "elementwise_vector"),
        (((4096, 4096), (4096, 1)), (4096, 1), "elementwise_vector"),
        (((4096, 4096), (1, 4096)), (), "elementwise_tiled_vector"),
        (((4095, 4095), (1, 4095)), (), "elementwise_tiled_scalar"),
        (((4096, 4095), (4095, 1)), (4095,), "elementwise_scalar"),
        (((1 << 20, 3), (1, 1 << 20)), (), "elementwise_scalar"),
    ],
)
def test_the_choice_on_a_gpu(a, b, expected):
    specs = tw.ArraySpec(a[0], "float16", a[1]), tw.ArraySpec(b, "float16"), tw.ArraySpec(a[0], "float16")
    assert tw.find_kernels(tw.ElementwiseArguments(*specs), cc=90)[0].metadata.name == expected


@pytest.mark.parametrize("seed", range(6))
def test_permuted_and_sliced_arrays_of_high_rank(kind, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 8, 17]) for _ in range(rng.randint(3, 5))]

    def scrambled(make):
        order = rng.sample(range(len(shape)), len(shape))
        stored = make(*(shape[axis] for axis in order), layout=rng.choice(["dense", "pitched", "stepped"]))
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    a, b, out = scrambled(kind.integers), scrambled(kind.integers), scrambled(kind.out)
    assert_wrote(add(a, b, out=out), exact(a) + exact(b))


def test_reversed_numpy_arrays():
    a, b = np.arange(600, dtype=np.int32).reshape(20, 30), np.arange(30, dtype=np.int32)
    out = np.zeros((20, 30), np.int32)
    add(a[::-1], b[::-1], out=out[:, ::-1])
    np.testing.assert_array_equal(out[:, ::-1], a[::-1] + b[::-1])
    assert type(add(a, b)) is np.ndarray
    assert add(a.T, 1).flags.f_contiguous


def test_results_have_pytorchs_strides(device):
    base = torch.ones(2, 3, 4, 5, device=device)
    for first, second in itertools.product([(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)], repeat=2):
        a, b = (torch.empty_permuted(base.shape, order, device=device).fill_(1) for order in (first, second))
        for x, y in ((a, b), (a[:1, :, :1], b), (a[..., ::2], b[..., ::2])):
            assert add(x, y).stride() == (x + y).stride()


def test_several_outputs(kind):
    a, b = kind.integers(19, 40), kind.integers(40)
    split = tw.elementwise(lambda x, y: (x + y, x > y, (x * y).to("int64")))
    for _ in range(2):
        total, above, product = split(a, b)
        assert (total.dtype, above.dtype, product.dtype) == (torch.float16, torch.bool, torch.int64)
        assert torch.equal(total, a + b) and torch.equal(above, a > b) and torch.equal(product, (a * b).long())
    outs = kind.out(19, 40), kind.out(19, 40, layout="transposed"), kind.out(19, 40, dtype=torch.int64)
    assert all(map(operator.is_, split(a, b, out=outs), outs))
    for out, expected in zip(outs, (a + b, a > b, a * b), strict=True):
        assert_wrote(out, exact(expected))
    assert [x.dtype for x in split(a, b, out_dtype=["float32", "int8", "int8"])] == [torch.float32, *[torch.int8] * 2]


def test_an_input_may_be_the_output(kind):
    a, b = kind.integers(50, 44), kind.integers(50, 44, layout="transposed")
    expected = exact(a) * 3 + exact(b) * 2
    assert_equal(mix(a, b, a, out=a), expected)


def test_branches_and_loops(kind):
    def steps(n):
        count = 0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            count += 1
        return count

    result = tw.elementwise(steps)(torch.arange(1, 60, device=kind.device))
    assert result.tolist() == [steps(n) for n in range(1, 60)]


def test_sizes_and_numbers_do_not_recompile(kind):
    add(kind.integers(9, 16), 1.0, out=kind.out(9, 16, layout="pitched"))
    with options(on_compile="error"):
        for rows, value in ((2, 0.5), (300, -2.0)):
            a = kind.integers(rows, 64)
            assert_wrote(add(a, value, out=kind.out(rows, 64, layout="pitched")), exact(a) + value)


def test_a_changed_constant_is_seen(device):
    scale, x = 2, torch.ones(3, device=device)
    scaled = tw.elementwise(lambda x: x * scale)
    assert scaled(x).tolist() == [2] * 3
    scale = 5
    assert scaled(x).tolist() == [5] * 3


def test_empty_and_0_d_arrays(kind):
    assert add(kind.ones(3, 0), kind.ones(1)).shape == (3, 0)
    result = add(kind.ones(), kind.ones())
    assert (result.shape, result.item()) == ((), 2)


def test_offsets_beyond_32_bits(device):
    x = torch.empty(2**31 + 64, dtype=torch.int8, device=device).as_strided((3, 64), (2**30, 1))
    x.copy_(torch.tensor([[1], [2], [3]]))
    assert add(x, x, out=x).sum(1).tolist() == [128, 256, 384]
    assert tw.copy_(torch.empty(64, 3, device=device), x.T).sum(0).tolist() == [128, 256, 384]


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = tw.fill_(torch.empty(2**32 + 5, dtype=torch.int8, device="cuda"), 3)
    assert [y.item() for y in torch.aminmax(add(x, x, out=x))] == [6, 6]


@pytest.mark.gpu
def test_a_chain_on_a_side_stream_and_in_a_graph():
    x = torch.zeros(1 << 22, device="cuda")
    add(x, 0.0, out=x)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(4)
        add(x, 1.0, out=x)
    side.synchronize()
    square, other = x.view(2048, 2048), torch.empty(2048, 2048, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            add(square.T, 1.0, out=other)
            add(other, 1.0, out=square)
    graph.replay()
    assert (x == 45).all()


def test_a_write_is_seen_by_autograd(device):
    leaf, x = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    for _ in range(2):
        loss = (leaf * x).sum()
        add(x, x, out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torch_compile_runs_it_between_graphs():
    assert (
        torch.compile(lambda x: add(x * 2, tw.fill_(x.clone(), 200)) + 1, backend="eager")(torch.ones(2)).tolist()
        == [203] * 2
    )


def test_bad_arguments_are_refused_and_nothing_is_written(device):
    kind = Kind(device)
    a, out, pair = kind.integers(4, 6), kind.out(4, 6), tw.elementwise(lambda x: (x, x))
    for builtin, words, call in [
        (ValueError, r"inputs\[1\] has shape \(5,\)", lambda: add(a, kind.ones(5))),
        (ValueError, r"does not broadcast to \(4, 6\) of out", lambda: add(a, kind.ones(2, 4, 6), out=out)),
        (ValueError, "overlaps inputs", lambda: add(out[:-1], 1, out=out[1:])),
        (ValueError, "overlaps inputs", lambda: add(out[0], a, out=out)),
        (ValueError, "overlap each other", lambda: add(a, a, out=out[0].expand(4, 6))),
        (ValueError, r"out\[1\] overlaps out\[0\]", lambda: pair(a, out=(out, out))),
        (ValueError, "returns 2 values, and out has 1", lambda: pair(a, out=out)),
        (ValueError, "returns 2 values, and out_dtype names 1", lambda: pair(a, out_dtype=("int8",))),
        (ValueError, "17 inputs", lambda: add(*[a] * 17)),
        (ValueError, "0 outputs", lambda: add(a, a, out=())),
        (ValueError, "kernel is 'fast'", lambda: add(a, a, kernel="fast")),
        (TypeError, "out holds None", lambda: pair(a, out=(out, None))),
        (TypeError, "cannot hold a float32", lambda: add(a, a, out=out.view(torch.int32))),
        (TypeError, "out is float32, and out_dtype is float16", lambda: add(a, a, out=out, out_dtype="float16")),
        (TypeError, r"inputs\[1\] is None", lambda: add(a, None, out=out)),
        (TypeError, "neither an array nor a number", lambda: add(a, [1], out=out)),
        (TypeError, "must be an array", lambda: add(1, 2)),
        (TypeError, "out is of type int", lambda: add(a, a, out=3)),
        (TypeError, "must be a function", lambda: tw.elementwise("relu")),
        (RuntimeError, "needs a gradient", lambda: add(a.clone().requires_grad_(), 1, out=out)),
        (tw.CompileError, "must take 3 inputs", lambda: pair(a, a, a)),
        (tw.CompileError, "must return a number", lambda: tw.elementwise(lambda x: None)(a, out=out)),
        (tw.CompileError, "tuple of two or more", lambda: tw.elementwise(lambda x: (x,))(a, out=out)),
        (tw.CompileError, "never sees a row", lambda: tw.elementwise(lambda x: x / sum(x))(a, out=out)),
        (tw.CompileError, "cannot be compiled", lambda: tw.elementwise(torch.relu)(a, out=out)),
    ]:
        with refused(builtin, words):
            call()
    assert_untouched(out)


def test_none_among_the_outputs_is_refused_on_a_warm_call_too():
    x = torch.ones(4)
    assert add(x, 1).tolist() == [2] * 4
    with refused(TypeError, "out holds None"):
        add(x, 1, out=[None])


def test_an_operator_fuses_into_another_function():
    x, slope = np.array([-2, 3], np.float32), [2]
    leaky = tw.elementwise(lambda x: x if x > 0 else x * slope[0])
    outer = tw.elementwise(lambda x: add(leaky(x), 1))
    assert outer(x).tolist() == [-3, 4]
    slope[0] = 4
    assert outer(x).tolist() == [-7, 4]
    assert tw.matmul(x, np.eye(2, dtype=np.float32), epilogue=leaky).tolist() == [-8, 3]
