"""Tuning of quantized, grouped and convolution calls, which goes through what each operation says of itself."""

import itertools

import pytest
import torch

import tilewright as tw
import tilewright.torch
from tilewright.catalog.tuning import trial, winners
from tilewright.catalog.tuning.keys import rounded
from tilewright.kernels.gemm.grouped.arguments import OuterArguments
from tilewright.ops.matmul.ragged import grouped_outer
from tilewright.runtime import timing
from tilewright.runtime.call import host_integers

from support.catalog_kernels import registered
from support.convolutions import convolved, last
from support.grouped import FP8_BLOCKS, FP8_ROWS, ends_on, outer_reference, reference, scaled
from support.matmuls import Kind, assert_equal, assert_wrote, exact, options
from support.quantizing import dequantized
from support.tuning import entries

pytestmark = pytest.mark.filterwarnings("error:.*tun")

INT4 = tw.QuantFormat("int4", block=(1, 128), zero_points=True)
INT8_ROWS, INT8_BLOCKS = (tw.QuantFormat("int8", block=(1, columns)) for columns in (-1, 128))


# Each case gives an array function, its arguments class, the inputs, the keywords and the exact result.


def int4_weights(kind, m, n, k):
    values, blocks = (kind.integers(n, x, dtype=torch.uint8) for x in (k // 2, k // 128))
    w = tw.Quantized(values * 17, kind.ones(n, k // 128), INT4, zero_points=blocks)
    x = kind.integers(m, k)
    return tw.matmul, tw.GemmArguments, (x, w.mT), {}, exact(x) @ exact(dequantized(w)).T


def fp8_blocks(kind, m, n, k):
    (x, true_x), (w, true_w) = scaled(kind, FP8_ROWS, m, k), scaled(kind, FP8_BLOCKS, n, k)
    return tw.matmul, tw.GemmArguments, (x, w.mT), {}, true_x @ true_w.T


def int8_rows(kind, m, n, k):
    (x, true_x), (w, true_w) = scaled(kind, INT8_ROWS, m, k), scaled(kind, INT8_ROWS, n, k)
    return tw.matmul, tw.GemmArguments, (x, w.mT), {}, true_x @ true_w.T


def grouped(kind, m, n, k):
    x, w, ends = kind.integers(m, k), kind.integers(3, n, k).mT, ends_on(kind.device, [5, 5, m - 3])
    return tw.grouped_matmul, tw.GroupedArguments, (x, w, ends), {}, reference(x, w, ends)


def grouped_fp8(kind, m, n, k):
    (x, true_x), (w, true_w) = scaled(kind, FP8_ROWS, m, k), scaled(kind, FP8_BLOCKS, 3, n, k)
    ends = ends_on(kind.device, [5, 5, m - 3], torch.int64)
    return tw.grouped_matmul, tw.GroupedArguments, (x, w.mT, ends), {}, reference(true_x, true_w.mT, ends)


def grouped_along_k(kind, m, n, k):
    a, b, ends = kind.integers(k, m), kind.integers(k, n), ends_on(kind.device, [5, 5, k - 3])
    return grouped_outer, OuterArguments, (a, b, ends), {}, outer_reference(a, b, ends)


def conv(kind, m, n, k):
    x, weight = last(kind.integers, m // 32, 64, 8, 8), last(kind.integers, n, 64, 3, 3)
    return tw.conv, tw.ConvArguments, (x, weight), {"padding": 1}, convolved(x, weight, padding=1)


CASES = [int4_weights, fp8_blocks, int8_rows, grouped, grouped_fp8, grouped_along_k, conv]


def output_for(kind, expected):
    return last(kind.out, *expected.shape) if expected.dim() == 4 else kind.out(*expected.shape)


def check_tuning(case, kind, sizes, path):
    function, arguments, inputs, keywords, expected = case(kind, *sizes)
    out = output_for(kind, expected)
    with tw.autotune():
        assert_wrote(function(*inputs, out=out, **keywords), expected)
    (entry,) = entries(path).values()
    assert len(entry["microseconds"]) > 1
    assert all(time > 0 for time in entry["microseconds"].values())
    assert tw.find_kernels(arguments(*inputs, out, **keywords))[0].metadata.name == entry["kernel"]
    return entry


@pytest.fixture
def last_wins(monkeypatch):
    monkeypatch.setattr(timing, "medians", lambda samplers, _: {x: 1 / i for i, x in enumerate(samplers, 1)})


@pytest.mark.parametrize(
    "case", [int4_weights, grouped, grouped_along_k, conv, pytest.param(grouped_fp8, marks=pytest.mark.exhaustive)]
)
def test_on_the_host(case, path, last_wins, monkeypatch):
    monkeypatch.setattr(winners, "CANDIDATES", 2)
    entry = check_tuning(case, Kind("cpu"), (32, 32, 256), path)
    assert entry["kernel"] == list(entry["microseconds"])[-1]


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", [(32, 512, 1024), (512, 512, 1024)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("case", CASES)
def test_on_hopper(case, sizes, path):
    check_tuning(case, Kind("cuda", torch.bfloat16), sizes, path)


def check_trial(args):
    """A call in the simulator is never tuned, so this holds the trial itself."""
    microseconds, failures = trial.race(args, tw.find_kernels(args)[:4], lambda: None)
    assert not failures
    assert len(microseconds) > 1
    assert None not in microseconds.values()


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_hoppers_candidates_agree_in_the_simulator(case, last_wins):
    kind = Kind("cpu", torch.bfloat16)
    _, arguments, inputs, keywords, expected = case(kind, 32, 128, 256)
    with tw.simulate(multiprocessors=2):
        check_trial(arguments(*inputs, output_for(kind, expected), **keywords))


@pytest.mark.exhaustive
@pytest.mark.parametrize("fmt", [FP8_ROWS, INT8_BLOCKS], ids=str)
def test_quantized_results_agree_in_the_simulator(fmt, last_wins):
    kind = Kind("cpu", torch.bfloat16)
    x, w, out = kind.ones(128, 128), kind.ones(256, 128), tw.quantize(kind.ones(128, 256), fmt)
    with tw.simulate(multiprocessors=2):
        check_trial(tw.GemmArguments(x, w.T, out, activation="gelu"))


@pytest.mark.hopper
@pytest.mark.parametrize("fmt", [FP8_ROWS, INT8_BLOCKS], ids=str)
def test_a_quantized_result_on_hopper(fmt, path):
    kind = Kind("cuda", torch.bfloat16)
    x, w = kind.integers(512, 256), kind.integers(512, 256)
    untuned = tw.linear(x, w, activation="relu", quantize=fmt)
    with tw.autotune():
        tuned = tw.linear(x, w, activation="relu", quantize=fmt)
        tw.linear(x, w, activation="gelu", quantize=fmt)
    assert_equal(dequantized(tuned), dequantized(untuned))
    assert [key.endswith("result in 1x128 blocks") for key in entries(path)] == [True, True]


def test_a_trial_has_valid_ends_of_its_own(path, times, monkeypatch):
    seen = []

    class Spy(tw.catalog.Kernel):
        operation = tw.GroupedArguments

        @classmethod
        def generate_kernels(cls, args):
            yield cls(tw.KernelMetadata("spy", cls, {}))

        def compile(self, args):
            return tw.Artifact()

        def execute(self, args, artifact, stream, workspace):
            seen.append(host_integers(args.ends))

    monkeypatch.setattr(winners, "CANDIDATES", 1)
    kind, ends = Kind("cpu"), ends_on("cpu", [0, -1, 0, -1, 7, -1, 7, -1])[::2]
    with registered(Spy), tw.autotune():
        tw.grouped_matmul(kind.ones(100, 8), kind.ones(4, 8, 8), ends)
    assert seen[-1] == ends.tolist() == [0, 0, 7, 7]
    assert all(start < end for start, end in itertools.pairwise([0, *seen[0]]))
    assert seen[0][-1] == 100


def test_the_names_of_the_classes_stay_as_files_hold_them():
    kind = Kind("cpu")
    cases = (case(kind, 32, 32, 256)[1:] for case in (int4_weights, int8_rows, grouped_fp8, conv))
    built = (arguments(*inputs, output_for(kind, x), **keywords) for arguments, inputs, keywords, x in cases)
    assert [", ".join(args.tuning_class()) for args in built] == [
        "quantized float32 by int4:k:1x128n:zero_points, float32 to float32, 1 of 32x32x256, n128 t128 n128",
        "quantized int8 by int8, int8 to float32, 1 of 32x32x256, n128 t128 n128, scales",
        (
            "grouped, quantized float8_e4m3fn:1x128n by float8_e4m3fn:128x128n, float8_e4m3fn to float32, "
            "4 of 32x32x256, n128 t128 n128"
        ),
        (
            "conv to 8x8 taps 3x3 stride 1x1 padding 1x1 dilation 1x1 groups 1 channels inner, "
            "float32 to float32, 1 of 64x32x576, n128 t128 n128"
        ),
    ]


def test_a_convolution_is_not_tuned_under_batch_invariance(path):
    function, _, inputs, keywords, expected = conv(kind := Kind("cpu"), 32, 32, 256)
    with options(batch_invariant=True), tw.autotune():
        assert_wrote(function(*inputs, out=output_for(kind, expected), **keywords), expected)
    assert not path.exists()


def test_the_takeover_tunes_a_convolution(device, path, monkeypatch):
    monkeypatch.setattr(winners, "CANDIDATES", 2)
    _, _, (x, weight), keywords, expected = conv(
        Kind(device, torch.float32 if device == "cpu" else torch.half), 32, 32, 0
    )
    with tw.autotune(), tilewright.torch.use(include=["convolution"], device=device, force=True):
        result = torch.nn.functional.conv2d(x, weight, **keywords)
    assert_equal(result, expected)
    assert [key.startswith("conv") for key in entries(path)] == [True]


def test_a_call_with_no_groups_is_not_in_the_class_of_two():
    assert [rounded(size) for size in range(4)] == [0, 1, 2, 4]
