"""Writes a program's statements as C++. Targets add the declarations around them."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Literal

from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.tracing import at_line

_OPERAND = re.compile(r"\$(\d+|\$)|[{}]")
_MAX_NAME = 40
MAX_NESTING = 250  # clang takes 256 brackets


@functools.cache
def header(name: str) -> str:
    """Returns the text of one of the files in `include/`."""
    with open(os.path.join(os.path.dirname(__file__), "include", name), encoding="ascii") as file:
        return file.read()


def identifier(name: str) -> str:
    """Returns the part of a Python name that is safe in C++, and starts no reserved name."""
    return re.sub(r"_+", "_", re.sub(r"[^A-Za-z0-9_]", "", name)).lstrip("_0123456789")[:_MAX_NAME].rstrip("_")


@functools.lru_cache(4096)
def _format_of(form: str) -> str:
    return _OPERAND.sub(lambda m: m[0] * 2 if m[1] is None else "$" if m[1] == "$" else f"{{{m[1]}}}", form)


class Emitter:
    """Writes a program as C++, in the given forms of its intrinsics. `capability` is that of the GPU, for "cuda"."""

    def __init__(
        self,
        program: ir.Program,
        target_name: str,
        forms: Literal["cuda", "host", "simulated"],
        capability: tuple[int, int] = (0, 0),
    ) -> None:
        self.synchronizes = False
        self._target_name, self._forms, self._capability = target_name, forms, capability
        self._watched = program.watched if forms == "simulated" else frozenset()
        self._on_host = forms != "cuda"
        self._helpers: dict[str, None] = {}
        self._names: dict[int, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._fields = self._unpack(program.parameters)
        self._block(program.body)

    def source(self, before: str, prelude: str, signature: str, opening: str = "") -> str:
        """Returns the whole file. The kernel's function sees its parameters as `p`."""
        parts = (
            before,
            "namespace tw {",
            header("common.h"),
            prelude,
            *self._helpers,
            "\nstruct Parameters {",
            *self._fields,
            "};\n",
            f'extern "C" {signature} {{{opening}',
            *self._lines,
            "}\n}  // namespace tw\n",
        )
        return "\n".join(parts)

    def _unpack(self, parameters: Sequence[ir.Parameter]) -> list[str]:
        fields = []
        for symbol, _ in parameters:
            name = self._name(symbol)
            fields.append(f"  {symbol.ctype} {name};")
            if symbol.used:
                is_map = symbol.ctype == ir.TENSOR_MAP
                self._write(f"const u64 {name} = (u64)&p.{name};" if is_map else f"const auto {name} = p.{name};")
        return fields

    def _name(self, symbol: ir.Symbol) -> str:
        if symbol.text is not None:
            return symbol.text
        if (name := self._names.get(id(symbol))) is None:
            stem = identifier(symbol.hint) if symbol.hint else ""
            name = self._names[id(symbol)] = f"{stem}_{len(self._names)}" if stem else f"v{len(self._names)}"
        return name

    def _write(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _nested(self, opening: str, block: ir.Block, closing: str | None = "}") -> None:
        if self._depth > MAX_NESTING:
            raise CompileError(
                f"the kernel nests run-time branches, loops and early returns more than {MAX_NESTING} deep, and each "
                "`elif`, `and` or `or` is a level; use a loop, or a table in a tensor"
            )
        self._write(opening)
        self._depth += 1
        self._block(block)
        self._depth -= 1
        if closing is not None:
            self._write(closing)

    def _block(self, block: ir.Block) -> None:
        for statement in block.statements:
            match statement:
                case ir.Call():
                    self._call(statement)
                case ir.Block():
                    self._block(statement)
                case ir.Declare(symbol, count):
                    self._write(f"{symbol.ctype} {self._name(symbol)}{'' if count is None else f'[{count}] TW_UNSET'};")
                case ir.If(condition, then, otherwise):
                    self._nested(f"if ({self._name(condition)}) {{", then, None if _has_code(otherwise) else "}")
                    if _has_code(otherwise):
                        self._nested("} else {", otherwise)
                case ir.ByTarget(cuda, host):
                    self._nested("{", host if self._on_host else cuda)
                case ir.Loop():
                    self._loop(statement)
                case ir.Labeled(body, label):
                    self._nested("{", body, f"}} {self._name(label)}:;")
                case ir.Goto(label):
                    self._write(f"goto {self._name(label)};")

    def _loop(self, loop: ir.Loop) -> None:
        if loop.unroll is not None and self._forms != "simulated":
            self._write(f"#pragma {'GCC ' if self._on_host else ''}unroll {loop.unroll}")
        if (counter := loop.counter) is None:
            return self._nested("for (;;) {", loop.body)
        i, start, stop, step = map(self._name, (counter.index, counter.start, counter.stop, counter.step))
        rising, falling = f"{i} < {stop}", f"{i} > {stop}"
        test = {1: rising, -1: falling, 0: f"{step} > 0 ? {rising} : {step} < 0 && {falling}"}[counter.direction]
        advance = f"{i} += {step}"
        if not counter.fits:  # The last step goes only as far as `stop`. An unsigned distance cannot overflow.
            u = "(u32)" if counter.index.ctype == "int" else "(u64)"
            rising, falling = f"{u}{stop} - {u}{i} > {u}{step}", f"{u}{i} - {u}{stop} > 0 - {u}{step}"
            has_room = {1: rising, -1: falling, 0: f"({step} > 0 ? {rising} : {falling})"}[counter.direction]
            advance = f"{i} = {has_room} ? {i} + {step} : {stop}"
        self._nested(f"for ({counter.index.ctype} {i} = {start}; {test}; {advance}) {{", loop.body)

    def _call(self, call: ir.Call) -> None:
        intrinsic, result = call.intrinsic, call.result
        if not (form := _format_of(self._form(call))):
            return
        self.synchronizes |= intrinsic.synchronizes
        for helper in intrinsic.helpers:
            self._helpers[helper.host if self._on_host and helper.host is not None else helper.cuda] = None
        names = [self._name(operand) for operand in call.operands]
        if self._forms == "simulated" and "self" in form:  # whatever can fail is given the thread
            self._write(f"self->file = {ir.string_literal(call.location[0])}, self->line = {call.location[1]};")
        self._lines.append(_line_directive(*call.location))
        if result is None:
            return self._write(form.format(*names))
        name = self._name(result)
        if result.lanes == 1 or not intrinsic.lanewise or (self._on_host and intrinsic.host_vector):
            return self._write(f"{result.ctype} const {name} = {form.format(*names)};")
        lanes = [f"{x}[lane]" if operand.lanes > 1 else x for x, operand in zip(names, call.operands, strict=True)]
        each = f"TW_UNROLL for (int lane = 0; lane < {result.lanes}; ++lane)"
        self._write(f"{result.ctype} {name}; {each} {name}[lane] = {form.format(*lanes)};")

    def _form(self, call: ir.Call) -> str:
        intrinsic = call.intrinsic
        if intrinsic.watched is not None and call.operands[0] in self._watched:
            return intrinsic.watched
        if self._forms == "simulated" and intrinsic.simulated is not None:
            return intrinsic.simulated
        if self._on_host:
            if intrinsic.host is None:
                where = "on a GPU or under tw.simulate()" if intrinsic.simulated else "on a GPU"
                raise at_line(f"{intrinsic.name} runs only {where}, and the arrays are on the host", call.location)
            return intrinsic.host
        if self._capability < intrinsic.capability or (intrinsic.exclusive and self._capability > intrinsic.capability):
            needed = ".".join(map(str, intrinsic.capability)) + (" exactly" if intrinsic.exclusive else "")
            raise at_line(f"{intrinsic.name} needs compute capability {needed}, not {self._target_name}", call.location)
        return intrinsic.cuda


def _has_code(block: ir.Block) -> bool:
    return any(not isinstance(statement, ir.Block) or _has_code(statement) for statement in block.statements)


@functools.lru_cache(4096)
def _line_directive(filename: str, line: int) -> str:
    return f"#line {line} {ir.string_literal(filename)}"
