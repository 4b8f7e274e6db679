"""A product, as a choice of one component of each level."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import ArgumentTypeError, CompileError
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.selection import Recipe
from tilewright.kernels.gemm.accumulators import PlainAccumulator
from tilewright.kernels.gemm.composed import ComposedGemm, kernel_of
from tilewright.kernels.gemm.epilogues import Finisher
from tilewright.kernels.gemm.geometry import BlockShape, Operand, Precision, Problem, Sheet
from tilewright.kernels.gemm.layouts import CHUNK_BYTES
from tilewright.kernels.gemm.loaders import MAX_TASKS, Loader
from tilewright.kernels.gemm.mainloops import Mainloop
from tilewright.kernels.gemm.readers import GatedReader, Reader
from tilewright.kernels.gemm.schedules import TilePerBlock
from tilewright.kernels.gemm.stages import Stage, buffer_bytes
from tilewright.kernels.gemm.stores import DirectStore, Writer
from tilewright.kernels.gemm.strategies import Share, Strategy
from tilewright.kernels.gemm.tiles.base import Tile
from tilewright.kernels.gemm.tma import Tma
from tilewright.kernels.gemm.work import Work

_BARRIER_BYTES = 1024
_LEVELS = {
    "a": Strategy,
    "b": Strategy,
    "mainloop": Mainloop,
    "tile": Tile,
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
    tile: Tile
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
        vars(self).update(
            block=tuple(block), stage_dtype=self.stage_dtype and as_dtype(self.stage_dtype, "stage_dtype")
        )

    @property
    def threads(self) -> int:
        """Of a block."""
        return self.mainloop.threads(self.tile)

    @property
    def cluster(self) -> int:
        """The blocks that lie under one another and share B."""
        return self.b.multicast if isinstance(self.b, Tma) else 1

    def kernel(self, args: GemmArguments) -> ComposedGemm:
        """The kernel for arguments of this kind. Its `supports` says whether the components suit them."""
        return kernel_of(self, args)

    def refusal(self, a: Operand, b: Operand, outputs: Sequence[DType], gated: bool = False) -> str | None:
        """Why these components cannot make this product together, or None. It needs no compiler."""
        block, routes = BlockShape(*self.block), (self._route(a, False, gated), self._route(b, True, gated))
        if reason := self.mainloop.refusal(self.tile):
            return f"{type(self.mainloop).__name__}: {reason}"
        if isinstance(self.a, Tma) and self.a.multicast > 1:
            return "only b can be multicast, since the blocks of a cluster lie under one another"
        for name, (strategy, share, staged) in zip("ab", routes, strict=True):
            if reason := self._route_refusal(strategy, share, staged):
                return f"{name}, {type(strategy).__name__}: {reason}"
        first, second = ((strategy.layout, staged) for strategy, _, staged in routes)
        if reason := self.tile.refusal(block, first, second, gated):
            return f"{type(self.tile).__name__}: {reason}"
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
        accumulator: Callable[..., PlainAccumulator] | None = None,
        gated: bool = False,
    ) -> None:
        """The whole body of a kernel: `out[..., m, n] = epilogue(sum of a[..., m, k] * b[..., n, k], *extras)`.

        Launch it with blocks of `threads`, clusters of `cluster`, and any number of those. `out` may be a tuple, and
        under `SplitK` has a first axis of parts. With `gated`, the epilogue gets a pair of sums, one of each half of B.
        """
        outputs, block = out if isinstance(out, tuple) else (out,), BlockShape(*self.block)
        dtypes = [x.dtype for x in outputs]
        if reason := self.refusal(a.operand, b.operand, dtypes, gated):
            raise CompileError(f"these components do not fit together: {reason}")
        if (lang.block_size(), lang.cluster_size()) != (self.threads, self.cluster):
            raise CompileError(f"launch this composition with block={self.threads} and cluster={self.cluster}")
        if len(outputs[0].shape) != len(a.batch) + 2 + self.schedule.splits or len(a.batch) != len(b.batch):
            raise CompileError("a, b and out must have the same batch axes, and under SplitK out has one more before")
        rows, columns = outputs[0].shape[-2:]
        problem = Problem(a.batch, rows, columns * (1 + gated), a.k * self.tile.packing(False))
        problem = problem._replace(parts=outputs[0].shape[0]) if self.schedule.splits else problem
        if gated:
            factor = CHUNK_BYTES // b.dtype.itemsize if self.b.aligned and not b.k_major else 1
            b = GatedReader(b, block.n, factor)
        loaders = self._loader(a, False, gated), self._loader(b, True, gated)
        staged = loaders[0].stage.sheet.dtype
        precision = Precision(a.dtype, staged, self.tile.accumulator_dtype(staged), dtypes[0])
        finisher = Finisher(epilogue or (lambda x: x), extras, dtypes)

        def writer(warp: Any, warps: int) -> Writer:
            return Writer(self.store, outputs, finisher, block.n // (1 + gated), gated, self.store.buffers(warp, warps))

        walk = self.schedule.walk(problem, block)
        self.mainloop.run(Work(block, precision, walk, *loaders, self.tile, accumulator or self.accumulator, writer))

    def _route(self, operand: Operand, is_b: bool, gated: bool) -> tuple[Strategy, Share, Sheet]:
        """An operand's strategy, its sheet as the threads share it, and its sheet as the stage holds it."""
        strategy, outer, dtype = (self.a, self.b)[is_b], self.block[is_b], self.stage_dtype or operand.dtype
        if gated and is_b and isinstance(strategy, Tma) and operand.k_major:
            strategy = dataclasses.replace(strategy, pieces=max(strategy.pieces, 2))
        sheet = Sheet(operand.dtype, outer, self.block[2] // self.tile.packing(is_b), operand.k_major)
        wanted = self.tile.wants_k_major(dtype, is_b)
        staged = sheet._replace(dtype=dtype, k_major=operand.k_major if wanted is None else wanted)
        return strategy, strategy.share(sheet, self.mainloop.loading_threads(self.tile)), staged

    def _route_refusal(self, strategy: Strategy, share: Share, staged: Sheet) -> str | None:
        if strategy.kind not in self.mainloop.kinds:
            return f"{type(self.mainloop).__name__} runs only {' and '.join(self.mainloop.kinds)} strategies"
        if strategy.kind != "sync" and staged.dtype is not share.sheet.dtype:
            return f"only a synchronous strategy converts {share.sheet.dtype} to {staged.dtype}"
        if (
            strategy.kind != "sync"
            and staged.k_major != share.sheet.k_major
            and (strategy.kind == "tma" or share.lanes > 1)
        ):
            return f"the tile needs {'K' if staged.k_major else 'the outer axis'} contiguous, and it cannot transpose"
        if reason := strategy.refusal(share) or strategy.layout.refusal(staged):
            return reason
        holds = strategy.precompute_job or self.mainloop.holds_loads or strategy.kind != "sync"
        if holds and (tasks := strategy.tasks(share)) > MAX_TASKS:
            return f"each thread would hold {tasks} tasks, and the limit is {MAX_TASKS}"
        return None

    def _loader(self, reader: Reader, is_b: bool, gated: bool) -> Loader:
        strategy, share, staged = self._route(reader.operand, is_b, gated)
        stage = Stage(strategy.layout, staged, self.mainloop.stages)
        return Loader(
            reader, strategy, share, stage, self.tile.packing(is_b), lambda x: self.tile.prepare(x.to(staged.dtype))
        )
