"""The Hopper product: persistent and warp-specialised, with TMA loads and wgmma, for bfloat16 and float16."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.kernel import SUPPORTED, KernelMetadata, Status
from tilewright.kernels.gemm.composed import ComposedGemm
from tilewright.kernels.gemm.epilogues import DirectStore, Finisher, TmaStore
from tilewright.kernels.gemm.geometry import BlockShape, Precision, Problem
from tilewright.kernels.gemm.loaders import TmaLoader
from tilewright.kernels.gemm.mainloops import CONSUMERS, WARPS, Cooperative, PingPong, warp_specialised
from tilewright.kernels.gemm.readers import TmaReader
from tilewright.kernels.gemm.schedules import Persistent
from tilewright.kernels.gemm.stages import SWIZZLE_BYTES, SwizzledStage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER
from tilewright.lang.values import Index
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import Mapped
from tilewright.targets.target import Target
from tilewright.tma.rules import why_unaddressable
from tilewright.tma.spec import MapSpec

_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 1024
_MAX_COORDINATE = 2**31 - 2**16  # a tile's far corner must fit int32 too
_HALVES = (lang.bfloat16, lang.float16)

# The cost model, in cycles of one multiprocessor.
_PRODUCTS_PER_CYCLE = 2048
_ELEMENTS_PER_CYCLE = 32  # from L2; half as many if rows straddle its lines
_LINE_ELEMENTS = 64
_LOAD_TOLL = 0.03  # loads that the products hide still take power from them
_RESULTS_PER_CYCLE = 12
_CLUSTER_CYCLES = 1000


class _Variant(NamedTuple):
    design: HopperGemm
    a_is_k_major: bool
    b_is_k_major: bool


@kernel
def hopper_gemm(
    variant: _Variant, a: lang.TensorMap, b: lang.TensorMap, out: Any, epilogue: Callable[..., Any], *extras: Any
) -> None:
    design, a_is_k_major, b_is_k_major = variant
    block, buffers = design.block, design.metadata.stages
    precision = Precision(a.dtype, a.dtype, lang.float32, out.dtype)
    problem = Problem(a.shape[:-2], out.shape[-2], out.shape[-1], a.shape[-1 if a_is_k_major else -2])
    finisher = Finisher(epilogue, extras, precision.output)

    def make_epilogue(warp: Index) -> DirectStore | TmaStore:
        if isinstance(out, lang.Tensor):
            return DirectStore(out, finisher)
        return TmaStore(out, finisher, warp, CONSUMERS * WARPS)

    warp_specialised(
        design.schedule.walk(problem, block),
        block,
        problem.k,
        precision,
        TmaLoader(TmaReader(a, a_is_k_major), SwizzledStage(a.dtype, block.m, buffers, a_is_k_major), 1),
        TmaLoader(
            TmaReader(b, b_is_k_major), SwizzledStage(b.dtype, block.n, buffers, b_is_k_major), lang.cluster_size()
        ),
        buffers,
        design.teamwork,
        make_epilogue,
    )


class HopperGemm(ComposedGemm):
    """The blocks of a cluster lie under one another and share B."""

    function = hopper_gemm

    def __init__(self, teamwork: type[Cooperative], m: int, n: int, cluster: int) -> None:
        room = _SHARED_BYTES - _BARRIER_BYTES - CONSUMERS * WARPS * TmaStore.BYTES_PER_WARP
        name = f"hopper_{teamwork.__name__.lower()}_{m}x{n}_cluster{cluster}"
        metadata = KernelMetadata(name, BlockShape(m, n, 64), cluster, room // ((m + n) * SWIZZLE_BYTES))
        super().__init__(metadata, (1 + CONSUMERS) * WARPGROUP_SIZE, Persistent())
        self.teamwork = teamwork
        products, loads = m * n / _PRODUCTS_PER_CYCLE, (m + n / cluster) / _ELEMENTS_PER_CYCLE  # for one k
        self._step, self._straddling_step = (max(products, x) + _LOAD_TOLL * x for x in (loads, 2 * loads))
        store = m * n / _RESULTS_PER_CYCLE
        self._per_tile = store if teamwork is Cooperative else 0
        self._per_launch = store - self._per_tile + _CLUSTER_CYCLES * (cluster > 1)
        self._variant = functools.cache(self._make_variant)

    def supports(self, arguments: GemmArguments) -> Status:
        if arguments.a.dtype not in _HALVES:
            return Status(f"it takes bfloat16 and float16, not {arguments.a.dtype}")
        if max(arguments.m, arguments.n, arguments.k, self.tiles(arguments)) > _MAX_COORDINATE:
            return Status("a size does not fit TMA's 32-bit coordinates")
        if reason := why_unaddressable(arguments.a_as_stored):
            return Status(f"TMA cannot address a: {reason}")
        if reason := why_unaddressable(arguments.b_as_stored):
            return Status(f"TMA cannot address b: {reason}")
        return SUPPORTED

    def cost(self, arguments: GemmArguments) -> float:
        waves = -(-self.tiles(arguments) // (arguments.machine.units // self._cluster))
        step = self._straddling_step if arguments.common_pitch % _LINE_ELEMENTS else self._step
        return waves * (arguments.k * step + self._per_tile) + self._per_launch

    def operands(self, arguments: GemmArguments) -> list[Any]:
        a, b, out = arguments.a_as_stored, arguments.b_as_stored, arguments.out
        variant, a_spec, b_spec, out_spec = self._variant(
            a.dtype, out.dtype, len(a.shape), a is arguments.a, b is not arguments.b
        )
        # A TMA store writes whole 16-byte chunks, even past the end of a row.
        by_tma = out.dtype in _HALVES and arguments.n % 8 == 0 and not why_unaddressable(out)
        return [variant, Mapped(a, a_spec), Mapped(b, b_spec), Mapped(out, out_spec) if by_tma else out]

    def _make_variant(
        self, dtype: DType, out_dtype: DType, rank: int, a_is_k_major: bool, b_is_k_major: bool
    ) -> tuple[Fixed, MapSpec, MapSpec, MapSpec]:
        variant = _Variant(self, a_is_k_major, b_is_k_major)
        return (
            Fixed(variant, variant),
            TmaLoader.map_spec(dtype, rank, self.block.m, a_is_k_major, 1),
            TmaLoader.map_spec(dtype, rank, self.block.n, b_is_k_major, self.metadata.cluster),
            TmaStore.map_spec(out_dtype, rank),
        )


def hopper_kernels(target: Target) -> Iterator[HopperGemm]:
    """Ping-pong is the quickest unless loads set the pace, which the wide cooperative tile has the fewest of."""
    if target.capability == HOPPER:
        yield HopperGemm(PingPong, 128, 128, cluster=1)
        yield HopperGemm(PingPong, 128, 128, cluster=2)
        yield HopperGemm(PingPong, 64, 128, cluster=1)
        yield HopperGemm(Cooperative, 128, 256, cluster=2)
