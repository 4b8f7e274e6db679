"""Inline PTX."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import CompileError
from tilewright.lang import ir, joins
from tilewright.lang.functions import callee
from tilewright.lang.trace import current, emit
from tilewright.lang.values import Operand, Value, as_value


def constraint(dtype: DType, lanes: int = 1) -> str:
    """Returns the letter by which inline assembly takes an operand of `dtype`."""
    if dtype.bits == 8 or lanes > 1:
        raise CompileError(f"PTX operands are scalars of 16, 32 or 64 bits; convert or bitcast this {dtype}")
    return {dtypes.float32: "f", dtypes.float64: "d"}.get(dtype) or {16: "h", 32: "r", 64: "l"}[dtype.bits]


def assembly(text: str, inputs: Sequence[Value], outputs: Sequence[Value] = ()) -> str:
    """Returns the CUDA form of PTX `text`, for a call whose operands are the outputs and then the inputs."""
    written = ", ".join(f'"={constraint(x.dtype)}"(${i})' for i, x in enumerate(outputs))
    read = ", ".join(f'"{constraint(x.dtype, x.lanes)}"(${i})' for i, x in enumerate(inputs, len(outputs)))
    return f'asm volatile({ir.string_literal(text).replace("$", "$$")} : {written} : {read} : "memory");'


def ptx(text: str, *inputs: Operand, returns: Any = (), host: Callable[..., Any] | None = None) -> Any:
    """Runs PTX, in which `%0`, `%1`... are the results and then the inputs.

    `returns` is a dtype or a tuple of them, and the result is shaped alike. `host` is a function of the inputs, in
    the kernel language, that does the same off the GPU; without it the kernel runs only on a GPU.
    """
    if not isinstance(text, str):
        raise CompileError(f"ptx takes its text first, and got {text!r}")
    trace, operands, several = current(), [as_value(x) for x in inputs], isinstance(returns, tuple | list)
    outputs = [trace.declare(Value(as_dtype(dtype))) for dtype in (returns if several else [returns])]
    intrinsic = ir.Intrinsic("inline PTX without host=", assembly(text, operands, outputs), None)
    if host is None:
        emit(intrinsic, *outputs, *operands)
    else:
        trace.add(forms := ir.ByTarget(ir.Block(), ir.Block()))
        trace.enter(forms.cuda)
        emit(intrinsic, *outputs, *operands)
        trace.leave(forms.cuda)
        trace.enter(forms.host)
        returned = callee(host)(*operands)
        for output, x in zip(outputs, (returned or ()) if several else [returned], strict=True):
            joins.assign(output, x)
        trace.leave(forms.host)
    results = tuple(map(joins.read, outputs))
    return results if several else results[0]
