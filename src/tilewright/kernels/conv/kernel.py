"""The catalog's side of a convolution that is composed from the components of matmuls, and its cost."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import LanguageKernel, Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ceil_div
from tilewright.kernels.conv.arguments import ConvArguments, Window
from tilewright.kernels.conv.packing import PACK_THREADS, as_rows, pack, pack_filters, packed
from tilewright.kernels.conv.readers import (
    FilterReader,
    GatheringReader,
    Geometry,
    Im2colReader,
    as_im2col,
    over_window,
    unless_offsets_fit,
)
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.kernel import MAX_COORDINATE, ComposedGemm, OperandSpec, reader_of
from tilewright.kernels.tile.loaders import Operand, Reader
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.lang.parameters import VECTOR_BYTES, Spec
from tilewright.tma import rules
from tilewright.tma.spec import MapSpec

_UNSHARED_ROW = 1.0  # A row weighs this much more if no other SM asks the L2 cache for it at that time.
_HIDDEN_SHARE = 0.12  # Loads that the tensor cores hide still take power from them, and cost this share of their time.
_GATHER_CYCLES, _HOST_GATHER_CYCLES = 0.12, 6  # They are per element.
_PACKED_BYTES_PER_CYCLE = 2500
_INVARIANT_IMAGES = 32


class ComposedConv(ComposedGemm):
    """A composition as a convolution: A is the input under the filter's window, and B the weight as a matrix.

    Under `Tma` the input goes through an im2col map, and under any other strategy it is gathered. A weight that the
    strategy cannot read where it lies is first copied to a workspace.
    """

    operation = ConvArguments

    def __init__(self, args: ConvArguments, composition: Composition, name: str, *, dtype: Any = None) -> None:
        self._by_tma, self._taps = composition.a.kind == "tma", composition.tile.packing(False)
        self._depth = composition.block[2] // self._taps
        self._by_lines = composition.a.kind != "sync"  # Lines are then whole vectors of channels.
        self._channels_inner = self._by_lines or args.has_inner_channels
        super().__init__(args, composition, name, dtype=dtype)
        anywhere = OperandSpec(self._b.dtype, len(args.weight.shape), 0, False, False, False)
        self._operand_specs |= {name: anywhere for name in ("weight", "up") if name in self._operand_specs}
        operands = {name: spec.attributes() for name, spec in self._operand_specs.items()}
        LanguageKernel.__init__(self, dataclasses.replace(self.metadata, operands=operands))

    def refusal(self, args: Any) -> str | None:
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

    def cost(self, args: Any) -> float:
        window = self._window(args)
        steps = ceil_div(math.prod(window.taps) * self._pitch_of(args), self._depth)
        return self._model.conv_cycles(args, self._rows_of(args), steps, packs=self.workspace_bytes(args) > 0)

    def workspace_bytes(self, args: Any) -> int:
        in_place = as_rows(args.weight, self._channels_inner, self._b.aligned) is not None
        return 0 if in_place else math.prod(args.weight.shape) * args.weight.dtype.itemsize

    def _steps(self, args: Any) -> list[Step]:
        packing = [(pack_filters, PACK_THREADS, 1)] if self.workspace_bytes(args) else []
        return [*packing, *super()._steps(args)]

    def launch(self, args: Any, workspace: View | None) -> Launch:
        weight = args.weight if workspace is None else packed(args.weight, self._channels_inner, workspace)
        as_gemm = copy.copy(args)
        as_gemm.unsplit_b = self._as_b(args, weight)
        launch = super().launch(as_gemm, None)
        if self._by_tma:
            mapped = launch.arguments[2]
            mapped.actual = over_window(mapped.spec, self._window(args))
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
        return args.m

    def _pitch_of(self, args: ConvArguments) -> int:
        """Returns how much of K the channels of a tap take."""
        channels = args.weight.shape[-1]
        return ceil_div(channels, self._depth) * self._depth if self._by_tma else channels

    def _why_not_mapped(self, args: ConvArguments, window: Window) -> str | None:
        if args.groups > 1 and args.weight.shape[-1] % self._depth:
            return f"a step of {self._depth} channels would reach past the {args.weight.shape[-1]} of a group"
        assert self._a.map_spec is not None
        try:
            rules.check(over_window(self._a.map_spec(), window), args.x)
        except rules.TensorMapError as error:
            return str(error)
        return unless_offsets_fit(window)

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

    def _operands(self, args: Any, dtype: DType | None) -> tuple[Operand, Operand]:
        dtype = dtype or args.x.dtype
        return Operand(dtype, self._by_lines or args.contiguous_axes[0] == -1), Operand(dtype, True)

    def _input_spec(self, args: Any, axis: int, is_b: bool) -> OperandSpec:
        dtype, rank = self.operands[is_b].dtype, len((args.out if is_b else args.x).shape)
        if self._by_tma:
            rank = 4 if is_b else rank
            return OperandSpec(dtype, rank, -1, False, True, False, functools.cache(lambda: self._map_spec(is_b, rank)))
        b = self.composition.b
        aligned = b.aligned and b.line_bytes > dtype.itemsize if is_b else self._by_lines
        return OperandSpec(dtype, rank, -1 if aligned else 0, False, aligned, aligned)

    def _map_spec(self, is_b: bool, rank: int) -> MapSpec:
        tiled = super()._map_spec(is_b, rank)
        return tiled if is_b else as_im2col(tiled)

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return Geometry.arguments(args, self._window(args), self._rows_of(args), self._pitch_of(args))

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        geometry = Geometry.of(auxiliaries)
        if self._by_tma:
            return Im2colReader(a, geometry), FilterReader(b, geometry, self._depth, self._taps)
        gathering = GatheringReader(a, geometry, self.operands[0].k_major, self._channels_inner)
        return gathering, reader_of(b, self.operands[1], self.composition.b)

    def _tiles(self, rows: int, args: Any) -> int:
        return super()._tiles(self._rows_of(args), args)

    @functools.cached_property
    def _model(self) -> ConvCostModel:
        return ConvCostModel(self.composition, self.operands)

    def _kind_refusal(self) -> str | None:
        if self._splits:
            return "a convolution does not split K"
        if self._by_tma != (self.composition.b.kind == "tma"):
            return "a convolution loads both operands by TMA, or neither"
        return super()._kind_refusal()

    def _trace_key(self) -> Hashable:
        return super()._trace_key(), self._b._replace(map_spec=None), self._channels_inner

    def _specs(self, args: Any, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        if arguments[0] is self._config:
            return super()._specs(args, arguments)
        return LanguageKernel._specs(self, args, arguments)

    def _class_key(self, args: Any, arguments: Sequence[Any]) -> Hashable:
        return LanguageKernel._class_key(self, args, arguments)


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

    def conv_cycles(self, args: ConvArguments, rows: int, steps: int, packs: bool) -> float:
        """Each matrix has `rows`, and each tile `steps`. A kernel that `packs` first copies the weight."""
        matrices = args.batches
        if options.batch_invariant:  # The choice of a kernel fixes the order of a sum, so it must not go by the batch.
            rows_per_image = rows * matrices // args.groups // max(args.x.shape[0], 1)
            rows, matrices = rows_per_image * _INVARIANT_IMAGES, args.groups
        tiles = matrices * ceil_div(rows, self.block[0] * self.cluster) * self._tiles_along_n(args)
        weight_bytes = math.prod(args.weight.shape) * args.weight.dtype.itemsize
        packing = costs.SECOND_LAUNCH_CYCLES + weight_bytes / _PACKED_BYTES_PER_CYCLE if packs else 0
        return self.cycles(args, tiles, 1, steps) + packing

    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        busy = min(blocks, sms := args.machine.units)
        rows = self._input_rows * (1 + _UNSHARED_ROW / self._tiles_along_n(args)) + self._weight_rows
        loads = max(rows * busy / costs.L2_ROWS_PER_CYCLE, self.latency_cycles)
        mma = max(self.mma_cycles * (1 + costs.THROTTLE * busy / sms), self._shared_memory_cycles) + self.serial_cycles
        return max(mma, loads) + _HIDDEN_SHARE * min(mma, loads)

    # This model leaves out a matmul's terms for DRAM and PDL.
    dram_bytes, extra_cycles = costs.CostModel.dram_bytes, costs.CostModel.extra_cycles

    def _tiles_along_n(self, args: GemmArguments) -> int:
        return ceil_div(args.b_columns, self.block[1]) or 1
