"""Each of the GPU's convolutions on exact data, what the compiler makes of it, and the choice among them."""

import itertools
import random

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm
from tilewright.kernels.conv.readers import Divisor

from support.catalog_kernels import named
from support.compiled import assert_in_bounds, assert_lean
from support.convolutions import Case, convolved, last, layer, random_cases, stand_in
from support.matmuls import Kind, assert_equal, assert_wrote, options, refused

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

NAMES = sorted(kernel.metadata.name for kernel in tw.find_kernels(layer(128, 28), cc=90))
PLAIN, SLIDING = "conv_hopper_pingpong_128x128_cluster2", "conv_hopper_pingpong_256x64_cluster2_sliding"
LINES, ELEMENTS, THIN = "conv_ampere_64x64", "conv_ampere_128x64_any", "conv_portable_128x4"
QUICK = {PLAIN, SLIDING, LINES, ELEMENTS, THIN}
QUICK |= {"conv_hopper_pingpong_192x128_cluster2", "conv_hopper_pingpong_128x64_32B"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


each_name = pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in NAMES])


@pytest.fixture
def kind(hopper):
    return Kind(hopper, torch.bfloat16)


def cases_for(name, axes, count):
    channels = (1, 3, 20) if name.endswith("any") or "portable" in name else (8, 24, 72)
    filters = (1, 5) if name == THIN else (8, 72)
    groups = (1,) if "hopper" in name else (1, 1, 3)
    return random_cases(f"{name} {axes}", count, axes, channels, filters, groups, sliding="sliding" in name)


@each_name
def test_several_tiles_with_tails(name, kind):
    """The number of tiles is odd, so one block of a cluster has no pixels."""
    channels = 72 if "hopper" in name else 8
    Case((5, channels, 9, 13), (8 if name == THIN else 136, channels, 3, 3), {"padding": 1}).check(kind, name)


