"""`@tw.kernel`: a Python function that is traced, compiled and launched."""

import functools
import inspect
import operator
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NoReturn

from tilewright import driver
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.overlap import overlaps_itself
from tilewright.arrays.view import HOST, Device, View
from tilewright.base.bounded import BoundedDict, Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.stream import handle_of
from tilewright.lang.keys import Opaque, key_of
from tilewright.lang.parameters import Fixed, Spec, TensorSpec
from tilewright.lang.tracing import Shape
from tilewright.runtime import dynamo, simulation
from tilewright.runtime.call import Call, as_number, describe
from tilewright.runtime.compiled import CompiledKernel, Variant, compile_kernel, target_of
from tilewright.runtime.dispatch import Dispatcher, Miss
from tilewright.runtime.plans import Plan
from tilewright.runtime.shapes import as_shape, check_block, check_grid, check_whole_clusters
from tilewright.runtime.specs import NARROW_LIMIT, Mapped, key_of_spec, spec_of
from tilewright.targets.target import Target
from tilewright.tma.descriptor import TensorMapDescriptor, require_usable

MAX_ARGUMENTS = 1024

_ROLES = re.compile(r"\b(Constant)\b|^(?:<class ')?(?:[\w.]+\.)?(float|int|bool|Tensor|TensorMap)(?:'>)?$")


