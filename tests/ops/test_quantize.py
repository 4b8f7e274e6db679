"""`quantize`, `dequantize`, and `quantize=` on the norms."""

import gc
import math
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import QuantFormat

from support.matmuls import LAYOUTS, Kind, assert_equal, assert_untouched, assert_wrote, exact, options, refused
from support.quantizing import (
    assert_guards_stand,
    assert_quantizes,
    assert_stands_for,
    dequantized,
    guarded,
    numbers,
    storage,
)

BLOCKS, ROWS = QuantFormat("float8_e4m3fn", (1, 128)), QuantFormat("int8", (1, -1))
TILES, GROUPS = QuantFormat("float8_e4m3fn", (128, 128)), QuantFormat("int4", (1, 32), zero_points=True)
SINGLE, COLUMNS = QuantFormat("float8_e5m2"), QuantFormat("int4", (-1, 1))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture
def kind(everywhere):
    return Kind(everywhere, torch.bfloat16)


@pytest.fixture
def plain(device):
    return Kind(device, torch.bfloat16)


def varied(kind, *shape):
    """Normal data, with outliers, one row that has no negative element, and one that has no positive one."""
    x = kind.normal(*shape, seed=1)
    x[..., ::37] *= 100
    if len(shape) > 1:
        x[..., 0, :].relu_()
        x[..., -1, :].clamp_(max=0)
    return x


@pytest.mark.parametrize(
    ("fmt", "shape"),
    [
        (BLOCKS, (2, 3, 416)),
        (ROWS, (5, 416)),
        (GROUPS, (5, 77)),
        (TILES, (130, 144)),
        (SINGLE, (2, 9, 48)),
        slow(COLUMNS, (2, 37, 21)),
        slow(QuantFormat("int4", (32, 1), packed_axis=-2), (2, 67, 9)),
        slow(QuantFormat("int4", (1, 96)), (2500,)),
        slow(QuantFormat("int4", (3, 5), zero_points=True), (2, 10, 33)),
        slow(QuantFormat("int4", (1, -1), zero_points=True), (3, 20001)),
        slow(QuantFormat("int8", (-1, -1)), (3, 40, 272)),
        slow(QuantFormat("int8", (1, 1024)), (3, 2064)),
        slow(SINGLE, ()),
    ],
    ids=str,
)
def test_quantizing_and_dequantizing_are_exact(kind, fmt, shape):
    x = varied(kind, *shape) if shape else kind.normal(seed=1)
    for _ in range(2):
        q = tw.quantize(x, fmt)
        assert (q.format, q.dtype.name, q.scales.shape) == (fmt, "bfloat16", fmt.scales_shape(shape))
        assert_quantizes(q, x)
        assert_stands_for(q, x)
        assert_equal(q.dequantize(), dequantized(q).float())
        x = x * 3


@pytest.mark.parametrize("fmt", [GROUPS, slow(TILES), slow(ROWS), slow(COLUMNS)], ids=str)
def test_any_layout_is_read_and_written_within_its_bounds(kind, fmt):
    for layout in LAYOUTS:
        x, q = kind.integers(6, 75, layout=layout), guarded(kind, fmt, (6, 75), layout)
        assert tw.quantize(x, fmt, out=q) is q
        assert_quantizes(q, x)
        assert_guards_stand(q.values, q.scales, q.zero_points)
        out = kind.out(6, 75, layout=layout)
        assert q.dequantize(out=out) is out
        assert_wrote(out, dequantized(q).float())


def test_int4_lies_low_half_first_and_signed_unless_it_has_zero_points():
    q = tw.quantize(np.array([[1, -2, 7, -7, 3]], np.float32), QuantFormat("int4", (1, -1)))
    assert (q.values.tolist(), q.scales.tolist(), q.shape) == ([[0xE1, 0x97, 0x03]], [[1]], (1, 5))
    q = tw.quantize(np.array([[-10, 20, 0, 2]], np.float32), GROUPS)
    assert (q.values.tolist(), q.scales.tolist(), q.zero_points.tolist()) == ([[0xF0, 0x65]], [[2]], [[5]])
    assert q.mT.dequantize().tolist() == [[-10], [20], [0], [2]]


