"""Zero and fill, with one program for each compute cluster."""

import math
from collections.abc import Iterator
from typing import Self

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.catalog import Artifact, KernelMetadata, Launch, TensorAttributes, TritonKernel
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.catalog.providers.triton import triton_module
from tilewright.kernels.pointwise.arguments import FillArguments

LAUNCH_OPTIONS = {"buffer_size_limit": 2048, "isCloseDtypeConvert": True}

_LARGEST_TILE = 1 << 20  # Triton's limit on a tensor's elements
_LARGEST_NVIDIA_TILE = 1 << 12  # a thread's share of a tile is unrolled, so the full limit takes minutes to compile


class Fill(TritonKernel[FillArguments]):
    """Each program writes one block, the next power of two of its share, in tiles that Triton can take."""

    operation = FillArguments

    @classmethod
    def generate_kernels(cls, args: FillArguments) -> Iterator[Self]:
        operands = {"out": TensorAttributes(args.out.dtype, (0,) * len(args.out.shape))}
        for name in ("kunlunxin_zero", "kunlunxin_fill"):
            yield cls(KernelMetadata(name, cls, operands, targets=("xpu", "cuda", "cpu"), vendor="kunlunxin"))

    def refusal(self, args: FillArguments) -> str | None:
        if self.metadata.name == "kunlunxin_zero":
            return None if args.value is None else "it writes only zero"
        if args.value is None:
            return "it needs a value"
        return (
            f"it cannot convert to {args.out.dtype}" if args.out.dtype.is_float and args.out.dtype.bits == 8 else None
        )

    def compile(self, args: FillArguments) -> Artifact:
        triton_module()  # Its error says what to install.
        from tilewright.vendors.kunlunxin import programs

        dtype, function = args.out.dtype, programs.zero
        if args.value is not None:
            needs_float64 = args.value.dtype.is_float and (dtype.bits == 64 or not dtype.is_float)
            function = programs.fill_from_float64 if needs_float64 else programs.fill
        return self.build(args, function, vendor_options=LAUNCH_OPTIONS)

    def launch(self, args: FillArguments, workspace: View | None) -> Launch:
        (out,) = merge_axes([args.out], args.out)
        count, clusters = math.prod(out.shape), args.machine.units
        block = 1 << (max((count + clusters - 1) // clusters, 1) - 1).bit_length()
        tile = min(block, _LARGEST_NVIDIA_TILE if args.machine.target.kind == "cuda" else _LARGEST_TILE)
        layout = (None, None) if out.strides == (1,) or count == 1 else (out.shape, out.strides)
        if args.value is not None:
            return Launch(out, args.value, count, block, *layout, tile, grid=clusters)
        bits = dtypes.BY_NAME[f"int{out.dtype.bits}"]  # Even a dtype that the chip lacks can be zeroed as bits.
        out = View(out.address, out.shape, out.strides, bits, out.device, out.readonly, out.owner, out.slot)
        return Launch(out, count, block, *layout, tile, grid=clusters)
