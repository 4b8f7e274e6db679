"""Kernels that log each call, or check that its results are PyTorch's but for rounding."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.view import contiguous_strides
from tilewright.base.errors import Error
from tilewright.base.options import options
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Decline, Form, Overload
from tilewright.torch.takeover.originals import Original
from tilewright.torch.takeover.warm import HandBack, Kernel, unseen_by_dynamo

_log = logging.getLogger("tilewright.torch")
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-16, torch.float64: 2**-40}
_OF_TF32 = 2**-9
_EXACT = frozenset(
    ("copy_", "clone", "_to_copy", "cat", "fill", "zero", "where", "masked_fill", "embedding", "neg", "abs", "relu")
) | {"amax", "amin", "max", "min", "maximum", "minimum"}


class MismatchError(Error, RuntimeError):
    """Under `check=True`, a served call has given something else than PyTorch does."""


class _Thread(threading.local):
    is_checking = False  # The operators that a check itself calls go straight to PyTorch.


_thread = _Thread()


def is_logging() -> bool:
    """Whether each call is to be logged."""
    return _log.isEnabledFor(logging.DEBUG)


def watched(overload: Overload, original: Original, make: Callable[[HandBack], Kernel], check: bool) -> Kernel:
    """The kernel of `make`, with a line of the log for each call and, if `check`, a comparison for each served."""
    ours = make(lambda reason, args, kwargs: Decline(reason))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_checking or original.is_only_wrapping(args):
            return original.hand_back(None, args, kwargs)
        checks = check and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        before = _aside(_as_they_are, overload, args, kwargs) if checks else None
        returned = ours(*args, **kwargs)
        reason = str(returned) if type(returned) is Decline else None
        if is_logging():
            _log.debug("%s: %s", _described(overload, args, kwargs), f"declined ({reason})" if reason else "served")
        if reason is not None:
            return original.hand_back(reason, args, kwargs)
        compare, given = (_first_difference, returned) if returned is not None else (_first_in_lists, args)
        if before is not None and (difference := _aside(compare, original, given, *before)):
            raise MismatchError(f"{_described(overload, args, kwargs)} differs from PyTorch: {difference}")
        return returned

    return unseen_by_dynamo(kernel)


def _aside(function: Any, *arguments: Any) -> Any:
    _thread.is_checking = True
    try:
        with private.without_torch_function(), torch.no_grad():
            return function(*arguments)
    finally:
        _thread.is_checking = False


def _as_they_are(overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with a copy of each tensor whose memory is about to be written."""
    if overload.operator in policy.OPTIMIZERS:
        return tuple(_each_tensor(torch.clone, list(args))), kwargs
    written = args[:1] if overload.form is Form.IN_PLACE else [kwargs[name] for name in overload.outputs]
    addresses = {x.data_ptr() for x in written if isinstance(x, torch.Tensor)}

    def kept(x: Any) -> Any:
        return x.clone() if isinstance(x, torch.Tensor) and x.data_ptr() in addresses else x

    return tuple(map(kept, args)), {name: kept(x) for name, x in kwargs.items()}


def _described(overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    parts = [*map(_shown, args), *(f"{name}={_shown(x)}" for name, x in kwargs.items())]
    return f"{overload.name}({', '.join(parts)})"


def _shown(x: Any) -> str:
    if isinstance(x, list):
        return f"[{', '.join(map(_shown, x))}]"
    if not isinstance(x, torch.Tensor):
        return repr(x)
    strides = "" if x.stride() == contiguous_strides(x.shape) else f" strides {x.stride()}"
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{strides}"


def _first_difference(original: Original, returned: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """How `returned` differs from what PyTorch makes of the arguments, which it may write to. None if it does not."""

    def evaluate(change: Callable[[Any], Any]) -> tuple[Any, ...]:
        changed = {name: _each_tensor(change, x) for name, x in kwargs.items()}
        return _as_tuple(original.hand_back(None, tuple(_each_tensor(change, list(args))), changed))

    given = [x for x in (*args[:1], *kwargs.values()) if isinstance(x, torch.Tensor)]
    spare = {id(x): x.clone() for x in given if original.writes}
    try:
        expected = evaluate(lambda x: spare.get(id(x), x))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"PyTorch refuses the call ({error})"
    for number, (ours, theirs) in enumerate(zip(_as_tuple(returned), expected, strict=True)):
        name = f"result {number}" if len(expected) > 1 else "the result"
        any_strides = original.writes or original.operator == policy.ATTENTION  # Its back ends differ in them.
        if (mine := _layout(ours, any_strides)) != (wanted := _layout(theirs, any_strides)):
            return f"{name} is {mine}, not {wanted}"
        if ours is None or (original.operator == "nll_loss_backward" and args[-1].isinf()):
            continue  # PyTorch's gradient is lost once its divisor has overflowed
        tolerance, inner = _tolerances(original.operator, ours.dtype)
        # Attention's weights are rounded before they meet V, whose terms may then cancel.
        slack = tolerance / 2 * args[2].nan_to_num(0, 0, 0).abs().max() if original.operator == policy.ATTENTION else 0
        if (wrong := _beyond_rounding(ours, theirs, tolerance, slack)).any() and tolerance:
            wrong &= _beyond_conditioning(ours, evaluate, number, tolerance, inner)
        if original.operator == "_grouped_mm" and ours.dim() == 2:
            wrong[int(args[2][-1]) :] = False  # PyTorch leaves these rows unwritten
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} are off, "
                f"and at {index} it has {ours[index].item()}, not {theirs[index].item()}"
            )
    return None