@pytest.mark.parametrize(
    ("fmt", "shape"), [(BLOCKS, (6, 416)), (ROWS, (6, 416)), (GROUPS, (6, 77)), (TILES, (768, 144))]
)
def test_zeros_nan_infinity_and_extremes_concern_only_their_own_block(kind, fmt, shape):
    x, (rows, columns) = kind.normal(*shape, seed=2), [size if size > 0 else shape[1] for size in fmt.block]
    x[:rows] = 0
    x[rows, 3], x[2 * rows, 4], x[3 * rows, 5] = math.nan, math.inf, -math.inf
    x[4 * rows, :2] = torch.tensor([3.3e38, -3e38])
    x[5 * rows :] *= 1e-38
    q = tw.quantize(x, fmt)
    result, spoilt = exact(q.dequantize()), torch.zeros(shape, dtype=torch.bool)
    spoilt[rows : 4 * rows, :columns] = True
    assert torch.equal(result.isnan(), spoilt)
    assert (q.scales[0] == 1).all() and (result[:rows] == 0).all()
    assert q.scales[4:].isfinite().all() and (q.scales[5] == 2**-126).all()
    torch.testing.assert_close(dequantized(q)[4 * rows, :2], exact(x[4 * rows, :2]), rtol=0.07, atol=0)
    torch.testing.assert_close(dequantized(q)[5 * rows :], exact(x[5 * rows :]), rtol=0.07, atol=2**-127)


@pytest.mark.parametrize("fmt", [BLOCKS, ROWS, SINGLE, slow(COLUMNS)], ids=str)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_a_block_with_no_elements_has_the_scale_1(kind, fmt, shape):
    q = tw.quantize(kind.ones(*shape), fmt)
    assert q.scales.shape == fmt.scales_shape(shape) and (q.scales == 1).all()
    assert q.dequantize().shape == shape


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, slow(torch.float16)])
def test_a_narrow_scale_is_rounded_up_and_is_the_one_that_the_values_are_for(kind, scale_dtype):
    x = varied(kind, 9, 416)
    q = tw.quantize(x, ROWS, scale_dtype=scale_dtype)
    assert q.scales.dtype == scale_dtype and (exact(q.scales) * 127 >= exact(x).abs().amax(1, True)).all()
    assert_stands_for(q, x, slack=torch.finfo(scale_dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16), slow(torch.float64)])
@pytest.mark.parametrize("fmt", [BLOCKS, slow(GROUPS), slow(TILES)], ids=str)
def test_other_dtypes(everywhere, dtype, fmt):
    x = varied(Kind(everywhere, dtype), 5, 416)
    assert_quantizes(q := tw.quantize(x, fmt), x)
    assert q.dequantize().dtype == dtype
    assert_equal(q.dequantize(), dequantized(q) if dtype == torch.float64 else dequantized(q).float())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_bfloat16_in_range_rounds_as_pytorch_has_it(kind, name):
    fmt = QuantFormat(name, (1, 128))
    limit = torch.finfo(storage(fmt)).max
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).nan_to_num(0).clamp(-limit, limit).view(-1, 64)
    x = torch.cat([x, torch.full_like(x, limit)], 1).to(kind.device)
    assert_equal(numbers(tw.quantize(x, fmt)), x.cpu().to(storage(fmt)).double())


def test_a_block_scaled_checkpoint_is_wrapped_and_not_copied(plain):
    values = plain.integers(130, 144, dtype=torch.float8_e4m3fn)
    scales = plain.integers(2, 2, layout="transposed", dtype=torch.float32)
    q = tw.Quantized(values, scales, TILES)
    assert q.values is values and q.scales is scales and q.mT.values.data_ptr() == values.data_ptr()
    expected = exact(values) * exact(scales).repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :144]
    assert_equal(q.dequantize(), expected)
    assert_equal(q.mT.dequantize(), expected.T)


