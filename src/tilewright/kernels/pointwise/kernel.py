"""Every pointwise kernel meets the catalog through this base class."""

import abc

from tilewright.arrays.view import View
from tilewright.catalog import KernelDesign, KernelMetadata, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import supports_pdl
from tilewright.kernels.pointwise.arguments import PointwiseArguments
from tilewright.lang.parameters import VECTOR_BYTES, ZERO, Fixed, TensorSpec
from tilewright.runtime.kernel import KernelFunction

_SM_BYTES_PER_CYCLE = 18  # This is one SM's share of the memory bandwidth.
_SECTOR_BYTES = 32


class PointwiseKernel(BuiltinKernel[PointwiseArguments]):
    """The kernel loops over the axes in `order`, which ends with the axis `across` and the output's innermost.

    A vector kernel moves 16 bytes of the widest operand at a time. It needs alignment only of the operands that are
    `contiguous` along its lines; it gathers from the others.
    """

    fuses = True
    prefix = ""  # It comes before "vector" or "scalar" in the kernel's name.
    function: KernelFunction

    def __init__(self, args: PointwiseArguments, across: int | None, contiguous: list[bool], vector: bool) -> None:
        order = tuple(sorted(range(len(args.out.shape)), key=lambda axis: (axis == args.inner_axis, axis == across)))
        views = args.operands
        widest = max(x.dtype.itemsize for x, skip in zip(views.values(), args.broadcasts, strict=True) if not skip)
        self.order, self.lanes = order, VECTOR_BYTES // widest if vector else 1
        self.pdl = supports_pdl(args.machine.target)
        self.outputs, (self.threads, self.tile) = len(args.outputs), self.configure(args)
        operands = {
            name: TensorAttributes(
                view.dtype,
                tuple(int(axis == unit and is_contiguous) for axis in range(len(order))),
                VECTOR_BYTES // view.dtype.itemsize if vector and is_contiguous else 1,
            )
            for (name, view), unit, is_contiguous in zip(views.items(), args.contiguous_axes, contiguous, strict=True)
        }
        name = f"{args.name}_{self.prefix}{'vector' if vector else 'scalar'}"
        super().__init__(KernelMetadata(name, type(self), operands, design=KernelDesign(self.tile)))
        self._broadcast = [name for name, broadcast in zip(views, args.broadcasts, strict=True) if broadcast and vector]
        self._innermost = str(args.inner_axis)
        self.config = Fixed(self, repr((name, order, operands, self.tile, self.threads, self.pdl)))

    @abc.abstractmethod
    def configure(self, args: PointwiseArguments) -> tuple[int, tuple[int, ...]]:
        """Gives the threads of a block, and its tile."""

    def refusal(self, args: PointwiseArguments) -> str | None:
        for name in self._broadcast:
            view, axis = args.operands[name], self.order[-1]
            if view.strides[axis] and view.shape[axis] > 1:
                return f"{name} has stride {view.strides[axis]} on axis {axis}, which is not 0"
        return None

    def cost(self, args: PointwiseArguments) -> float:
        """Narrow accesses fall short of the memory's speed, and a gather uses little of each sector."""
        nbytes = 0.0
        for (_, attributes), broadcast in zip(self._attributes, args.broadcasts, strict=True):
            if not broadcast:
                contiguous = 1 in attributes.stride
                nbytes += max(attributes.dtype.itemsize, 4 / self.lanes) if contiguous else _SECTOR_BYTES / 2
        return (1 + args.size * (nbytes + 1 / self.lanes)) / (_SM_BYTES_PER_CYCLE * args.machine.units)

    def _steps(self, args: PointwiseArguments) -> list[Step]:
        args.require_results()
        return [(self.function, self.threads, 1)]

    def _traits(self, args: PointwiseArguments) -> dict[str, str]:
        return {"number of inputs": str(len(args.inputs)), "innermost axis": self._innermost}

    def _spec(self, args: PointwiseArguments, view: View) -> TensorSpec:
        spec = super()._spec(args, view)
        if any(args.operands[name] is view for name in self._broadcast):
            return spec._replace(strides=tuple(ZERO if i == self.order[-1] else x for i, x in enumerate(spec.strides)))
        return spec
