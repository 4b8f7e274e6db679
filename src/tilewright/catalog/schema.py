"""The JSON in an artifact's file. These names are the format's own, so they stay when a class of ours is renamed.

Only reading an artifact imports this module, which keeps msgspec out of `import tilewright`.
"""

import re
from typing import Annotated, Any, Literal, Self

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Extent = tuple[Positive, Positive, Positive]

_OPERAND_1 = r"^(\w+) (\[[01, ]*\]) /(\d+) @(\d+)$"


class _Closed(msgspec.Struct, forbid_unknown_fields=True):
    """A field that this version does not know could change the launch, so it is an error."""

    @classmethod
    def read(cls, parsed: object) -> Self:
        """Checks what JSON has given. Any fault is a `ValueError`."""
        return msgspec.convert(parsed, cls)

    def fields(self, **changed: object) -> dict[str, Any]:
        """Returns the fields by name, some of them `changed`."""
        return msgspec.structs.asdict(self) | changed


class Operand(_Closed):
    dtype: str
    stride: list[Literal[0, 1]]
    divisibility: Positive
    alignment: Positive


class Purpose(_Closed):
    """What an artifact is for."""

    operation: str
    kernel: str
    target: str
    operands: dict[str, Operand]
    traits: dict[str, str]
    named_function: str
    function: str
    python: str


class Build(_Closed):
    """Which build of its kernel an artifact holds. `code` is None for a user's kernel."""

    design: str
    code: list[str] | None


class Description(_Closed):
    """Format 2. An artifact that no kernel has compiled has neither a purpose nor a build."""

    made_for: Purpose | None
    build: Build | None
    details: dict[str, Any]


class _Purpose1(_Closed):
    operation: str
    kernel: str
    target: str
    operands: dict[str, Annotated[str, msgspec.Meta(pattern=_OPERAND_1)]]
    design: str
    settings: str
    named_function: str = msgspec.field(name="named function")
    function: str
    python: str


class _Description1(_Closed):
    made_for: dict[str, Any]
    details: dict[str, Any]


def read_description(parsed: object, version: int) -> dict[str, Any]:
    """The description in the newest format. Any fault is a `ValueError`.

    The standard library parses it, since a provider's details may hold the NaN and Infinity that only it reads.
    """
    description = _from_format_1(parsed) if version == 1 else Description.read(parsed)
    fields: dict[str, Any] = msgspec.to_builtins(description)
    return fields


def _from_format_1(parsed: object) -> Description:
    """Only Tilewright's own kernels had `settings`. No digest of their code was kept, so they count as changed."""
    description = _Description1.read(parsed)
    if not description.made_for:
        return Description(None, None, description.details)
    old = _Purpose1.read(description.made_for)
    operands = {name: _operand_from_format_1(x) for name, x in old.operands.items()}
    purpose = Purpose(old.operation, old.kernel, old.target, operands, {}, old.named_function, old.function, old.python)
    return Description(purpose, Build(old.design, [] if old.settings else None), description.details)


def _operand_from_format_1(text: str) -> Operand:
    ((dtype, stride, divisibility, alignment),) = re.findall(_OPERAND_1, text)
    return Operand(dtype, msgspec.json.decode(stride), int(divisibility), int(alignment))


class Outline(_Closed):
    entry: str
    digest: str
    block: Extent
    cluster: Extent
    shared_bytes: Count
    stack_bytes: Count
    pdl: bool = msgspec.field(name="starts_early")
    written: tuple[Count, ...]


class Tensor(_Closed):
    dtype: str
    strides: tuple[Literal[0, 1, 2, 3], ...]
    aligned_address: bool
    aligned_rows: bool
    wide: bool


class TensorMap(_Closed):
    dtype: str
    rank: Positive
    box_dim: tuple[int, ...]
    swizzle: str
    l2_promotion: str
    kind: Literal["tiled", "im2col", "im2col_wide"]
    element_strides: tuple[int, ...]
    data_type: str
    interleave: str
    oob_fill: str
    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    mode: str


class Argument(_Closed):
    """The class of a run-time argument. One of the fields is set."""

    tensor: Tensor | None = None
    map: TensorMap | None = None
    scalar: str | None = None


class LanguageDetails(_Closed):
    """The details of a kernel in the language. `size` is the length of its code, if that of another follows."""

    outline: Outline
    arguments: list[Argument | None]
    processor: tuple[str, ...] = ()
    size: Count | None = msgspec.field(name="bytes", default=None)
    next: "LanguageDetails | None" = None


class Interface(_Closed):
    """A parameter is its name, its kind, its type and its divisor."""

    entry: str
    parameters: list[tuple[str, str, str, Positive]]
    block: Extent
    cluster: Extent
    shared_bytes: Count
    pdl: bool = msgspec.field(name="starts_early")
    narrow: bool
    grid_in_clusters: bool
    scratch_bytes: tuple[Count, ...]


class CubinDetails(_Closed):
    """The details of a kernel in CUDA C++ or Triton."""

    interface: Interface