def _first_in_lists(original: Original, updated: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """How the lists that an optimizer has `updated` differ from what PyTorch makes of their copies, or None."""
    original.hand_back(None, args, kwargs)
    for slot, lists in enumerate(zip(updated, args, strict=True)):
        for number, (ours, theirs) in enumerate(zip(*lists, strict=True)):
            # PyTorch rounds a beta to float32 before it takes it from 1, which costs it several digits.
            if ours.numel() and (wrong := _beyond_rounding(ours, theirs, max(_TOLERANCES[ours.dtype], _OF_TF32))).any():
                return f"{int(wrong.sum())} of {wrong.numel()} elements of tensor {number} in argument {slot} are off"
    return None


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _each_tensor(change: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list):
        return [_each_tensor(change, item) for item in x]
    return change(x) if isinstance(x, torch.Tensor) else x


def _layout(x: Any, any_strides: bool) -> str:
    if x is None:
        return "None"
    return f"{x.dtype} of shape {tuple(x.shape)}" + ("" if any_strides else f" and strides {x.stride()}")


def _tolerances(operator: str, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the tolerances for a result and for the arithmetic before it."""
    if operator in _EXACT or not dtype.is_floating_point:
        return 0, 0
    if operator in policy.GEMMS and dtype is torch.float32 and options.allow_tf32:
        return _OF_TF32, _OF_TF32
    if operator == "_scaled_mm" and dtype is torch.float32:  # Tensor cores keep few bits of an FP8 sum.
        return _OF_TF32, _OF_TF32
    return _TOLERANCES[dtype], min(_TOLERANCES[dtype], _TOLERANCES[torch.float32])


def _beyond_rounding(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float, slack: Any = 0) -> Any:
    """An element may be off by a few roundings of itself, or of a typical one: at most 1, or masks would count."""
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if not tolerance:
        return ~same
    floor, ours, theirs = torch.finfo(ours.dtype).tiny, ours.double(), theirs.double()
    size = theirs.abs().nan_to_num(0, 0)
    return ~(same | ((ours - theirs).abs() <= tolerance * (size + size.median().clamp(max=1) + floor) + slack))


def _beyond_conditioning(
    ours: torch.Tensor, evaluate: Callable[..., tuple[Any, ...]], number: int, tolerance: float, inner: float
) -> Any:
    """Where terms cancel, two right answers can be far apart. So see how far float64 moves when its inputs do."""
    generator = torch.Generator(ours.device).manual_seed(0)

    def shaken(by: float) -> Any:
        def change(x: Any) -> Any:
            if not x.is_floating_point():
                return x.clone()
            return x.double() * (
                1 + by * torch.randn(x.shape, generator=generator, dtype=torch.float64, device=x.device)
            )

        return evaluate(change)[number].double()

    try:
        exact = shaken(0)
    except RuntimeError:  # The other arguments tie the call to its dtypes.
        return True
    moved = torch.stack([(shaken(inner) - exact).abs() for _ in range(3)]).amax(0)
    return _beyond_rounding(ours, exact, tolerance, moved.nan_to_num(0, 0))
