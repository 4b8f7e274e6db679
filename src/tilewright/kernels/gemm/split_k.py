"""The second kernel of split-K, which adds up the parts and applies the epilogue."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div, pdl_sync, unravel
from tilewright.kernels.gemm.epilogue import Epilogue, Fragments, Gating
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.mma.base import FragmentLayout
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang.trace import current
from tilewright.runtime.kernel import kernel

SUM_LANES, SUM_THREADS = 4, 128


class SumConfig(NamedTuple):
    """What is compiled into the kernel. A `compensated` sum of floats is taken in float64."""

    outputs: int
    gating: Gating
    compensated: bool
    pdl: bool


@kernel
def sum_of_parts(config: SumConfig, function: Callable[..., Any], parts: lang.Tensor, *outputs_and_extras: Any) -> None:
    """Each thread adds up one line of results in the order of K, so that their bits never vary."""
    outputs, extras = outputs_and_extras[: config.outputs], outputs_and_extras[config.outputs :]
    shape = outputs[0].shape
    *batch, row, line = index = unravel(lang.global_index(), (*shape[:-1], ceil_div(shape[-1], SUM_LANES)))
    column = line * SUM_LANES
    current().resident_blocks = 1  # The compiler would otherwise spill a register to fit in more blocks than there are.
    pdl_sync(config.pdl)
    if index[0] < shape[0]:
        in_float64 = config.compensated and parts.dtype.is_float
        layout = FragmentLayout(1, config.gating.width, 1, SUM_LANES, lambda *_: (0, 0))
        acc = lang.registers(lang.float64 if in_float64 else parts.dtype, layout.shape, 0)
        for part in lang.loop(parts.shape[0], unroll=2 if in_float64 else 4):
            found = parts[(part, *batch, row)]
            acc.store((0, 0, 0, 0), acc.load((0, 0, 0, 0), SUM_LANES) + found.load(column, SUM_LANES))
            for half in range(1, layout.columns):  # The second half of a row of pairs may start anywhere.
                for lane in range(SUM_LANES):
                    acc[0, half, 0, lane] += found.load(shape[-1] + column + lane, mask=column + lane < shape[-1])
        fragments = Fragments(layout, lambda *at: list(acc.load((*at, 0), SUM_LANES).to(parts.dtype)))
        epilogue = Epilogue(function, extras, outputs, DirectStore(), config.gating)
        epilogue.store.store(outputs, epilogue.results(WorkTile(tuple(batch), row, column), fragments))
