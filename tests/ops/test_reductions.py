"""`sum` and the other reductions, over any axes and layouts."""

import itertools
import math

import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import (
    LAYOUTS,
    Kind,
    assert_as_accurate,
    assert_equal,
    assert_untouched,
    assert_wrote,
    exact,
    kinds,
    options,
    refused,
)
from support.rows import assert_close

EXACT = {"sum": torch.sum, "amax": torch.amax, "amin": torch.amin}
NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 1), (0, 2), (2, 1), [0, 1, 2], None, ()], ids=str)
def test_any_axes(everywhere, axis):
    x = Kind(everywhere).integers(6, 5, 24)
    for keepdims in (False, True):
        assert_equal(tw.sum(x, axis, keepdims=keepdims), exact(x).sum(axis, keepdims))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1])
def test_any_layout_of_the_input_and_the_output(everywhere, layout, axis):
    kind = Kind(everywhere)
    for _ in range(2):
        x, out = kind.integers(40, 72, layout=layout), kind.out((72, 40)[axis], layout=layout)
        assert tw.sum(x, axis, out=out) is out
        assert_wrote(out, exact(x).sum(axis))


def test_reversed_and_repeated_elements():
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    for view, axis in itertools.product((x[::-1, ::-1], np.broadcast_to(x[:, :1], (6, 10))), (0, 1)):
        assert np.array_equal(tw.sum(view, axis), view.sum(axis))
    assert np.array_equal(tw.argmax(x[::-1, ::-1], 1), [0] * 6)


@kinds(torch.float16, torch.float64, torch.int8, torch.int64, torch.bool, gpu_only=[torch.uint8, torch.bfloat16])
def test_each_dtype(kind):
    x = kind.ones(5, 37).copy_(torch.randint(-3 * kind.dtype.is_signed, 4, (5, 37)))
    for name, theirs in EXACT.items():
        result = getattr(tw, name)(x, 1)
        assert result.dtype == theirs(x, 1).dtype and torch.equal(result, theirs(x, 1))


def test_promotion(device):
    x = torch.full((3,), 2**30, dtype=torch.int32, device=device)
    assert (tw.sum(x).dtype, tw.sum(x).item()) == (torch.int64, 3221225472)
    assert tw.sum(x, dtype=torch.int32).item() == 3221225472 - 2**32
    assert tw.sum(torch.full((4,), 0.75, device=device), dtype="int32").item() == 0
    assert tw.mean(x, dtype=torch.float64).item() == 2**30


def test_offsets_beyond_32_bits(device):
    rows = torch.empty(2**31 + 64, dtype=torch.int8, device=device).as_strided((3, 64), (2**30, 1))
    rows.copy_(torch.tensor([[1], [2], [3]]))
    assert tw.sum(rows, 1).tolist() == [64, 128, 192] and tw.argmax(rows).item() == 128


def test_empty_arrays(everywhere):
    e = torch.empty(3, 0, device=everywhere)
    assert tw.sum(e, 1).tolist() == [0, 0, 0] and tw.sum(e, 0).shape == (0,) and tw.sum(e).item() == 0
    assert tw.mean(e, 1).isnan().all() and tw.var(e, 1, correction=0).isnan().all() and tw.amax(e, 0).shape == (0,)
    for function in (tw.amax, tw.argmin):
        with refused(ValueError, r"needs elements, and x of shape \(3, 0\) has none along axes \(1,\)"):
            function(e, 1)


def test_a_0_d_array(device):
    x = torch.tensor(2.5, device=device)
    assert [tw.sum(x, axis).item() for axis in (None, 0, -1)] == [2.5] * 3 and tw.sum(x, 0, keepdims=True).shape == ()
    assert tw.argmax(x).item() == 0 and tw.var(x, correction=1).isnan() and tw.var(x, correction=0).item() == 0


def test_nan_and_infinity(everywhere):
    x = torch.tensor([[-3, NAN, 9, NAN], [-INF, -INF, -INF, -INF], [INF, 1, INF, -INF]], device=everywhere)
    for name in ("sum", "amax", "amin", "argmax", "argmin"):
        assert_equal(getattr(tw, name)(x, 1), exact(getattr(torch, name)(x, 1)))


def test_a_position_is_the_first_in_row_major_order(everywhere):
    x = torch.zeros(300, 70, device=everywhere).T
    x[2, 299] = x[3, 0] = x[69, 299] = 1
    assert tw.argmax(x).item() == 2 * 300 + 299 and tw.argmax(x, 0)[299].item() == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_badly_scaled_data_is_as_accurate_as_in_pytorch(device, axis):
    x = Kind(device).normal(2000, 1500, seed=0) + 1e4
    for ours, theirs in [
        (tw.sum(x, axis), lambda x: x.sum(axis)),
        (tw.mean(x, axis), lambda x: x.mean(axis)),
        (tw.var(x, axis, correction=1), lambda x: x.var(axis)),
    ]:
        assert_as_accurate(ours, theirs(x), theirs(exact(x)))


def test_the_variance_of_a_constant_is_zero(everywhere):
    """The square of a large constant's rounding error overflows."""
    x = torch.tensor([[0.1], [1e30], [-3.3e27], [7.7e33]], device=everywhere).repeat(1, 777)
    assert (tw.var(x, 1, correction=0) == 0).all() and (tw.layer_norm(x) == 0).all()


def test_a_long_sum_repeats_bit_for_bit(device):
    x = Kind(device).normal(1 << 21, seed=0)
    assert len({tw.sum(x).item() for _ in range(50)}) == 1
    assert_close(tw.sum(x.abs()), exact(x).abs().sum())