NORMS = {
    "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
    "layer_norm": lambda x, weight: F.layer_norm(x, x.shape[-1:], weight, weight),
}


@pytest.mark.parametrize(
    ("function", "fmt", "size"),
    [
        ("rms_norm", BLOCKS, 416),
        ("layer_norm", ROWS, 416),
        ("layer_norm", GROUPS, 77),
        slow("rms_norm", ROWS, 20001),
        slow("layer_norm", BLOCKS, 20000),
        slow("layer_norm", QuantFormat("float8_e5m2", (1, 96)), 416),
        slow("rms_norm", QuantFormat("int8", (1, 7)), 50),
        slow("rms_norm", QuantFormat("int4", (1, 512)), 1056),
    ],
    ids=str,
)
def test_a_norm_quantizes_its_float32_result(kind, function, fmt, size):
    x, weight = varied(kind, 2, 3, size), kind.normal(size, seed=3)
    x[1, 1] = 0
    for _ in range(2):
        q = getattr(tw, function)(x, *[weight] * (1 + (function == "layer_norm")), quantize=fmt)
        assert (q.shape, q.dtype.name) == (x.shape, "bfloat16")
        assert_stands_for(q, NORMS[function](exact(x), exact(weight)))


@pytest.mark.parametrize("fmt", [ROWS, slow(BLOCKS)], ids=str)
def test_add_rms_norm_gives_the_sum_too_and_may_write_it_over_the_residual(kind, fmt):
    x, residual, weight = varied(kind, 5, 416), kind.normal(5, 416, seed=4), kind.normal(416, seed=3)
    expected = x + residual
    fresh = tw.add_rms_norm(x, residual, weight, quantize=fmt)
    given = tw.add_rms_norm(x, residual, weight, quantize=fmt, out=(guarded(kind, fmt, x.shape), residual))
    assert given[1] is residual
    for q, summed in (fresh, given):
        assert_equal(summed, expected)
        assert_stands_for(q, NORMS["rms_norm"](exact(expected), exact(weight)))


def test_a_rows_bits_do_not_depend_on_the_batch_if_that_is_asked():
    def chosen(rows):
        x, scales = tw.ArraySpec((rows, 4096), "bfloat16"), tw.ArraySpec((rows, 1), "float32")
        q = tw.Quantized(tw.ArraySpec(x.shape, "int8"), scales, ROWS)
        return tw.find_kernels(tw.QuantizeArguments(x, q, norm="rms_norm", eps=0.1), cc=90)[0].metadata.name

    with options(batch_invariant=True):
        assert len({chosen(rows) for rows in (1, 2, 100, 100_000)}) == 1


def test_numpy_and_jax_get_their_own_arrays():
    jax = pytest.importorskip("jax")
    x = np.array([[0, 1, -448, 2] * 8] * 2, np.float32)
    for array, family in ((x, np.ndarray), (x[::-1], np.ndarray), (jax.numpy.asarray(x), jax.Array)):
        q = tw.quantize(array, BLOCKS)
        assert isinstance(q.values, family) and isinstance(q.scales, family)
        assert q.values.dtype == ml_dtypes.float8_e4m3fn
        assert isinstance(result := q.dequantize(), family) and result.tolist() == x.tolist()


def test_an_array_that_offers_only_dlpack():
    class Bare:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    q = tw.quantize(Bare(np.full((2, 32), 448, np.float32)), BLOCKS)
    assert (q.shape, q.dtype.name, q.scales.tolist()) == ((2, 32), "float32", [[1], [1]])


