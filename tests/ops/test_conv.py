"""`tw.conv` as a user calls it."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw

from support.convolutions import Case, convolved, last, random_cases, stand_in
from support.matmuls import (
    Kind,
    assert_as_accurate,
    assert_equal,
    assert_untouched,
    assert_wrote,
    each_kernel,
    exact,
    options,
    refused,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

HOST = Kind("cpu")


@each_kernel
@pytest.mark.parametrize(
    ("axes", "count"), [(2, 3), *(pytest.param(x, 12, marks=pytest.mark.exhaustive) for x in (1, 2, 3))]
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_random_convolutions(axes, count, channels_last, kind):
    for case in random_cases(axes, count, axes, (3, 40), (20,), (1, 1, 2)):
        case.check(kind, None, (channels_last,) * 3)


@each_kernel
def test_long_lines_and_depthwise_filters(kind):
    Case((2, 3, 70), (20, 3, 5), {"stride": 2, "padding": 3}).check(kind, None, (False,) * 3)
    Case((2, 6, 4, 5, 6), (12, 1, 3, 3, 3), {"padding": 1, "groups": 6}).check(kind, None, (True, False, True))


@pytest.mark.parametrize(
    ("axes", "x_last", "weight_last", "batched"),
    [
        pytest.param(*case, marks=() if case == (2, False, True, False) else pytest.mark.exhaustive)
        for case in itertools.product((1, 2), *[(False, True)] * 3)
    ],
)
def test_the_result_has_pytorchs_strides(axes, x_last, weight_last, batched):
    x, weight = torch.ones(2, 4, *[5] * axes), torch.ones(6, 4, *[3] * axes)
    x, weight = (last(torch.ones, *y.shape) if flag else y for y, flag in ((x, x_last), (weight, weight_last)))
    x = x if batched else x[0]
    theirs, ours = getattr(torch.nn.functional, f"conv{axes}d")(x, weight), tw.conv(x, weight)
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


@each_kernel
@pytest.mark.parametrize("layout", ["offset", "stepped", pytest.param("odd_pitch", marks=pytest.mark.exhaustive)])
def test_any_strides(layout, kind):
    """After an aligned call of the same shapes, whose plan must not be taken."""
    for own in ("dense", layout):
        x, weight = last(kind.integers, 2, 8, 5, 6, layout=own), last(kind.integers, 8, 8, 3, 2, layout=own)
        bias, out = kind.integers(8, layout=own), last(kind.out, 2, 8, 5, 7, layout=own)
        assert_wrote(tw.conv(x, weight, bias, padding=1, out=out), convolved(x, weight, bias, padding=1))


def test_numpy_arrays_reversed_and_broadcast():
    x, weight = HOST.integers(2, 3, 6, 7), HOST.integers(1, 3, 2, 3).expand(4, 3, 2, 3)
    flipped = np.broadcast_to(weight[:1].numpy()[:, :, ::-1], weight.shape)
    result = tw.conv(x.numpy()[..., ::-1], flipped, 2, stride=np.int64(2), padding=[1])
    assert_equal(torch.from_numpy(result), convolved(x.flip(3), weight.flip(2), stride=2, padding=1) + 2)


@each_kernel
def test_an_epilogues_arguments_broadcast_against_the_result(kind):
    x, weight, bias = last(kind.integers, 2, 16, 5, 6), last(kind.integers, 16, 8, 3, 3), kind.integers(16)
    extras = kind.integers(16, 1, 1), kind.integers(2, 16, 5, 6), kind.integers(5, 1), 2
    first, second = tw.conv(
        *(x, weight, bias),
        padding="same",
        groups=2,
        activation="relu",
        epilogue=lambda acc, scale, skip, row, number: (acc * scale + skip + row + number, acc),
        epilogue_args=extras,
        out_dtype=(torch.float32, kind.dtype),
    )
    activated, (scale, skip, row) = convolved(x, weight, bias, padding=1, groups=2).relu(), map(exact, extras[:3])
    assert_equal(first, activated * scale + skip + row + 2)
    assert_equal(second, activated)
    assert first.dtype is torch.float32 and first.is_contiguous(memory_format=torch.channels_last)


@each_kernel
def test_empty_arrays(kind):
    assert tw.conv(kind.ones(0, 8, 5, 5), kind.ones(4, 8, 3, 3)).shape == (0, 4, 3, 3)
    assert tw.conv(kind.ones(2, 8, 5, 5), kind.ones(0, 8, 3, 3)).shape == (2, 0, 3, 3)
    for x in (kind.ones(2, 0, 5, 5), kind.ones(2, 8, 0, 5)):
        result = tw.conv(x, kind.ones(4, x.shape[1], 1, 3), 2 * kind.ones(4), padding=1)
        assert result.shape == (2, 4, x.shape[2] + 2, 5) and (result == 2).all()


def test_offsets_beyond_32_bits(device):
    x = torch.empty(2**31 + 2**12, dtype=torch.int8, device=device).as_strided((3, 16, 4), (2**30, 1, 16))
    for image in range(3):
        x[image] = image + 1
    result = tw.conv(x, x.new_ones(8, 16, 1))
    assert result.dtype is torch.int32 and result.flatten(1).unique(dim=1).tolist() == [[16], [32], [48]]


@pytest.mark.parametrize("data", ["normal", "one-sided", "outliers"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accuracy(data, dtype, device):
    kind = Kind(device, dtype)
    x, weight = last(kind.normal, 4, 128, 12, 12, seed=1), last(kind.normal, 64, 128, 3, 3, seed=2)
    if data == "one-sided":
        x, weight = x.relu(), weight.abs()
    elif data == "outliers":
        x[:, ::37] *= 200
    patches = torch.nn.functional.unfold(x, 3, padding=1)  # cuDNN would round float32 to TF32
    theirs = (weight.flatten(1) @ patches).unflatten(2, (12, 12))
    assert_as_accurate(tw.conv(x, weight, padding=1), theirs, convolved(x, weight, padding=1))


def test_windows_and_sizes_share_one_kernel():
    def run(size, taps, **moves):
        tw.conv(HOST.ones(2, 3, size, size), HOST.ones(5, 3, taps, taps), kernel="conv_portable_4x32", **moves)

    run(5, 3)
    with options(on_compile="error"):
        for size, taps, step in itertools.product((9, 20), (2, 4), (1, 2)):
            run(size, taps, stride=step, padding=taps, dilation=step)


def test_a_saved_artifact_runs_any_window(device, tmp_path):
    kind = Kind(device)
    x, weight, bias, out = kind.integers(2, 3, 9, 9), kind.integers(5, 3, 3, 3), kind.integers(5), kind.out(2, 5, 7, 7)
    windows = {"stride": 1, "padding": 0}, {"stride": 2, "padding": 3}  # of one shape, which must not share a plan
    each = [tw.ConvArguments(x, weight, out, bias=bias, **window) for window in windows]
    kernel = tw.explain(each[0]).chosen
    kernel.compile(each[0]).save(tmp_path / "conv")
    artifact = tw.Artifact.load(tmp_path / "conv")
    for arguments, window in zip(each, windows, strict=True):
        kernel.run(arguments, artifact)
        assert_wrote(out, convolved(x, weight, bias, **window))


def test_sizes_beyond_32_bits_are_refused():
    x = stand_in(2**12, 8, 2**10, 2**10)
    reasons = tw.explain(tw.ConvArguments(x, stand_in(8, 8, 1, 1), x), cc=90)
    assert reasons.chosen is None and "does not fit in 32 bits" in reasons.reasons["conv_portable_32x32"]


@pytest.mark.gpu
def test_a_graph_of_an_unseen_shape_replays_on_new_values():
    kind, graph = Kind("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    x, weight = last(kind.integers, 3, 64, 11, 5), kind.integers(64, 64, 3, 3)  # which is packed in a workspace
    with torch.cuda.graph(graph):
        result = tw.conv(x, weight, padding=1)
    for _ in range(2):
        x.copy_(kind.integers(*x.shape)), weight.copy_(kind.integers(*weight.shape))
        graph.replay()
        assert_equal(result, convolved(x, weight, padding=1))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": 1.0}, TypeError, "stride is 1.0"),
        ({"stride": (True, 1)}, TypeError, "stride is True"),
        ({"stride": (1, 1, 1)}, ValueError, "one for each of 2 spatial axes"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "'same' needs a stride of 1"),
        ({"dilation": ()}, ValueError, r"dilation is \(\)"),
        ({"dilation": 3}, ValueError, r"filter spans \(7, 7\)"),
        ({"groups": 2}, ValueError, "has 4 channels, and weight .* takes 8"),
        ({"groups": (1,)}, TypeError, "groups is"),
        ({"groups": 4, "weight": (6, 1, 3, 3)}, ValueError, "6 filters, which groups=4 does not divide"),
        ({"groups": 2, "weight": (6, 2, 3, 3), "activation": "swiglu"}, ValueError, "swiglu needs one group"),
        ({"weight": (6, 4)}, ValueError, "1 to 3 spatial axes"),
        ({"weight": (6, 4, 0, 3)}, ValueError, "must not be empty"),
        ({"weight": torch.ones(6, 4, 3, 3).half()}, TypeError, "one dtype"),
        ({"x": (5, 5)}, ValueError, "must have 4 axes, or 3"),
        ({"x": (2, 4, 6, 5)}, ValueError, "out has shape"),
        ({"x": [1.0]}, TypeError, "x is of type list"),
        ({"bias": (3,)}, ValueError, r"bias has shape \(3,\); it must be \(6,\)"),
        ({"epilogue": max, "epilogue_args": [torch.ones(6)]}, ValueError, "does not broadcast"),
        ({"quantize": "int8"}, TypeError, "must be a tw.QuantFormat"),
        ({"kernel": "portable_4x32"}, ValueError, "conv_portable_4x32"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, words):
    out = HOST.out(2, 6, 3, 3)
    tw.conv(HOST.ones(2, 4, 5, 5), HOST.ones(6, 4, 3, 3), out=HOST.out(2, 6, 3, 3))  # a warm call must not hide them
    given = {"x": (2, 4, 5, 5), "weight": (6, 4, 3, 3)} | changes
    arrays = {name: HOST.ones(*given[name]) for name in ("x", "weight", "bias") if type(given.get(name)) is tuple}
    with refused(error, words):
        tw.conv(**given | arrays, out=out)
    assert_untouched(out)


def test_an_output_must_not_be_the_input():
    x = HOST.integers(2, 4, 5, 5)
    before = x.clone()
    with refused(ValueError, "out overlaps x"):
        tw.conv(x, HOST.ones(4, 4, 3, 3), padding=1, out=x)
    assert torch.equal(x, before)


def test_quantize_comes_last(device):
    x, weight = torch.ones(2, 4, 5, 5, device=device).half(), torch.ones(3, 4, 3, 3, device=device).half()
    fmt, bias = tw.QuantFormat("int8"), torch.tensor([-40.0, 28, 218], device=device)
    q = tw.conv(x, weight, bias, activation="relu", quantize=fmt)
    assert (q.shape, q.scales.item(), q.dequantize().dtype) == ((2, 3, 3, 3), 2, torch.float16)
    assert torch.equal(q.values.cpu(), torch.tensor([0, 32, 127], dtype=torch.int8)[:, None, None].expand(2, 3, 3, 3))
    assert tw.conv(x, weight, 91, out=q, quantize=fmt) is q and q.scales.item() == 1 and (q.values == 127).all()
    with pytest.raises(ValueError, match="returns 2 values"):
        tw.conv(x, weight, epilogue=lambda acc: (acc, acc), quantize=fmt)
