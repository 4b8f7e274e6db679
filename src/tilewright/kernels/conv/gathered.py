"""The convolutions whose threads gather the input: on any tensor cores, and with multiply-adds anywhere."""

from collections.abc import Iterator
from typing import Any, Self

from tilewright.kernels.conv.composed import ComposedConv
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import portable
from tilewright.kernels.gemm.configs.family import tensor_core_dtype
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.stores import DirectStore
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic, SyncStrided
from tilewright.targets.cpu import CPU

_LINES, _ELEMENTS = AsyncCyclic(), SyncCyclic(line_bytes=1, aligned=False)
_STRIDED = SyncStrided(line_bytes=1, aligned=False)


class AmpereConv(ComposedConv):
    """cp.async brings whole vectors of channels. The kernels named "any" take any strides and sizes."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        dtype = tensor_core_dtype(args)
        k, located = 64 // dtype.itemsize, AsyncCyclic(precompute_job=True)
        aligned = DirectStore(aligned=True)
        compositions = {
            "128x128": Composition((128, 128, k), located, _LINES, Multistage(4), MmaTile((2, 4)), store=aligned),
            "64x64": Composition((64, 64, k), located, _LINES, Multistage(4), MmaTile((2, 2)))._widened(args),
        }
        for m, n, warps in ((128, 64, (4, 2)), (64, 128, (2, 4)), (128, 32, (8, 1))):
            gathering = Composition((m, n, min(k, 32)), _ELEMENTS, _ELEMENTS, DoubleBuffered(), MmaTile(warps))
            compositions[f"{m}x{n}_any"] = gathering._widened(args)
        for name, composition in compositions.items():
            yield cls(args, composition, f"conv_ampere_{name}", dtype=dtype)


class PortableConv(ComposedConv):
    """The portable products' tiles, and a thin one for groups of few filters, such as the depthwise."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        sums = args.accumulator_dtype
        if args.machine.target is CPU:
            offered = portable.for_the_host((args.x.dtype,) * 2, sums)[0]
            tile, shape = RegisterTile((1, 1), 8, 1, 4, restarts=True), (64, 4, 16)
        else:
            offered = portable.for_a_gpu(sums, args.gated)[0]
            tile, shape = RegisterTile((64, 1), 2, 1, 4), (128, 4, 16)
        thin = Composition(shape, _STRIDED, _STRIDED, SingleStage(), tile, stage_dtype=sums)
        for composition in (*(x for x in offered.values() if not x.schedule.splits), thin):
            yield cls(args, portable.compensated(composition, args), "conv_portable_{}x{}".format(*composition.block))