@pytest.mark.parametrize("size", [4096, 4099])
def test_a_row_need_not_depend_on_the_others(everywhere, size):
    x = Kind(everywhere).normal(300, size, seed=0)
    with options(batch_invariant=True):
        assert torch.equal(tw.sum(x[1:2], 1), tw.sum(x, 1)[1:2])


def test_long_columns_stay_accurate_under_batch_invariance(everywhere):
    x = torch.full((100000, 2), 0.1, device=everywhere)
    with options(batch_invariant=True):
        assert_close(tw.sum(x, 0), exact(x).sum(0))


def test_an_axis_is_read_at_the_call():
    x, axis, axes = torch.ones(2, 2, requires_grad=True), torch.tensor(0), [0]
    total, data = tw.sum(x, axes), torch.tensor([[1.0, 2], [3, 4]])
    axes[0] = 1
    assert torch.autograd.grad(total, x, data[0])[0].tolist() == [[1, 2], [1, 2]]
    assert [tw.sum(data, axis.fill_(i)).tolist() for i in (0, 1)] == [[4, 6], [3, 7]]
    assert tw.sum(data, np.array(1)).tolist() == [3, 7]
    for equal_to_one in True, 1.0:
        with refused(TypeError, "it must be an integer"):
            tw.sum(data, equal_to_one)


def test_positions_in_a_narrower_dtype(device):
    x = torch.arange(129.0, device=device, requires_grad=True)
    position = tw.argmax(x[:128], dtype="int8")
    assert (position.dtype, position.item()) == (torch.int8, 127)
    with refused(TypeError, "may be from 0 to 128, which int8 cannot hold"):
        tw.argmax(x, dtype="int8")


def test_many_row_counts_share_a_few_kernels():
    def chosen(rows):
        x = tw.ArraySpec((rows, 4096), "bfloat16")
        return tw.find_kernels(tw.ReductionArguments("softmax", x, x, axis=1), cc=90)[0].metadata.name

    assert len(set(map(chosen, range(1, 600, 7)))) <= 3


@pytest.mark.parametrize(
    ("call", "builtin", "words"),
    [
        (lambda x, out: tw.sum(x, 2, out=out), ValueError, "axis is 2, and x has 2 axes"),
        (lambda x, out: tw.sum(x, (1, -1), out=out), ValueError, "names an axis twice"),
        (lambda x, out: tw.sum(x, "rows", out=out), TypeError, "axis is 'rows'"),
        (lambda x, out: tw.sum(x, {1}, out=out), TypeError, "axis is {1}"),
        (lambda x, out: tw.sum(x, np.array([0, 1]), out=out), TypeError, "axis is array"),
        (lambda x, out: tw.amax(x.long(), 1, out=out.view(torch.int32)), TypeError, "which int32 cannot hold"),
        (lambda x, out: tw.sum(x, 0, out=out), ValueError, r"out has shape \(4,\), and the result has \(6,\)"),
        (lambda x, out: tw.sum(x, 1, keepdims=True, out=out), ValueError, r"the result has \(4, 1\)"),
        (lambda x, out: tw.sum(x, 1, dtype="float16", out=out), TypeError, "out is float32, and the dtype asked"),
        (lambda x, out: tw.sum(x, 1, out=x[:, 0]), ValueError, "out overlaps x"),
        (lambda x, out: tw.sum(x, 1, out=out[:1].expand(4)), ValueError, "overlap each other"),
        (lambda x, out: tw.amax(x, 1, out=out.view(torch.int32)), TypeError, "cannot hold a float32 result"),
        (lambda x, out: tw.argmax(x, 1, out=out), TypeError, "out is float32; it must hold integers"),
        (lambda x, out: tw.mean(x.int(), 1), TypeError, "x is int32; pass a float dtype="),
        (lambda x, out: tw.var(x.int(), 1, correction=0, out=out), TypeError, "x is int32; it must hold floats"),
        (lambda x, out: tw.var(x, 1, correction=None, out=out), TypeError, "correction is None"),
        (lambda x, out: tw.sum([1.0, 2.0]), TypeError, "x is of type list"),
        (lambda x, out: tw.ReductionArguments("prod", x, out, axis=1), ValueError, "'prod'; it must be one of sum"),
        (lambda x, out: tw.ReductionArguments("sum", x, out, axis=1, eps=1), TypeError, "sum takes x, not eps"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_refused_by_name(call, builtin, words):
    kind = Kind("cpu")
    with refused(builtin, words):
        call(kind.integers(4, 6), out := kind.out(4))
    assert_untouched(out)


def test_arguments_that_differ_only_in_their_axis_do_not_share_a_plan():
    x, out = Kind("cpu").integers(16, 16), torch.empty(16)
    along, across = (tw.ReductionArguments("sum", x, out, axis=axis) for axis in (1, 0))
    kernel = tw.find_kernels(along, filter=lambda x: "scalar" in x.name)[0]
    kernel.run(along)
    assert_equal(out, exact(x).sum(1))
    with refused(ValueError, "cannot run these arguments"):
        kernel.run(across)


def test_a_saved_artifact_serves_other_sizes(device, tmp_path):
    def problem(rows, size):
        x = Kind(device).integers(rows, size)
        return x, (out := x.new_empty(rows)), tw.ReductionArguments("sum", x, out, axis=1)

    *_, arguments = problem(64, 4096)
    kernel = tw.find_kernels(arguments, filter=lambda x: "split" in x.name)[0]
    kernel.compile(arguments).save(tmp_path / "sum.bin")
    x, out, arguments = problem(3, 1 << 16)
    kernel.run(arguments, tw.Artifact.load(tmp_path / "sum.bin"))
    assert_equal(out, exact(x).sum(1))
