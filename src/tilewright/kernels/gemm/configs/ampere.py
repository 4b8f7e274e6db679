"""These matmuls use cp.async and mma.sync, for the tensor cores before and after Hopper."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from tilewright.driver.residency import shared_limit
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.base import BuiltinGemm, tensor_core_dtype
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage
from tilewright.kernels.gemm.schedulers import SplitK
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.stores import DirectStore
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic
from tilewright.lang.threads import HOPPER

_ASYNC, _ANY = AsyncCyclic(), SyncCyclic(line_bytes=4, aligned=False)
_WIDEST_BYTES = 145 * 1024


class AmpereGemm(BuiltinGemm):
    """All but the widest fit in the 99 KB of shared memory that the smaller GPUs have."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype = tensor_core_dtype(args)
        k, aligned = 64 // dtype.itemsize, DirectStore(aligned=True)
        small = Composition((64, 64, 2 * k), _ASYNC, _ASYNC, Multistage(4), MmaTile((2, 2))).widened(args)
        compositions = {
            "128x128": Composition((128, 128, k), _ASYNC, _ASYNC, Multistage(4), MmaTile((2, 2)), store=aligned),
            "64x64": small,
            "64x64_split": dataclasses.replace(small, schedule=SplitK()),
            "128x64_any": Composition((128, 64, k), _ANY, _ANY, DoubleBuffered(), MmaTile((4, 2))).widened(args),
        }
        if shared_limit(args.machine.target.capability or HOPPER) >= _WIDEST_BYTES:
            widest = Composition((128, 256, 2 * k), _ASYNC, _ASYNC, Multistage(3), MmaTile((2, 4)), store=aligned)
            compositions["128x256"] = widest
        for name, composition in compositions.items():
            yield cls(args, composition, f"ampere_{name}", args.machine.target.capability != HOPPER, dtype=dtype)
