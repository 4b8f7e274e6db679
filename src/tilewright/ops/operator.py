"""`Operator`: the one definition of an array function, with the one warm path and the one cold path.

An array function sorts its arguments into `inputs`, `out` and `settings`, and calls `Operator.run`. The inputs are the
arrays and numbers that a kernel reads at run time. The settings are all else that a plan depends on.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, NewType, Self, TypeVar

from tilewright.arrays.frameworks import hook
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.quantized import Quantized
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.outputs import output_names, require_outputs
from tilewright.catalog.selection import KernelChoice as KernelChoice
from tilewright.catalog.selection import require_kernel
from tilewright.lang.keys import Opaque, key_of
from tilewright.ops.arrays import Arrays
from tilewright.ops.functions import Frozen, freeze
from tilewright.runtime import dynamo
from tilewright.runtime.call import Allocation, Call
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss
from tilewright.runtime.plans import Plan

S = TypeVar("S", bound=tuple[Any, ...])
Op = TypeVar("Op", bound="Operator[Any]")

Inputs = tuple[Any, ...]
UserFunction = Any  # None, a callable, or a plain tuple of callables and Nones.
Size = NewType("Size", int)  # An integer that may be symbolic in a graph.

_SEQUENCES = (tuple, list)


class Request(NamedTuple, Generic[S]):
    """A call that has missed the warm path. `key` identifies the user's `function`, such as an epilogue."""

    inputs: Inputs
    out: Any
    settings: S
    function: UserFunction
    key: Any


class Backward(NamedTuple, Generic[S]):
    """What a backward pass is given.

    Attributes:
        wanted: The gradient to compute for each input, or None where none is needed.
        gradients: Those of the results. Of several results, one that was not used has None.
        saved: What `Operator.save` chose.
        numbers: The call's inputs, with None in place of each array or `Quantized`.
        settings: The call's settings.
        framework: The adapter for the arrays' library.
    """

    wanted: Sequence[Allocation | None]
    gradients: Arrays
    saved: Arrays
    numbers: Inputs
    settings: S
    framework: Framework


