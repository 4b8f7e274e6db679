"""`rope` on the layouts, positions and tables that models have. The tests of every operator cover the rest."""

import functools

import pytest
import torch

import tilewright as tw
from tilewright import ArraySpec
from tilewright.kernels.rope.arguments import RopeArguments

from support.compiled import assert_lean
from support.gradients import assert_as_accurate_as_pytorch, assert_compiles_alike, assert_same, leaves, outcome
from support.matmuls import Kind, exact, generator, refused
from support.rows import assert_close, rotated

BATCH, HEADS, LENGTH, SIZE = 2, 5, 7, 48
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def tables(device, rows, pairs, dtype=torch.float32):
    angles = torch.arange(rows, dtype=torch.float64)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def random_positions(device, rows, *shape):
    return torch.randint(rows, shape, generator=generator()).to(device)


def fused_qkv(device, dtype=torch.bfloat16):
    """The result of one matmul for Q, K and V, and the view of Q in it."""
    qkv = Kind(device, dtype).normal(BATCH, LENGTH, HEADS + 2, SIZE, seed=0)
    return qkv, qkv[:, :, :HEADS].transpose(1, 2)


def test_a_quarter_turn():
    x, cos, sin = torch.tensor([[[[1.0, 2, 3, 4, 5]]]]), torch.zeros(1, 2), torch.ones(1, 2)
    assert tw.rope(x, cos, sin).flatten().tolist() == [-3, -4, 1, 2, 5]
    assert tw.rope(x, cos, sin, interleaved=True).flatten().tolist() == [-2, 1, -4, 3, 5]


@both_pairings
def test_every_kernel_gives_the_same_bits_for_far_positions_and_part_of_a_head(hopper, interleaved):
    _, q = fused_qkv(hopper)
    positions = random_positions(hopper, 100, BATCH, LENGTH) + 8000
    for pairs in (24, 16, 8):
        cos, sin = tables(hopper, 8100, pairs)
        call = functools.partial(tw.rope, cos=cos, sin=sin, positions=positions, interleaved=interleaved)
        result = call(q)
        assert_close(result, rotated(exact(q), exact(cos), exact(sin), positions.cpu(), interleaved))
        assert result.transpose(1, 2).is_contiguous()
        kernels = tw.find_kernels(RopeArguments(q, cos, sin, result, positions=positions, interleaved=interleaved))
        assert len(kernels) > 1
        for kernel in kernels:
            assert torch.equal(call(q, kernel=kernel.metadata.name), result)
            assert torch.equal(call(q.contiguous(), kernel=kernel.metadata.name), result)


@both_pairings
@pytest.mark.parametrize("pairs", [24, 8, 5, 0])
def test_in_place_changes_only_the_slice(device, interleaved, pairs):
    (qkv, q), (cos, sin) = fused_qkv(device), tables(device, LENGTH, pairs)
    expected, others = tw.rope(q, cos, sin, interleaved=interleaved), qkv[:, :, HEADS:].clone()
    assert_close(expected, rotated(exact(q), exact(cos), exact(sin), None, interleaved))
    assert tw.rope(q, cos, sin, interleaved=interleaved, out=q) is q
    assert torch.equal(q, expected) and torch.equal(qkv[:, :, HEADS:], others)


def test_a_plan_for_in_place_does_not_serve_another_output(device):
    x, (cos, sin) = fused_qkv(device)[1].contiguous(), tables(device, LENGTH, 8)
    tw.rope(x, cos, sin, out=x)
    assert torch.equal(tw.rope(x, cos, sin, out=torch.zeros_like(x)), tw.rope(x, cos, sin))


