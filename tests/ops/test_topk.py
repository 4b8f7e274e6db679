"""`tw.topk`, against a stable sort."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import tilewright as tw

from support.gradients import assert_compiles_alike, leaves
from support.matmuls import generator, options, refused


def rows_of(size, dtype):
    """The rows are random, tied, equal, rising, and sprinkled with the dtype's extremes."""
    chance = generator(size)
    x = torch.randn(5, size, generator=chance, dtype=torch.float64) * (1 if dtype.is_floating_point else 30)
    x[1], x[2], x[3] = x[1].round() % 4, 0, x[3].sort().values
    x = x.to(dtype) if dtype.is_floating_point else x.long().to(dtype)
    if dtype is not torch.bool:
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        floats = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0] if dtype.is_floating_point else []
        extremes = torch.tensor([info.min, info.max, *floats], dtype=dtype)
        x[4, ::3] = extremes[torch.randint(len(extremes), x[4, ::3].shape, generator=chance)]
    return x


def check_topk(device, x, k):
    values, indices = tw.topk(x.to(device), k)
    expected = x.sort(descending=True, stable=True).indices[:, :k]
    assert indices.cpu().equal(expected), k
    bits = x.view(getattr(torch, f"int{8 * x.itemsize}"))
    assert values.cpu().view(bits.dtype).equal(bits.gather(1, expected)), k


@pytest.mark.parametrize(("size", "ks"), [(7, (1, 7)), (128, (8, 100)), (1001, (11, 700, 1001))])
def test_it_gives_the_start_of_a_stable_sort(everywhere, size, ks):
    for k in ks:
        check_topk(everywhere, rows_of(size, torch.float32), k)


def test_a_cluster_gives_the_start_of_a_stable_sort(hopper):
    x = rows_of(20000, torch.bfloat16)
    check_topk(hopper, x[[0, 1, 4]], 50)
    check_topk(hopper, x[:1], 4500)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("size", [30, 256, 1024, 5000, 50257, 128256, 262144, 300001])
def test_every_config_gives_the_start_of_a_stable_sort(everywhere, size):
    x = rows_of(size, torch.float32)
    for k in (1, 8, 50, 513, 2049, 20000):
        check_topk(everywhere, x, min(k, size))


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("repeats", [3, 7, 14])
def test_many_long_rows_give_the_start_of_a_stable_sort(hopper, repeats):
    for k in (50, 4500):
        check_topk(hopper, rows_of(9001, torch.float32).repeat(repeats, 1), k)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("size", [100, 9000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.uint8, torch.int64, torch.bool])
def test_every_dtype_gives_the_start_of_a_stable_sort(everywhere, dtype, size):
    for k in (9, size):
        check_topk(everywhere, rows_of(size, dtype), k)


def test_it_takes_any_axis_and_new_sizes_compile_nothing():
    x = np.random.default_rng(0).integers(0, 2**64, (4, 5, 6), np.uint64)
    values, indices = tw.topk(x, np.int64(2), 1, dtype="int32")
    assert indices.dtype == np.int32
    assert (values == np.sort(x, 1)[:, :-3:-1]).all()
    assert (values == np.take_along_axis(x, indices, 1)).all()
    assert tw.topk(x, 0)[1].shape == (4, 5, 0)
    with options(on_compile="error"):
        assert (tw.topk(x[:3, :4], 4, 1, dtype="int32")[0] == np.sort(x[:3, :4], 1)[:, ::-1]).all()


def test_the_gradient_goes_to_the_chosen_positions(device):
    (x,) = leaves(device, (3, 6, 2))
    assert gradcheck(lambda x: tw.topk(x, 2, 1)[0], (x,))
    tied = torch.ones(5, device=device, requires_grad=True)
    values, indices = tw.topk(tied, 2)
    assert not indices.requires_grad
    assert torch.autograd.grad(values.sum(), tied)[0].tolist() == [1, 1, 0, 0, 0]


def test_one_compiled_graph_serves_every_size_and_k(device):
    def model(x, k):
        values, _ = tw.topk(x, k)
        return values * tw.sample(x, x.new_full(x.shape[:1], 0.5), top_k=k, top_p=0.9)[:, None]

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, size, k in (("default", 9, 4), ("fail_on_recompile", 20, 7)):
        with torch.compiler.set_stance(stance):
            assert_compiles_alike(partial(compiled, k=k), partial(model, k=k), leaves(device, (3, size)))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"k": 301}, ValueError, "k is 301; it must be from 0 to 300"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"k": 1.0}, TypeError, "k is of type float; it must be an integer"),
        ({"axis": 2}, ValueError, "axis is 2, and x has 2 axes"),
        ({"axis": None}, TypeError, "axis is None; it must be an integer"),
        ({"x": np.zeros(())}, ValueError, "x has no axes"),
        ({"x": np.broadcast_to(np.zeros(1), 2**29 + 1)}, ValueError, "the limit is 536870912"),
        ({"dtype": "int8"}, TypeError, "from 0 to 299, which int8 cannot hold"),
        ({"out": np.zeros((2, 1))}, ValueError, "out must be a tuple of 2 arrays"),
        ({"out": (np.zeros((2, 1), np.float32), np.zeros((2, 1), int))}, TypeError, "it must be float64, as x is"),
        ({"out": (np.zeros((2, 1)), np.zeros((2, 1)))}, TypeError, "it must hold integers"),
    ],
)
def test_bad_input_is_refused(changes, kind, message):
    with refused(kind, message):
        tw.topk(**{"x": np.zeros((2, 300)), "k": 1} | changes)
