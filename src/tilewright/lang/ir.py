"""The intermediate representation: structured statements over C++ locals, with intrinsics as the only operations."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tilewright.arrays.dtypes import DType

Location = tuple[str, int]

TENSOR_MAP = "TensorMap"  # this is a parameter's type; the kernel's body sees its address as a u64

_SCALARS = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    # Floats narrower than 32 bits travel as their bits, so every use goes through an explicit conversion.
    "float8_e4m3fn": "u8",
    "float8_e5m2": "u8",
    "float16": "u16",
    "bfloat16": "u16",
    "float32": "float",
    "float64": "double",
}


def c_type(dtype: DType, lanes: int = 1) -> str:
    """Returns the C++ type of a scalar or a line."""
    scalar = _SCALARS[dtype.name]
    return scalar if lanes == 1 else f"Line<{'u8' if scalar == 'bool' else scalar}, {lanes}>"


class Helper(NamedTuple):
    """C++ definitions that a source file gets once, if it uses them. Without `host`, one text serves everywhere."""

    cuda: str
    host: str | None = None


class Intrinsic(NamedTuple):
    """One operation in its CUDA form and its host form. `$0`, `$1`... are the operands and `$$` is a dollar.

    A form is an expression if the call has a result, and statements otherwise.
    """

    name: str
    cuda: str
    host: str | None
    helpers: tuple[Helper, ...] = ()
    capability: tuple[int, int] = (8, 0)
    synchronizes: bool = False  # it waits for other threads, so the host needs fibers
    lanewise: bool = False  # the form is scalar, and applies to each lane of a line
    host_vector: bool = False  # the host form also works on whole lines
    simulated: str | None = None  # the simulator uses this form, or else the host's
    exclusive: bool = False  # later capabilities lack it
    watched: str | None = None  # the simulator uses this form where a wgmma uses the first operand, a register array


def simulated(operation: str, *operands: object) -> str:
    """Returns the form that hands an operation of `simulator_abi.h` to the simulator. An integer stands for `$n`."""
    return f"execute({', '.join(['self', operation, *(f'${x}' if type(x) is int else str(x) for x in operands)])});"


class Symbol:
    """Something that generated code can name: a local, a parameter, or a literal with its `text`."""

    __slots__ = ("block", "ctype", "hint", "lanes", "serial", "text", "used")

    def __init__(self, ctype: str, lanes: int = 1, text: str | None = None) -> None:
        self.ctype = ctype
        self.lanes = lanes
        self.text = text
        self.hint: str | None = None
        self.block: Block | None = None
        self.serial = 0
        self.used = False


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """A list of statements. As a statement itself, it is spliced into its parent with no braces."""

    statements: list[Statement] = dataclasses.field(default_factory=list)
    is_open: bool = True


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    intrinsic: Intrinsic
    operands: tuple[Symbol, ...]
    result: Symbol | None
    location: Location


@dataclasses.dataclass(slots=True, eq=False)
class Declare:
    """A mutable local, or an array of `count` of them."""

    result: Symbol
    count: int | None = None


@dataclasses.dataclass(slots=True, eq=False)
class If:
    condition: Symbol
    then: Block
    otherwise: Block


@dataclasses.dataclass(slots=True, eq=False)
class ByTarget:
    """A choice by target. Only one of the two blocks reaches a source file."""

    cuda: Block
    host: Block


@dataclasses.dataclass(slots=True, eq=False)
class Counter:
    """A loop's index. `direction` is the sign of the step, or 0 if that is known only at run time.

    It `fits` if the step after the last pass cannot overflow the index.
    """

    index: Symbol
    start: Symbol
    stop: Symbol
    step: Symbol
    direction: int
    fits: bool


@dataclasses.dataclass(slots=True, eq=False)
class Loop:
    """A run-time loop. Without a counter, only a `Goto` ends it."""

    body: Block
    counter: Counter | None = None
    unroll: int | None = None


@dataclasses.dataclass(slots=True, eq=False)
class Labeled:
    """A scope that a `Goto` inside it can leave."""

    body: Block
    label: Symbol


@dataclasses.dataclass(slots=True, eq=False)
class Goto:
    label: Symbol


Statement = Block | Call | Declare | If | ByTarget | Loop | Labeled | Goto


class Parameter(NamedTuple):
    """One field of the structure that a kernel receives, with its offset in bytes."""

    symbol: Symbol
    offset: int


@dataclasses.dataclass(slots=True, eq=False)
class Program:
    """A traced kernel."""

    name: str
    parameters: list[Parameter]
    body: Block
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int
    register_bytes: int
    resident_blocks: int  # blocks per multiprocessor set the register budget; 0 leaves it to the compiler
    pdl: bool  # the kernel uses programmatic dependent launch
    entry_registers: int  # each thread starts with this budget, if the kernel changes budgets
    watched: frozenset[Symbol]  # a wgmma uses these register arrays


def string_literal(text: str) -> str:
    """Returns `text` as a C++ string literal, with every special character escaped."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(escaped)}"'
