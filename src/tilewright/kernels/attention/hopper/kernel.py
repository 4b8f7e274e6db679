"""The Hopper kernels as the catalog has them: their costs, their scratch memory and their launches."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import Artifact, KernelDesign, KernelMetadata, Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.attention import sinks
from tilewright.kernels.attention.arguments import (
    AttentionArguments,
    AttentionBackwardArguments,
    BaseArguments,
    constant,
)
from tilewright.kernels.attention.hopper.backward import RUN_STEPS, attend_backward
from tilewright.kernels.attention.hopper.configs import backward_configs, forward_configs
from tilewright.kernels.attention.hopper.forward import attend
from tilewright.kernels.attention.hopper.gradients import (
    LANES,
    PIECE,
    ROW_THREADS,
    WARPGROUPS,
    WARPS,
    BackwardConfig,
    Sums,
    finish_dq,
    prepare_rows,
    sum_parts,
)
from tilewright.kernels.attention.hopper.query_gradient import query_gradient
from tilewright.kernels.attention.hopper.results import COMBINE_LANES, COMBINE_THREADS, combine
from tilewright.kernels.attention.hopper.rows import RowMap, RowStore
from tilewright.kernels.attention.hopper.schedule import MAX_WORK, Scheduler
from tilewright.kernels.attention.hopper.stream import StreamConfig
from tilewright.kernels.attention.kernel import HEAD_ARRAYS, A, AttentionKernel, Scratch
from tilewright.kernels.common import ABSENT, ceil_div, divisor
from tilewright.kernels.tile.mma.base import WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import HOPPER
from tilewright.runtime import builds
from tilewright.tma.rules import STRIDE_LIMIT

_SMALLEST_PAGE = 16
_MAX_SPLITS = 64
_LEAST_GAIN = 1.1  # The cost overrates a split of a full GPU's keys by about this, since it ignores the memory's limit.
_LEAST_WAVES = 1.9  # With fewer work tiles for each multiprocessor, the longest would set the time.
_PART_BYTES, _LEAST_HEADS = 8 << 20, 3  # With fewer heads, adding up the parts would cost more than the cache saves.

# These cycles were fitted on an H200: what a step, a work tile and the merging of splits each cost beyond the MMAs, and
# as how many more columns the softmax counts.
_STEP_CYCLES, _TILE_CYCLES, _COMBINE_CYCLES, _SOFTMAX_COLUMNS = 600, 2800, 3000, 56
_PRODUCTS_PER_CYCLE = 2150
_FUSED_KEYS, _SEPARATE_WORK = 1.0, 1.12  # The two backward kernels are level at about 8 keys for each column of a head.
_LONGEST_PART = 4096  # Where only the device knows the lengths, a longer sequence is split even on a full GPU.


class HopperKernel(AttentionKernel[A]):
    """What both passes share. `family` gathers the kernels for one kind of arguments."""

    def __init__(self, args: A, name: str, design: KernelDesign, family: list[Any]) -> None:
        self._family = family
        operands, targets = self._attributes_of(args, aligned=True), ("sm_90a", "simulator")
        super().__init__(KernelMetadata(name, type(self), operands, design=design, targets=targets, min_cc=HOPPER))

    @staticmethod
    def suits(args: BaseArguments) -> bool:
        """Returns whether arguments of this kind can go through TMA and wgmma."""
        sizes_fit = args.traits.dim % 8 == 0 == args.traits.value_dim % 8 and args.page % _SMALLEST_PAGE == 0
        return args.operands["q"].dtype.bits == 16 and sizes_fit

    def refusal(self, args: A) -> str | None:
        if 0 in (args.batch, args.heads, args.queries, args.keys):
            return "TMA cannot address an empty array"
        for name in HEAD_ARRAYS:
            if (x := args.operands.get(name)) and not all(0 <= stride < STRIDE_LIMIT // 2 for stride in x.strides):
                return f"{name} has a stride that TMA cannot take"
        if args.heads * (args.sequences + args.batch * max(args.queries, args.keys // WGMMA_ROWS)) > MAX_WORK:
            return "the number of work tiles may not fit in 32 bits"
        return super().refusal(args)

    def _compiled(self, args: A, of_class: Hashable) -> Artifact:
        """Another length may choose another kernel of the family, so the first call compiles them all for a GPU."""
        if args.machine.target.kind != "cuda" or options.on_compile != "allow":
            return super()._compiled(args, of_class)
        with builds.side_by_side():
            count, artifact = len(self._artifacts), super()._compiled(args, of_class)
            if len(self._artifacts) > count:
                for kernel in self._family:
                    if kernel.supports(args):
                        kernel.compile(args)
        return artifact


class HopperForward(HopperKernel[AttentionArguments]):
    """The forward pass under one config. The one with a single warpgroup is for decoding, and may split the keys."""

    operation = AttentionArguments

    def __init__(self, args: AttentionArguments, config: StreamConfig, family: list[Any]) -> None:
        """Only the first of a family serves `options.batch_invariant`."""
        self.config = config._replace(box_rows=math.gcd(args.page, config.keys))
        self.scheduler = Scheduler(config.tiling)
        self.decodes, self.varies_with_batch_size = config.warpgroups == 1, bool(family)
        name = f"hopper_{'decode' if self.decodes else 'attention'}_{config.rows}x{config.keys}"
        super().__init__(args, name, KernelDesign((config.rows, config.keys), stages=config.k_stages), family)

    @classmethod
    def generate_kernels(cls, args: AttentionArguments) -> list[Self]:
        family: list[Self] = []
        for config in forward_configs(args) if cls.suits(args) else ():
            family.append(cls(args, config, family))
        return family

    def refusal(self, args: AttentionArguments) -> str | None:
        if self.varies_with_batch_size and options.batch_invariant:
            return "a row's bits would depend on the other rows"
        return super().refusal(args)

    def cost(self, args: AttentionArguments) -> float:
        return self._cycles(args, self._work_tiles(args), args.keys, self._splits(args)[0])

    def _cycles(self, args: AttentionArguments, work: int, keys: int, splits: int) -> float:
        config, columns = self.config, args.traits.dim + args.traits.value_dim + _SOFTMAX_COLUMNS
        steps = ceil_div(keys // args.sequences if "cu_seqlens_q" in args.operands else keys, config.keys)
        step = _STEP_CYCLES + config.rows * config.keys * columns / _PRODUCTS_PER_CYCLE
        waves, tile = ceil_div(work * splits, args.machine.units), ceil_div(steps, splits) * step + _TILE_CYCLES
        return float(waves * tile + (_COMBINE_CYCLES if splits > 1 else 0))

    def _heads(self, args: AttentionArguments) -> int:
        """Returns how many work tiles cover the heads of one slot."""
        return args.kv_heads * int(ceil_div(args.heads // args.kv_heads, self.config.heads))

    def _work_tiles(self, args: AttentionArguments) -> int:
        return self.scheduler.tiling.slots(args) * self._heads(args)

    def _splits(self, args: AttentionArguments) -> tuple[int, int]:
        """Returns how many parts the keys are cut into, and the fewest steps that a part has."""
        if not self.decodes:
            return 1, 1
        config, work, units, before = self.config, self._work_tiles(args), args.machine.units, args.rules.before
        keys = args.keys if before is None else min(args.keys, before + config.queries + config.keys)
        if (splits := min(units // max(work, 1), int(ceil_div(keys, config.keys)), _MAX_SPLITS)) > 1:
            return splits, 1
        if args.is_ragged and keys > _LONGEST_PART:
            splits = min(int(ceil_div(keys, _LONGEST_PART)), _MAX_SPLITS, max(32 * units // max(work, 1), 1))
            return splits, _LONGEST_PART // config.keys
        # Halves or thirds may fill a last wave that would be far from full.
        return min(1, 2, 3, key=lambda x: self._cycles(args, work, keys, x) * (_LEAST_GAIN if x > 1 else 1)), 1

    def _is_sorted(self, args: AttentionArguments) -> bool:
        """Returns whether the work tiles differ in length, and are enough to repay the launch that sorts them."""
        is_even = args.rules.before is args.rules.after is None and not args.is_ragged and not args.has_mask
        is_short = self.decodes and args.queries <= self.config.queries
        return not is_even and not is_short and self._work_tiles(args) > args.machine.units

    def _steps(self, args: AttentionArguments) -> list[Step]:
        steps = [*self.scheduler.steps(args), (attend, self.config.threads, 1)]
        return [*steps, (combine, COMBINE_THREADS, 1)] if self.decodes else steps

    def _scratch(self, args: AttentionArguments) -> Scratch:
        if not self.decodes:
            return self.scheduler.scratch(args)
        splits = self._splits(args)[0]
        shape = args.batch, args.heads, args.queries, splits if splits > 1 else 0, args.traits.value_dim + COMBINE_LANES
        return {**self.scheduler.scratch(args), "partials": (shape, dtypes.float32)}

    def _launches(self, args: AttentionArguments, scratch: Mapping[str, View]) -> Sequence[Launch]:
        config, arrays, (splits, least) = self.config, args.operands, self._splits(args)
        heads, row_bytes = self._heads(args) * splits, 2 * (args.traits.dim + args.traits.value_dim)
        launches, schedule = self.scheduler.launches(args, scratch, heads, row_bytes, self._is_sorted(args))
        q = RowMap.of(arrays["q"], config.queries, False, config.heads)
        k, v = (RowMap.of(arrays[name], config.box_rows, args.is_ragged) for name in "kv")
        out = RowStore.argument(arrays["out"], config.stages_output, "cu_seqlens_q" in arrays)
        rest = *out, arrays.get("lse", ABSENT), arrays.get("stats", ABSENT), constant(splits), constant(least)
        divisors = divisor(splits), divisor(self._heads(args) // args.kv_heads)
        arguments = *rest, *divisors, scratch.get("partials", ABSENT), *schedule
        grid = min(self._work_tiles(args) * splits, args.machine.units * (2 if self.decodes else 1))
        launches.append(Launch(Fixed(config, config), *q, *k, *v, *arguments, grid=grid))
        if self.decodes:
            rows = config.tiling.slots(args) * args.heads * min(args.queries, config.queries)
            launches.append(Launch(Fixed(config, config), *arguments, grid=rows if splits > 1 else 0))
        return launches


class HopperBackward(HopperKernel[AttentionBackwardArguments]):
    """One kernel makes dK and dV. It adds up dQ too, unless there is a `dq_config` for a kernel of its own."""

    operation = AttentionBackwardArguments

    def __init__(
        self,
        args: AttentionBackwardArguments,
        config: BackwardConfig,
        dq_config: StreamConfig | None,
        family: list[Any],
    ) -> None:
        self.config, self.scheduler = config, Scheduler(config.tiling)
        self.dq_config = dq_config and dq_config._replace(box_rows=dq_config.keys)
        self.dq_scheduler = dq_config and Scheduler(dq_config.tiling, "dq_")
        design = KernelDesign((config.keys, config.queries), stages=config.stages)
        label = f"hopper_attention_backward_{'fused' if config.adds_dq else 'separate'}_dq"
        super().__init__(args, f"{label}_{config.keys}x{config.queries}", design, family)

    @classmethod
    def generate_kernels(cls, args: AttentionBackwardArguments) -> list[Self]:
        family: list[Self] = []
        for configs in backward_configs(args) if cls.suits(args) and not args.sums else ():
            family.append(cls(args, *configs, family))
        return family

    def leaves_dq(self, args: AttentionBackwardArguments) -> bool:
        is_plain = "cu_seqlens_q" not in args.operands and args.traits.dim == args.traits.value_dim
        return self.config.adds_dq and is_plain

    def cost(self, args: AttentionBackwardArguments) -> float:
        """Adding up dQ in memory costs the same for any query, and a kernel of its own costs more for each key seen."""
        before, after, keys = args.rules.before, args.rules.after, args.keys
        keys //= args.sequences - 1 if "cu_seqlens_q" in args.operands and args.sequences > 1 else 1
        seen = keys if after is None else min(keys, keys // 2 + WGMMA_ROWS + after)
        seen = seen if before is None or after is None else min(seen, before + after + self.config.keys)
        work = seen + _FUSED_KEYS * self.config.width if self.config.adds_dq else _SEPARATE_WORK * seen
        rows, columns = args.batch * args.heads * args.queries, 5 * args.traits.dim
        return rows * columns * work / (args.machine.units * _PRODUCTS_PER_CYCLE)

    def _parts(self, args: AttentionBackwardArguments) -> int:
        """Returns into how many parts a group of query heads is cut, where whole groups give too few work tiles.

        Short and long work tiles drift apart as they go through their heads, so a part's must fit in the L2 cache too.
        """
        tiles, group = self.config.tiling.slots(args) * args.kv_heads, args.heads // args.kv_heads
        if options.batch_invariant:
            return 1
        head_bytes = min(args.queries, RUN_STEPS * self.config.queries) * self._row_bytes(args)
        counts = [x for x in range(1, group + 1) if group % x == 0]
        cached = (x for x in counts if x * _LEAST_HEADS <= group and group // x * head_bytes <= _PART_BYTES)
        enough = (x for x in counts if tiles * x >= _LEAST_WAVES * args.machine.units)
        return max(next(cached, 1) if self.config.adds_dq else 1, next(enough, group))

    def _row_bytes(self, args: AttentionBackwardArguments) -> int:
        """Returns the bytes of Q, dO and any sum of dQ for each query and head."""
        return 2 * (args.traits.dim + args.traits.value_dim) + 4 * self.config.width

    def _steps(self, args: AttentionBackwardArguments) -> list[Step]:
        main: Step = attend_backward, (1 + WARPGROUPS) * WARPGROUP_SIZE, 1
        steps = [*self.scheduler.steps(args), (prepare_rows, ROW_THREADS, 1), main, (sum_parts, ROW_THREADS, 1)]
        steps += sinks.steps(args)
        if self.dq_config is None or self.dq_scheduler is None:
            return steps if "dq_sums" in args.operands else [*steps, (finish_dq, ROW_THREADS, 1)]
        return [*steps, *self.dq_scheduler.steps(args), (query_gradient, self.dq_config.threads, 1)]

    def _scratch(self, args: AttentionBackwardArguments) -> Scratch:
        tiles = args.heads, self.config.query_tiling.slots(args)
        arrays = {**self.scheduler.scratch(args), "rows": ((*tiles, 3, self.config.queries), dtypes.float32)}
        arrays |= sinks.scratch(args)
        heads = args.kv_heads * parts if (parts := self._parts(args)) > 1 else 0
        for name in ("dk", "dv"):
            whole = args.operands[name]
            arrays[f"{name}_parts"] = (args.batch, heads, *whole.shape[2:]), whole.dtype
        if self.dq_scheduler is None:
            count = 0 if "dq_sums" in args.operands else math.prod(tiles)
            return {**arrays, "dq": ((count, WARPS, PIECE), dtypes.float32)}
        return {**arrays, **self.dq_scheduler.scratch(args)}

    def _launches(self, args: AttentionBackwardArguments, scratch: Mapping[str, View]) -> Sequence[Launch]:
        config, arrays, is_packed = self.config, args.operands, "cu_seqlens_q" in args.operands
        parts, fixed, problem = self._parts(args), Fixed(config, config), args.problem()
        wholes, in_parts = [arrays["dk"], arrays["dv"]], [scratch["dk_parts"], scratch["dv_parts"]]
        heads, row_bytes = args.kv_heads * parts, self._row_bytes(args)
        launches, schedule = self.scheduler.launches(
            args, scratch, heads, args.heads // args.kv_heads * row_bytes, True
        )
        q, d_out = (RowMap.of(arrays[name], config.queries, is_packed) for name in ("q", "d_out"))
        k, v = (RowMap.of(arrays[name], config.keys, args.is_ragged) for name in "kv")
        dk, dv = (RowMap.of(x, WARP_ROWS, is_packed) for x in (in_parts if parts > 1 else wholes))
        rows = [arrays.get(x, scratch.get(x, ABSENT)) for x in ("out", "d_out", "stats", "d_lse", "sink_terms")]
        sums, tiles = [scratch.get(name, ABSENT) for name in Sums._fields], math.prod(scratch["rows"].shape[:2])
        if "dq_sums" in arrays:
            sums[1] = arrays["dq_sums"].restrided((tiles, WARPS, PIECE), (WARPS * PIECE, PIECE, 1))
        grid = min(config.tiling.slots(args) * heads, args.machine.units)
        launches.append(Launch(fixed, *rows, *sums, *problem, grid=tiles))
        launches.append(Launch(fixed, *q, *k, *v, *d_out, *dk, *dv, *sums, *schedule, grid=grid))
        lines = max(math.prod(x.shape) for x in wholes) // LANES if parts > 1 else 0
        launches.append(Launch(*wholes, *in_parts, constant(parts), grid=ceil_div(lines, ROW_THREADS)))
        launches += sinks.launches(args, scratch)
        if "dq_sums" in arrays:
            return launches
        if config.adds_dq:
            dq = RowMap.of(arrays["dq"], WARP_ROWS, is_packed)
            return [*launches, Launch(fixed, scratch["dq"], *dq, *problem, grid=tiles)]
        return [*launches, *self._dq_launches(args, scratch, row_bytes)]

    def _dq_launches(
        self, args: AttentionBackwardArguments, scratch: Mapping[str, View], row_bytes: int
    ) -> list[Launch]:
        config, arrays = self.dq_config, args.operands
        assert config is not None and self.dq_scheduler is not None
        launches, schedule = self.dq_scheduler.launches(args, scratch, args.heads, row_bytes, True)
        q, d_out = (RowMap.of(arrays[name], config.queries, False) for name in ("q", "d_out"))
        k, v = (RowMap.of(arrays[name], config.keys, args.is_ragged) for name in "kv")
        dq = RowStore.argument(arrays["dq"], config.stages_output, "cu_seqlens_q" in arrays)
        constants = Fixed(config, config), Fixed(self.config.queries, self.config.queries)
        grid = min(config.tiling.slots(args) * args.heads, args.machine.units)
        return [*launches, Launch(*constants, *q, *d_out, *k, *v, *dq, scratch["rows"], *schedule, grid=grid)]
