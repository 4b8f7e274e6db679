"""The matmul that is grouped along K, which gives the gradient of a grouped matmul's weights."""

import itertools
import math
import random

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm
from tilewright.kernels.gemm.grouped.arguments import OuterArguments
from tilewright.ops.matmul.ragged import grouped_outer

from support.compiled import assert_lean
from support.grouped import ends_on, outer_reference
from support.matmuls import GUARD, LAYOUTS, Kind, assert_equal, assert_wrote, each_kernel, exact, kinds, refused

QUICK = ("hopper_pingpong_128x128_cluster2",)
ENDS, M = [0, 70, 70, 71, 199, 216], 230


def stand_ins(out="bfloat16", groups=128, m=65536, p=2048, q=1536):
    a, b = (tw.ArraySpec((m, size), "bfloat16") for size in (p, q))
    return OuterArguments(a, b, tw.ArraySpec((groups,), "int32"), tw.ArraySpec((groups, p, q), out))


NAMES = [kernel.metadata.name for kernel in tw.find_kernels(stand_ins(), cc=90)]
each_name = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in QUICK)) for x in NAMES]
)


@pytest.fixture
def unread_ends(monkeypatch):
    """Lets bad ends on the host reach the kernel, as those on a GPU do."""
    monkeypatch.setattr("tilewright.kernels.gemm.grouped.arguments.require_ends", lambda ends, rows: None)


@each_name
def test_other_rows_have_no_effect(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    a, b, ends = kind.integers(M, 136), kind.integers(M, 264), ends_on(hopper, ENDS)
    a[70], b[70], a[216:], b[216:] = math.nan, math.inf, math.inf, math.nan
    out = kind.out(len(ENDS), 136, 264)
    assert_wrote(grouped_outer(a, b, ends, out=out, kernel=name), outer_reference(a, b, ends))
    assert out.isnan().flatten(1).any(1).tolist() == [False, False, False, True, False, False]


@each_name
def test_nothing_spills(name):
    arguments, cc = stand_ins(), 80 if name.startswith("ampere") else 90
    (kernel,) = tw.find_kernels(arguments, filter=lambda metadata: metadata.name == name, cc=cc)
    for compiled in kernel.compile(arguments).live_form:
        assert_lean(compiled)


@pytest.mark.parametrize("mainloop", [gemm.PingPong, pytest.param(gemm.Cooperative, marks=pytest.mark.exhaustive)])
def test_a_block_takes_tiles_of_many_lengths(mainloop, hopper):
    composition = gemm.Composition(
        (64, 64, 64), gemm.Tma(), gemm.Tma(), mainloop(3), gemm.WgmmaTile(), gemm.Persistent()
    )
    kind, ends = Kind(hopper, torch.bfloat16), ends_on(hopper, [3, 3, 300, 364, 500, 501, 690])
    a, b = kind.integers(700, 24), kind.integers(700, 72)
    with tw.simulate(multiprocessors=3):
        assert_equal(grouped_outer(a, b, ends, kernel=composition), outer_reference(a, b, ends))


def test_adding_in_place(everywhere):
    kind = Kind(everywhere, torch.bfloat16)
    a, b, out = kind.integers(100, 152), kind.integers(100, 72), kind.out(1, 152, 72, dtype=torch.float32)
    expected = exact(out)
    for end in (67, 0, 100):
        ends = ends_on(everywhere, [end])
        grouped_outer(a, b, ends, out=out, epilogue=lambda acc, old: acc + old, epilogue_args=(out,))
        expected += outer_reference(a, b, ends)
        assert_wrote(out, expected)


@pytest.mark.parametrize("ends", [[0, 0], [0, 5, 5, 90]])
def test_without_filling_an_empty_group_stays(everywhere, ends):
    kind, ends = Kind(everywhere, torch.bfloat16), torch.tensor(ends)
    a, b = kind.integers(100, 152), kind.integers(100, 72)
    expected = outer_reference(a, b, ends)
    expected[ends.diff(prepend=ends[:1] * 0) == 0] = GUARD
    assert_wrote(grouped_outer(a, b, ends.to(everywhere), out=kind.out(*expected.shape), fills=False), expected)


@pytest.mark.parametrize("groups", [4, 300])
def test_the_kernel_clamps_bad_ends(device, groups, unread_ends):
    chance, kind = random.Random(groups), Kind(device)
    ends = list(itertools.accumulate(chance.choice([0, 0, 1, 2, 5]) for _ in range(groups)))
    a, b = kind.integers(ends[-1] + 3, 5), kind.integers(ends[-1] + 3, 3)
    ends[0], ends[groups // 3], ends[groups // 2], ends[-1] = -(2**32) + 2, ends[groups // 2], -1, 2**32 + 1
    ends = ends_on(device, ends, torch.int64)
    assert_equal(grouped_outer(a, b, ends), outer_reference(a, b, ends))


@each_kernel
@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "transposed")) for x in LAYOUTS]
)
def test_every_array_in_any_layout(kind, layout):
    a, b = (kind.integers(160, size, layout=layout) for size in (136, 144))
    ends, out = ends_on(kind.device, [5, 0, 5, 0, 131, 0, 157, 0])[::2], kind.out(4, 136, 144, layout=layout)
    assert_wrote(grouped_outer(a, b, ends, out=out), outer_reference(a, b, ends))


@kinds(torch.float32, gpu_only=[torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("m", "p", "ends"), [(0, 8, [0, 0]), (5, 8, []), (5, 0, [2, 5]), (5, 1, [2, 5])])
def test_small_sizes(kind, m, p, ends):
    a, b, ends = kind.integers(m, p), kind.integers(m, 16), ends_on(kind.device, ends)
    assert_equal(grouped_outer(a, b, ends), outer_reference(a, b, ends))


def test_bad_arguments():
    a, ends = torch.ones(6, 4), torch.tensor([2, 6])
    with refused(ValueError, "a has 6 rows and b has 5"):
        grouped_outer(a, a[1:], ends)
    with refused(ValueError, r"b has shape \(4,\); it must be \(M, Q\)"):
        grouped_outer(a, a[0], ends)
    with refused(ValueError, r"ends\[1\] is 7"):
        grouped_outer(a, a, ends + 1)


def test_the_choice_of_kernel():
    assert tw.find_kernels(stand_ins(), cc=90)[0].metadata.name.startswith("hopper")
    assert tw.find_kernels(stand_ins(), cc=80)[0].metadata.name.startswith("ampere")
