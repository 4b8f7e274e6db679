"""The grouped matmuls of plain arrays that other operators are built on: along M, and along K."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilewright.kernels.gemm.grouped.outer  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES
from tilewright.kernels.gemm.grouped.arguments import (
    GroupedArguments,
    OuterArguments,
    RaggedArguments,
)
from tilewright.kernels.gemm.shortlist import shortlist
from tilewright.lang.threads import HOPPER
from tilewright.ops.arrays import DTypeLike
from tilewright.ops.matmul.rules import GemmOperator
from tilewright.ops.operator import Inputs, KernelChoice, Request, UserFunction
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import target_of
from tilewright.runtime.plans import Plan


def grouped_inner(
    x: Any,
    w: Any,
    ends: Any,
    out: Any,
    epilogue: UserFunction = None,
    epilogue_args: Inputs = (),
    *,
    bias: Any = None,
    activation: Any = None,
    key: Any = None,
    rows: Any = None,
    sums_rows: bool = False,
    kernel: KernelChoice = None,
) -> Any:
    """Writes `grouped_matmul` of plain arrays to `out`, which may be a tuple. It is hidden from the bridges.

    `activation`, `epilogue` and any `key` are as `fusion_of` takes them. With int32 `rows`, the left operand is
    `x[rows]`, and has zeros for an index outside `x`. If it also `sums_rows`, which needs `can_sum_rows`, the last
    of `out` gets the sums of the epilogue's last result, over each `SUMMED_COLUMNS` of each row in a group.
    """
    inputs = (x, w, *epilogue_args, ends) if bias is None else (x, w, bias, *epilogue_args, ends)
    settings = bias is not None, activation, None if type(out) is tuple else out.dtype, kernel or shortlist(), True
    if rows is not None:
        return (_SUMMING_INNER if sums_rows else _GATHERING_INNER).run(
            (*inputs, rows), out, settings, epilogue, key, True
        )
    return _INNER.run(inputs, out, settings, epilogue, key, True)


def can_sum_rows(device: Device, dtype: DType) -> bool:
    """Says whether the matmuls of a device, which may be the simulator's, can add up rows for these operands."""
    return dtype in HALF_DTYPES and _is_hopper(device)


@functools.cache
def _is_hopper(device: Device) -> bool:
    return target_of(device).capability == HOPPER


def grouped_outer(
    a: Any,
    b: Any,
    ends: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    kernel: KernelChoice = None,
    fills: bool = True,
    rows: tuple[Any, Any] = (None, None),
) -> Any:
    """Returns `a[rows].T @ b[rows]` for the rows of each group, as (G, P, Q). It is hidden from the bridges.

    `a` is (M, P) and `b` is (M, Q). Rows outside a group have no effect on it, whatever they hold. If it `fills`, an
    empty group's accumulators are zero, and otherwise that group's result is not written. One of the two operands may
    have `rows`, as in `grouped_inner`.
    """
    inputs, settings = (a, b, *epilogue_args, ends), (False, None, out_dtype, kernel, fills)
    for operator, indices in zip(_GATHERING_OUTERS, rows, strict=True):
        if indices is not None:
            return operator.run((*inputs, indices), out, settings, epilogue, None, True)
    return _OUTER.run(inputs, out, settings, epilogue, None, True)


class RaggedSettings(NamedTuple):
    has_bias: bool
    activation: str | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice
    fills: bool


class RaggedMatmul(GemmOperator[RaggedSettings]):
    """A matmul of plain arrays that is grouped along M or along K, as its class of `arguments` says."""

    Settings = RaggedSettings

    def __init__(
        self, name: str, arguments: type[RaggedArguments], operands: tuple[str, str], **attributes: Any
    ) -> None:
        super().__init__(name)
        self.trailing_names = ("ends", "rows") if "gathered" in attributes else ("ends",)
        self._arguments, self._operands = arguments, operands
        self._attributes = attributes | {"trailing_inputs": len(self.trailing_names)}

    def operand_names(self, settings: RaggedSettings) -> tuple[str, str]:
        return self._operands

    def plan(self, call: Call, request: Request[RaggedSettings]) -> Plan:
        inputs, _, settings, epilogue, key = request
        fusion, out_dtype = self.fusion(settings, epilogue, key, len(inputs)), as_dtypes(settings.out_dtype)
        args = self._arguments.from_call(call, fusion, len(inputs), out_dtype, fills=settings.fills, **self._attributes)
        return plan_of(args, call, settings.kernel)


_INNER = RaggedMatmul("grouped_inner", GroupedArguments, ("x", "w"))
_OUTER = RaggedMatmul("grouped_outer", OuterArguments, ("a", "b"))
_GATHERING_INNER = RaggedMatmul("grouped_inner", GroupedArguments, ("x", "w"), gathered="a")
_SUMMING_INNER = RaggedMatmul("grouped_inner", GroupedArguments, ("x", "w"), gathered="a", sums_rows=True)
_GATHERING_OUTERS = [RaggedMatmul("grouped_outer", OuterArguments, ("a", "b"), gathered=name) for name in "ab"]
