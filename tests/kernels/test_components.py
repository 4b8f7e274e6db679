"""Each combination of components is exact on integer data, or is refused with a reason."""

import dataclasses
import functools
import itertools
import re

import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.kernels import gemm

from support import components
from support.components import MAINLOOPS, Case
from support.matmuls import Kind, assert_equal, assert_untouched, assert_wrote, ref_matmul, refused

SAMPLE = components.pairwise_sample()
FLAGS = list(itertools.product((False, True), repeat=2))  # K contiguous; precomputed
REQUIRED = {(x, loop, *flags) for loop in MAINLOOPS for x in MAINLOOPS[loop] for flags in FLAGS}

every_combination = functools.cache(components.every_combination)


def check(case, device):
    """Every axis has a tail. The second shape is smaller than a tile, and the third gives a GPU's blocks several."""
    kind, reason = Kind(device, case.dtype), case.refusal()
    for m, n, k in [(144, 80, 272), (16, 16, 16)] + [(2064, 2192, 208)] * (device == "cuda"):
        a = kind.integers(m, k, layout="pitched" if case.k_major[0] else "transposed")
        b = kind.integers(k, n, layout="transposed" if case.k_major[1] else "pitched")
        out = kind.out(m, n, layout="pitched", dtype=case.out_dtype)
        if reason is None:
            assert_wrote(tw.matmul(a, b, out=out, kernel=case.composition), a.double() @ b.double())
        else:
            with refused(ValueError, re.escape(reason)):
                tw.matmul(a, b, out=out, kernel=case.composition)
            assert_untouched(out)


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_a_pairwise_sample(hopper, case):
    assert case.refusal() is None
    check(case, hopper)


def test_the_sample_has_every_pair():
    def pairs(loads):
        return {pair for load in loads for pair in itertools.combinations(enumerate(load), 2)}

    assert pairs(load for case in SAMPLE for load in case.loads) == pairs(REQUIRED)


def test_every_strategy_runs_with_and_without_precompute_in_both_layouts_in_each_mainloop_of_its_kind():
    for operand in range(2):
        assert {case.loads[operand] for case in every_combination() if case.refusal() is None} == REQUIRED


def test_the_other_combinations_are_refused_with_a_reason():
    for case in every_combination():
        if case.loads[0] not in REQUIRED:
            assert re.match(r"a, \w+: \w+ runs only \w+( and \w+)? strategies", case.refusal())
            with tw.simulate():
                check(case, "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", range(len(components.STRATEGIES) * len(MAINLOOPS) * 8))
def test_every_combination(hopper, number):
    check(every_combination()[number], hopper)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(4, 200))])
def test_odd_blocks_lines_and_dtypes(hopper, seed):
    check(components.odd_case(seed), hopper)


PLAIN = gemm.Composition((64, 64, 64), gemm.SyncCyclic(), gemm.SyncCyclic(), gemm.SingleStage(), gemm.MmaTile())
SPECIALIZED = dataclasses.replace(PLAIN, mainloop=gemm.Cooperative(2), tile=gemm.WgmmaTile())


