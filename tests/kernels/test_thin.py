"""The matmuls of few rows, in the catalog and in a decoding step."""

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tilewright.kernels.gemm.thin.inputs import InputNorm
from tilewright.ops.matmul.decoding import decoding_linear
from tilewright.ops.matmul.stacked import Finish
from tilewright.runtime import simulation
from tilewright.torch.blocks import decoding, stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import Adapter, Linear, Projection
from tilewright.torch.blocks.tape import Tape

from support.catalog_kernels import named
from support.compiled import assert_lean
from support.matmuls import Kind, assert_as_accurate, assert_equal, assert_wrote, exact, options, refused

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# These give each kernel with some rows, and a K that ends inside a chunk.
KERNELS = [
    ("hopper_thin_1", 1, 2112),
    ("hopper_thin_16_wide", 13, 1088),
    *(
        pytest.param(*case, marks=pytest.mark.exhaustive_on_host)
        for case in [
            ("hopper_thin_1_long", 1, 4992),
            ("hopper_thin_1_longest", 1, 16384),
            ("hopper_thin_8", 5, 64),
            ("hopper_thin_8_wide", 1, 2112),
            ("hopper_thin_16", 16, 2112),
        ]
    ),
]


def gate(g, u):
    return g * 2 - u


def sign(acc):
    return (acc > 0) * 1.0


def add(acc, skip):
    return acc + skip


def widened(hopper, n):
    """A GPU's blocks need more columns than the simulator's two, to get several groups each."""
    return n if hopper == "cpu" else 67 * n


@pytest.mark.parametrize(("name", "m", "k"), KERNELS)
def test_a_linear_layer_with_a_bias_and_a_residual_in_place(hopper, name, m, k):
    kind = Kind(hopper, BF16)
    for n in (widened(hopper, 77), 3):
        x, weight, bias = kind.integers(m, k, layout="pitched"), kind.integers(n, k, layout="pitched"), kind.integers(n)
        out = kind.out(m, n, layout="odd_pitch").copy_(kind.integers(m, n))
        expected = exact(x) @ exact(weight).T + exact(bias) + exact(out)
        assert_wrote(tw.linear(x, weight, bias, epilogue=add, epilogue_args=(out,), out=out, kernel=name), expected)


@pytest.mark.parametrize(("name", "m", "k"), KERNELS[:2])
def test_a_gate_with_several_outputs(hopper, name, m, k):
    kind, n = Kind(hopper, F16), widened(hopper, 43)
    x, weight, bias, rows = kind.integers(m, k), kind.integers(2 * n, k), kind.integers(2 * n), kind.integers(m, 1)
    outs = kind.out(m, n, dtype=F32, layout="transposed"), kind.out(m, n)
    both = {"epilogue": lambda y, row, number: (y * row, y + number), "epilogue_args": (rows, 2.0)}
    tw.linear(x, weight, bias, gate=gate, out=outs, kernel=name, **both)
    expected = gate(*(exact(x) @ exact(weight).T + exact(bias)).chunk(2, 1))
    assert_wrote(outs[0], expected * exact(rows))
    assert_wrote(outs[1], expected + 2)


def test_an_infinity_stays_in_its_row_and_its_column(hopper):
    kind = Kind(hopper, BF16)
    x, weight = kind.ones(5, 64), kind.ones(20, 64)
    x[1, 63] = weight[19, 2] = torch.inf
    assert_equal(tw.linear(x, weight, kernel="hopper_thin_8"), exact(x) @ exact(weight).T)


def test_a_long_matmul_runs_in_waves_of_blocks(hopper):
    kind = Kind(hopper, BF16)
    x, weight = kind.integers(1, 64), kind.integers(widened(hopper, 3301), 64)
    assert_equal(tw.linear(x, weight, kernel="hopper_thin_1"), exact(x) @ exact(weight).T)


@pytest.mark.hopper
@pytest.mark.parametrize("m", [1, 16])
def test_it_reads_the_weights_that_the_kernel_before_it_wrote(m):
    kind = Kind("cuda", BF16)
    x, a, b = kind.integers(m, 1024), kind.integers(512, 8192), kind.integers(8192, 1024)
    weight, expected = kind.out(512, 1024), exact(x) @ exact(tw.matmul(a, b, epilogue=sign)).T
    for _ in range(5):
        weight.zero_()
        tw.matmul(a, b, epilogue=sign, out=weight)
        assert_equal(tw.linear(x, weight, kernel=f"hopper_thin_{m}"), expected)


