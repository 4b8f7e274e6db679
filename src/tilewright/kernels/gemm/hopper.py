"""The Hopper product: persistent and warp-specialised, with TMA loads and wgmma, for bfloat16 and float16."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import KernelDesign, KernelMetadata, TensorAttributes
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.kernels.gemm.composed import ComposedGemm, stride_pattern
from tilewright.kernels.gemm.epilogues import DirectStore, Finisher, TmaStore
from tilewright.kernels.gemm.geometry import BlockShape, Precision, Problem
from tilewright.kernels.gemm.loaders import TmaLoader
from tilewright.kernels.gemm.mainloops import CONSUMERS, WARPS, Cooperative, PingPong, warp_specialised
from tilewright.kernels.gemm.readers import TmaReader
from tilewright.kernels.gemm.schedules import Persistent
from tilewright.kernels.gemm.stages import SWIZZLE_BYTES, SwizzledStage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.parameters import VECTOR_BYTES, TensorSpec
from tilewright.lang.threads import HOPPER
from tilewright.lang.values import Index
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import Mapped, tensor_spec

_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 1024
_MAX_COORDINATE = 2**31 - 2**16  # a tile's far corner must fit int32 too
_MAX_RANK = 5
_HALVES = (lang.bfloat16, lang.float16)

# The cost model, in cycles of one multiprocessor.
_PRODUCTS_PER_CYCLE = 2048
_ELEMENTS_PER_CYCLE = 32  # from L2; half as many if rows straddle its lines
_LINE_ELEMENTS = 64
_LOAD_TOLL = 0.03  # loads that the products hide still take power from them
_RESULTS_PER_CYCLE = 12
_RAGGED_TOLL = 2  # of storing element by element
_CLUSTER_CYCLES = 1000


@kernel
def hopper_gemm(
    design: HopperGemm, a: lang.TensorMap, b: lang.TensorMap, out: Any, epilogue: Callable[..., Any], *extras: Any
) -> None:
    a_is_k_major, b_is_k_major = design.k_major
    block, buffers = design.block, design.metadata.design.stages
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
    """The blocks of a cluster lie under one another and share B. A `ragged` kernel takes any output."""

    function = hopper_gemm

    def __init__(
        self, args: GemmArguments, teamwork: type[Cooperative], m: int, n: int, cluster: int, ragged: bool = False
    ) -> None:
        dtype, out_dtype, rank = (
            args.a.dtype if args.a.dtype in _HALVES else lang.bfloat16,
            args.out.dtype,
            len(args.a.shape),
        )
        a_axis, b_axis, out_axis = args._unit_axes
        operands = {
            "a": TensorAttributes(dtype, stride_pattern(rank, a_axis or -1), 8),
            "b": TensorAttributes(dtype, stride_pattern(rank, b_axis or -1), 8),
            "out": TensorAttributes(out_dtype, stride_pattern(rank, out_axis))
            if ragged
            else TensorAttributes(out_dtype, stride_pattern(rank, -1), VECTOR_BYTES // out_dtype.itemsize),
        }
        room = _SHARED_BYTES - _BARRIER_BYTES - CONSUMERS * WARPS * TmaStore.BYTES_PER_WARP
        metadata = KernelMetadata(
            f"hopper_{teamwork.__name__.lower()}_{m}x{n}_cluster{cluster}{'_ragged' * ragged}",
            type(self),
            operands,
            design=KernelDesign(BlockShape(m, n, 64), cluster, room // ((m + n) * SWIZZLE_BYTES)),
            targets=("sm_90a", "simulator"),
            min_cc=HOPPER,
        )
        super().__init__(metadata, (1 + CONSUMERS) * WARPGROUP_SIZE, Persistent())
        self.teamwork, self.k_major, self._ragged = teamwork, (a_axis != -2, b_axis == -2), ragged
        self._a_map = TmaLoader.map_spec(dtype, rank, m, self.k_major[0], 1)
        self._b_map = TmaLoader.map_spec(dtype, rank, n, self.k_major[1], cluster)
        self._out_map = TmaStore.map_spec(out_dtype, rank) if out_dtype in _HALVES and not ragged else None

        products, loads = m * n / _PRODUCTS_PER_CYCLE, (m + n / cluster) / _ELEMENTS_PER_CYCLE  # for one k
        self._step, self._straddling_step = (max(products, x) + _LOAD_TOLL * x for x in (loads, 2 * loads))
        store = m * n / _RESULTS_PER_CYCLE * (_RAGGED_TOLL if ragged else 1)
        self._per_tile = store if teamwork is Cooperative or ragged else 0
        self._per_launch = store - self._per_tile + _CLUSTER_CYCLES * (cluster > 1)

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        """Ping-pong is the quickest unless loads set the pace, which the wide cooperative tile has the fewest of."""
        yield cls(args, PingPong, 128, 128, cluster=1)
        yield cls(args, PingPong, 128, 128, cluster=2)
        yield cls(args, PingPong, 64, 128, cluster=1)
        yield cls(args, Cooperative, 128, 256, cluster=2)
        yield cls(args, PingPong, 128, 128, cluster=1, ragged=True)

    def refusal(self, args: GemmArguments) -> str | None:
        if not args.k or len(args.a.shape) > _MAX_RANK or min(args.a.strides + args.b.strides + args.out.strides) < 0:
            return f"TMA cannot address an empty axis, a negative stride or more than {_MAX_RANK} axes"
        if max(args.m, args.n, args.k, self.tiles(args)) > _MAX_COORDINATE:
            return "a size does not fit TMA's 32-bit coordinates"
        # A TMA store writes whole 16-byte chunks, even past the end of a row.
        if not self._ragged and args.n * args.out.dtype.itemsize % VECTOR_BYTES:
            return f"the {args.n} columns of out are not divisible by {VECTOR_BYTES // args.out.dtype.itemsize}"
        return None

    def cost(self, args: GemmArguments) -> float:
        waves = -(-self.tiles(args) // (args.machine.units // self._cluster or 1))
        step = self._straddling_step if args._common_pitch % _LINE_ELEMENTS else self._step
        return waves * (args.k * step + self._per_tile) + self._per_launch

    def operands(self, args: GemmArguments) -> tuple[Any, Any, Any]:
        a = Mapped(args.a if self.k_major[0] else args.a.transposed(), self._a_map)
        b = Mapped(args.b.transposed() if self.k_major[1] else args.b, self._b_map)
        return a, b, args.out if self._out_map is None else Mapped(args.out, self._out_map)

    def _spec(self, args: GemmArguments, view: View) -> TensorSpec:
        if self._ragged or view.dtype.itemsize < args.out.dtype.itemsize:
            return super()._spec(args, view)
        # Every N that the kernel takes gives such a view aligned rows, so its own class does not depend on sizes.
        return super()._spec(args, view)._replace(aligned_rows=True) if view is args.out else tensor_spec(view)
