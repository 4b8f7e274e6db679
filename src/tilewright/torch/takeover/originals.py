"""PyTorch's own kernels, for the calls that are handed back, and the numbers that ATen wraps in tensors."""

import functools
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.bounded import BoundedDict
from tilewright.torch.takeover.entries import Form, Overload
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.warm import Kernel

_NUMBERS = frozenset((bool, int, float, complex))

_wrapped: BoundedDict[str, Any] = BoundedDict(1024)  # A key is text, to tell 1 from 1.0 and 0.0 from -0.0.
LEFT_ON_GPU = frozenset(("aten::pow.Tensor_Tensor_out",))  # `2 ** x` calls this.


class Original:
    """An overload's `kernel` as it was before the takeover."""

    def __init__(self, overload: Overload, key: str, kernel: Any, tally: Tally) -> None:
        self.keys, self.call_boxed = _keys(key), kernel.call_boxed
        self._declined, self.writes = tally.declined, overload.form is not Form.FUNCTIONAL
        self.operator = overload.operator
        self._is_tensor = [str(x.type) in ("Tensor", "Optional[Tensor]") for x in overload.schema.arguments]

    def pass_on(self, *args: Any, **kwargs: Any) -> Any:
        """The kernel for after the takeover, where ours cannot be removed."""
        return self.hand_back(None, args, kwargs)

    def hand_back(self, reason: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs PyTorch's kernel, and counts the call as declined if there is a reason."""
        for x in args:
            if type(x) in _NUMBERS:
                if self.is_only_wrapping(args):
                    return torch.empty((), dtype=torch.complex128, device="cpu")
                args = tuple(map(_as_given, args, self._is_tensor))
                break
        if reason is not None:
            self._declined[reason] += 1
        return self.call_boxed(self.keys, *args, **kwargs)

    @staticmethod
    def is_only_wrapping(args: tuple[Any, ...]) -> bool:
        """Whether this is the product that `wrapped_number` makes, whose result nobody reads."""
        return args[0] is _leaf()


def _as_given(x: Any, is_tensor: bool) -> Any:
    return wrapped_number(x) if is_tensor and type(x) in _NUMBERS else x


def wrapped_number(number: complex) -> Any:
    """The tensor that ATen makes of a Python number, which promotes more weakly than any other.

    The dispatcher unwraps it for a Python kernel, and `call_boxed` does not wrap it again. Python cannot make one, but
    autograd saves the one in a product.
    """
    if (tensor := _wrapped.get(text := repr(number))) is None:
        with _as_a_new_thread(), torch.inference_mode(False), torch.enable_grad(), private.without_torch_function():
            tensor = _wrapped[text] = private.saved_factor(torch.mul(_leaf(), number).grad_fn)
    return tensor


@functools.cache
def _keys(*names: str) -> Any:
    sets = (private.DispatchKeySet(private.dispatch_key(name)) for name in names)
    return functools.reduce(lambda a, b: a | b, sets)


def _as_a_new_thread() -> Any:
    return private.force_dispatch_keys(_keys("BackendSelect", "ADInplaceOrView"), _keys("AutocastCPU", "Python"))


@functools.cache
def _leaf() -> Any:
    """It is complex, so that a takeover of the CPU declines its product, which `hand_back` then leaves out."""
    with _as_a_new_thread(), torch.inference_mode(False), private.without_torch_function():
        return torch.empty((), dtype=torch.complex128, device="cpu", requires_grad=True)


def _with_tensor(operator: Any, position: int) -> Kernel:
    """Calls `operator` with an ordinary tensor for the number at `position`, of the two arguments.

    A few of ATen's kernels wrap their number on the GPU and pass it to another operator. PyTorch fails an assertion if
    that one is written in Python, before it can decline.
    """

    def kernel(*args: Any, **kwargs: Any) -> Any:
        number, other = args[position], args[1 - position]
        with private.without_torch_function():
            whole = torch.full((), number, dtype=wrapped_number(number).dtype, device=other.device)
            tensor = whole.to(torch.result_type(other, number))
            return operator(*((other, tensor) if position else (tensor, other)), **kwargs)

    return kernel


# These would pass theirs to `copy_`.
WORKAROUNDS = {
    "aten::searchsorted.Scalar": _with_tensor(torch.ops.aten.searchsorted.Tensor, 1),
    "aten::searchsorted.Scalar_out": _with_tensor(torch.ops.aten.searchsorted.Tensor_out, 1),
    "aten::bucketize.Scalar": _with_tensor(torch.ops.aten.bucketize.Tensor, 0),
}
