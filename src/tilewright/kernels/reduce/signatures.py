"""What each function of the reduction family takes and gives.

A *row* is the elements that differ only along the reduced axes, whichever those are.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.lang.conversions import working

# An operand has a value for each element, for each row, or for each position in a row. A table is indexed by the
# function itself.
FULL, ROW, COLUMN, TABLE, NUMBER = "full", "row", "column", "table", "number"


def _same(dtype: DType) -> DType:
    return dtype


def _total(dtype: DType) -> DType:
    return dtype if dtype.is_float or dtype is dtypes.uint64 else dtypes.int64


class Role(NamedTuple):
    """One operand. `holds` is "floats", "integers" or "any". A result's default dtype is `dtype` of that of `x`."""

    extent: str
    holds: str = "floats"
    optional: bool = False
    stretches: bool = False  # A 0-d array serves all rows.
    dtype: Callable[[DType], DType] = _same
    promoted_with: str | None = None  # This input's dtype counts beside that of `x`.
    axes: int = 0  # A table has so many.


class Signature(NamedTuple):
    """The first input is `x`. A caller may leave off the last outputs.

    `ordered` says that the function counts positions in a row. `needs_elements` refuses empty rows.
    """

    inputs: dict[str, Role]
    outputs: dict[str, Role]
    reduces: bool = True
    ordered: bool = False
    needs_elements: bool = False

    @property
    def writes_elements(self) -> bool:
        return any(role.extent == FULL for role in self.outputs.values())

    @property
    def dtype_keyword(self) -> str:
        """The array function's keyword for the dtype of its result."""
        return "out_dtype" if self.writes_elements else "dtype"


def _optional(role: Role) -> Role:
    return role._replace(optional=True)


_FLOATS, _ANY, _INDICES = Role(FULL), Role(FULL, "any"), Role(FULL, "integers")
_FLOAT, _VALUE, _STATISTIC = Role(ROW), Role(ROW, "any"), Role(ROW, dtype=working)
_INDEX = Role(ROW, "integers", dtype=lambda _: dtypes.int64)
_SHARED, _WEIGHT, _NUMBER = Role(ROW, stretches=True), Role(COLUMN, optional=True), Role(NUMBER)

_TOTAL = Signature({"x": _ANY}, {"out": _VALUE._replace(dtype=_total)})
_TRUTH = Signature({"x": _ANY}, {"out": _VALUE._replace(dtype=lambda _: dtypes.bool_)})
_EXTREME = Signature({"x": _ANY}, {"out": _VALUE}, needs_elements=True)
_POSITION = _EXTREME._replace(outputs={"out": _INDEX}, ordered=True)
_BOTH = _POSITION._replace(outputs={"out": _VALUE, "indices": _INDEX})
_SPREAD = Signature({"x": _FLOATS, "correction": _NUMBER}, {"out": _FLOAT, "mean": _STATISTIC})
_SOFTMAX = Signature({"x": _FLOATS}, {"out": _FLOATS})
_SOFTMAX_BACKWARD = Signature({"x": _FLOATS, "grad": _FLOATS}, {"out": _FLOATS})
_CLASSES = {"x": _FLOATS, "target": _INDEX, "ignore_index": _NUMBER}
_SMOOTHED = _CLASSES | {"label_smoothing": _optional(_NUMBER)}
_CLASS_WEIGHT = Role(TABLE, optional=True, axes=1)
_PICKED = {"x": Role(TABLE, axes=2), "target": _INDICES, "ignore_index": _NUMBER, "weight": _CLASS_WEIGHT}
_SHARES = {"grad": _SHARED, "count": _optional(_SHARED)}

ARRAY_FUNCTIONS = (
    *("sum", "mean", "var", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax"),
    *("rms_norm", "add_rms_norm", "layer_norm", "cross_entropy"),
)

SIGNATURES: dict[str, Signature] = {
    **dict.fromkeys(("sum", "prod"), _TOTAL),
    **dict.fromkeys(("any", "all"), _TRUTH),
    **dict.fromkeys(("amax", "amin"), _EXTREME),
    **dict.fromkeys(("argmax", "argmin"), _POSITION),
    **dict.fromkeys(("max", "min"), _BOTH),
    **dict.fromkeys(("var", "std"), _SPREAD),
    **dict.fromkeys(("norm", "logsumexp"), Signature({"x": _FLOATS}, {"out": _FLOAT})),
    "mean": Signature({"x": _ANY}, {"out": _FLOAT}),
    **dict.fromkeys(("softmax", "log_softmax"), _SOFTMAX),
    **dict.fromkeys(("softmax_backward", "log_softmax_backward"), _SOFTMAX_BACKWARD),  # x is the forward result.
    "layer_norm": Signature(
        {"x": _FLOATS, "weight": _WEIGHT, "bias": _WEIGHT, "eps": _NUMBER},
        {"out": _FLOATS, "mean": _STATISTIC, "rstd": _STATISTIC},
    ),
    "rms_norm": Signature({"x": _FLOATS, "weight": _WEIGHT, "eps": _NUMBER}, {"out": _FLOATS, "rstd": _STATISTIC}),
    "add_rms_norm": Signature(
        {"x": _FLOATS, "residual": _FLOATS, "weight": _WEIGHT, "eps": _NUMBER},
        {"out": _FLOATS, "summed": _FLOATS._replace(promoted_with="residual"), "rstd": _STATISTIC},
    ),
    # Without a mean these two are RMSNorm's. `more` is added to the result. The second reduces the other axes.
    "norm_backward": Signature(
        {
            "x": _FLOATS,
            "grad": _FLOATS,
            "mean": _optional(_STATISTIC),
            "rstd": _STATISTIC,
            "weight": _WEIGHT,
            "more": _optional(_FLOATS),
        },
        {"out": _FLOATS},
    ),
    "norm_parameters_backward": Signature(
        {"x": _FLOATS, "grad": _FLOATS, "mean": _WEIGHT, "rstd": Role(COLUMN)}, {"out": _FLOAT, "bias": _FLOAT}
    ),
    "cross_entropy": Signature(_SMOOTHED, {"out": _FLOAT, "top": _STATISTIC, "log_total": _STATISTIC}, ordered=True),
    "cross_entropy_backward": Signature(
        _SMOOTHED | {"top": _STATISTIC, "log_total": _STATISTIC} | _SHARES,
        {"out": _FLOATS},
        reduces=False,
        ordered=True,
    ),
    **dict.fromkeys(
        ("sum_loss", "mean_loss"), Signature(_CLASSES | {"target": _INDICES}, {"out": _FLOAT, "count": _STATISTIC})
    ),
    # The row of these three is the batch.
    **dict.fromkeys(("nll_sum", "nll_mean"), Signature(_PICKED, {"out": _FLOAT, "count": _FLOAT}, ordered=True)),
    "nll_each": Signature(_PICKED, {"out": _FLOATS}, reduces=False, ordered=True),
    "nll_backward": Signature(
        _CLASSES | {"weight": _CLASS_WEIGHT} | _SHARES, {"out": _FLOATS}, reduces=False, ordered=True
    ),
    "embedding": Signature(  # It needs its output to be given.
        {"x": Role(TABLE, "any", axes=2), "indices": _INDEX}, {"out": _ANY}, reduces=False, ordered=True
    ),
    "first_outside": Signature(
        {"x": _INDICES, "size": _NUMBER, "ignore_index": _optional(_NUMBER)}, {"out": _INDEX}, ordered=True
    ),
}
