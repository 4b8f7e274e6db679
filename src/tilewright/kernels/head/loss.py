"""The kernels that give the losses of a chunk of logits, and may overwrite the logits with their gradient.

A row program does the work. Comparing each position with the target would add a third to its instructions, so one
small kernel reads the targets' logits before it, and another writes their gradients after it.
"""

from math import nan
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import pdl_sync
from tilewright.kernels.reduce.arguments import FULL, NUMBER, ROW, SIGNATURES, TABLE, Role, Signature
from tilewright.kernels.reduce.programs import PROGRAMS, row_loss
from tilewright.kernels.reduce.row import Row
from tilewright.lang import Tensor, Value, math
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

LOSSES, LOSSES_AND_GRADIENT = "head_losses", "head_losses_and_gradient"


def headroom(dtype: DType) -> float:
    """Returns the factor that the logits' gradient is stored with. Without it, float16 would lose small probabilities.

    It leaves room for a row's weight of up to 2.
    """
    return 2.0**14 if dtype is lang.float16 else 1.0


@kernel
def read_targets(pdl: lang.Constant[bool], logits: Tensor, count: Tensor, classes: Tensor, out: Tensor) -> None:
    """Reads each row's logit of its class. A class that is out of range gives NaN."""
    pdl_sync(pdl)
    if (row := lang.global_index()) < count[0]:
        column, is_inside = _column(logits, classes[row])
        out[row] = where(is_inside, logits[row, column].to(out.dtype), nan)


@kernel
def write_targets(pdl: lang.Constant[bool], values: Tensor, count: Tensor, classes: Tensor, logits: Tensor) -> None:
    """Writes each row's value over the logit of its class."""
    pdl_sync(pdl)
    if (row := lang.global_index()) < count[0]:
        column, is_inside = _column(logits, classes[row])
        logits.store((row, column), values[row], mask=is_inside)


def _column(logits: Tensor, target: Value) -> tuple[Value, Value]:
    is_inside = (target >= 0) & (target < logits.shape[1])
    return where(is_inside, target, 0), is_inside


@lang.function
def head_losses(row: Row, x: Tensor, count: Tensor, *others: Any) -> None:
    """Only the first `count[0]` rows are wanted, and a block that has none of them does nothing."""
    if row.layout.row_tile * row.config.rows_per_block < count[0]:
        _losses(row.fresh(), x, *others)


def _losses(
    row: Row,
    x: Tensor,
    target_logit: Value,
    smoothing: Value | None,
    softcap: Value | None,
    weight: Value | None,
    out: Tensor,
    gradient: Tensor | None = None,
    target_gradient: Tensor | None = None,
) -> None:
    """`gradient` is right for every class but the target, whose own goes to `target_gradient`."""

    def capped(logit: Value) -> tuple[Value, Value | float]:
        """Returns the logit under the soft cap, and the cap's slope there."""
        if softcap is None:
            return logit, 1.0
        ratio = _tanh(logit * (1 / softcap), x.dtype)
        return ratio * softcap, 1 - ratio * ratio

    chosen = capped(target_logit)[0]
    loss, row_max, row_sum = row_loss(row, x, chosen, smoothing, lambda logit: capped(logit)[0])
    row.write_scalar(out, loss)
    if gradient is None:
        return

    scale = where(math.isnan(chosen), nan, lang.cast(1 if weight is None else weight, out.dtype) * headroom(x.dtype))
    share, off_value = scale / row_sum, 0 if smoothing is None else scale * smoothing / row.size
    on_value = scale if smoothing is None else scale * (1 - smoothing) + off_value

    def result(logit: Value, wanted: Value | float = off_value) -> Value:
        logit, slope = capped(logit)
        found: Value = (row.exp(logit - row_max) * share - wanted) * slope
        return found

    row.write(gradient, result, x)
    row.write_scalar(target_gradient, result(target_logit, on_value))


def _tanh(x: Value, stored: DType) -> Value:
    """Its error is below that of rounding the logits to the dtype that they are `stored` in."""
    found: Value
    if stored is lang.float16:  # The difference cancels near 0, where a short series is exact enough.
        difference = 1 - 2 * lang.fast_reciprocal(math.coarse_exp(2 * x) + 1)
        found = where(abs(x) < 1 / 16, x - x * x * x * (1 / 3), difference)
    else:
        found = lang.fast_tanh(x) if stored is lang.bfloat16 else math.tanh(x)
    return found


_EACH_ROW = Role(ROW)
_INPUTS = {
    "x": Role(FULL),
    "count": Role(TABLE, "integers", axes=1),
    "target_logit": _EACH_ROW,
    "label_smoothing": Role(NUMBER, optional=True),
    "softcap": Role(NUMBER, optional=True),
    "weight": Role(ROW, optional=True),
}
SIGNATURES[LOSSES] = Signature(_INPUTS, {"out": _EACH_ROW})
SIGNATURES[LOSSES_AND_GRADIENT] = Signature(
    _INPUTS, {"out": _EACH_ROW, "gradient": Role(FULL), "target_gradient": _EACH_ROW}
)
PROGRAMS[LOSSES] = PROGRAMS[LOSSES_AND_GRADIENT] = head_losses
