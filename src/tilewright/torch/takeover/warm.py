"""The functions that PyTorch's dispatcher calls. A warm call does no more here than it must."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.bounded import Choices
from tilewright.base.errors import Error
from tilewright.base.options import options
from tilewright.runtime.dispatch import Launched, NeedsArrays
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Decline, Form, Overload
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.routes import CANNOT_READ, UNREADABLE, Declined, Result, Route, declining

Kernel = Callable[..., Any]
HandBack = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]  # It takes the reason and the arguments.

_NOT_WARM = (Decline, *UNREADABLE)


@functools.cache
def _routes_of(name: str, force: bool) -> Choices[Any, Route]:
    """An overload's routes by their settings. They outlive a takeover, so that the next one starts warm."""
    return Choices(256)


def kernel_for(overload: Overload, force: bool, tally: Tally, hand_back: HandBack, original: Any = None) -> Kernel:
    """The function to register for an overload. With its `original`, plain tensors go back by a shorter way.

    The three forms repeat their first steps, since a shared function would cost a call. None hands back from inside an
    exception's handler, so PyTorch's errors have no other behind them.
    """
    routes, names = _routes_of(overload.name, force), overload.outputs
    read, plain = overload.entry.read, overload.entry.plain
    declined, (theirs, keys) = tally.declined, (original.call_boxed, original.keys) if original else (None, None)

    def functional(*args: Any, **kwargs: Any) -> Any:
        try:
            settings, values = read(*args, **kwargs) if kwargs or len(args) != plain else (None, args)
            route = routes[settings]
            outcome = route.run(None, *values, None)
        except _NOT_WARM:
            outcome = None
        if type(outcome) is Result:
            made = outcome.make()
            values = (*values, *made) if type(made) is tuple else (*values, made)
            if type(outcome := route.run(None, *values)) is Launched or route.lend(outcome, *values):
                tally.served += 1
                return made
            del made, values  # Otherwise there would be two results at once.
        elif type(outcome) is Declined and outcome.plain and theirs and not kwargs:
            declined[outcome.reason] += 1
            return theirs(keys, *args)
        return hand_back(outcome.reason, args, kwargs) if type(outcome) is Declined else cold(args, kwargs)

    def in_place(*args: Any, **kwargs: Any) -> Any:
        try:
            settings, values = read(*args, **kwargs) if kwargs or len(args) != plain else (None, args)
            route = routes[settings]
            outcome = route.run(None, *values)
        except _NOT_WARM:
            outcome = None
        if type(outcome) is Launched or (type(outcome) is NeedsArrays and route.lend(outcome, *values)):
            tally.served += 1
            return args[0]
        return hand_back(outcome.reason, args, kwargs) if type(outcome) is Declined else cold(args, kwargs)

    def out(*args: Any, **kwargs: Any) -> Any:
        others = kwargs.copy()
        outputs = tuple(map(others.pop, names)) or args[:1]
        try:
            settings, values = read(*args, **others) if others or len(args) != plain else (None, args)
            route = routes[settings]
            outcome = route.run(None, *values, *outputs)
        except _NOT_WARM:
            outcome = None
        if type(outcome) is Launched or (type(outcome) is NeedsArrays and route.lend(outcome, *values, *outputs)):
            tally.served += 1
            return outputs if len(outputs) > 1 else outputs[0]
        return hand_back(outcome.reason, args, kwargs) if type(outcome) is Declined else cold(args, kwargs)

    def cold(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with private.without_torch_function():
                returned = _serve(overload, routes, force, tally, args, kwargs)
        except Decline as decline:
            reason = str(decline)
        except torch.OutOfMemoryError:  # PyTorch may need no workspace
            reason = "there is not enough free memory"
        else:
            tally.served += 1
            return returned
        return hand_back(reason, args, kwargs)

    kernel = functional if overload.form is Form.FUNCTIONAL else out if _passes_outputs(overload) else in_place
    if force or (is_small := policy.SMALL.get(overload.operator)) is None:
        return unseen_by_dynamo(kernel)

    def gated(*args: Any, **kwargs: Any) -> Any:
        return hand_back(policy.TOO_SMALL, args, kwargs) if is_small(args[0]) else kernel(*args, **kwargs)

    return unseen_by_dynamo(gated)


def _passes_outputs(overload: Overload) -> bool:
    return overload.form is Form.OUT or (overload.form is Form.IN_PLACE and overload.entry.repeats_self)


def _serve(
    overload: Overload, routes: Choices[Any, Route], force: bool, tally: Tally, args: Any, kwargs: dict[str, Any]
) -> Any:
    others, entry = kwargs.copy(), overload.entry
    outputs = (tuple(map(others.pop, overload.outputs)) or args[:1]) if _passes_outputs(overload) else ()
    try:
        settings, values = entry.read(*args, **others) if others or len(args) != entry.plain else (None, args)
        route = routes.get(settings)
    except Error as error:
        raise declining(error) from None
    except UNREADABLE:
        raise Decline(CANNOT_READ) from None
    if route is None:
        route = routes[settings] = Route(overload, settings, len(values), force)
    # What has failed is tried again in the next takeover, which has another tally, or once it may be compiled.
    made = route.serve((*values, *outputs), (tally, options.on_compile))
    if outputs:
        return outputs if len(outputs) > 1 else outputs[0]
    return made if overload.form is Form.FUNCTIONAL else args[0]


def unseen_by_dynamo(kernel: Kernel) -> Kernel:
    """Keeps `torch.compile` from tracing a kernel, and all that it calls, when eager code between graphs reaches it."""
    private.set_frame_strategy(kernel.__code__, private.FrameStrategy(private.skip_frame, private.skip_frame))
    return kernel
