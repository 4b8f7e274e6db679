"""A product, as a choice of one component of each level."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

from tilewright import lang
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.catalog.selection import Recipe
from tilewright.kernels.gemm.accumulators import PlainAccumulator, WideningAccumulator, require_fit
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composed import ComposedGemm, kernel_of
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.gemm.mainloops.lockstep import Mainloop
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.gemm.routes import LoadConfig
from tilewright.kernels.gemm.schedulers import TilePerBlock
from tilewright.kernels.gemm.work import MainloopParams
from tilewright.kernels.tile.geometry import BlockShape, Operand, OperandTile, Problem, ceil_div
from tilewright.kernels.tile.layouts import CHUNK_BYTES
from tilewright.kernels.tile.loaders import Loader
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.kernels.tile.readers import GatedReader, Reader
from tilewright.kernels.tile.stages import Stage, buffer_bytes
from tilewright.kernels.tile.stores import DirectStore, Writer
from tilewright.kernels.tile.strategies import Strategy
from tilewright.kernels.tile.tma import Tma
from tilewright.runtime.shapes import MAX_BLOCK_THREADS
from tilewright.tma.descriptor import TensorMapDescriptor, view_of
from tilewright.tma.maps import tensor_map
from tilewright.tma.spec import MapSpec

_BARRIER_BYTES = 1024
_LEVELS = {
    "a": Strategy,
    "b": Strategy,
    "mainloop": Mainloop,
    "tile": TiledMma,
    "schedule": TilePerBlock,
    "store": DirectStore,
}


@dataclasses.dataclass(frozen=True)
class Composition(Recipe):
    """Pass one as `kernel=` to `tilewright.matmul`, or call `multiply` in a kernel of your own.

    `block` is (M, N, K) of one step. `a` and `b` are the operands' loading strategies. `stage_dtype` is what
    synchronous loaders convert to; by default the operands keep their dtype.
    """

    block: tuple[int, int, int]
    a: Strategy
    b: Strategy
    mainloop: Mainloop
    tile: TiledMma
    schedule: TilePerBlock = TilePerBlock()
    accumulator: Callable[..., PlainAccumulator] = PlainAccumulator
    store: DirectStore = DirectStore()
    stage_dtype: Any = None

    def __post_init__(self) -> None:
        block = self.block
        if not isinstance(block, tuple | list) or len(block) != 3 or not all(type(x) is int and x > 0 for x in block):
            raise ArgumentTypeError(f"block is {block!r}; it must be three positive integers")
        for name, level in _LEVELS.items():
            if not isinstance(getattr(self, name), level):
                raise ArgumentTypeError(
                    f"{name} is {getattr(self, name)!r}; it must be an instance of {level.__name__}"
                )
        if not callable(self.accumulator):
            raise ArgumentTypeError(f"accumulator is {self.accumulator!r}; it must be a class of accumulators")
        if self.threads > MAX_BLOCK_THREADS:
            raise ArgumentError(f"the tile has {self.tile.threads} threads; a block has 1 to {MAX_BLOCK_THREADS}")
        stage_dtype = None if self.stage_dtype is None else as_dtype(self.stage_dtype, "stage_dtype")
        vars(self).update(block=tuple(block), stage_dtype=stage_dtype)

    @property
    def threads(self) -> int:
        """Of a block."""
        return self.mainloop.threads(self.tile)

    @property
    def cluster(self) -> int:
        """The blocks that lie under one another and share B."""
        return self.b.multicast if isinstance(self.b, Tma) else 1

    def grid(self, m: int, n: int, count: int = 1) -> int:
        """The blocks that give each its own tile of `count` products of `m` by `n`."""
        return int(count * ceil_div(m, self.block[0] * self.cluster) * ceil_div(n, self.block[1]) * self.cluster)

    def tensor_map(self, name: str, array: Any, k_major: bool = True, gated: bool = False) -> TensorMapDescriptor:
        """The map that `multiply` needs for "a" or "b" under `Tma`, or for "out" under `TmaStore`."""
        if name not in ("a", "b", "out"):
            raise ArgumentError(f"name is {name!r}; it must be 'a', 'b' or 'out'")
        view = view_of(array)
        if len(view.shape) < 2:
            raise ArgumentError(f"{name} has shape {view.shape}; it must be a matrix")
        if name == "out":
            spec = self.store.map_spec(view.dtype, len(view.shape))
        else:
            spec = self._map_spec(Operand(view.dtype, k_major), name == "b", gated, len(view.shape))
        if spec is None:
            raise ArgumentError(f"{name} does not go through TMA in this composition; pass the array itself")
        options: Any = {key: getattr(spec, key) for key in ("data_type", "swizzle", "l2_promotion")}
        return tensor_map(array, spec.box_dim, **options)

    def kernel(self, args: GemmArguments) -> ComposedGemm:
        """The kernel for arguments of this kind. Its `supports` says whether the components suit them."""
        return kernel_of(self._widened(args), args)

    def refusal(self, a: Operand, b: Operand, outputs: Sequence[DType], gated: bool = False) -> str | None:
        """Why these components cannot make this product together, or None. It needs no compiler."""
        block, routes = BlockShape(*self.block), (self._route(a, False, gated), self._route(b, True, gated))
        if reason := self.mainloop.refusal(self.tile):
            return f"{type(self.mainloop).__name__}: {reason}"
        if isinstance(self.a, Tma) and self.a.multicast > 1:
            return "only b can be multicast, since the blocks of a cluster lie under one another"
        for name, route in zip("ab", routes, strict=True):
            if reason := route.refusal(self.mainloop):
                return f"{name}, {type(route.strategy).__name__}: {reason}"
        first, second = ((strategy.layout, staged) for strategy, _, staged in routes)
        if reason := self.tile.refusal(block, first, second, gated):
            return f"{type(self.tile).__name__}: {reason}"
        if second[1].dtype.is_float and not self.tile.accumulator_dtype(first[1].dtype).is_float:
            return f"the sums of {first[1].dtype} are integers, and b is {second[1].dtype}; set stage_dtype"
        strategy, share, _ = routes[1]
        if (
            gated
            and not b.k_major
            and block.n // 2 % (strategy.layout.tile(share.sheet)[1] if strategy.kind == "tma" else share.lanes)
        ):
            return "b: one load would span the gate and the other half"
        reason = self.store.refusal(self.tile, block.n // (1 + gated), outputs)
        return reason and f"{type(self.store).__name__}: {reason}"

    def shared_bytes(self, a: Operand, b: Operand) -> int:
        """The most shared memory that a block takes."""
        routes = self._route(a, False, False), self._route(b, True, False)
        stages = self.mainloop.stages * sum(buffer_bytes(strategy.layout, staged) for strategy, _, staged in routes)
        return stages + self.store.bytes_per_warp * self.mainloop.multiplying_warps(self.tile) + _BARRIER_BYTES

    def multiply(
        self,
        a: Reader,
        b: Reader,
        out: Any,
        epilogue: Callable[..., Any] | None = None,
        extras: Sequence[Any] = (),
        *,
        scales: tuple[Scales | None, Scales | None] | None = None,
        gated: bool = False,
        may_overlap: Any = False,
    ) -> None:
        """The whole body of a kernel: `out[..., m, n] = epilogue(sum of a[..., m, k] * b[..., n, k], *extras)`.

        Launch it with blocks of `threads`, clusters of `cluster`, and any number of those. `out` may be a tuple, and
        under `SplitK` has a first axis of parts. With `gated`, the epilogue gets a pair of sums, one of each half of B.
        `scales` are those of A and B for a `ScaledAccumulator`. `may_overlap` says, at run time if need be, that the
        epilogue reads no output, so that a schedule which `overlaps` may store a result twice.
        """
        if not (isinstance(a, Reader) and isinstance(b, Reader)):
            raise CompileError("a and b must be readers, such as StridedReader(tensor) or TmaReader(tensor_map)")
        outputs, block = out if isinstance(out, tuple) else (out,), BlockShape(*self.block)
        dtypes = [x.dtype for x in outputs]
        if reason := self.refusal(a.operand, b.operand, dtypes, gated):
            raise CompileError(f"these components do not fit together: {reason}")
        if (lang.block_size(), lang.cluster_size()) != (self.threads, self.cluster):
            raise CompileError(f"launch this composition with block={self.threads} and cluster={self.cluster}")
        if len(outputs[0].shape) != len(a.batch) + 2 + self.schedule.splits or len(a.batch) != len(b.batch):
            raise CompileError("a, b and out must have the same batch axes, and under SplitK out has one more before")
        if scales is not None:
            require_fit(self.accumulator, scales, (len(a.batch), len(b.batch)), block.k)
        rows, columns = outputs[0].shape[-2:]
        problem = Problem(a.batch, rows, columns * (1 + gated), a.k * self.tile.packing(False))
        problem = problem._replace(parts=outputs[0].shape[0]) if self.schedule.splits else problem
        if gated:
            factor = CHUNK_BYTES // b.dtype.itemsize if self.b.aligned and not b.k_major else 1
            b = GatedReader(b, block.n, factor)
        loaders = self._loader(a, False, gated), self._loader(b, True, gated)
        accumulator, sides = self.accumulator, ()
        if scales is not None:
            of_b = scales[1].paired(block.n, columns) if gated and scales[1] else scales[1]
            accumulator, sides = cast(Any, accumulator).bound(scales[0], of_b, block, self.mainloop.stages)
            if sides and any(x and x.block[0] > 1 for x in scales):
                may_overlap = False  # a tile that is drawn back would not start on a block
        sum_dtype = self.tile.accumulator_dtype(loaders[0].stage.sheet.dtype)
        finisher = Epilogue(epilogue or (lambda x: x), extras, dtypes)

        def writer(warp: Any, warps: int) -> Writer:
            return Writer(self.store, outputs, finisher, block.n // (1 + gated), gated, self.store.buffers(warp, warps))

        walk = self.schedule.walk(problem, block, False if gated else may_overlap)
        self.mainloop.run(MainloopParams(block, sum_dtype, walk, *loaders, self.tile, accumulator, writer, sides))

    def _sums_in_int32(self, dtype: DType) -> bool:
        """Whether the total over K is an int32, given the dtype of A."""
        sums = self.tile.accumulator_dtype(self.stage_dtype or dtype)
        return sums is lang.int32 and self.accumulator is not WideningAccumulator

    def _widened(self, args: GemmArguments) -> "Composition":
        """The composition with an int64 total if `args` need one. That takes three times the registers for sums."""
        if (
            args.accumulator_dtype is lang.int64
            and self.accumulator is PlainAccumulator
            and self._sums_in_int32(args.a.dtype)
        ):
            return dataclasses.replace(self, accumulator=WideningAccumulator)
        return self

    def _route(self, operand: Operand, is_b: bool, gated: bool) -> LoadConfig:
        strategy, outer, dtype = (self.a, self.b)[is_b], self.block[is_b], self.stage_dtype or operand.dtype
        if gated and is_b and isinstance(strategy, Tma) and operand.k_major:
            strategy = dataclasses.replace(strategy, _pieces=2)
        sheet = OperandTile(operand.dtype, outer, self.block[2] // self.tile.packing(is_b), operand.k_major)
        wanted = self.tile.wants_k_major(dtype, is_b)
        staged = sheet._replace(dtype=dtype, k_major=operand.k_major if wanted is None else wanted)
        return LoadConfig(strategy, strategy.share(sheet, self.mainloop.loading_threads(self.tile)), staged)

    def _map_spec(self, operand: Operand, is_b: bool, gated: bool, rank: int) -> MapSpec | None:
        strategy, share, _ = self._route(operand, is_b, gated)
        return strategy.map_spec(share.sheet, rank) if isinstance(strategy, Tma) else None

    def _loader(self, reader: Reader, is_b: bool, gated: bool) -> Loader:
        strategy, share, staged = self._route(reader.operand, is_b, gated)

        def prepare(line: lang.Value) -> lang.Value:
            if self.stage_dtype is None and line.dtype is not staged.dtype:
                raise CompileError(f"the reader of {'ab'[is_b]} turns {staged.dtype} to {line.dtype}; set stage_dtype")
            return self.tile.prepare(line.to(staged.dtype))

        stage = Stage(strategy.layout, staged, self.mainloop.stages)
        return Loader(reader, strategy, share, stage, self.tile.packing(is_b), prepare)
