"""The grouped matmuls that gather an operand's rows as they load it."""

import pytest
import torch

from tilewright.kernels.gemm.grouped import kernel, outer
from tilewright.ops.matmul.ragged import grouped_inner, grouped_outer

from support.grouped import ENDS, M, ends_on, outer_reference, reference
from support.matmuls import GUARD, Kind, assert_equal, assert_wrote, exact

TOKENS = 90


def each_name(configs, quick):
    names = [*(config.name for config in configs), "ampere_64x64", "ampere_128x64_any", "portable_32x32"]
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != quick)) for x in names]
    )


def gathered(kind, width):
    """Returns a matrix, indices of which some lie outside it, and the rows that they stand for."""
    x = kind.integers(TOKENS, width)
    rows = torch.randint(-2, TOKENS + 2, (M,), generator=torch.Generator().manual_seed(0)).to(kind.device, torch.int32)
    return x, rows, x[rows % TOKENS] * (rows == rows % TOKENS)[:, None]


@each_name(kernel.CONFIGS, "hopper_pingpong_128x128_cluster2")
def test_along_m(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    (x, rows, whole), w, ends = gathered(kind, 200), kind.integers(len(ENDS), 200, 136), ends_on(hopper)
    assert_wrote(grouped_inner(x, w, ends, kind.out(M, 136), rows=rows, kernel=name), reference(whole, w, ends))


@pytest.mark.parametrize("name", [pytest.param(x.name, marks=pytest.mark.exhaustive) for x in kernel.CONFIGS])
def test_row_sums(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    (x, rows, whole), w, ends = gathered(kind, 200), kind.integers(len(ENDS), 200, 136), ends_on(hopper)
    out = kind.out(M, 136), kind.out(M, 3, dtype=torch.float32)
    grouped_inner(x, w, ends, out, lambda acc: (acc, acc + 1), rows=rows, sums_rows=True, kernel=name)
    assert_wrote(out[0], expected := reference(whole, w, ends))
    sums = torch.stack([part.sum(1) for part in (expected + 1).split(64, 1)], 1)
    sums[ENDS[-1] :] = GUARD
    assert_wrote(out[1], sums)


@pytest.mark.parametrize("name", [pytest.param(x.name, marks=pytest.mark.exhaustive) for x in kernel.CONFIGS])
def test_adding_in_place(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    (x, rows, whole), w, ends = gathered(kind, 72), kind.integers(len(ENDS), 72, 136), ends_on(hopper)
    out = kind.integers(M, 136)
    expected = reference(whole, w, ends, finish=lambda sums, _, own: sums + exact(out)[own])
    grouped_inner(x, w, ends, out, lambda acc, old: acc + old, (out,), rows=rows, kernel=name)
    assert_equal(out, expected)


@each_name(outer.CONFIGS, "hopper_cooperative_128x256")
def test_along_k(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    (x, rows, whole), other, ends = gathered(kind, 136), kind.integers(M, 72), ends_on(hopper)
    found = grouped_outer(x, other, ends, out=kind.out(len(ENDS), 136, 72), rows=(rows, None), kernel=name)
    assert_wrote(found, outer_reference(whole, other, ends))
    if "cluster" not in name:
        found = grouped_outer(other, x, ends, out=kind.out(len(ENDS), 72, 136), rows=(None, rows), kernel=name)
        assert_wrote(found, outer_reference(other, whole, ends))
