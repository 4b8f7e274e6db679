"""The kernel that quantizes the operands of FP8 training, against the definition of their formats."""

import pytest
import torch
import torch.nn.functional as F

from tilewright.arrays.dtypes import bfloat16
from tilewright.kernels.quantize.tiles import BY_ROWS, BY_TILES, OperandSpec, quantize_tiles
from tilewright.ops.quantize.operands import quantize_operands
from tilewright.targets.cuda import cuda_target
from tilewright.torch.blocks.activations import activation_of

from support.compiled import assert_lean
from support.matmuls import refused
from support.quantizing import assert_quantizes

EVERY_FORM = tuple(OperandSpec(fmt, transposed) for fmt in (BY_ROWS, BY_TILES) for transposed in (False, True))


def matrix(device, rows, columns, dtype=torch.bfloat16):
    """The rows and the columns differ in size, so a scale that is taken from the wrong block shows."""
    generator = torch.Generator().manual_seed(rows + columns)
    x, down, across = (torch.randn(*x, generator=generator) for x in ((rows, columns), (rows, 1), (columns,)))
    return (x * down.exp() * across.exp()).to(device, dtype)


def assert_is_quantized(q, x, spec):
    assert q.format == spec.fmt
    assert_quantizes(q, (F.pad(x.T, (0, -len(x) % 16)) if spec.transposed else x).bfloat16())


def test_every_form_of_any_size(everywhere):
    for shape in (130, 144), (1, 16), (259, 128):
        x = matrix(everywhere, *shape)
        for q, spec in zip(quantize_operands([x], EVERY_FORM, bfloat16), EVERY_FORM, strict=True):
            assert_is_quantized(q, x, spec)


def test_a_stack_whose_parts_meet_inside_tiles(device):
    parts = [matrix(device, 160, 144, torch.float32), matrix(device, 144, 48).T, matrix(device, 70, 145)[:, 1:]]
    specs = EVERY_FORM[2:]
    for q, spec in zip(quantize_operands(parts, specs, bfloat16), specs, strict=True):
        assert_is_quantized(q, torch.cat(parts), spec)


def test_the_results_of_a_function(device):
    x, row, column = matrix(device, 131, 256), matrix(device, 1, 256)[0], matrix(device, 131, 1)
    both = OperandSpec(BY_ROWS, False, range(2)), OperandSpec(BY_ROWS, True, range(2), sums=True)
    last = OperandSpec(BY_TILES, True, range(2, 3))
    plain, transposed, sums, other = quantize_operands(
        [x, row, column, 2.0], (*both, last), bfloat16, lambda x, row, column, two: (x * row, x * column, x + two)
    )
    whole = torch.cat([x * row, x * column], 1)
    assert_is_quantized(plain, whole, both[0])
    assert_is_quantized(transposed, whole, both[1])
    assert_is_quantized(other, x + 2, last)
    assert ((sums.sum(1) - whole.double().sum(0)).abs() <= 1e-6 * whole.double().abs().sum(0)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_only_its_blocks(device, bad):
    x = matrix(device, 130, 144)
    x[129, 3] = bad
    blocks = [[129, 0]], [[3, 1]], [[1, 0]], [[0, 1]]
    for q, block in zip(quantize_operands([x], EVERY_FORM, bfloat16), blocks, strict=True):
        assert q.scales.isnan().nonzero().tolist() == block


@pytest.mark.parametrize("capability", [(9, 0), pytest.param((8, 0), marks=pytest.mark.exhaustive)])
def test_the_gradient_of_a_gate_loads_vectors_and_does_not_spill(monkeypatch, capability):
    def compiled_for_a_gpu(specs, block, cluster, _):
        compiled = specialized(specs, block, cluster, cuda_target(capability))
        assert_lean(compiled)
        raise StopIteration(compiled.source.text)

    specialized, x = quantize_tiles.specialized, matrix("cpu", 128, 128)
    monkeypatch.setattr(quantize_tiles, "specialized", compiled_for_a_gpu)
    specs = *(x._replace(results=range(2)) for x in EVERY_FORM[:2]), EVERY_FORM[3]._replace(results=range(2, 3))
    with pytest.raises(StopIteration) as stop:
        quantize_operands([x, x, x], specs, bfloat16, activation_of("silu", True).backward_with_result)
    assert "load<Line<u16, 8>, 16>" in stop.value.value


def test_inputs_that_do_not_fit_are_refused():
    x = torch.ones(4, 32)
    with refused(ValueError, "24 columns, which is not a multiple of 16"):
        quantize_operands([x[:, :24]], EVERY_FORM, bfloat16)
    with refused(ValueError, "matrices of one width"):
        quantize_operands([x, x[:, :16]], EVERY_FORM, bfloat16)
    with refused(ValueError, "input 1 does not broadcast"):
        quantize_operands([x, x[:3]], EVERY_FORM, bfloat16, lambda x, y: x * y)
