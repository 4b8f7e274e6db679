"""Keeps a GPU's wrapped numbers away from our kernels.

A few of ATen's kernels wrap their number on the GPU and pass it to another operator. PyTorch fails an assertion if that
one is written in Python, before it can decline.
"""

from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.torch.takeover.originals import wrapped_number
from tilewright.torch.takeover.warm import Kernel

LEFT_ON_GPU = frozenset(("aten::pow.Tensor_Tensor_out",))  # `2 ** x` calls this.


def _with_tensor(operator: Any, position: int) -> Kernel:
    """Calls `operator` with an ordinary tensor for the number at `position`, of the two arguments."""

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