def test_a_write_is_seen_by_autograd_and_nothing_is_kept_alive(plain):
    x = plain.ones(5, 416)
    q = tw.quantize(x, ROWS)
    for _ in range(2):
        before = q.values._version, q.scales._version
        tw.quantize(x, ROWS, out=q)
        assert q.values._version > before[0] and q.scales._version > before[1]
    references = [weakref.ref(each) for each in (x, q.values, q.scales)]
    gc.disable()
    try:
        del x, q
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.hopper
@pytest.mark.parametrize("fmt", [BLOCKS, TILES], ids=str)
def test_a_graph_replays_on_new_values(fmt):
    x = Kind("cuda", torch.bfloat16).normal(260, 416, seed=5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = tw.quantize(x, fmt)
    for factor in (8, 1 / 64):
        x *= factor
        graph.replay()
        assert_quantizes(q, x)


@pytest.mark.hopper
@pytest.mark.parametrize("fmt", [BLOCKS, ROWS, TILES, SINGLE], ids=str)
def test_an_array_that_fills_the_gpu(fmt):
    x = varied(Kind("cuda", torch.bfloat16), 1030, 8192)
    assert_quantizes(tw.quantize(x, fmt), x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fmt", [ROWS, SINGLE], ids=str)
def test_offsets_beyond_32_bits(kind, fmt):
    x = torch.empty(2**31 + 64, dtype=kind.dtype, device=kind.device).as_strided((3, 64), (2**30, 1))
    assert_quantizes(tw.quantize(x.copy_(varied(kind, 3, 64)), fmt), x)


X, VALUES, SCALES = torch.ones(4, 32), torch.zeros(4, 32, dtype=torch.int8), torch.ones(4, 1)
NIBBLES = torch.zeros(4, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "builtin", "words"),
    [
        (lambda: QuantFormat("int3"), TypeError, "dtype is int3"),
        (lambda: QuantFormat("int8", 128), TypeError, "block is 128"),
        (lambda: QuantFormat("int8", (0, 128)), ValueError, r"block is \(0, 128\)"),
        (lambda: QuantFormat("int8", (1, 1, 128)), ValueError, "one or two sizes"),
        (lambda: QuantFormat("int8", zero_points=True), ValueError, "zero_points is for int4"),
        (lambda: QuantFormat("int4", packed_axis=0), ValueError, "packed_axis is 0"),
        (lambda: tw.Quantized(VALUES, SCALES[:, 0], ROWS), ValueError, r"scales has shape \(4,\).* needs \(4, 1\)"),
        (lambda: tw.Quantized(VALUES, SCALES, QuantFormat("int8")), ValueError, "scales has .* a single element"),
        (lambda: tw.Quantized(VALUES, SCALES.double(), ROWS), TypeError, "scales is float64"),
        (lambda: tw.Quantized(VALUES, 1.0, ROWS), TypeError, "scales is of type float"),
        (lambda: tw.Quantized(X, SCALES, ROWS), TypeError, "values is float32"),
        (lambda: tw.Quantized(VALUES, SCALES, "int8"), TypeError, "fmt is of type str"),
        (lambda: tw.Quantized(VALUES, SCALES, ROWS, dtype="int8"), TypeError, "dtype is int8"),
        (lambda: tw.Quantized(NIBBLES, SCALES, GROUPS), ValueError, "zero_points is None"),
        (lambda: tw.Quantized(NIBBLES, SCALES, GROUPS, zero_points=NIBBLES), ValueError, "zero_points has shape"),
        (lambda: tw.Quantized(NIBBLES, SCALES[0], QuantFormat("int4"), shape=(4, 30)), ValueError, "does not hold"),
        (lambda: tw.Quantized(VALUES[0], SCALES[0], ROWS).mT, ValueError, "mT needs two axes"),
        (lambda: tw.Quantized(VALUES, SCALES.numpy(), ROWS).dequantize(), TypeError, "scales is from NumPy"),
        (lambda: tw.Quantized(VALUES, SCALES, ROWS).dequantize(out_dtype="int8"), TypeError, "out_dtype is int8"),
        (lambda: tw.Quantized(VALUES, SCALES, ROWS).dequantize(out=X[1:]), ValueError, "out has shape"),
        (lambda: tw.quantize(X, "int8"), TypeError, "fmt is of type str"),
        (lambda: tw.quantize(VALUES, ROWS), TypeError, "x is int8"),
        (lambda: tw.quantize([1.0], ROWS), TypeError, "x is of type list"),
        (lambda: tw.Quantized(VALUES, np.float32(2), QuantFormat("int8")), TypeError, "scales is a NumPy scalar"),
        (lambda: tw.matmul(X[0], X.T, quantize=TILES), ValueError, "the result has shape .* two axes"),
        (lambda: tw.quantize(X[0], TILES), ValueError, r"x has shape \(32,\).* two axes"),
        (lambda: tw.quantize(X, ROWS, scale_dtype="float64"), TypeError, "scale_dtype is float64"),
        (lambda: tw.quantize(X, ROWS, out=VALUES), TypeError, "out is of type Tensor"),
        (lambda: tw.quantize(X, ROWS, kernel="fast"), ValueError, "kernel is 'fast'"),
        (lambda: tw.quantize(X.clone().requires_grad_(), ROWS), RuntimeError, "x needs a gradient"),
        (lambda: tw.rms_norm(X, X[0].clone().requires_grad_(), quantize=ROWS), RuntimeError, "weight needs a gradient"),
        (lambda: tw.rms_norm(X, quantize=TILES), ValueError, r"quantize is .*\(128, 128\).*tw.quantize"),
        (lambda: tw.rms_norm(X, quantize=True), TypeError, "quantize is of type bool"),
        (lambda: tw.layer_norm(X, X[0, 1:], quantize=ROWS), ValueError, r"weight has shape \(31,\)"),
        (lambda: tw.add_rms_norm(X, X[1:], quantize=ROWS), ValueError, "residual has shape"),
        (lambda: tw.add_rms_norm(X, X, quantize=ROWS, out=X), ValueError, "out must be a pair"),
    ],
)
def test_a_bad_argument_is_refused_by_name(call, builtin, words):
    with refused(builtin, words):
        call()


def test_a_refused_output_is_left_alone():
    kind, fmt = Kind("cpu"), QuantFormat("int4", (1, -1))
    q = guarded(kind, fmt, (4, 32))
    for x, asked, words in ((X[:, 1:], fmt, r"out has shape \(4, 32\)"), (X, GROUPS, "out has the format")):
        with refused(ValueError, words):
            tw.quantize(x, asked, out=q)
    assert_untouched(q.scales)
    with refused(ValueError, r"out\.scales overlaps x"):
        tw.quantize(x := X.clone(), ROWS, out=tw.Quantized(VALUES, x[:, :1], ROWS))
    q.scales = SCALES[1:]
    with refused(ValueError, r"scales has shape \(3, 1\)"):
        q.dequantize()
    assert torch.equal(x, X) and not VALUES.any()


@pytest.mark.parametrize(
    ("dtype", "peak", "fmt", "scale_dtype"),
    [
        (torch.float16, 62000, GROUPS, None),
        (torch.float16, 65504, ROWS, "bfloat16"),
        (torch.float32, torch.finfo(torch.float32).max, ROWS, None),
    ],
    ids=str,
)
def test_finite_input_dequantizes_to_finite_numbers(device, dtype, peak, fmt, scale_dtype):
    q = tw.quantize(torch.tensor([[peak, -peak] * 16], dtype=dtype, device=device), fmt, scale_dtype=scale_dtype)
    largest = torch.finfo(dtype).max
    assert dequantized(q).abs().max() > largest
    assert_equal(q.dequantize(), dequantized(q).clamp(-largest, largest).to(dtype))


def test_an_infinite_value_or_scale_does_not_saturate(device):
    values = torch.tensor([[math.inf, -57344], [1, -1]], device=device).to(torch.float8_e5m2)
    scales = torch.tensor([[2], [math.inf]], device=device)
    q = tw.Quantized(values, scales, QuantFormat("float8_e5m2", (1, -1)), dtype="float16")
    assert q.dequantize().tolist() == [[math.inf, -65504], [math.inf, -math.inf]]
