"""A matmul as a choice of one component of each level."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.catalog import Kernel
from tilewright.catalog.selection import Recipe
from tilewright.kernels.common import Component, ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.epilogue import GATED, UNGATED, Epilogue, Gating
from tilewright.kernels.gemm.mainloops.base import Mainloop, MainloopParams, PlainAccumulator
from tilewright.kernels.gemm.mainloops.promoted import WideningAccumulator
from tilewright.kernels.gemm.quantized.scales import ScalePair
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock
from tilewright.kernels.tile.loaders import LoadConfig, Loader, Operand, Reader, Strategy, Tma, tensor_map_for
from tilewright.kernels.tile.mma.base import BlockShape, TiledMma
from tilewright.kernels.tile.staged_loads import StagedLoads
from tilewright.kernels.tile.stages import OperandTile
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang.keys import key_of
from tilewright.runtime.shapes import MAX_BLOCK_THREADS
from tilewright.tma.descriptor import TensorMapDescriptor, view_of

_BARRIER_BYTES = 1024

# For each class of arguments, `kernel.py` registers the class of kernels that runs a composition on them.
KERNEL_CLASSES: dict[type, Callable[[Any, "Composition", str], Kernel[Any]]] = {}
_kernels: Choices[Any, Kernel[Any]] = Choices(256)


@dataclasses.dataclass(frozen=True)
class Composition(Component, Recipe):
    """Pass one as `kernel=` to `tilewright.matmul`, or call `multiply` in a kernel of your own.

    `block` is (M, N, K) of one step, `a` and `b` are the operands' loading strategies, and `tile` is the tiled MMA.
    `stage_dtype` is what synchronous loaders convert to; by default the operands keep their dtype.
    """

    block: tuple[int, int, int]
    a: Strategy
    b: Strategy
    mainloop: Mainloop
    tile: TiledMma
    schedule: TilePerBlock = TilePerBlock()
    accumulator: type[PlainAccumulator] = PlainAccumulator
    store: DirectStore = DirectStore()
    stage_dtype: Any = None
    _loads: StagedLoads | None = dataclasses.field(default=None, kw_only=True, repr=False)  # They serve the epilogue.

    def __post_init__(self) -> None:
        block = self.block
        if not isinstance(block, tuple | list) or len(block) != 3 or not all(type(x) is int and x > 0 for x in block):
            raise ArgumentTypeError(f"block is {block!r}; it must be three positive integers")
        super().__post_init__()
        if not (isinstance(self.accumulator, type) and issubclass(self.accumulator, PlainAccumulator)):
            raise ArgumentTypeError(f"accumulator is {self.accumulator!r}; it must be a class of accumulators")
        if self.threads > MAX_BLOCK_THREADS:
            raise ArgumentError(f"the tile has {self.tile.threads} threads; a block has 1 to {MAX_BLOCK_THREADS}")
        stage_dtype = None if self.stage_dtype is None else as_dtype(self.stage_dtype, "stage_dtype")
        vars(self).update(block=tuple(block), stage_dtype=stage_dtype)

    # These methods run in a kernel.

    def multiply(
        self,
        a: Reader,
        b: Reader,
        out: Any,
        epilogue: Callable[..., Any] | None = None,
        extras: Sequence[Any] = (),
        *,
        scales: ScalePair | None = None,
        gated: bool = False,
        may_overlap: lang.Value | bool = False,
    ) -> None:
        """Is the whole body of a kernel: `out[..., m, n] = epilogue(sum of a[..., m, k] * b[..., n, k], *extras)`.

        Launch it with blocks of `threads`, clusters of `cluster`, and any number of those. `out` may be a tuple, and
        under `SplitK` has a first axis of parts. With `gated`, the epilogue gets a pair of accumulators, one from each
        half of B. `scales` are those of A and B for a `ScaledAccumulator`. `may_overlap` says, at run time if need be,
        that the epilogue reads no output, so that a schedule which `overlaps` may store a result twice.
        """
        outputs = out if isinstance(out, tuple) else (out,)
        self.multiply_under(_gating(gated), a, b, outputs, epilogue, extras, scales, may_overlap)

    def multiply_under(
        self,
        gating: Gating,
        a: Reader,
        b: Reader,
        outputs: tuple[Any, ...],
        epilogue: Callable[..., Any] | None,
        extras: Sequence[Any],
        scales: ScalePair | None,
        may_overlap: lang.Value | bool,
    ) -> None:
        """Is `multiply` for any gating."""
        self._require_fit(a, b, outputs, gating)
        block, (rows, columns) = BlockShape(*self.block), outputs[0].shape[-2:]
        parts = outputs[0].shape[0] if self.schedule.splits else 1
        problem = Problem(a.batch, rows, columns * gating.width, a.k * self.tile.packing(False), parts)

        # Each loader allocates its operand's stage in shared memory.
        config_a, config_b = self._load_configs(a.operand, b.operand, gating)
        loader_a = self._loader(a, config_a, is_b=False)
        loader_b = self._loader(gating.reader(b, self.b, block.n), config_b, is_b=True)

        # Any scales go to the accumulator.
        self.accumulator.check_scales(scales, len(a.batch), block.k)
        of_a, of_b = scales or (None, None)
        scales = of_a, of_b and of_b.under(gating, block.n, columns)
        producer = self.accumulator.producer(scales, block, self.mainloop.stages)

        # The mainloop does the rest.
        can_move_tiles = not gating.moves_columns and (producer is None or producer.can_move_tiles)
        params = MainloopParams(
            block=block,
            scheduler=self.schedule.scheduler(problem, block, can_move_tiles and may_overlap),
            a=loader_a,
            b=loader_b,
            mma=self.tile,
            accumulator=self.accumulator,
            epilogue=Epilogue(epilogue or (lambda x: x), extras, outputs, self.store, gating, block.n, self._loads),
            scales=scales,
            producer=producer,
        )
        self.mainloop.run(params)

    def _require_fit(self, a: Reader, b: Reader, outputs: Sequence[Any], gating: Gating) -> None:
        if not (isinstance(a, Reader) and isinstance(b, Reader)):
            raise CompileError("a and b must be readers, such as StridedReader(tensor) or TmaReader(tensor_map)")
        if reason := self.refusal_under(gating, a.operand, b.operand, [x.dtype for x in outputs]):
            raise CompileError(f"these components do not fit together: {reason}")
        if (lang.block_size(), lang.cluster_size()) != (self.threads, self.cluster):
            raise CompileError(f"launch this composition with block={self.threads} and cluster={self.cluster}")
        if len(outputs[0].shape) != len(a.batch) + 2 + self.schedule.splits or len(a.batch) != len(b.batch):
            raise CompileError("a, b and out must have the same batch axes, and under SplitK out has one more before")

    def _loader(self, reader: Reader, config: LoadConfig, is_b: bool) -> Loader:
        def prepare(line: lang.Value) -> lang.Value:
            name, dtype = "b" if is_b else "a", config.staged.dtype
            if self.stage_dtype is None and line.dtype is not dtype:
                raise CompileError(f"the reader of {name} turns {dtype} to {line.dtype}; set stage_dtype")
            return self.tile.prepare(line.to(dtype))

        return Loader(reader, config, self.mainloop.stages, self.tile.packing(is_b), prepare)

    # These methods run on the host.

    @property
    def threads(self) -> int:
        """The size of a block."""
        return self.mainloop.threads(self.tile)

    @property
    def cluster(self) -> int:
        """The number of blocks that lie under one another and share B."""
        return self.b.multicast if isinstance(self.b, Tma) else 1

    def grid(self, m: int, n: int, count: int = 1) -> int:
        """Returns the number of blocks that gives each its own tile of `count` matmuls of `m` by `n`."""
        return int(count * ceil_div(m, self.block[0] * self.cluster) * ceil_div(n, self.block[1]) * self.cluster)

    def tensor_map(self, name: str, array: Any, k_major: bool = True, gated: bool = False) -> TensorMapDescriptor:
        """Returns the map that `multiply` needs for "a" or "b" under `Tma`, or for "out" under `TmaStore`."""
        if name not in ("a", "b", "out"):
            raise ArgumentError(f"name is {name!r}; it must be 'a', 'b' or 'out'")
        view = view_of(array)
        if (rank := len(view.shape)) < 2:
            raise ArgumentError(f"{name} has shape {view.shape}; it must be a matrix")
        if name == "out":
            spec = self.store.map_spec(view.dtype, rank)
        else:
            spec = self.load_config(Operand(view.dtype, k_major), name == "b", _gating(gated)).map_spec(rank)
        if spec is None:
            raise ArgumentError(f"{name} does not go through TMA in this composition; pass the array itself")
        return tensor_map_for(array, spec)

    def kernel(self, args: GemmArguments) -> Kernel[Any]:
        """Returns the kernel for arguments of this kind. Its `supports` says whether the components suit them."""
        if (kernel_class := KERNEL_CLASSES.get(type(args))) is None:
            raise ArgumentTypeError(f"a Composition takes GemmArguments, not {type(args).__name__}")
        composition = self.widened(args)
        key = key_of(composition, "the composition"), args.kind, args.machine
        if (kernel := _kernels.get(key)) is None:
            kernel = _kernels[key] = kernel_class(args, composition, "composition").bound_to_machine(args.machine)
        return kernel

    def refusal(self, a: Operand, b: Operand, outputs: Sequence[DType], gated: bool = False) -> str | None:
        """Returns why these components cannot do this matmul together, or None. It needs no compiler."""
        return self.refusal_under(_gating(gated), a, b, outputs)

    def refusal_under(self, gating: Gating, a: Operand, b: Operand, outputs: Sequence[DType]) -> str | None:
        block, mainloop = BlockShape(*self.block), self.mainloop
        if reason := mainloop.refusal(self.tile):
            return f"{type(mainloop).__name__}: {reason}"
        if isinstance(self.a, Tma) and self.a.multicast > 1:
            return "only b can be multicast, since the blocks of a cluster lie under one another"
        config_a, config_b = self._load_configs(a, b, gating)
        for name, config in (("a", config_a), ("b", config_b)):
            if config.strategy.kind in mainloop.kinds:
                reason = config.refusal(mainloop.holds_loads)
            else:
                reason = f"{type(mainloop).__name__} runs only {' and '.join(mainloop.kinds)} strategies"
            if reason:
                return f"{name}, {type(config.strategy).__name__}: {reason}"
        tile_a, tile_b = config_a.staged, config_b.staged
        if reason := self.tile.refusal(block, (self.a.layout, tile_a), (self.b.layout, tile_b), gating.width):
            return f"{type(self.tile).__name__}: {reason}"
        if tile_b.dtype.is_float and not self.tile.accumulator_dtype(tile_a.dtype).is_float:
            return f"the accumulators of {tile_a.dtype} are integers, and b is {tile_b.dtype}; set stage_dtype"
        if reason := gating.refusal(config_b, block.n):
            return reason
        reason = self.store.refusal(self.tile, block.n // gating.width, outputs)
        return reason and f"{type(self.store).__name__}: {reason}"

    def shared_bytes(self, a: Operand, b: Operand) -> int:
        """Returns the most shared memory that a block takes."""
        stages = self.mainloop.stages * sum(config.buffer_bytes for config in self._load_configs(a, b, UNGATED))
        per_warp = self.store.bytes_per_warp + (self._loads.bytes_per_warp if self._loads else 0)
        return stages + per_warp * self.mainloop.multiplying_warps(self.tile) + _BARRIER_BYTES

    def _load_configs(self, a: Operand, b: Operand, gating: Gating) -> tuple[LoadConfig, LoadConfig]:
        return self.load_config(a, False, gating), self.load_config(b, True, gating)

    def load_config(self, operand: Operand, is_b: bool, gating: Gating) -> LoadConfig:
        m, n, k = self.block
        strategy, outer = (gating.strategy(self.b, operand), n) if is_b else (self.a, m)
        tile = OperandTile(operand.dtype, outer, k // self.tile.packing(is_b), operand.k_major)
        dtype = self.stage_dtype or operand.dtype
        wanted = self.tile.wants_k_major(dtype, is_b)
        staged = tile._replace(dtype=dtype, k_major=operand.k_major if wanted is None else wanted)
        return LoadConfig.of(strategy, tile, self.mainloop.loading_threads(self.tile), staged)

    def accumulates_in_int32(self, dtype: DType) -> bool:
        """Returns whether the total over K is an int32, given the dtype of A."""
        is_int32 = self.tile.accumulator_dtype(self.stage_dtype or dtype) is lang.int32
        return is_int32 and self.accumulator is not WideningAccumulator

    def widened(self, args: GemmArguments) -> "Composition":
        """Returns the composition with an int64 total if `args` need one, which triples the accumulators' registers."""
        needs_int64 = args.accumulator_dtype is lang.int64 and self.accumulates_in_int32(args.a.dtype)
        if needs_int64 and self.accumulator is PlainAccumulator:
            return dataclasses.replace(self, accumulator=WideningAccumulator)
        return self


def _gating(gated: bool) -> Gating:
    return GATED if gated else UNGATED
