"""Prints from a running kernel."""

import re

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang.ir import Intrinsic, string_literal
from tilewright.lang.trace import emit
from tilewright.lang.values import Operand, Value, as_operand, cast, common_dtype, scalar

MAX_PRINTED = 32  # this is CUDA's limit

_SPECIFIER = re.compile(r"%%|%([-+ #0]*\d{0,3}(?:\.\d{1,3})?)(?:ll|l|hh|h)?(.?)", re.DOTALL)


def printf(template: str, *values: Operand) -> None:
    """Prints as C does. `%d %i %u %x %X %o` take an integer of any width, and `%f %e %g` any number."""
    if not isinstance(template, str) or "\0" in template:
        raise CompileError(f"printf takes a format first, a string with no NUL in it, and got {template!r}")
    wanted = sum(match[0] != "%%" for match in _SPECIFIER.finditer(template))
    if wanted != len(values) or wanted > MAX_PRINTED:
        raise CompileError(f"the format takes {wanted} values and got {len(values)}; the limit is {MAX_PRINTED}")
    operands: list[Value] = []

    def widen(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%%"
        flags, kind = match.groups()
        x = as_operand(values[len(operands)])
        if kind and kind in "diuxXo":
            x = scalar(x, (own := common_dtype(x)[0]), f"the value for {match[0]}")
            if kind in "di" and own.kind == "int":
                operands.append(cast(x, dtypes.int64))
                return f"%{flags}ll{kind}"
            operands.append(x.to(f"uint{own.bits}").to(dtypes.uint64))
            return f"%{flags}ll{'u' if kind in 'di' else kind}"
        if kind and kind in "fFeEgG" and getattr(x, "lanes", 1) == 1:
            operands.append(cast(x, dtypes.float64))
            return f"%{flags}{kind}"
        raise CompileError(f"printf cannot show {x!r} with {match[0]!r}")

    text = string_literal(_SPECIFIER.sub(widen, template)).replace("$", "$$")
    arguments = ", ".join([text, *(f"${position}" for position in range(len(operands)))])
    emit(Intrinsic("printf", f"printf({arguments});", f"__builtin_printf({arguments}); flush(self);"), *operands)