@each_name
def test_random_windows(name, kind):
    for case in cases_for(name, 2, 6 if "hopper" in name else 2):
        case.check(kind, name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", sorted(QUICK))
def test_many_random_windows(name, axes, kind):
    for case in cases_for(name, axes, 20):
        case.check(kind, name)


@pytest.mark.parametrize(("name", "axes"), [(SLIDING, 1), (PLAIN, 3), slow(ELEMENTS, 3)])
def test_one_and_three_spatial_axes(name, axes, kind):
    for case in cases_for(name, axes, 3):
        case.check(kind, name)


@pytest.mark.parametrize("name", [PLAIN, slow(SLIDING), slow(LINES)])
def test_a_weight_in_the_default_layout_is_packed(name, kind):
    Case((2, 24, 7, 9), (40, 24, 2, 3), {"padding": 1}).check(kind, name, (True, False, True))


@pytest.mark.parametrize("name", [ELEMENTS, slow(THIN)])
@pytest.mark.parametrize("layouts", [(False, False, False), slow((False, True, True)), slow((True, False, True))])
def test_the_gathering_kernels_take_any_layout(name, layouts, kind):
    for case in cases_for(name, 2, 2):
        case.check(kind, name, layouts)


@pytest.mark.parametrize("name", [PLAIN, SLIDING, slow(LINES), ELEMENTS])
def test_a_nan_reaches_only_the_results_of_its_group_and_window(name, kind):
    x, weight, bias = last(kind.integers, 2, 128, 6, 7), last(kind.integers, 16, 64, 3, 3), kind.integers(16)
    x[0, 64, 5, 6] = x[1, 63, 2, 0] = torch.nan
    expected = convolved(x, weight, bias, padding=1, groups=2)
    assert expected.isnan().sum() == 8 * (4 + 6)
    assert_equal(tw.conv(x, weight, bias, padding=1, groups=2, kernel=name), expected)


@pytest.mark.parametrize("name", [slow(PLAIN), SLIDING])
def test_a_residual_is_updated_in_place(name, kind):
    x, weight = last(kind.integers, 3, 16, 9, 13), last(kind.integers, 72, 16, 3, 3)
    out = last(kind.out, 3, 72, 9, 13).copy_(last(kind.integers, 3, 72, 9, 13))
    expected = convolved(x, weight, padding=1) + out.cpu()
    tw.conv(x, weight, padding=1, epilogue=lambda acc, skip: acc + skip, epilogue_args=(out,), out=out, kernel=name)
    assert_wrote(out, expected)


@pytest.mark.parametrize("name", [PLAIN, slow(SLIDING), slow(LINES)])
def test_an_output_within_a_border(name, kind):
    """Its pixels do not merge, so each scanline is a matmul of its own."""
    x, weight = last(kind.integers, 2, 16, 3, 9), last(kind.integers, 8, 16, 3, 3)
    out = last(kind.out, 2, 8, 5, 11)[:, :, 1:-1, 1:-1]
    assert_wrote(tw.conv(x, weight, padding=1, out=out, kernel=name), convolved(x, weight, padding=1))


@pytest.mark.parametrize("name", [PLAIN, slow(SLIDING), slow(LINES), slow(ELEMENTS)])
def test_swiglu(name, kind):
    x, weight, bias = last(kind.integers, 2, 8, 5, 7), last(kind.integers, 144, 8, 3, 3), kind.integers(144)
    gate, up = convolved(x, weight, bias, padding=1).chunk(2, 1)
    result = tw.conv(x, weight, bias, padding=1, activation="swiglu", kernel=name)
    torch.testing.assert_close(result.cpu().double(), torch.nn.functional.silu(gate) * up, rtol=2**-7, atol=0.1)


@pytest.mark.parametrize("name", [PLAIN, slow(LINES), slow(ELEMENTS)])
@pytest.mark.parametrize("dtype", [torch.int8, slow(torch.float16), slow(torch.float32)], ids=str)
def test_other_dtypes(name, dtype, hopper):
    case = Case((2, 48, 6, 9), (24, 48, 3, 2), {"padding": 1, "stride": (2, 1)})
    with options(allow_tf32=True):
        case.check(Kind(hopper, dtype), name, out_dtype=torch.int32 if dtype is torch.int8 else None)


def test_a_warm_call_patches_the_addresses_of_its_maps(kind):
    """On a GPU only the first of each weight's layout is planned. All the arrays stay alive, so they lie apart."""
    calls = [
        (last(kind.integers, 2, 64, 6, 7), make(64, 64, 3, 3), kind.integers(64))
        for make in (kind.integers, lambda *shape: last(kind.integers, *shape))
        for _ in range(3)
    ]
    results = [tw.conv(*call, padding=1, kernel=PLAIN) for call in calls]
    for call, result in zip(calls, results, strict=True):
        assert_equal(result, convolved(*call, padding=1))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case((1, 8, 3, 30), (8, 8, 1, 2), {"stride": 9}), "element_strides"),
        (Case((1, 8, 1, 3), (8, 8, 1, 1), {"padding": (0, 129)}), "corner"),
        (Case((1, 8, 1, 20), (8, 8, 1, 2), {"padding": (0, 128), "dilation": 256}), "last tap lies 256"),
        (slow(Case((1, 8, 2, 2, 4), (8, 8, 1, 1, 2), {"padding": (0, 0, 16), "dilation": 32}), "last tap lies 32")),
        (Case((1, 24, 3, 3), (24, 8, 3, 3), {"groups": 3}), "reach past the 8 of a group"),
    ],
)
def test_what_an_im2col_map_cannot_do_falls_to_another_kernel(case, words, kind):
    with refused(ValueError, words):
        case.check(kind, PLAIN)
    case.check(kind)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 8, 3, 30), (8, 8, 1, 2), {"stride": 8}),
        Case((1, 8, 1, 20), (8, 8, 1, 2), {"padding": (0, 127), "dilation": 255}),
        Case((1, 8, 2, 2, 4), (8, 8, 1, 1, 2), {"padding": (0, 0, 15), "dilation": 31}),
    ],
)
def test_an_im2col_map_at_its_limits(case, kind):
    case.check(kind, PLAIN)


def test_a_composition_runs_as_a_convolution(kind):
    own = gemm.Composition((64, 32, 32), gemm.AsyncStrided(), gemm.SyncCyclic(), gemm.DoubleBuffered(), gemm.MmaTile())
    case = Case((2, 16, 6, 7), (24, 16, 3, 3), {"padding": 1})
    case.check(kind, own)
    with refused(ValueError, "does not split K"):
        case.check(kind, gemm.Composition(own.block, own.a, own.b, own.mainloop, own.tile, gemm.SplitK()))