@pytest.mark.parametrize(
    ("base", "changes", "words"),
    [
        (PLAIN, {"block": (48, 64, 64)}, r"MmaTile: the block \(48, 64, 64\) is not a multiple of"),
        (PLAIN, {"block": (32, 32, 16)}, "128 threads cannot share an operand tile of 32 x 16"),
        (PLAIN, {"a": gemm.SyncCyclic(line_bytes=12)}, "line_bytes is 12"),
        (PLAIN, {"a": gemm.SyncCyclic(layout=gemm.StridedLayout(4))}, "the padding is 4"),
        (PLAIN, {"b": gemm.AsyncCyclic(line_bytes=32)}, "cp.async moves 4, 8 or 16 aligned bytes"),
        (PLAIN, {"b": gemm.AsyncCyclic(), "stage_dtype": "float16"}, "only a synchronous strategy converts"),
        (PLAIN, {"b": gemm.AsyncCyclic(), "tile": gemm.RegisterTile()}, "cannot transpose"),
        (PLAIN, {"a": gemm.SyncCyclic(line_bytes=2, precompute_job=True), "block": (256, 64, 64)}, "hold 128 tasks"),
        (PLAIN, {"mainloop": gemm.Multistage(1)}, "at least 2 stages"),
        (PLAIN, {"mainloop": gemm.PingPong()}, "needs a wgmma tile"),
        (PLAIN, {"store": gemm.TmaStore()}, "needs a wgmma tile"),
        (SPECIALIZED, {"a": gemm.SyncStrided()}, "wgmma reads the swizzled layout"),
        (SPECIALIZED, {"a": gemm.Tma(multicast=2)}, "only b can be multicast"),
        (SPECIALIZED, {"b": gemm.Tma(multicast=3)}, "multicast is 3"),
        (SPECIALIZED, {"mainloop": gemm.Cooperative(16)}, "bytes of shared memory"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_incompatibility_names_its_cause(base, changes, words):
    a = torch.ones(64, 64, dtype=torch.bfloat16)
    with tw.simulate(), refused(ValueError, words):
        tw.matmul(a, a.T, kernel=dataclasses.replace(base, **changes))


@pytest.mark.parametrize(
    ("changes", "builtin", "words"),
    [
        ({"block": (64, 64)}, TypeError, "^block is .*three positive integers"),
        ({"a": gemm.SyncCyclic}, TypeError, "^Composition's a is .*an instance of Strategy"),
        ({"accumulator": "plain"}, TypeError, "^accumulator is 'plain'"),
        ({"stage_dtype": "float33"}, TypeError, "^stage_dtype is float33"),
        ({"tile": gemm.MmaTile((8, 8))}, ValueError, "^the tile has 2048 threads"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_malformed_composition_is_refused_at_once(changes, builtin, words):
    with refused(builtin, words):
        dataclasses.replace(PLAIN, **changes)


@pytest.mark.parametrize(
    ("component", "field", "value", "builtin", "words"),
    [
        (gemm.MmaTile, "warps", (0, 2), ValueError, r"\[0\] is 0; it must be at least 1"),
        (gemm.MmaTile, "warps", (1, 2, 3), TypeError, "it must be two integers"),
        (gemm.MmaTile, "a", gemm.StageReader, TypeError, "an instance of StageReader"),
        (gemm.SplitK, "parts", 0, ValueError, "at least 1"),
        (gemm.Persistent, "band", 10**7, ValueError, "from 1 to 1024"),
        (gemm.Tma, "multicast", 0, ValueError, "at least 1"),
        (gemm.Multistage, "stages", 2.5, TypeError, "an integer"),
        (gemm.StridedLayout, "padding", -16, ValueError, "at least 0"),
        (gemm.AsyncCyclic, "layout", "swizzled", TypeError, "an instance of Layout"),
        (gemm.DirectStore, "aligned", "no", TypeError, "True or False"),
    ],
)
def test_a_malformed_component_is_refused_at_once(component, field, value, builtin, words):
    with refused(builtin, f"^{component.__name__}'s {field}.*{words}"):
        component(**{field: value})


def test_a_component_takes_a_list_and_leaves_a_users_fields_alone():
    @dataclasses.dataclass(frozen=True)
    class Shifted(gemm.SyncCyclic):
        shift: int = 0

    assert gemm.MmaTile([4, 1]) in {gemm.MmaTile((4, 1))} and Shifted(shift=-1).shift == -1


@pytest.mark.parametrize(
    ("base", "stored", "staged"),
    [(PLAIN, torch.float32, torch.bfloat16), (SPECIALIZED, torch.float8_e5m2, torch.float16)],
    ids=["narrower", "wider"],
)
def test_synchronous_loaders_convert_to_the_stages_dtype(hopper, base, stored, staged):
    """The thousandths are lost only if the values do pass through bfloat16."""
    a, b = Kind(hopper).integers(80, 144), Kind(hopper).integers(144, 96)
    composition = dataclasses.replace(base, stage_dtype=staged)
    result = tw.matmul((a * 1.001).to(stored), b.to(stored), out_dtype=torch.float32, kernel=composition)
    assert_equal(result, ref_matmul(a, b))


def test_the_host_runs_a_composition_of_synchronous_loads_and_registers():
    composition = dataclasses.replace(PLAIN, tile=gemm.RegisterTile((8, 16)), stage_dtype=lang.float32)
    check(Case(composition, (True, False)), "cpu")
    with refused(ValueError, "not on cpu"):
        tw.matmul(torch.ones(8, 8), torch.ones(8, 8), kernel=PLAIN)