class Operator(Generic[S]):
    """One operation on arrays. It is all that a bridge knows.

    A subclass gives `plan`. With `infer` it can be registered, and is then a node of graphs. `vjp` gives it a gradient.

    Attributes:
        name: The name in errors and in graphs.
        inputs: The type of each input by its name: `Array`, `Array | None` or `float`. A variadic operator has none.
        Settings: A named tuple. Its `kernel`, if it has one, is the user's choice of kernel. In a graph, its floats may
            be symbolic, and so may the integers of a field whose annotation has `Size`.
        namespace: Where a bridge defines it, as in `torch.ops.tilewright`.
        results: How many outputs the caller gets. Any others are only for the backward pass.
        widens_like: The ATen operator to follow under autocast. If that gives float32, `settings.out_dtype` does too.
        stops_gradient: Whether it takes arrays that need a gradient and passes none on, as `argmax` does.
        shares_first_gradient: Whether the first two inputs have the same gradient, which is then computed once.
        differentiates_functions: Whether `vjp` also serves a call with a user's function.
        writes_own_arrays: Whether `evaluate` writes into views of arrays that it makes, which a library of immutable
            arrays must stage.
        frozen, function, key: The user's function and its key, in the copy that `bind` gives. Otherwise they are None.
    """

    inputs: ClassVar[Mapping[str, object]] = {}
    Settings: Any
    namespace = "tilewright"
    results = 1
    widens_like: str | None = None
    stops_gradient = False
    shares_first_gradient = False
    differentiates_functions = False
    writes_own_arrays = False
    function_name = "epilogue"  # Errors call the user's function this.
    function: UserFunction = None
    key: Any = None
    frozen: Frozen | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_registered = False
        self._dispatchers: Choices[Any, Dispatcher] = Choices(1024)

    # Holding a user's function

    def bind(self, function: UserFunction) -> Self:
        """Returns a copy that shares the dispatchers and holds `function`, frozen. A bridge calls the hooks on that."""
        return self if function is None else self.holding(freeze(function, self.function_name))

    def holding(self, frozen: Frozen) -> Self:
        """Works as `bind`, for a function that is frozen already."""
        bound: Self | None = frozen.bound.get(self)
        if bound is not None:
            return bound
        bound = copy.copy(self)
        bound.function, bound.key, bound.frozen = frozen.function, frozen.key, frozen
        if (own := type(self).evaluate) is not Operator.evaluate:

            def evaluate(inputs: Inputs, out: Any, settings: S, function: UserFunction = None) -> Any:
                return own(bound, inputs, out, settings, frozen.function if function is None else function)

            vars(bound)["evaluate"] = evaluate
        frozen.bound[self] = bound
        return bound

    def require_unchanged(self, since: str = "the forward pass") -> None:
        """Refuses to go on if the function reads state that could not be frozen, and that state has changed."""
        if self.frozen is not None:
            self.frozen.require_unchanged(since)

    # Running a call

    def run(
        self,
        inputs: Inputs,
        out: Any,
        settings: tuple[Any, ...],
        function: UserFunction = None,
        key: Any = None,
        direct: bool = False,
    ) -> Any:
        """Returns the new results, or else `out`. This is the warm path, so `settings` may be a plain tuple.

        `key` is that of `function`, if the caller has it. A `direct` call is hidden from the bridges.
        """
        if dynamo.MODULE in sys.modules and dynamo.is_tracing():
            if direct or not self.is_registered:
                return dynamo.untraced(self.run, inputs, out, settings, function, key, True)
            return hook.bridge_loaders[hook.PYTORCH]().call(self, inputs, out, settings, function)
        if function is not None and key is None:
            key = key_of(function, self.function_name)
        if several := out is not None and issubclass(type(out), _SEQUENCES):
            values = inputs + tuple(out)
            lookup: tuple[Any, ...] = settings, key, len(inputs), len(out)
        else:
            values = inputs + (out,)  # noqa: RUF005  (it is faster)
            lookup = settings if key is None else (settings, key, len(inputs))
        try:
            dispatcher = self._dispatchers[lookup]
        except KeyError:
            dispatcher = None
        except TypeError:
            if list in map(type, settings):
                return self.run(inputs, out, self._with_tuples(settings), function, key, direct)
            dispatcher = None  # `plan` will say which setting is wrong.
        if dispatcher is None or (not direct and (hook.profiling() or (out is None and self.casts and hook.casting()))):
            returned = UNREAD
        elif type(returned := dispatcher.warm(values)) is not Miss:
            return tuple(out) if several else returned

        if returned is UNREAD and self.is_registered and not direct and (bridge := hook.wanted(values)):
            return bridge.call(self, inputs, out, settings, function)
        if several:
            require_outputs(out)
        # Every call on NumPy's arrays comes here, and a named tuple's own constructor is slow.
        request = tuple.__new__(Request, (inputs, out, self.Settings._make(settings), function, key))
        returned = self.run_cold(request, values, returned, lookup, dispatcher)
        return tuple(out) if several else returned

    def run_cold(
        self, request: Request[S], values: Inputs, miss: Miss, lookup: Any, dispatcher: Dispatcher | None
    ) -> Any:
        """Reads the values in Python, plans them if their layout is new, and launches."""
        is_new = dispatcher is None or len(dispatcher.names) != len(values)  # Plain settings may not tell the count.
        if dispatcher is None or is_new:
            settings, count = request.settings, len(request.inputs)
            require_kernel(getattr(settings, "kernel", None))
            names = [*self.input_names(settings, count), *self.output_names(settings, len(values) - count)]
            dispatcher = Dispatcher(names, self.leading_slot(settings))
        returned = dispatcher.cold(miss, values, lambda call: self.plan(call, request))
        # An opaque key is never seen again, so its dispatcher would only crowd out the others.
        if is_new and type(request.key) is not Opaque:
            with contextlib.suppress(TypeError):
                self._dispatchers[lookup] = dispatcher
        return returned

    def _with_tuples(self, settings: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replaces each list among the settings with a tuple, which can be a key."""
        require_kernel(getattr(self.Settings._make(settings), "kernel", None))
        return tuple(tuple(x) if type(x) is list else x for x in settings)

    def evaluate(self, inputs: Inputs, out: Any, settings: S, function: UserFunction = None) -> Any:
        """Carries out a call that no bridge needs to see, or that a bridge has already seen.

        The function is by default the one that `bind` was given.
        """
        if function is None:
            return self.run(inputs, out, settings, self.function, self.key, True)
        return self.run(inputs, out, settings, function, None, True)

    def plan(self, call: Call, request: Request[S]) -> Plan:
        """Checks a call, allocates its results if it has no `out`, and chooses its launch.

        The plan serves all later calls with these settings, dtypes, shapes and strides.
        """
        raise NotImplementedError

    def input_names(self, settings: S, count: int) -> Sequence[str]:
        """Returns what errors call the `count` inputs."""
        return list(self.inputs)[:count]

    def output_names(self, settings: S, count: int) -> Sequence[str]:
        """Returns what errors call the `count` outputs."""
        return output_names(count)

    def leading_slot(self, settings: S) -> int:
        """Returns the position of a value that is an array, and so decides the library."""
        return 0

    # Being a node of a graph

    def infer(self, inputs: Inputs, settings: S, training: bool) -> Sequence[Allocation]:
        """Returns the shape, dtype and memory order of each output of `forward`.

        It reads only the `shape`, `dtype` and `strides` of the arrays, whose sizes may be symbolic, and only the
        types of the numbers.
        """
        raise NotImplementedError

    def forward(self, inputs: Inputs, settings: S, training: bool) -> Arrays:
        """Returns new arrays: the results and then, if `training`, whatever else the backward pass reads."""
        outputs = self.evaluate(inputs, None, settings)
        return outputs if type(outputs) is tuple else (outputs,)

    def result_count(self, inputs: Inputs, settings: S) -> int:
        """Returns how many outputs the caller gets. The inputs are arrays, or what `infer` sees of them."""
        return self.results

    def result(self, outputs: Arrays, inputs: Inputs, settings: S) -> Any:
        """Returns what the caller gets for the outputs of `forward`. It may not read `self.function`."""
        count = self.result_count(inputs, settings)
        return outputs[0] if count == 1 else tuple(outputs[:count])

    def lowered_inputs(self, settings: S) -> int:
        """Returns how many of the first inputs autocast converts to its low precision."""
        return 0

    @functools.cached_property
    def casts(self) -> bool:
        """Whether autocast may change a call."""
        return self.widens_like is not None or type(self).lowered_inputs is not Operator.lowered_inputs

    # Having a gradient

    def for_gradients(self, settings: S, needed: Sequence[bool]) -> S:
        """Returns the settings of a call whose inputs need these gradients. A bridge asks before any other hook."""
        return settings

    def obstacle(self, inputs: Inputs, settings: S) -> str | None:
        """Returns what the error calls this call if it has no gradient, or else None. `torch.compile` traces this."""
        return None if self.has_gradient else self.description

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: S) -> Arrays:
        """Returns the arrays and `Quantized`s that `vjp` reads. `needed` says which inputs need a gradient."""
        return ()

    def gradient_order(self, strides: Sequence[int]) -> tuple[int, ...] | None:
        """Returns the memory order of an input's gradient. Following the input's own spares autograd a copy."""
        return None

    def vjp(self, backward: Backward[S]) -> Arrays:
        """Returns an array for each gradient that is wanted, and None for the others.

        It may return one of `backward.gradients`, or one array for two inputs, and need not keep the wanted order.
        It is written with Tilewright's own operators and the adapter's views, so that every library can share it.
        """
        raise NotImplementedError

    @property
    def has_gradient(self) -> bool:
        """Whether the subclass gives `vjp`."""
        return type(self).vjp is not Operator.vjp

    @property
    def description(self) -> str:
        """What the error calls an operator that has no gradient."""
        return self.name


class Composite(Operator[S]):
    """An operator that is made of direct calls of others. A subclass gives `evaluate` in place of `plan`."""

    def run(self, inputs: Inputs, out: Any, settings: Any, function: UserFunction = None) -> Any:  # type: ignore[override]
        if (bridge := bridge_for(inputs)) is not None:
            return bridge.call(self, inputs, out, settings, function)
        return self.evaluate(inputs, out, settings, function)

    def evaluate(self, inputs: Inputs, out: Any, settings: S, function: UserFunction = None) -> Any:
        """Makes the calls. It unpacks `settings`, which may be a plain tuple."""
        raise NotImplementedError


def bridge_for(inputs: Inputs) -> hook.Bridge | None:
    """Returns the bridge that must see a call on `inputs`, if one must."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return hook.bridge_loaders[hook.PYTORCH]()
    return hook.wanted((inputs[0].values, *inputs) if type(inputs[0]) is Quantized else inputs)


_subscribers: list[Callable[[Operator[Any]], None]] = []


def register(operator: Op) -> Op:
    """Makes an operator known to every bridge, whether that is loaded yet or not."""
    if operator.name in hook.operators:
        raise ArgumentError(f"an operator named {operator.name} is already registered")
    for subscriber in _subscribers:
        subscriber(operator)
    hook.operators[operator.name], operator.is_registered = operator, True
    return operator


def subscribe(subscriber: Callable[[Operator[Any]], None]) -> None:
    """Calls a bridge's function on each operator that is registered, now or later."""
    _subscribers.append(subscriber)
    for operator in list(hook.operators.values()):
        subscriber(operator)
