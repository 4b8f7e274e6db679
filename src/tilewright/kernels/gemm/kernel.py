"""The kernel functions behind every composed product."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright import lang
from tilewright.kernels.common import pdl_sync, unravel
from tilewright.kernels.gemm.accumulators import CompensatedAccumulator
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.tile.fragments import FragmentLayout, Fragments
from tilewright.kernels.tile.geometry import Operand, WorkTile, ceil_div
from tilewright.kernels.tile.readers import Reader, StridedReader, TmaReader
from tilewright.kernels.tile.realigning import RealigningReader
from tilewright.kernels.tile.stores import DirectStore
from tilewright.kernels.tile.strategies import Strategy
from tilewright.lang.trace import current
from tilewright.runtime.kernel import kernel

if TYPE_CHECKING:
    from tilewright.kernels.gemm.composed import ComposedGemm

SUM_LANES, SUM_THREADS = 4, 128


@kernel
def composed_gemm(design: ComposedGemm, epilogue: Callable[..., Any] | None, a: Any, b: Any, *rest: Any) -> None:
    """`rest` is the outputs, the epilogue's arguments, `may_overlap`, and any auxiliaries followed by their names.

    With no epilogue, the output is the parts.
    """
    outputs, auxiliaries = 1 if epilogue is None else design.outputs, {}
    if type(names := rest[-1]) is tuple:
        rest, auxiliaries = rest[: -1 - len(names)], dict(zip(names, rest[-1 - len(names) : -1], strict=True))
    if not design.composition.mainloop.handles_pdl:
        pdl_sync(design.pdl)
    design._bound(auxiliaries).multiply(
        *design._readers(a, b, auxiliaries),
        rest[:outputs],
        epilogue,
        design._extras(rest[outputs:-1]),
        scales=design._scales(auxiliaries),
        gated=design.pairs,
        may_overlap=rest[-1],
    )


@kernel
def sum_of_parts(design: ComposedGemm, epilogue: Callable[..., Any], parts: lang.Tensor, *rest: Any) -> None:
    """Each thread adds up one line of the partial sums, in the order of K, and finishes it."""
    outputs, extras = rest[: design.outputs], rest[design.outputs :]
    shape = outputs[0].shape
    *batch, row, line = index = unravel(lang.global_index(), (*shape[:-1], ceil_div(shape[-1], SUM_LANES)))
    column = line * SUM_LANES
    current().resident_blocks = 1  # or the compiler spills a register to fit in more blocks than there are
    pdl_sync(design.pdl)
    if index[0] < shape[0]:
        careful = design.composition.accumulator is CompensatedAccumulator and parts.dtype.is_float
        sums = lang.registers(lang.float64 if careful else parts.dtype, (1, 1 + design.gated, 1, SUM_LANES), 0)
        for part in lang.loop(parts.shape[0], unroll=2 if careful else 4):
            found = parts[(part, *batch, row)]
            sums.store((0, 0, 0, 0), sums.load((0, 0, 0, 0), SUM_LANES) + found.load(column, SUM_LANES))
            for lane in range(SUM_LANES * design.gated):
                sums[0, 1, 0, lane] += found.load(shape[-1] + column + lane, mask=column + lane < shape[-1])
        layout = FragmentLayout(1, 1 + design.gated, 1, SUM_LANES, lambda *_: (0, 0))
        fragments = Fragments(layout, lambda *at: list(sums.load((*at, 0), SUM_LANES).to(parts.dtype)))
        finisher, place = Epilogue(epilogue, extras, [x.dtype for x in outputs]), WorkTile(tuple(batch), row, column)
        DirectStore().store(outputs, finisher, place, fragments.paired() if design.gated else fragments, None)


def reader_of(x: Any, operand: Operand, strategy: Strategy) -> Reader:
    """The plain reader of a tensor or a tensor map."""
    if isinstance(x, lang.TensorMap):
        return TmaReader(x, operand.k_major)
    realigns = not strategy.aligned and x.dtype.itemsize < 4 and lang.block_size() > 1
    return (RealigningReader if realigns else StridedReader)(x, operand.k_major)
