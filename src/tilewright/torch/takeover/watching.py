"""Kernels that log each call, or check it against PyTorch."""

import logging
import threading
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.view import contiguous_strides
from tilewright.base.errors import Error
from tilewright.torch.takeover.comparison import first_difference
from tilewright.torch.takeover.entries import Form, Overload
from tilewright.torch.takeover.originals import Original
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.warm import Kernel, kernel_for, unseen_by_dynamo

_log = logging.getLogger("tilewright.torch")


class MismatchError(Error, RuntimeError):
    """Under `check=True`, a served call has given something else than PyTorch does."""


class _Thread(threading.local):
    is_checking = False  # The operators that a check itself calls go straight to PyTorch.


class _HandedBack:
    def __init__(self, reason: str) -> None:
        self.reason = reason


_thread = _Thread()


def is_logging() -> bool:
    """Whether each call is to be logged."""
    return _log.isEnabledFor(logging.DEBUG)


def watched(overload: Overload, original: Original, force: bool, tally: Tally, check: bool) -> Kernel:
    """`kernel_for`, with a line of the log for each call and, if `check`, a comparison for each that is served."""
    ours = kernel_for(overload, force, tally, lambda reason, args, kwargs: _HandedBack(reason))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_checking or original.is_only_wrapping(args):
            return original.hand_back(None, args, kwargs)
        checks = check and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        before = _aside(_as_they_are, overload, args, kwargs) if checks else None
        returned = ours(*args, **kwargs)
        reason = returned.reason if type(returned) is _HandedBack else None
        if is_logging():
            _log.debug("%s: %s", _described(overload, args, kwargs), f"declined ({reason})" if reason else "served")
        if reason is not None:
            return original.hand_back(reason, args, kwargs)
        if before is not None and (difference := _aside(first_difference, original, returned, *before)):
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
