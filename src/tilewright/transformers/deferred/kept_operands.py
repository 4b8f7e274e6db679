"""A head's operands as they were during one call, for logits that are computed later."""

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.errors import Error
from tilewright.ops.matmul.dense import linear
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.tensors import is_being_captured

REMEDY = 'pass exclude="lm_head", or whatever this model calls its head, to optimize_'
_TRAINING_RATIO = 8  # Logits this much smaller than the weight take no longer to compute than it takes to copy.


class StaleLogitsError(Error, RuntimeError):
    """Deferred logits are read, and what they are computed from is no longer there."""


class KeptOperands:
    """The input and the bias are copied. A copy of the weight would raise a step's peak memory, so that waits.

    Its owner calls `watch` or `secure` at once.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, owns_weight: bool = False) -> None:
        """It `owns_weight` if nobody else can change that, as when autocast has made it."""
        self._x, self._bias = x.detach().clone(), None if bias is None else bias.detach().clone()
        self._weight, self._is_captured = weight.detach(), is_being_captured(weight)
        self._version, self._is_own = _version(self._weight), owns_weight
        self._checksum: Tensor = None
        self._logits: Tensor = None
        self._as_used: Tensor = None  # This is the checksum of the weight that gave those logits.

    def watch(self) -> None:
        """Takes the weight's checksum, since neither `.data` nor a fused optimizer advances its version counter."""
        if not (self._is_own or self._is_captured):
            self._checksum = _checksum(self._weight)
            if self._checksum is None:
                self.secure(is_training=True)

    def secure(self, is_training: bool) -> None:
        """Makes later changes to the weight harmless, with a copy of it or else with the logits, if they are few."""
        if self._is_captured or self._logits is not None or not (self._is_own or self._is_in_place()):
            return
        rows, width = self._x.shape[:-1].numel(), self._x.shape[-1]
        if rows * (_TRAINING_RATIO if is_training else 1) <= width:
            with torch.no_grad(), private.without_autocast():
                self._logits = linear(self._x, self._weight, self._bias)
            if self._checksum is not None:  # The two are compared later, since that waits for the device.
                self._as_used = _checksum(self._weight)
            self._x = self._weight = self._bias = None
        elif not self._is_own:
            self._weight, self._is_own = self._weight.clone(), True

    def logits(self) -> Tensor:
        """Returns them in a new tensor, or raises if the weight is lost."""
        if self._is_captured and not is_being_captured(self._weight):
            raise StaleLogitsError(f"the CUDA graph computes the loss without the logits; to read them, {REMEDY}")
        if not self._is_intact():
            raise StaleLogitsError(
                "the loss was computed without the logits, and the head's weight has since changed or been freed; "
                f"read the logits before that, or {REMEDY}"
            )
        return linear(self._x, self._weight, self._bias) if self._logits is None else self._logits.clone()

    def _is_intact(self) -> bool:
        if self._logits is None and not (self._is_own or self._is_in_place()):
            return False
        if self._checksum is None:
            return True
        return bool(torch.equal(self._checksum, _checksum(self._weight) if self._logits is None else self._as_used))

    def _is_in_place(self) -> bool:
        return bool(self._weight.untyped_storage().nbytes() and self._version == _version(self._weight))


def _checksum(weight: Tensor) -> Tensor | None:
    """Adds up each row's bits as integers, which any order of additions does alike. Some layouts have no checksum."""
    starts = weight.shape[1] | weight.storage_offset()
    if not weight.is_contiguous() or weight.itemsize == 8 or (starts * weight.itemsize | weight.data_ptr()) % 8:
        return None
    return weight.view(torch.int64).sum(1)


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else int(private.version_of(weight))
