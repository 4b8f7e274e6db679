"""The Hopper kernels as the catalog has them: their configs, their scratch memory and their launches.

A config follows from the head sizes and the rules, and never from a length, so a new length compiles nothing.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch
from tilewright.catalog.providers.language import Step
from tilewright.driver.residency import shared_limit
from tilewright.kernels.attention.arguments import (
    AttentionArguments,
    AttentionBackwardArguments,
    BaseArguments,
    constant,
)
from tilewright.kernels.attention.hopper.backward import attend_backward
from tilewright.kernels.attention.hopper.forward import attend
from tilewright.kernels.attention.hopper.gradients import (
    PIECE,
    ROW_THREADS,
    WARPS,
    BackwardConfig,
    Sums,
    finish_dq,
    prepare_rows,
)
from tilewright.kernels.attention.hopper.query_gradient import query_gradient
from tilewright.kernels.attention.hopper.results import COMBINE_LANES, COMBINE_THREADS, combine
from tilewright.kernels.attention.hopper.rows import RowStore, padded, row_map
from tilewright.kernels.attention.hopper.schedule import MAX_WORK, Scheduler
from tilewright.kernels.attention.hopper.stream import StreamConfig
from tilewright.kernels.attention.kernel import HEAD_ARRAYS, A, AttentionKernel, Scratch
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.kernels.tile.mma.base import WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER
from tilewright.tma.rules import STRIDE_LIMIT

TILE_BYTES = shared_limit(HOPPER) - 1024  # The barriers and the messages take the rest.
_SMALLEST_PAGE = 16
_MAX_SPLITS = 64
_LONE_ROWS = 112  # One warpgroup cannot hide its softmax, so its step takes as long as this many rows would.
_LONGEST_PART = 4096  # Where only the device knows the lengths, a longer sequence is split even on a full GPU.


class HopperKernel(AttentionKernel[A]):
    """What both passes ask of the arrays."""

    def __init__(self, args: A, name: str, design: KernelDesign) -> None:
        operands, targets = self._attributes_of(args, aligned=True), ("sm_90a", "simulator")
        super().__init__(KernelMetadata(name, type(self), operands, design=design, targets=targets, min_cc=HOPPER))

    @staticmethod
    def suits(args: BaseArguments) -> bool:
        """Returns whether arguments of this kind can go through TMA and wgmma."""
        sizes_fit = args.traits.dim % 8 == 0 == args.traits.value_dim % 8 and args.page % _SMALLEST_PAGE == 0
        return args.operands["q"].dtype.bits == 16 and sizes_fit

    def refusal(self, args: A) -> str | None:
        if not args.queries or not args.keys:
            return "TMA cannot address an empty array"
        for name in HEAD_ARRAYS:
            if (x := args.operands.get(name)) and not all(0 <= stride < STRIDE_LIMIT // 2 for stride in x.strides):
                return f"{name} has a stride that TMA cannot take"
        if args.heads * (args.sequences + args.batch * max(args.queries, args.keys // WGMMA_ROWS)) > MAX_WORK:
            return "the number of work tiles may not fit in 32 bits"
        return super().refusal(args)


class HopperForward(HopperKernel[AttentionArguments]):
    """Each work tile has many queries of one head."""

    operation = AttentionArguments
    varies_with_batch_size = False
    label = "hopper_attention"

    def __init__(self, args: AttentionArguments, config: StreamConfig, name: str | None = None) -> None:
        self.config = config._replace(box_rows=math.gcd(args.page, config.keys))
        self.scheduler = Scheduler(config.tiling)
        design = KernelDesign((config.rows, config.keys), stages=config.k_stages)
        super().__init__(args, name or f"{self.label}_{config.rows}x{config.keys}", design)

    @classmethod
    def generate_kernels(cls, args: AttentionArguments) -> Iterator[Self]:
        if cls.suits(args):
            yield cls(args, cls._config(args))

    @staticmethod
    def _config(args: AttentionArguments) -> StreamConfig:
        dim, value_dim = padded(args.traits.dim), padded(args.traits.value_dim)
        if max(dim, value_dim) == 64:
            config = StreamConfig(3, 128, 4, 4, q_buffers=2)
        elif max(dim, value_dim) == 128:
            config = StreamConfig(2, 128, 2, 3, q_in_registers=args.user_function is None and not args.has_mask)
        else:
            config = StreamConfig(2, 64 if max(dim, value_dim) == 256 else 96, 2, 2)
        return config

    def cost(self, args: AttentionArguments) -> float:
        """A step is bound by the tensor cores or by DRAM, and a work tile costs about one step more."""
        config, work, splits = self.config, self._work_tiles(args), self._splits(args)[0]
        columns = args.traits.dim + args.traits.value_dim
        steps = ceil_div(args.keys // args.sequences if "cu_seqlens_q" in args.operands else args.keys, config.keys)
        step = config.keys * columns * max(config.rows, _LONE_ROWS) / 2048
        return float(ceil_div(work * splits, args.machine.units) * (ceil_div(steps, splits) + 1) * step)

    def _heads(self, args: AttentionArguments) -> int:
        """Returns how many work tiles cover the heads of one slot."""
        return args.kv_heads * int(ceil_div(args.heads // args.kv_heads, self.config.heads))

    def _work_tiles(self, args: AttentionArguments) -> int:
        return self.config.tiling.slots(args) * self._heads(args)

    def _splits(self, args: AttentionArguments) -> tuple[int, int]:
        """Returns how many parts the keys are cut into, and the fewest steps that a part has."""
        return 1, 1

    def _is_sorted(self, args: AttentionArguments) -> bool:
        """Returns whether the work tiles differ in length, and are too many for each to have a block."""
        is_even = args.rules.before is args.rules.after is None and not args.is_ragged and not args.has_mask
        return not is_even and self._work_tiles(args) > args.machine.units

    def _steps(self, args: AttentionArguments) -> list[Step]:
        return [*self.scheduler.steps(args), (attend, self.config.threads, 1)]

    def _scratch(self, args: AttentionArguments) -> Scratch:
        return self.scheduler.scratch(args)

    def _launches(self, args: AttentionArguments, scratch: Mapping[str, View]) -> Sequence[Launch]:
        config, arrays, (splits, least) = self.config, args.operands, self._splits(args)
        heads, row_bytes = self._heads(args) * splits, 2 * (args.traits.dim + args.traits.value_dim)
        launches, schedule = self.scheduler.launches(args, scratch, heads, row_bytes, self._is_sorted(args))
        q = row_map(arrays["q"], config.queries, False, config.heads)
        k, v = (row_map(arrays[name], config.box_rows, args.is_ragged, 1, config.promotion) for name in "kv")
        out = row_map(arrays["out"], WARP_ROWS, "cu_seqlens_q" in arrays) if config.stages_output else arrays["out"]
        rest = out, arrays.get("lse", ABSENT), arrays.get("stats", ABSENT), constant(splits), constant(least)
        arguments = *rest, scratch.get("partials", ABSENT), *schedule
        grid = min(self._work_tiles(args) * splits, args.machine.units)
        launches.append(Launch(Fixed(config, config), q, k, v, *arguments, grid=grid))
        if "partials" in scratch:
            rows = config.tiling.slots(args) * args.heads * min(args.queries, config.queries)
            launches.append(Launch(Fixed(config, config), *arguments, grid=rows if splits > 1 else 0))
        return launches


class HopperDecode(HopperForward):
    """Each work tile has a few queries of the heads that share K and V, and a part of the keys."""

    varies_with_batch_size = True
    label = "hopper_decode"

    @staticmethod
    def _config(args: AttentionArguments) -> StreamConfig:
        dim, value_dim, group = padded(args.traits.dim), padded(args.traits.value_dim), args.heads // args.kv_heads
        heads = 1 if args.mask_varies[1] else min(1 << (group - 1).bit_length(), WGMMA_ROWS)
        keys = 128 if dim + value_dim <= 256 else 64
        stages = min((TILE_BYTES - 2 * WGMMA_ROWS * dim * 2) // (keys * (dim + value_dim) * 2), 6)
        stages = max(stages, 2)
        return StreamConfig(1, keys, stages, stages, q_buffers=2, stages_output=False, heads=heads)

    def refusal(self, args: AttentionArguments) -> str | None:
        return "a row's bits would depend on the other rows" if options.batch_invariant else super().refusal(args)

    def _splits(self, args: AttentionArguments) -> tuple[int, int]:
        work, units, rules = self._work_tiles(args), args.machine.units, args.rules
        keys = (
            args.keys if rules.before is None else min(args.keys, rules.before + self.config.queries + self.config.keys)
        )
        steps = int(ceil_div(keys, self.config.keys))
        splits = min(max(units // work, 1), steps, _MAX_SPLITS)
        if splits > 1 or not args.is_ragged or keys <= _LONGEST_PART:
            return splits, 1
        splits = min(int(ceil_div(keys, _LONGEST_PART)), _MAX_SPLITS, max(32 * units // work, 1))
        return splits, _LONGEST_PART // self.config.keys

    def _is_sorted(self, args: AttentionArguments) -> bool:
        """Sorting takes a launch, which only many work tiles repay."""
        return super()._is_sorted(args) and args.queries > self.config.queries

    def _steps(self, args: AttentionArguments) -> list[Step]:
        return [*super()._steps(args), (combine, COMBINE_THREADS, 1)]

    def _scratch(self, args: AttentionArguments) -> Scratch:
        splits = self._splits(args)[0]
        shape = args.batch, args.heads, args.queries, splits if splits > 1 else 0, args.traits.value_dim + COMBINE_LANES
        return {**super()._scratch(args), "partials": (shape, dtypes.float32)}


class HopperBackward(HopperKernel[AttentionBackwardArguments]):
    """One kernel makes dK and dV. It adds up dQ too, unless there is a `dq_config` for a kernel of its own."""

    operation = AttentionBackwardArguments

    def __init__(
        self,
        args: AttentionBackwardArguments,
        config: BackwardConfig,
        dq_config: StreamConfig | None,
        name: str | None = None,
    ) -> None:
        self.config, self.scheduler = config, Scheduler(config.tiling)
        self.dq_config = dq_config and dq_config._replace(box_rows=dq_config.keys)
        self.dq_scheduler = dq_config and Scheduler(dq_config.tiling, "dq_")
        design = KernelDesign((config.keys, config.queries), stages=config.stages)
        label = "hopper_attention_backward" + ("" if config.adds_dq else "_separate_dq")
        super().__init__(args, name or f"{label}_{config.keys}x{config.queries}", design)

    @classmethod
    def generate_kernels(cls, args: AttentionBackwardArguments) -> Iterator[Self]:
        if cls.suits(args):
            yield cls(args, *cls._configs(args))

    @staticmethod
    def _configs(args: AttentionBackwardArguments) -> tuple[BackwardConfig, StreamConfig | None]:
        size = max(args.traits.dim, args.traits.value_dim)
        if size > 128:
            return BackwardConfig(64, 2, is_wide=True), StreamConfig(2, 64, 2, 1, stages_output=False)
        if args.rules.is_deterministic:
            if size <= 64:
                return BackwardConfig(128, 3, kv_buffers=2), StreamConfig(2, 128, 3, 3, q_buffers=2)
            return BackwardConfig(64, 3), StreamConfig(2, 128, 2, 2)
        return BackwardConfig(128, 2, 64, kv_buffers=2) if size <= 64 else BackwardConfig(64, 3, 128), None

    def _steps(self, args: AttentionBackwardArguments) -> list[Step]:
        main: Step = attend_backward, (1 + self.config.warpgroups) * WARPGROUP_SIZE, 1
        steps = [*self.scheduler.steps(args), (prepare_rows, ROW_THREADS, 1), main]
        if self.dq_config is None or self.dq_scheduler is None:
            return [*steps, (finish_dq, ROW_THREADS, 1)]
        return [*steps, *self.dq_scheduler.steps(args), (query_gradient, self.dq_config.threads, 1)]

    def _scratch(self, args: AttentionBackwardArguments) -> Scratch:
        tiles = args.heads, self.config.query_tiling.slots(args)
        arrays = {**self.scheduler.scratch(args), "rows": ((*tiles, 3, self.config.queries), dtypes.float32)}
        if self.dq_scheduler is None:
            return {**arrays, "dq": ((*tiles, WARPS, PIECE), dtypes.float32)}
        return {**arrays, **self.dq_scheduler.scratch(args)}

    def _launches(self, args: AttentionBackwardArguments, scratch: Mapping[str, View]) -> Sequence[Launch]:
        config, arrays, is_packed = self.config, args.operands, "cu_seqlens_q" in args.operands
        heads, fixed, problem = arrays["dk"].shape[1], Fixed(config, config), args.problem()
        row_bytes = 2 * (args.traits.dim + args.traits.value_dim) + 4 * config.width
        launches, schedule = self.scheduler.launches(
            args, scratch, heads, args.heads // args.kv_heads * row_bytes, True
        )
        q, d_out = (row_map(arrays[name], config.queries, is_packed) for name in ("q", "d_out"))
        k, v = (row_map(arrays[name], config.keys, args.is_ragged) for name in "kv")
        dk, dv = (RowStore.argument(arrays[name], config.stages_output, is_packed) for name in ("dk", "dv"))
        rows = [arrays.get(name, ABSENT) for name in ("out", "d_out", "stats", "d_lse", "sink_terms")]
        sums, tiles = [scratch.get(name, ABSENT) for name in Sums._fields], math.prod(scratch["rows"].shape[:2])
        grid = min(config.tiling.slots(args) * heads, args.machine.units)
        launches.append(Launch(fixed, *rows, *sums, *problem, grid=tiles))
        launches.append(Launch(fixed, q, k, v, d_out, dk, dv, *sums, *schedule, grid=grid))
        if config.adds_dq:
            return [*launches, Launch(fixed, arrays["dq"], scratch["dq"], *problem, grid=tiles)]
        return [*launches, *self._dq_launches(args, scratch, row_bytes)]

    def _dq_launches(
        self, args: AttentionBackwardArguments, scratch: Mapping[str, View], row_bytes: int
    ) -> list[Launch]:
        config, arrays = self.dq_config, args.operands
        assert config is not None and self.dq_scheduler is not None
        launches, schedule = self.dq_scheduler.launches(args, scratch, args.heads, row_bytes, True)
        kept = [row_map(arrays[name], config.queries, False) for name in ("q", "d_out")]
        streamed = [row_map(arrays[name], config.keys, args.is_ragged) for name in "kv"]
        dq = RowStore.argument(arrays["dq"], config.stages_output, "cu_seqlens_q" in arrays)
        constants = Fixed(config, config), Fixed(self.config.queries, self.config.queries)
        grid = min(config.tiling.slots(args) * args.heads, args.machine.units)
        return [*launches, Launch(*constants, *kept, *streamed, dq, scratch["rows"], *schedule, grid=grid)]
