"""The convolutions in the catalog, composed from the components of matmuls: their class, their cost and their configs.

They load their input through im2col maps on Hopper, or have their threads gather it anywhere. They read the weight as
a matrix, which a first launch packs where it has another form.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self, cast

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.options import options
from tilewright.catalog import LanguageKernel, Launch
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.conv import readers
from tilewright.kernels.conv.arguments import ConvArguments, Window
from tilewright.kernels.conv.readers import FilterReader, GatheringReader, Geometry, Im2colReader
from tilewright.kernels.conv.sliding import HALO, TAPS, HaloTma, Scanlines, SlidingSchedule, SlidingStore, SlidingTile
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, dense
from tilewright.kernels.gemm.configs.dense import HopperConfig
from tilewright.kernels.gemm.epilogue import Gating
from tilewright.kernels.gemm.kernel import MAX_COORDINATE, ComposedGemm, OperandSpec, reader_of
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Persistent
from tilewright.kernels.tile.loaders import Operand, Reader, Tma
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.kernels.tile.stores import DirectStore, TmaStore
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic, SyncStrided
from tilewright.lang.parameters import VECTOR_BYTES, Fixed, Spec
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import Scalar
from tilewright.targets.cpu import CPU
from tilewright.tma import rules
from tilewright.tma.spec import MapSpec

_UNSHARED_ROW = 1.0  # A row weighs this much more if no other SM asks the L2 cache for it at that time.
_HIDDEN_SHARE = 0.12  # Loads that the tensor cores hide still take power from them, and cost this share of their time.
_GATHER_CYCLES, _HOST_GATHER_CYCLES = 0.12, 6  # They are per element.
_PACKED_BYTES_PER_CYCLE = 2500
_INVARIANT_IMAGES = 32

_PACK_THREADS = 256


class ComposedConv(ComposedGemm[ConvArguments]):
    """A composition as a convolution: A is the input under the filter's window, and B the weight as a matrix.

    Under `Tma` the input goes through an im2col map, and under any other strategy it is gathered. A weight that the
    strategy cannot read where it lies is first copied to a workspace.
    """

    operation = ConvArguments

    def __init__(self, args: ConvArguments, composition: Composition, name: str, *, dtype: DType | None = None) -> None:
        self._by_tma, self._taps = composition.a.kind == "tma", composition.tile.packing(False)
        self._depth = composition.block[2] // self._taps
        self._by_lines = composition.a.kind != "sync"  # Lines are then whole vectors of channels.
        self._channels_inner = self._by_lines or args.has_inner_channels
        super().__init__(args, composition, name, dtype=dtype)
        anywhere = OperandSpec(self._b.dtype, len(args.weight.shape), 0, False, False, False)
        self._operand_specs |= {name: anywhere for name in ("weight", "up") if name in self._operand_specs}
        operands = {name: spec.attributes() for name, spec in self._operand_specs.items()}
        LanguageKernel.__init__(self, dataclasses.replace(self.metadata, operands=operands))

    def refusal(self, args: ConvArguments) -> str | None:
        if (reason := super().refusal(args)) or args.is_empty:
            return reason
        window, channels, itemsize = self._window(args), args.weight.shape[-1], args.x.dtype.itemsize
        padded = [sum(x) for x in zip(args.x.shape[1:-1], window.before, window.after, strict=True)]
        pixels, weights = args.x.shape[0] * math.prod(window.outputs), args.weight.shape[0] * channels
        if max(pixels, math.prod(window.taps) * self._pitch_of(args), weights, *padded) > MAX_COORDINATE:
            return "the number of pixels, the size of a filter or that of a padded axis does not fit in 32 bits"
        if self._by_lines and channels * itemsize % VECTOR_BYTES:
            return f"the {channels} channels of a group are not divisible by {VECTOR_BYTES // itemsize}"
        if self._b.whole and args.k * itemsize % VECTOR_BYTES:
            return f"the {args.k} elements of a filter are not divisible by {VECTOR_BYTES // itemsize}"
        return self._why_not_mapped(args, window) if self._by_tma else None

    def cost(self, args: ConvArguments) -> float:
        rows, matrices = self._rows_of(args), args.batches
        if options.batch_invariant:  # The choice of a kernel fixes the order of a sum, so it must not go by the batch.
            rows_per_image = rows * matrices // args.groups // max(args.x.shape[0], 1)
            rows, matrices = rows_per_image * _INVARIANT_IMAGES, args.groups
        tiles = self.composition.grid(rows, args.b_columns or 1, matrices) // self._cluster
        steps = ceil_div(math.prod(self._window(args).taps) * self._pitch_of(args), self._depth)
        packed_bytes = self.workspace_bytes(args)
        packing = costs.SECOND_LAUNCH_CYCLES + packed_bytes / _PACKED_BYTES_PER_CYCLE if packed_bytes else 0
        return self._model.cycles(args, tiles, 1, steps) + packing

    def workspace_bytes(self, args: ConvArguments) -> int:
        in_place = as_rows(args.weight, self._channels_inner, self._b.aligned) is not None
        return 0 if in_place else math.prod(args.weight.shape) * args.weight.dtype.itemsize

    def _steps(self, args: ConvArguments) -> list[Step]:
        packing = [(pack_filters, _PACK_THREADS, 1)] if self.workspace_bytes(args) else []
        return [*packing, *super()._steps(args)]

    def launch(self, args: ConvArguments, workspace: View | None) -> Launch:
        weight = args.weight if workspace is None else packed(args.weight, self._channels_inner, workspace)
        as_gemm = copy.copy(args)
        as_gemm.unsplit_b = self._as_b(args, weight)
        launch = super().launch(as_gemm, None)
        if self._by_tma:
            mapped = launch.arguments[2]
            mapped.actual = readers.over_window(mapped.spec, self._window(args))
        if workspace is None:
            return launch
        first = pack(args.weight, weight, self.pdl)
        first.next_launch = launch
        return first

    def _window(self, args: ConvArguments) -> Window:
        """Returns the window that A is read under."""
        return args.window

    def _rows_of(self, args: ConvArguments) -> int:
        """Returns the rows of each matrix of A."""
        return args.m // args.window.outputs[-1] * self._window(args).outputs[-1]

    def _pitch_of(self, args: ConvArguments) -> int:
        """Returns how much of K the channels of a tap take."""
        channels = args.weight.shape[-1]
        return ceil_div(channels, self._depth) * self._depth if self._by_tma else channels

    def _why_not_mapped(self, args: ConvArguments, window: Window) -> str | None:
        if args.groups > 1 and args.weight.shape[-1] % self._depth:
            return f"a step of {self._depth} channels would reach past the {args.weight.shape[-1]} of a group"
        assert self._a.map_spec is not None
        try:
            rules.check(readers.over_window(self._a.map_spec(), window), args.x)
        except rules.TensorMapError as error:
            return str(error)
        return readers.unless_offsets_fit(window)

    def _as_b(self, args: ConvArguments, weight: View) -> View:
        rows = as_rows(weight, self._channels_inner, False)
        assert rows is not None
        (filters, k), (pitch, step), channels = rows.shape, rows.strides, weight.shape[-1]
        filters //= args.groups
        if self._by_tma:
            return rows.restrided(
                (args.groups, k // channels, filters, channels), (filters * pitch, channels, pitch, 1)
            )
        batch = args.out.shape[:-2]
        return rows.restrided((*batch, filters, k), (filters * pitch, *[0] * len(batch[1:]), pitch, step))

    def _operands(self, args: ConvArguments, dtype: DType | None) -> tuple[Operand, Operand]:
        dtype = dtype or args.x.dtype
        return Operand(dtype, self._by_lines or args.contiguous_axes[0] == -1), Operand(dtype, True)

    def _input_spec(self, args: ConvArguments, axis: int, is_b: bool) -> OperandSpec:
        dtype, rank = self.operands[is_b].dtype, len((args.out if is_b else args.x).shape)
        if self._by_tma:
            rank = 4 if is_b else rank
            return OperandSpec(dtype, rank, -1, False, True, False, functools.cache(lambda: self._map_spec(is_b, rank)))
        b = self.composition.b
        aligned = b.aligned and b.line_bytes > dtype.itemsize if is_b else self._by_lines
        return OperandSpec(dtype, rank, -1 if aligned else 0, False, aligned, aligned)

    def _map_spec(self, is_b: bool, rank: int) -> MapSpec:
        tiled = super()._map_spec(is_b, rank)
        return tiled if is_b else readers.as_im2col(tiled)

    def _auxiliaries(self, args: ConvArguments) -> dict[str, Any]:
        return Geometry.arguments(args, self._window(args), self._rows_of(args), self._pitch_of(args))

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        geometry = Geometry.of(auxiliaries)
        if self._by_tma:
            return Im2colReader(a, geometry), FilterReader(b, geometry, self._depth, self._taps)
        gathering = GatheringReader(a, geometry, self.operands[0].k_major, self._channels_inner)
        return gathering, reader_of(b, self.operands[1], self.composition.b)

    def _tiles(self, rows: int, args: ConvArguments) -> int:
        return super()._tiles(self._rows_of(args), args)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        return ConvCostModel(self.composition, self.operands)

    def _kind_refusal(self) -> str | None:
        if self._splits:
            return "a convolution does not split K"
        if self._by_tma != (self.composition.b.kind == "tma"):
            return "a convolution loads both operands by TMA, or neither"
        return super()._kind_refusal()

    def _trace_key(self) -> Hashable:
        return super()._trace_key(), self._b._replace(map_spec=None), self._channels_inner

    def _specs(self, args: ConvArguments, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        if arguments[0] is self._config:
            return super()._specs(args, arguments)
        return LanguageKernel._specs(self, args, arguments)

    def _class_key(self, args: ConvArguments, arguments: Sequence[Any]) -> Hashable:
        return LanguageKernel._class_key(self, args, arguments)


class SlidingConv(ComposedConv):
    """Runs a composition of the components of `sliding.py`."""

    def refusal(self, args: ConvArguments) -> str | None:
        if (args.window.taps[-1], args.window.stride[-1], args.window.dilation[-1]) != (TAPS, 1, 1):
            return f"it needs {TAPS} taps along the last axis, with a stride and a dilation of 1"
        return super().refusal(args)

    def _window(self, args: ConvArguments) -> Window:
        """It has one tap along the last axis. The zeros before a scanline also serve as those after the one before."""
        taps, stride, dilation, before, after, outputs = args.window
        shared = min(before[-1], after[-1], TAPS - 1)
        after, outputs = (*after[:-1], after[-1] - shared), (*outputs[:-1], outputs[-1] + TAPS - 1 - shared)
        return Window((*taps[:-1], 1), stride, dilation, before, after, outputs)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition, geometry = self.composition, Geometry.of(auxiliaries)
        scanlines = Scanlines(geometry.rows, geometry.outputs[-1], auxiliaries["width"].to(lang.int32))
        schedule = SlidingSchedule(composition.schedule.band, scanlines, overlaps=composition.schedule.overlaps)
        store = dataclasses.replace(cast(SlidingStore, composition.store), scanlines=scanlines)
        return dataclasses.replace(composition, schedule=schedule, store=store)

    def _auxiliaries(self, args: ConvArguments) -> dict[str, Any]:
        return super()._auxiliaries(args) | {"width": Scalar(args.window.outputs[-1], -1)}


class ConvCostModel(costs.GemmCostModel):
    """A convolution costs what its matmul does, but for the traffic of its input and the packing of its weight.

    A step takes as long as the slowest of the tensor cores, shared memory and the L2 cache.
    """

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand]) -> None:
        super().__init__(composition, operands, swapped=False)
        (m, n, k), tile = composition.block, composition.tile
        self._shared_memory_cycles = self._input_rows = self._weight_rows = 0.0
        if composition.a.kind == "tma":
            taps = tile.packing(False)
            boxes = ceil_div(k // taps * operands[0].dtype.itemsize, WIDEST_SWIZZLE)  # A short row costs as much.
            self._input_rows, self._weight_rows = m * boxes, n * boxes * taps / composition.cluster
            self._shared_memory_cycles = self.depth_in_rows * (m / WGMMA_ROWS * (WGMMA_ROWS + n) + m / taps + n)
        elif composition.a.kind == "sync":
            per_element = _HOST_GATHER_CYCLES if tile.threads == 1 else _GATHER_CYCLES * self.blocks_per_sm
            self.serial_cycles += m * k * per_element

    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        busy, tiles_along_n = min(blocks, sms := args.machine.units), ceil_div(args.b_columns, self.block[1]) or 1
        rows = self._input_rows * (1 + _UNSHARED_ROW / tiles_along_n) + self._weight_rows
        loads = max(rows * busy / costs.L2_ROWS_PER_CYCLE, self.latency_cycles)
        mma = max(self.mma_cycles * (1 + costs.THROTTLE * busy / sms), self._shared_memory_cycles) + self.serial_cycles
        return max(mma, loads) + _HIDDEN_SHARE * min(mma, loads)

    # This model leaves out a matmul's terms for DRAM and PDL.
    dram_bytes, extra_cycles = costs.CostModel.dram_bytes, costs.CostModel.extra_cycles


@dataclasses.dataclass(frozen=True, eq=False)
class ConvConfig(HopperConfig):
    """A tile has `m` pixels and `n` filters."""

    span: int = WIDEST_SWIZZLE  # A step takes this many bytes of channels.
    sliding: bool = False
    any_out: bool = False  # The result may have any strides.

    @property
    def name(self) -> str:
        traits = {f"{self.span}B": self.span < WIDEST_SWIZZLE, "sliding": self.sliding, "any_out": self.any_out}
        return self.kernel_name(f"conv_hopper_{self.mainloop.__name__.lower()}_{self.m}x{self.n}", traits)


CONFIGS = [
    *(ConvConfig(PingPong, m, n, cluster) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    *(ConvConfig(PingPong, m, n, 2) for m, n in ((192, 128), (64, 256))),
    *(ConvConfig(Cooperative, m, n, 2) for m, n in ((128, 256), (256, 128))),
    *(ConvConfig(PingPong, m, n, cluster, sliding=True) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    # These are for few tiles, few filters and few channels.
    ConvConfig(PingPong, 128, 64),
    ConvConfig(PingPong, 256, 32),
    ConvConfig(Cooperative, 64, 64),
    *(ConvConfig(PingPong, 128, n, span=span) for n, span in ((128, 64), (64, 64), (64, 32))),
    ConvConfig(PingPong, 128, 64, any_out=True),
]


class HopperConv(ComposedConv):
    """The data is channels-last. The sliding kernels win with few filters, where the input's traffic sets the pace."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[ComposedConv]:  # type: ignore[override]
        dtype, row_major = dense.tensor_core_dtype(args), all(axis == -1 for axis in args.contiguous_axes[2:])
        for config in CONFIGS:
            composition = _compose(config, dtype.itemsize, args.gating, row_major, dense.has_16_bit_outputs(args))
            yield (SlidingConv if config.sliding else cls)(args, composition, config.name, dtype=dtype)