@pytest.mark.parametrize(
    ("m", "k", "n", "name"),
    [(1, 4096, 14336, "hopper_thin_1"), (16, 4096, 14336, "hopper_thin_16_wide"), (1, 65536, 32, "_split_shallow")],
)
def test_it_is_chosen_where_its_blocks_fill_the_device(m, k, n, name):
    assert tw.find_kernels(spec_args(m, k, n, activation="swiglu"), cc=90)[0].metadata.name.endswith(name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [1, 16])
def test_it_compiles_for_64_bit_offsets(m):
    out = tw.ArraySpec((m, 2**24), "bfloat16", (1, 256))
    args = tw.GemmArguments(tw.ArraySpec((m, 1024), "bfloat16"), tw.ArraySpec((2**24, 1024), "bfloat16").T, out)
    (compiled,) = named(args, f"hopper_thin_{m}", cc=90).compile(args).live_form
    assert compiled.wide and compiled.binary.image


def spec_args(m, k=4096, n=4096, **keywords):
    x, weight, out = (tw.ArraySpec(shape, "bfloat16") for shape in [(m, k), (n << bool(keywords), k), (m, n)])
    return tw.GemmArguments(x, weight.T, out, **keywords)


@pytest.mark.parametrize(("name", "m", "k"), KERNELS)
def test_it_is_lean_and_leaves_room_for_the_next_kernel(name, m, k):
    args = spec_args(m, k, activation="swiglu")
    (compiled,) = named(args, name, cc=90).compile(args).live_form
    assert_lean(compiled)
    assert compiled.shared_bytes <= 113 * 1024
    # The previous kernel may write the weights.
    places = [
        compiled.source.text.find(x) for x in ("griddepcontrol.wait", "launch_dependents", "cp.async.bulk.tensor")
    ]
    assert 0 <= places[0] < min(places[1:])


def test_what_it_refuses():
    for args, words in [
        (spec_args(17), "M is 17"),
        (spec_args(1, 4100), "divisible by 8"),
    ]:
        assert words in tw.explain(args, cc=90).reasons["hopper_thin_16"]
    with options(batch_invariant=True):
        assert "batch-invariant" in tw.explain(spec_args(1), cc=90).reasons["hopper_thin_1"]
    kind = Kind("cpu", BF16)
    with tw.simulate(), refused(ValueError, "K is 4160, and it takes at most 4096"):
        tw.linear(kind.ones(1, 4160), kind.ones(8, 4160), kernel="hopper_thin_1")


@pytest.mark.parametrize("m", [1, 16])
def test_a_step_stacks_weights(hopper, m):
    kind, widths = Kind(hopper, BF16), [widened(hopper, n) for n in (48, 8, 40)]
    for _ in range(2):  # The second call is warm, and has other addresses.
        x, weights = kind.integers(m, 1088), [kind.integers(n, 1088, layout="pitched") for n in widths]
        bias, following = (
            kind.integers(sum(widths), dtype=F32),
            [kind.ones(128, 64).T, kind.ones(64, 128)],
        )
        found = decoding_linear(x, None, weights, bias, Finish(gate, out_dtype=F32), following, idles=True)
        assert_equal(found, gate(*(exact(x) @ exact(torch.cat(weights)).T + exact(bias)).chunk(2, 1)))


def test_a_step_prefetches_while_memory_is_idle(hopper):
    kind = Kind(hopper, BF16)
    x, weight = kind.integers(1, 128), kind.integers(widened(hopper, 40), 128)
    for following in (kind.ones(widened(hopper, 300), 256), kind.ones(1, 8)):
        assert_equal(decoding_linear(x, None, [weight], None, Finish(), [following], True), exact(x) @ exact(weight).T)


def normalized(x, norm):
    weight = None if norm.weight is None else norm.weight.to(x) + (norm.offset or 0)
    if norm.centers:
        return functional.layer_norm(x, x.shape[1:], weight, None if norm.bias is None else norm.bias.to(x), norm.eps)
    return functional.rms_norm(x, x.shape[1:], weight, norm.eps)


