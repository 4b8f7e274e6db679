"""Softmax, the norms and cross-entropy."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import LAYOUTS, Kind, assert_as_accurate, assert_untouched, exact, generator, kinds, refused
from support.rows import assert_close

NAN, INF = math.nan, math.inf

# Ours and PyTorch's, of x and a weight.
PAIRS = {
    "softmax": (lambda x, w, **more: tw.softmax(x, **more), lambda x, w: x.softmax(-1)),
    "log_softmax": (lambda x, w, **more: tw.log_softmax(x, **more), lambda x, w: x.log_softmax(-1)),
    "rms_norm": (tw.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "layer_norm": (lambda x, w, **more: tw.layer_norm(x, w, w, **more), lambda x, w: F.layer_norm(x, w.shape, w, w)),
}
each_function = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)


def classes(count, *shape, device):
    return torch.randint(count, shape, generator=generator(0)).to(device)


@each_function
@kinds(torch.bfloat16, torch.float32, gpu_only=[torch.float16, torch.float64])
def test_as_accurate_as_pytorch(kind, ours, theirs):
    for size, offset in (768, 0), (50257, 0), (768, 30):
        x, w = kind.normal(128, size, seed=0) * 3 + offset, kind.normal(size, seed=1)
        if kind.dtype is torch.float64:
            torch.testing.assert_close(ours(x, w), theirs(x, w), rtol=1e-12, atol=1e-13)
        else:
            assert_as_accurate(ours(x, w), theirs(x, w), theirs(exact(x), exact(w)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_every_operand(everywhere, layout):
    kind = Kind(everywhere)
    x, w, out = kind.integers(2, 9, 72, layout=layout), kind.integers(72, layout=layout), kind.out(2, 9, 72)
    assert tw.layer_norm(x, w, w, out=out) is out
    assert_close(out, F.layer_norm(exact(x), (72,), exact(w), exact(w)))
    assert_close(tw.softmax(out, out=x), exact(out).softmax(-1))


@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_softmax_over_any_axes_in_place(everywhere, axis):
    x = Kind(everywhere).integers(5, 6, 20)
    expected = exact(x).exp() / exact(x).exp().sum(axis, True)
    assert_close(tw.softmax(x, axis, out=x), expected)


@kinds(torch.bfloat16, torch.float32)
def test_masks_nan_and_infinity_in_a_softmax(kind):
    lowest = torch.finfo(kind.dtype).min
    rows = [[-INF, 0, 0], [-INF] * 3, [lowest] * 3, [lowest, -INF, 2], [INF, 0, 1], [NAN, 0, 1], [-lowest, 0, 0]]
    x = F.pad(torch.tensor(rows, dtype=kind.dtype, device=kind.device), (600, 0), value=-INF)
    assert_close(tw.softmax(x), x.float().softmax(-1))
    torch.testing.assert_close(tw.log_softmax(x), x.log_softmax(-1), equal_nan=True)


@kinds(torch.bfloat16, torch.float32)
def test_a_constant_row_normalizes_to_zero(kind):
    assert (tw.layer_norm(kind.ones(3, 768) * 100.1) == 0).all() and (tw.rms_norm(kind.ones(3, 8) * 0) == 0).all()


def test_a_residual_is_added_in_the_wider_dtype_and_may_be_updated_in_place(everywhere):
    x, residual = Kind(everywhere, torch.bfloat16).integers(9, 264), Kind(everywhere).normal(9, 264, seed=0)
    total = x + residual
    normed, summed = tw.add_rms_norm(x, residual)
    assert (normed.dtype, summed.dtype) == (torch.bfloat16, torch.float32) and torch.equal(summed, total)
    assert_close(normed, F.rms_norm(exact(total), (264,), eps=1e-6))
    assert tw.add_rms_norm(x, residual, out=(x, residual))[1] is residual
    assert torch.equal(x, normed) and torch.equal(residual, total)


def test_another_dtype_for_the_result(device):
    x = Kind(device, torch.bfloat16).integers(4, 40)
    result = tw.softmax(x, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_close(result, exact(x).softmax(-1))


@each_function
def test_empty_arrays(device, ours, theirs):
    for shape in (0, 8), (3, 0):
        assert ours(torch.empty(shape, device=device), torch.empty(shape[1], device=device)).shape == shape


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy(everywhere, reduction, smoothing):
    logits, target = Kind(everywhere).normal(9, 1003, seed=0) + 1000, classes(1003, 9, device=everywhere)
    target[::4] = -100
    settings = {"reduction": reduction, "label_smoothing": smoothing}
    assert_close(tw.cross_entropy(logits, target, **settings), F.cross_entropy(exact(logits), target.cpu(), **settings))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_float32_loss_of_bfloat16_logits(device, reduction):
    logits = Kind(device, torch.bfloat16).normal(6, 40, seed=0).requires_grad_()
    target, wide = torch.arange(6, device=device), exact(logits).detach().requires_grad_()
    loss = tw.cross_entropy(logits, target, reduction=reduction, out_dtype=torch.float32)
    expected = F.cross_entropy(wide, target.cpu(), reduction=reduction)
    assert loss.dtype == torch.float32
    assert_close(loss, expected)
    (loss * 1.001).sum().backward()  # bfloat16 would lose this factor.
    (expected * 1.001).sum().backward()
    assert logits.grad.dtype == torch.bfloat16
    assert_close(logits.grad, wide.grad)


def test_cross_entropy_along_another_axis_and_of_one_row(device):
    logits, target = Kind(device, torch.bfloat16).integers(3, 7, 16), classes(7, 3, 16, device=device)
    assert_close(tw.cross_entropy(logits, target.int(), axis=1), F.cross_entropy(exact(logits), target.cpu()))
    assert_close(tw.cross_entropy(logits[0, 0], target[0, 0]), F.cross_entropy(exact(logits[0, 0]), target[0, 0].cpu()))


def test_cross_entropy_of_masked_classes_and_of_nothing(device):
    logits, target = torch.tensor([[-INF, 0, 0]] * 2, device=device), torch.tensor([1, 0], device=device)
    assert_close(tw.cross_entropy(logits, target, reduction="none"), torch.tensor([math.log(2), INF]))
    assert tw.cross_entropy(logits, target * 0, ignore_index=0).isnan()
    assert tw.cross_entropy(logits[:0], target[:0], reduction="sum").item() == 0


@pytest.mark.gpu
def test_a_target_out_of_range_gives_nan_on_a_gpu():
    target = torch.tensor([0, 5, -1, 2**32], device="cuda")
    assert tw.cross_entropy(torch.ones(4, 5).cuda(), target, reduction="none").isnan().tolist() == [0, 1, 1, 1]


def test_numpy_arrays():
    x = np.array([[1, 1], [0, math.log(3)]])
    np.testing.assert_allclose(tw.softmax(x), [[0.5, 0.5], [0.25, 0.75]])
    np.testing.assert_allclose(tw.cross_entropy(x, np.array([0, 0]), reduction="sum"), math.log(8))


@pytest.mark.parametrize(
    ("call", "builtin", "words"),
    [
        (lambda x, t, out: tw.softmax(x.long(), out=out), TypeError, "x is int64; it must hold floats"),
        (lambda x, t, out: tw.softmax(x, out_dtype="int32"), TypeError, "cannot be int32"),
        (lambda x, t, out: tw.softmax(x[1:], out=x[:-1]), ValueError, "out overlaps x"),
        (lambda x, t, out: tw.rms_norm(x, x[:, 0], out=out), ValueError, r"weight has shape \(4,\); .* be \(6,\)"),
        (lambda x, t, out: tw.rms_norm(x, x[0], out=x), ValueError, "out overlaps weight"),
        (lambda x, t, out: tw.layer_norm(x, eps=-1, out=out), ValueError, "eps is -1"),
        (lambda x, t, out: tw.layer_norm(x, 2.0, out=out), TypeError, "weight is of type float"),
        (lambda x, t, out: tw.add_rms_norm(x, x[0]), ValueError, r"residual has shape \(6,\)"),
        (lambda x, t, out: tw.add_rms_norm(x, x, out=out), ValueError, "out must be a tuple of 2"),
        (lambda x, t, out: tw.add_rms_norm(x, x, out=(out, out)), ValueError, "summed overlaps out"),
        (lambda x, t, out: tw.cross_entropy(x, t + 3, out=out[0, 0]), ValueError, "outside 0 to 5, at position 3"),
        (lambda x, t, out: tw.cross_entropy(x, t[:3]), ValueError, r"target has shape \(3,\); for logits"),
        (lambda x, t, out: tw.cross_entropy(x, t[:, None]), ValueError, r"shape \(4, 1\); for logits .* be \(4,\)"),
        (lambda x, t, out: tw.cross_entropy(x.requires_grad_(), [0] * 4), RuntimeError, "target is not a tensor"),
        (lambda x, t, out: tw.softmax(x, out_dtype="flot"), TypeError, "out_dtype is flot"),
        (lambda x, t, out: tw.cross_entropy(x, x[:, 0]), TypeError, "target is float32; it must hold integers"),
        (lambda x, t, out: tw.cross_entropy(x[None], t[None]), ValueError, "say with axis="),
        (lambda x, t, out: tw.cross_entropy(x, t, reduction="avg"), ValueError, "reduction is 'avg'"),
        (lambda x, t, out: tw.cross_entropy(x, t, label_smoothing=2), ValueError, "it must be from 0 to 1"),
        (lambda x, t, out: tw.cross_entropy(x, t, out_dtype="int32"), TypeError, "out_dtype is int32; a loss needs"),
        (
            lambda x, t, out: tw.cross_entropy(x, t, out_dtype="float64", out=out[0, 0]),
            TypeError,
            "asked for is float64",
        ),
        (lambda x, t, out: tw.cross_entropy(x, t, ignore_index=0.5), TypeError, "ignore_index is 0.5"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_refused_by_name(call, builtin, words):
    kind = Kind("cpu")
    with refused(builtin, words):
        call(kind.integers(4, 6), torch.arange(4), out := kind.out(4, 6))
    assert_untouched(out)


@pytest.mark.parametrize("shapes", [[(4, 32)], [(4, 32), (4,)]], ids=str)
def test_a_norms_statistics_cannot_be_asked_for_through_out(shapes):
    x = torch.ones(4, 32)
    tw.rms_norm(x, out=torch.empty(4, 32))
    with pytest.raises(TypeError, match="out is of type tuple; it must be an array"):
        tw.rms_norm(x, out=tuple(map(torch.empty, shapes)))