@pytest.mark.hopper
@pytest.mark.parametrize(("channels", "size"), [(64, 56), (128, 28), (256, 14), (512, 7)])
def test_a_layer_that_fills_the_device(channels, size):
    kind = Kind("cuda", torch.bfloat16)
    x, weight = last(kind.integers, 67, channels, size, size), last(kind.integers, channels, channels, 3, 3)
    bias = kind.integers(channels)
    expected = torch.nn.functional.conv2d(x.double(), weight.double(), bias.double(), padding=1).round()
    assert torch.equal(tw.conv(x, weight, bias, padding=1), expected.bfloat16())


@each_name
def test_nothing_spills(name):
    vector, residual = stand_in(1, 128, 1, 1), stand_in(256, 128, 28, 28)
    arguments = layer(128, 28, epilogue=lambda x, b, r: tw.math.relu(x + b + r), epilogue_args=(vector, residual))
    (compiled,) = named(arguments, name, cc=90).compile(arguments).live_form
    assert_lean(compiled)


@pytest.mark.hopper
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["conv_hopper", "conv_ampere", "conv_portable"])
def test_no_access_is_out_of_bounds(family, tmp_path):
    script = f"""
def last(*shape):
    return ones(*shape).movedim(-1, 1)

for weight in (lambda: last(40, 3, 3, 24), lambda: ones(40, 24, 3, 3)):
    x, out = last(3, 9, 13, 24), last(3, 9, 13, 40)
    run_all(lambda: tw.ConvArguments(x, weight(), out, bias=ones(40), padding=1), {family!r})
"""
    assert_in_bounds(script, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cc", "words"),
    [
        (lambda: layer(64, 56), 90, "hopper_pingpong_256x64"),
        (lambda: layer(512, 7), 90, "hopper_pingpong"),
        (lambda: layer(128, 28), 86, "ampere_128x128"),
        (lambda: layer(100, 28), 90, "_any"),
        (lambda: layer(128, 28, dtype="float32"), 90, "portable"),
    ],
)
def test_the_choice_of_kernel(arguments, cc, words):
    assert words in tw.find_kernels(arguments(), cc=cc)[0].metadata.name


def test_a_depthwise_convolution_takes_the_thin_kernel():
    x = stand_in(64, 96, 56, 56)
    arguments = tw.ConvArguments(x, stand_in(96, 1, 3, 3), x, padding=1, groups=96)
    assert tw.find_kernels(arguments, cc=90)[0].metadata.name == THIN


def test_only_a_weight_that_must_be_packed_takes_a_workspace():
    x = stand_in(256, 256, 14, 14)
    for weight, nbytes in ((stand_in(256, 256, 3, 3), 0), (tw.ArraySpec((256, 256, 3, 3), "bfloat16"), 2 * 9 * 256**2)):
        arguments = tw.ConvArguments(x, weight, x, padding=1)
        kernel = tw.find_kernels(arguments, cc=90)[0]
        assert kernel.metadata.name.startswith("conv_hopper") and kernel.workspace_bytes(arguments) == nbytes


def test_the_batch_invariant_choice_does_not_go_by_the_batch():
    def chosen():
        return {tw.find_kernels(layer(64, 56, images), cc=90)[0].metadata.name for images in (1, 2, 7, 256)}

    assert len(chosen()) > 1
    with options(batch_invariant=True):
        assert len(chosen()) == 1


def test_a_divisor_is_exact_up_to_the_largest_number():
    @tw.kernel
    def quotients(numbers, out, *divisor):
        index = tw.lang.global_index()
        out[index] = Divisor(*(x.to(tw.lang.int32) for x in divisor)).divide(numbers[index])[0]

    chance, top = random.Random(0), 2**31 - 1
    near_powers = [2**power + step for power, step in itertools.product(range(1, 31), (-1, 0, 1))]
    for size in [*near_powers, top, *(chance.randint(1, 10**5) for _ in range(50))]:
        numbers = torch.tensor([0, size - 1, size, top // size * size - 1, top // size * size, top], dtype=torch.int32)
        quotients.launch(numbers, out := torch.empty_like(numbers), *Divisor.of(size), grid=6, block=1)
        assert torch.equal(out, numbers // size), size
