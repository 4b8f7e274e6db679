"""Gives each argument of a launch its type in Triton, from what holds for every size and not from its value."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError, SetupError
from tilewright.catalog.providers import parameters as kinds
from tilewright.catalog.providers.parameters import Parameter
from tilewright.runtime.specs import Scalar

SPELLINGS = {
    **{name: name[0] + str(x.bits) if x.is_integer else f"fp{x.bits}" for name, x in dtypes.BY_NAME.items()},
    "bool": "u1",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
}
_NUMBERS = {SPELLINGS[name]: x for name, x in dtypes.BY_NAME.items() if not x.is_float or x.bits >= 32}

Path = tuple[int, ...]  # This is a parameter's position, and then positions in tuples.


def triton_module(name: str = "") -> Any:
    """Triton, or one of its modules."""
    try:
        return importlib.import_module(f"triton.{name}" if name else "triton")
    except ImportError as error:
        raise SetupError(f"cannot import Triton ({error}); run: pip install 'triton>=3.6'") from error


def triton_type(dtype: str) -> Any:
    """Triton's object for the dtype of that name."""
    return triton_module("language").str_to_ty(SPELLINGS[dtype], None)


class Signature:
    """`parameters` has an item for each flattened argument. `types`, `constants` and `attributes` are for Triton.

    `alignment` gives the bytes that an array's address is promised to be a multiple of.
    """

    def __init__(
        self, function: Any, arguments: Sequence[Any], alignment: Callable[[View], int], divisibility: Mapping[str, int]
    ) -> None:
        self.parameters: list[Parameter] = []
        self.constants: dict[Path, Any] = {}
        self.attributes: dict[Path, Any] = {}
        self.types: dict[str, Any] = {}
        self.narrow = False
        self._alignment, self._wide = alignment, kinds.is_wide(list(kinds.flattened(arguments)))

        declared = list(inspect.signature(function.fn).parameters.values())
        names = [x.name for x in declared]
        if len(arguments) > len(declared) or any(x.default is x.empty for x in declared[len(arguments) :]):
            raise ArgumentError(
                f"{function.__name__} takes {len(names)} arguments ({', '.join(names)}), "
                f"and the launch gives {len(arguments)}"
            )
        if unknown := sorted(divisibility.keys() - set(names[: len(arguments)])):
            raise ArgumentError(f"divisibility names {', '.join(unknown)}, which the launch does not give")
        for position, parameter in enumerate(declared):
            name, annotation = parameter.name, triton_module("runtime.jit").KernelParam(0, parameter, 0, 0).annotation
            if position >= len(arguments):
                self.types[name], self.constants[position,] = "constexpr", parameter.default
                continue
            divisor = integer(f"the divisibility of {name}", divisibility.get(name, 1), 1, 1 << 30)
            self.types[name] = self._add(name, (position,), arguments[position], annotation, divisor)
        self._given = list(self.types.values())[: len(arguments)]

    def nested(self, values: Sequence[Any]) -> list[Any]:
        """Flattened arguments, back in their tuples."""
        remaining = iter(values)

        def rebuilt(types: Any) -> Any:
            return tuple(map(rebuilt, types)) if type(types) is tuple else next(remaining)

        return [rebuilt(types) for types in self._given]

    def _add(self, name: str, path: Path, x: Any, annotation: str, divisor: int) -> Any:
        if type(x) is tuple:
            return tuple(self._add(f"{name}[{i}]", (*path, i), item, annotation, divisor) for i, item in enumerate(x))
        kind = kinds.kind_of(x)
        if kind == kinds.MAP:
            raise ArgumentTypeError(f"{name} is a tensor map; make it in the kernel, with tl.make_tensor_descriptor")
        if "constexpr" in annotation or kind in (kinds.NULL, kinds.CONSTANT):
            if (text := kinds.constant_text(x)) is None:
                what = repr(x) if kind == kinds.CONSTANT else f"{kind} of the call"
                raise ArgumentTypeError(f"{name} is {what}, which Triton cannot compile in")
            parameter, spelling = Parameter(name, kinds.CONSTANT, text), "constexpr"
            self.constants[path] = constant_value(x)
        elif kind == kinds.ARRAY:
            parameter, spelling = Parameter(name, kind, x.dtype.name, self._alignment(x)), f"*{SPELLINGS[x.dtype.name]}"
            if annotation in _NUMBERS or (annotation.startswith("*") and annotation.replace("*k", "*") != spelling):
                raise ArgumentTypeError(
                    f"{name} is annotated as {annotation}, and the launch gives an array of {x.dtype}"
                )
        else:
            dtype = self._number_type(name, x, annotation)
            parameter, spelling = Parameter(name, kind, dtype.name, divisor), SPELLINGS[dtype.name]
        if divisor > 1 and not (parameter.kind == kinds.NUMBER and x.slot < 0 and spelling[0] != "f"):
            raise ArgumentError(f"divisibility names {name}, which is not an integer that follows from the layouts")
        if parameter.divisor > 1:
            self.attributes[path] = [["tt.divisibility", parameter.divisor & -parameter.divisor]]
        self.parameters.append(parameter)
        return spelling

    def _number_type(self, name: str, x: Scalar, annotation: str) -> dtypes.DType:
        if annotation in _NUMBERS:
            return _NUMBERS[annotation]
        if annotation.startswith("*") or annotation in SPELLINGS.values():
            raise ArgumentTypeError(f"{name} is annotated as {annotation}, which cannot take a number of the launch")
        if x.dtype is not dtypes.int64:
            return dtypes.float32 if x.dtype.is_float else dtypes.bool_
        if x.slot >= 0 or self._wide or not dtypes.int32.smallest <= x.value <= dtypes.int32.largest:
            return dtypes.int64
        self.narrow = True
        return dtypes.int32


def constant_value(x: Any) -> Any:
    """A compile-time argument as Triton takes it."""
    return x.value if type(x) is Scalar else triton_type(x.name) if isinstance(x, dtypes.DType) else x