@pytest.mark.parametrize(
    ("m", "dtype", "centers", "weight_dtype", "offset", "size"),
    [
        (1, BF16, False, BF16, None, 1e10),
        (11, BF16, False, F32, 1.0, 1e-3),
        (1, F16, True, F16, None, 100),
        (11, F16, False, F16, None, 5000),  # The product of x and the weight would overflow.
        pytest.param(16, BF16, False, BF16, None, 1, marks=pytest.mark.exhaustive_on_host),
        pytest.param(3, BF16, True, BF16, 1.0, 1, marks=pytest.mark.exhaustive_on_host),
        pytest.param(1, BF16, True, None, None, 1, marks=pytest.mark.exhaustive_on_host),
        pytest.param(8, BF16, False, None, None, 1, marks=pytest.mark.exhaustive_on_host),
    ],
)
def test_a_norm_in_the_prologue(hopper, m, dtype, centers, weight_dtype, offset, size):
    kind, k, n = Kind(hopper, dtype), 2112, widened(hopper, 90)
    x = (kind.normal(m, k, seed=0) + 3) * size * torch.linspace(1, 0.1, m, dtype=dtype, device=hopper)[:, None]
    weight, bias, gain = kind.normal(n, k, seed=1) / 32, kind.normal(n, seed=2), 8 * kind.normal(k, seed=3)
    gain = weight_dtype and gain.to(weight_dtype)
    norm = InputNorm(gain, kind.normal(k, seed=4) if centers and weight_dtype else None, 1e-5, offset, centers)
    found = decoding_linear(x, norm, [weight], bias, Finish())
    theirs = functional.linear(normalized(x.float(), norm).to(dtype), weight, bias)
    assert_as_accurate(found, theirs, normalized(exact(x), norm) @ exact(weight).T + exact(bias))
    assert torch.equal(found, decoding_linear(x, norm, [weight], bias, Finish()))


@pytest.mark.parametrize("m", [1, pytest.param(3, marks=pytest.mark.exhaustive_on_host)])
def test_the_layer_norm_of_a_constant_row_is_zero(hopper, m):
    kind = Kind(hopper, F16)
    found = decoding_linear(
        kind.ones(m, 448) * 300, InputNorm(None, None, 1e-5, None, True), [kind.ones(8, 448)], None, Finish()
    )
    assert_equal(found, torch.zeros(m, 8))


def fixed(linears, dtype):
    projection = decoding.Projection(linears)
    projection.fixed = Projection.operands(projection, dtype)
    return projection


@pytest.mark.parametrize(
    "case",
    [
        "one launch",
        "many rows",
        *(pytest.param(x, marks=pytest.mark.exhaustive_on_host) for x in ("adapter", "transposed", "wide x", "odd")),
    ],
)
def test_an_mlp_of_a_step_is_the_usual_one(everywhere, monkeypatch, case):
    kind, k = Kind(everywhere, BF16), 68 if case == "odd" else 64
    x = kind.normal(17 if case == "many rows" else 2, k, seed=0).to(F32 if case == "wide x" else BF16)
    ups, down = [kind.normal(128, k, seed=i) / 8 for i in (1, 2)], kind.normal(k, 128, seed=3) / 8
    ups = [up.T.contiguous().T for up in ups] if case == "transposed" else ups
    adapters = [Adapter(kind.normal(8, k, seed=4) / 8, kind.normal(128, 8, seed=5), 0.5)] if case == "adapter" else []
    norm, activation = Norm(kind.normal(k, seed=6), None, 1e-5, False), activation_of("silu", True)
    entry = decoding.Entry(norm, fixed([Linear(up, None, adapters) for up in ups], BF16))
    if case == "one launch" and (everywhere == "cuda" or simulation.active.get()):
        monkeypatch.delattr(stages.Entry, "forward")
        monkeypatch.delattr(Projection, "forward")
    found, _ = decoding.Mlp(entry, activation, fixed([Linear(down)], BF16), True).forward(Tape(BF16), x)

    y = functional.rms_norm(exact(x), (k,), exact(norm.weight), norm.eps)
    g, u = (y @ exact(up).T + sum(a.scale * y @ exact(a.down).T @ exact(a.up).T for a in adapters) for up in ups)
    expected = exact(x) + (functional.silu(g) * u) @ exact(down).T
    assert found.dtype is x.dtype
    assert (exact(found) - expected).norm() < 0.01 * expected.norm()
