"""What a table says about an operator, and the overloads that follow from it."""

import enum
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.view import View, contiguous_strides
from tilewright.runtime.plans import Plan

Read = tuple[Hashable, tuple[Any, ...]]  # These are the settings and the values.


class Decline(Exception):
    """A call is left to PyTorch. The message is the reason in the report."""


def require(condition: object, reason: str) -> None:
    """Declines the call unless `condition` holds."""
    if not condition:
        raise Decline(reason)


class Layout(NamedTuple):
    """A result as PyTorch would allocate it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


def row_major(shape: Sequence[int], dtype: Any) -> Layout:
    """The layout of a contiguous result."""
    return Layout(tuple(shape), contiguous_strides(shape), dtype)


class Job(NamedTuple):
    """A call that can be served.

    Attributes:
        results: None stands for a result that was not asked for.
        plan: Takes the call, then an item for each value and a view or None for each output.
        may_be_output: The positions of the values that are read only at the element being written.
        converts: Whether a given output may have another dtype than its result.
        assumes_float32: Whether the job would be different under another default dtype.
        needs_contiguous: Whether PyTorch refuses a given output that is not contiguous.
    """

    results: Sequence[Layout | None]
    plan: Callable[..., Plan]
    may_be_output: Container[int] = ()
    converts: bool = False
    assumes_float32: bool = False
    needs_contiguous: bool = False


class Entry(NamedTuple):
    """One operator in all its forms.

    Attributes:
        name: That of the functional overload, such as "add.Tensor", or of an in-place one that comes alone.
        read: Sorts ATen's arguments, less the outputs, into hashable settings and a tuple of values: tensors, numbers
            and None. The settings fix how many values there are. It runs on every call, and may decline.
        prepare: Makes a `Job` of the settings and the values, or declines. Its answer is kept, so it must not depend on
            what tensors hold or on a number's value.
        plain: So many arguments, all positional, are not read: they are the values, and the settings are None.
        repeats_self: Whether the in-place form passes its first argument again after the values, as an output.
    """

    name: str
    read: Callable[..., Read]
    prepare: Callable[..., Job]
    plain: int = -1
    repeats_self: bool = False


class Form(enum.Enum):
    FUNCTIONAL = enum.auto()
    IN_PLACE = enum.auto()
    OUT = enum.auto()


class Overload(NamedTuple):
    """One of ATen's overloads. `name` is in full, and `outputs` are the keywords of an out= form."""

    name: str
    form: Form
    outputs: tuple[str, ...]
    schema: Any
    entry: Entry

    @property
    def operator(self) -> str:
        """The name that all the forms share, such as "add"."""
        return self.entry.name.partition(".")[0]

    def has_kernel(self, key: str) -> bool:
        """Whether PyTorch has one to replace. An overload that decomposes above autograd would lose its gradient."""
        keys = key, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        return any(private.has_kernel_for_key(self.name, x) for x in keys)


def schema_of(name: str) -> Any:
    """The schema of an overload, or None if this PyTorch lacks it."""
    operator, _, overload = name.partition(".")
    schemas = private.schemas_of(f"aten::{operator}")
    return next((schema for schema in schemas if schema.overload_name == overload), None)


def overloads_of(entry: Entry) -> Iterator[Overload]:
    """The functional, in-place and out= overloads that take the entry's arguments."""
    if (functional := schema_of(entry.name)) is None:
        return
    for operator in (functional.name, f"{functional.name}_"):
        form = Form.IN_PLACE if operator.endswith("_") else Form.FUNCTIONAL
        for schema in private.schemas_of(operator):
            name = f"{operator}.{schema.overload_name}".removesuffix(".")
            outputs = tuple(argument.name for argument in schema.arguments if argument.is_out)
            overload = Overload(name, Form.OUT if outputs else form, outputs, schema, entry)
            is_form = _inputs(schema) == _inputs(functional) and private.has_kernel(name)
            if is_form and (schema == functional or overload.has_kernel("CPU") or overload.has_kernel("CUDA")):
                yield overload


def _inputs(schema: Any) -> list[str]:
    return [str(argument.real_type) for argument in schema.arguments if not argument.is_out]


def retyped(view: View, dtype: DType) -> View:
    """The same memory, shape and strides under another dtype."""
    other = view.restrided(view.shape, view.strides)
    other.dtype = dtype
    return other