@functools.cache
def _compose(config: ConvConfig, itemsize: int, gating: Gating, row_major: bool, out_16_bit: bool) -> Composition:
    m, n, span, b = config.m, config.n, config.span, Tma(multicast=config.cluster)
    store: DirectStore
    if config.sliding:  # A narrow store leaves the wide tile room for a third stage.
        store = SlidingStore(columns=config.store_columns(gating, narrow=n > 64))
        block, mainloop = (m, n, TAPS * span // itemsize), config.deepest_mainloop((m + HALO + TAPS * n) * span, store)
        tile, scheduler = SlidingTile(config.warpgroups), SlidingSchedule(overlaps=True)
        return Composition(block, HaloTma(l2_promotion="128B"), b, mainloop, tile, scheduler, store=store)
    columns, aligned = config.store_columns(gating), row_major and not config.any_out
    store = TmaStore(columns=columns) if aligned and out_16_bit and columns >= 32 else DirectStore(aligned=aligned)
    a, block = Tma(l2_promotion="128B"), (m, n, span // itemsize)
    mainloop = config.deepest_mainloop((m + n) * span, store)
    return Composition(block, a, b, mainloop, WgmmaTile(config.warpgroups), Persistent(overlaps=True), store=store)


class AmpereConv(ComposedConv):
    """cp.async brings whole vectors of channels. The kernels named "any" take any strides and sizes."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[Self]:
        dtype, aligned = dense.tensor_core_dtype(args), DirectStore(aligned=True)
        k, a, b = 64 // dtype.itemsize, AsyncCyclic(precompute_job=True), AsyncCyclic()
        compositions = {
            "128x128": Composition((128, 128, k), a, b, Multistage(4), MmaTile((2, 4)), store=aligned),
            "64x64": Composition((64, 64, k), a, b, Multistage(4), MmaTile((2, 2))).widened(args),
        }
        scalar = SyncCyclic(line_bytes=1, aligned=False)
        for m, n, warps in ((128, 64, (4, 2)), (64, 128, (2, 4)), (128, 32, (8, 1))):
            gathering = Composition((m, n, min(k, 32)), scalar, scalar, DoubleBuffered(), MmaTile(warps))
            compositions[f"{m}x{n}_any"] = gathering.widened(args)
        for name, composition in compositions.items():
            yield cls(args, composition, f"conv_ampere_{name}", dtype=dtype)


class PortableConv(ComposedConv):
    """It has the portable matmuls' tiles, and a thin one for groups of few filters, such as the depthwise."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[Self]:
        dtype, scalar = args.accumulator_dtype, SyncStrided(line_bytes=1, aligned=False)
        if args.machine.target is CPU:
            tile, block = RegisterTile((1, 1), 8, 1, 4, restarts=True), (64, 4, 16)
        else:
            tile, block = RegisterTile((64, 1), 2, 1, 4), (128, 4, 16)
        thin = Composition(block, scalar, scalar, SingleStage(), tile, stage_dtype=dtype)
        general, _ = dense.portable_compositions(args, (args.x.dtype, args.x.dtype))
        for composition in (*(x for x in general.values() if not x.schedule.splits), thin):
            yield cls(args, dense.compensated(composition, args), "conv_portable_{}x{}".format(*composition.block))


def as_rows(weight: View, channels_inner: bool, aligned: bool) -> View | None:
    """Returns a weight of (filters, *taps, channels) as (filters, K), if its strides allow.

    If it is to be `aligned`, its rows must be contiguous and start on 16 bytes.
    """
    axes = _axes_of_k(weight, channels_inner)
    shape = tuple(weight.shape[axis] for axis in axes)
    row = weight.restrided(shape, tuple(weight.strides[axis] for axis in axes))
    (row,) = merge_axes([row], row.restrided(shape, contiguous_strides(shape)))
    filters, k = weight.shape[0], math.prod(shape)
    pitch = weight.strides[0] if filters > 1 else k
    misaligned = row.strides[0] != 1 or pitch < 0 or (weight.address | pitch * weight.dtype.itemsize) % VECTOR_BYTES
    if (k and len(row.shape) > 1) or (aligned and misaligned):
        return None
    return weight.restrided((filters, k), (pitch, row.strides[0]))


def packed(weight: View, channels_inner: bool, workspace: View) -> View:
    """Returns the place in the workspace for a dense copy of the weight, with the same axes."""
    order = [0, *_axes_of_k(weight, channels_inner)]
    stored = contiguous_strides([weight.shape[axis] for axis in order])
    copy = workspace.restrided(weight.shape, tuple(stored[order.index(axis)] for axis in range(len(order))))
    copy.dtype = weight.dtype
    return copy


def pack(weight: View, copy: View, pdl: bool) -> Launch:
    """Returns the launch of `pack_filters`."""
    while len(weight.shape) < 5:
        weight, copy = weight.with_axis(1), copy.with_axis(1)
    threads = weight.shape[0] * weight.shape[-1]
    return Launch(Fixed(pdl, pdl), weight, copy, grid=ceil_div(threads, _PACK_THREADS))


@kernel
def pack_filters(pdl: lang.Constant[bool], weight: lang.Tensor, copy: lang.Tensor) -> None:
    """A thread copies all the taps of one channel of one filter, so a warp's reads and writes both stay close."""
    filter_, channel = divide(lang.global_index(), weight.shape[4])
    pdl_sync(pdl)
    if filter_ < weight.shape[0]:
        for depth in lang.loop(weight.shape[1], unroll=1):
            for row in lang.loop(weight.shape[2], unroll=1):
                for column in lang.loop(weight.shape[3], unroll=1):
                    copy[filter_, depth, row, column, channel] = weight[filter_, depth, row, column, channel]


def _axes_of_k(weight: View, channels_inner: bool) -> list[int]:
    *taps, channels = range(1, len(weight.shape))
    return [*taps, channels] if channels_inner else [channels, *taps]