def test_the_parts_of_a_complex_table_and_one_row_of_positions(device):
    x, positions = fused_qkv(device, torch.float32)[1].contiguous(), random_positions(device, 20, 1, LENGTH)
    turns = torch.complex(*tables(device, 20, SIZE // 2))
    expected = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns[positions[0]]).flatten(-2)
    torch.testing.assert_close(tw.rope(x, turns.real, turns.imag, positions=positions, interleaved=True), expected)


@pytest.mark.parametrize("position", [-1, 9, 2**32 + 1, -(2**63)])
def test_a_position_outside_the_tables(hopper, position):
    """The simulator would report a read out of bounds."""
    (_, q), (cos, sin) = fused_qkv(hopper), tables(hopper, 9, 16)
    positions, out = random_positions(hopper, 9, BATCH, LENGTH), torch.empty_like(q)
    expected = tw.rope(q, cos, sin, positions=positions)
    positions[1, 2], expected[1, :, 2, :32] = position, torch.nan
    if hopper == "cpu":
        with refused(ValueError, "positions has an index outside 0 to 8, at position 9"):
            tw.rope(q, cos, sin, positions=positions)
    arguments = RopeArguments(q, cos, sin, out, positions=positions)
    tw.find_kernels(arguments)[0].run(arguments)
    assert_same([out], [expected], rtol=0, atol=0)


@both_pairings
def test_the_gradient_for_any_tables_lies_as_x_does(device, interleaved):
    x, cos, sin = leaves(device, (BATCH, LENGTH, HEADS, 10), (9, 3), (9, 3))
    keywords = {"positions": random_positions(device, 9, BATCH, LENGTH), "interleaved": interleaved}
    inputs = x.transpose(1, 2), cos.detach(), sin.detach()
    ours, theirs = (outcome(functools.partial(f, **keywords), *inputs) for f in (tw.rope, rotated))
    assert_same(ours, theirs)
    assert ours[0].stride() == ours[1].stride() == inputs[0].stride()


@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16])
def test_both_passes_are_as_accurate_as_pytorchs(device, table_dtype):
    inputs = [fused_qkv(device)[1].requires_grad_(), *tables(device, LENGTH, SIZE // 2, table_dtype)]
    assert_as_accurate_as_pytorch(tw.rope, rotated, inputs)


def test_a_compiled_call_trains(device):
    positions = random_positions(device, 9, BATCH, LENGTH)

    def layer(q, cos, sin):
        return tw.rope(q, cos, sin, positions=positions)

    inputs = [fused_qkv(device)[1].requires_grad_(), *tables(device, 9, 16)]
    assert_compiles_alike(torch.compile(layer, fullgraph=True, backend="aot_eager"), layer, inputs)


TABLE = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": torch.ones(3, 8)}, ValueError, r"x has shape \(3, 8\); it must be \(batch, heads"),
        ({"x": torch.ones(2, 1, 3, 8).int()}, TypeError, "x is int32; it must hold floats"),
        ({"x": torch.ones(2, 1, 4, 8)}, ValueError, "cos has 3 rows, and x has 4 positions"),
        ({"x": torch.ones(2, 1, 3, 4)}, ValueError, "cos has 4 columns, one for each pair"),
        ({"cos": TABLE[None], "positions": torch.arange(3)}, ValueError, r"it must be \(positions, pairs\)"),
        ({"sin": TABLE[:, :2]}, ValueError, r"sin has shape \(3, 2\), and cos has \(3, 4\)"),
        ({"sin": None}, TypeError, "sin is None; it must be an array"),
        ({"sin": TABLE.clone().requires_grad_()}, RuntimeError, "sin needs a gradient, and rope gives only that of x"),
        ({"positions": torch.ones(3)}, TypeError, "positions is float32; it must hold integers"),
        ({"positions": torch.ones(2, 1).int()}, ValueError, r"positions has shape \(2, 1\); it must be \(2, 3\) or"),
        ({"positions": 1}, TypeError, "positions is of type int; it must be an array"),
        ({"interleaved": "yes"}, TypeError, "it must be True or False"),
        ({"out": (torch.ones(2, 1, 3, 8),)}, TypeError, "out is of type tuple; it must be an array"),
        ({"kernel": "rope_vector_1", "x": torch.ones(2, 1, 3, 9)}, ValueError, "cannot run these arguments"),
    ],
)
def test_refusals(changes, error, words):
    with refused(error, words):
        tw.rope(**{"x": torch.ones(2, 1, 3, 8), "cos": TABLE, "sin": TABLE} | changes)


@both_pairings
def test_no_kernel_spills_on_hopper(interleaved):
    x, table = ArraySpec((4, 32, 512, 128), "bfloat16"), ArraySpec((512, 64), "float32")
    arguments = RopeArguments(x, table, table, x, positions=ArraySpec((4, 512), "int64"), interleaved=interleaved)
    for kernel in tw.find_kernels(arguments, cc=90):
        assert_lean(*kernel.compile(arguments).live_form)