class KernelFunction:
    """What `@tw.kernel` makes of a function."""

    __wrapped__: FunctionType

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType) or inspect.isgeneratorfunction(function):
            raise ArgumentTypeError(f"a kernel is a plain Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self._signature = inspect.signature(function)
        self._roles = {name: _role(parameter.annotation) for name, parameter in self._signature.parameters.items()}
        self._bindings: dict[int, tuple[list[tuple[str, str | None]], tuple[Any, ...]]] = {}
        self._compiled: BoundedDict[Any, CompiledKernel] = BoundedDict(1024)
        self._by_source: weakref.WeakValueDictionary[Any, CompiledKernel] = weakref.WeakValueDictionary()
        self._dispatchers: Choices[Any, Dispatcher] = Choices(1024)

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ArgumentTypeError(f"run a kernel with {self.__wrapped__.__name__}.launch(..., grid=..., block=...)")

    def launch(
        self,
        *arguments: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int | Sequence[int] | None = None,
        stream: Any = None,
    ) -> None:
        """Runs the kernel on `grid` blocks of `block` threads, on the device of its arrays.

        Arrays, tensor maps and numbers are run-time arguments. Anything else, and a number whose parameter is annotated
        `tw.lang.Constant`, is compiled in. `stream` defaults to the current one of the arrays' library.
        """
        if dynamo.is_tracing():
            dynamo.untraced(self.launch, *arguments, grid=grid, block=block, cluster=cluster, stream=stream)
            return
        shapes = (
            as_shape(grid, "grid", 0),
            as_shape(block, "block", 1),
            as_shape(1 if cluster is None else cluster, "cluster", 1),
        )
        parameters, defaults = self.bind(len(arguments))
        arguments += defaults
        values, statics, arrays, maps = [], [], [], []
        for slot, (argument, (name, role)) in enumerate(zip(arguments, parameters, strict=True)):
            value, static = sort_argument(argument, name, role)
            values.append(value)
            statics.append(static)
            if static is None and type(value) not in (bool, int, float):
                arrays.append(slot)
            elif static is not None and value is not None:
                maps.append(slot)
        names = [name for name, _ in parameters]
        device = _device_for(arguments, names, arrays, maps) if maps or not arrays else None
        for slot in maps:
            values[slot] = _array_behind(arguments[slot], names[slot], device)
        version = key_of(self.__wrapped__, self.__wrapped__.__name__)
        key = version, shapes, *map(key_of_spec, statics)
        if (dispatcher := self._dispatchers.get(key)) is None:
            check_block(shapes[1], shapes[2])
            check_whole_clusters(shapes[0], shapes[2])
            check_grid(shapes[0])
            dispatcher = self._dispatchers[key] = Dispatcher([*names, ""], (arrays or maps or [0])[0])
        given, handle = (*values, None), None if stream is None else handle_of(stream)
        if type(miss := dispatcher.warm(given, handle)) is Miss:
            dispatcher.cold(miss, given, functools.partial(self._plan, statics, version, *shapes), handle, device)

    def specialized(
        self, specs: tuple[Spec, ...], block: Shape, cluster: Shape, target: Target, version: Any = None
    ) -> CompiledKernel:
        """Returns the kernel compiled for these classes of arguments. `version` is the key of the function."""
        key = block, cluster, target, version, *map(key_of_spec, specs)
        if (compiled := self._compiled.get(key)) is None:
            names = [name for name, _ in self.bind(len(specs))[0]]
            # An opaque key is new on each launch, so only the source can tell that the kernel is not.
            is_opaque = Opaque in map(type, (version, *(x.key for x in specs if isinstance(x, Fixed))))
            known = self._by_source if is_opaque else None
            whole = key_of(self.__wrapped__, "the kernel"), key[:2], key[3:]
            variant = Variant(self.__wrapped__, specs, names, block, cluster, target)
            compiled = self._compiled[key] = compile_kernel(variant, known, whole)
        compiled.build.require()
        return compiled

    def bind(self, count: int) -> tuple[list[tuple[str, str | None]], tuple[Any, ...]]:
        """The name and role of each argument when `count` are given, and the defaults that follow them."""
        if count not in self._bindings:
            if count > MAX_ARGUMENTS:
                raise ArgumentError(
                    f"the kernel {self.__wrapped__.__name__} is given {count} arguments; the limit is {MAX_ARGUMENTS}"
                )
            try:
                bound = self._signature.bind(*range(count))
            except TypeError as error:
                raise ArgumentTypeError(f"the kernel {self.__wrapped__.__name__}: {error}") from None
            bound.apply_defaults()
            parameters = []
            for name, value in bound.arguments.items():
                kind = self._signature.parameters[name].kind
                if kind is inspect.Parameter.VAR_POSITIONAL:
                    parameters += [(f"{name}[{i}]", self._roles[name]) for i in range(len(value))]
                elif kind < inspect.Parameter.VAR_POSITIONAL:
                    parameters.append((name, self._roles[name]))
            self._bindings[count] = parameters, bound.args[count:]
        return self._bindings[count]

    def _plan(self, statics: list[Any], version: Any, grid: Shape, block: Shape, cluster: Shape, call: Call) -> Plan:
        if call.is_dry:
            return Plan()
        arguments = [
            item if static is None else static if isinstance(static, Fixed) else Mapped(item, static)
            for item, static in zip(call.items, statics, strict=False)
        ]
        specs = tuple(map(spec_of, arguments))
        if max(map(operator.mul, grid, block)) >= NARROW_LIMIT:  # The threads' own indices need 64 bits.
            specs = tuple(spec._replace(wide=True) if isinstance(spec, TensorSpec) else spec for spec in specs)
        compiled = self.specialized(specs, block, cluster, target_of(call.device), version)
        for slot in compiled.written:
            if call.items[slot].readonly:
                raise ArgumentError(f"the kernel writes to {call.names[slot]}, which is read-only")
            if overlaps_itself(call.items[slot]):
                raise ArgumentError(f"the kernel writes to {call.names[slot]}, whose elements overlap each other")
        return compiled.plan(arguments, grid, call.device)


def kernel(function: Callable[..., None]) -> KernelFunction:
    """Makes a kernel of a function written in `tw.lang`. Run it with `.launch(...)`."""
    return KernelFunction(function)


def plan_launch(function: KernelFunction, call: Call, grid: int | Sequence[int], block: int | Sequence[int]) -> Plan:
    """Returns the plan that launches a kernel on the values of a call, for use in `Operator.plan`."""
    statics = [Fixed(None, None) if item is None else None for item in call.items]
    shapes = as_shape(grid, "grid", 0), as_shape(block, "block", 1), (1, 1, 1)
    check_block(*shapes[1:])
    return function._plan(statics, key_of(function.__wrapped__, "the kernel"), *shapes, call)


def _role(annotation: Any) -> str | None:
    match = _ROLES.search(str(annotation))
    return match and (match[1] or match[2])


def sort_argument(argument: Any, name: str, role: str | None) -> tuple[Any, Any]:
    """The run-time part and the compile-time part of an argument."""
    if role != "Constant":
        if isinstance(argument, TensorMapDescriptor):
            if role in (None, "TensorMap"):
                return argument.array, argument.spec
        elif framework_of(argument) is not None:
            if role in (None, "Tensor"):
                return argument, None
        elif (number := as_number(argument)) is not None:
            if role in (None, type(number).__name__):
                return number, None
            if role == "float" and abs(number) > sys.float_info.max:
                raise ArgumentError(f"{name} is annotated float, and the argument is too large for one")
            if role == "float" or (role == "int" and type(number) is bool):
                return float(number) if role == "float" else int(number), None
        if role is not None and argument is not None:
            raise ArgumentTypeError(f"{name} is annotated {role}, and the argument is {describe(argument)}")
    return None, Fixed(argument, key_of(argument, name))


def _device_for(arguments: Sequence[Any], names: list[str], arrays: list[int], maps: list[int]) -> Device:
    """That of the arrays, or else of the tensor maps, or else the current GPU if there is one."""
    if arrays and (framework := framework_of(arguments[arrays[0]])):
        return framework.device(arguments[arrays[0]], names[arrays[0]])
    for slot in maps:
        if (device := arguments[slot].view.device) != HOST:
            return device  # type: ignore[no-any-return]
    if simulation.active.get() is None and driver.device_count():
        return Device("cuda", driver.Device.current().ordinal)
    return HOST


def _array_behind(descriptor: TensorMapDescriptor, name: str, device: Device | None) -> Any:
    """What stands for a tensor map among a call's values: its array, or its view if that lies elsewhere."""
    view = descriptor.view
    if device is None or device == HOST:
        if view.device != HOST:
            raise ArgumentError(f"the array behind {name} is on {view.device}, and the other arrays are on the host")
        if simulation.active.get() is None:
            raise ArgumentError(f"{name} is a tensor map over host memory; launch the kernel under tw.simulate()")
    elif descriptor.usable_on != device:
        require_usable(name, descriptor.spec, view, driver.Device(device.ordinal))
        descriptor.usable_on = device
    return descriptor.array if view.device == device and type(descriptor.array) is not View else view
