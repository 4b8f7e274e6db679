"""A head's weight as it was during one call, for logits that are computed later."""

from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.errors import Error

Tensor = Any

REMEDY = 'pass exclude="lm_head", or whatever this model calls its head, to optimize_'


class StaleLogitsError(Error, RuntimeError):
    """Deferred logits are read, and what they are computed from is no longer there."""


class KeptWeight:
    """A copy of the weight would raise a step's peak memory, so there is none until someone asks for one.

    Until then a checksum tells whether the weight has changed, since neither `.data` nor a fused optimizer advances its
    version counter.
    """

    def __init__(self, weight: Tensor, *, is_own: bool = False, copies: bool = False) -> None:
        """A weight that `is_own`, such as autocast's, is one that nobody else can change."""
        self._weight, self._checksum = weight.detach(), None
        self._version = _version(self._weight)
        self._is_captured = _is_capturing(weight)
        self._is_own = is_own or self._is_captured
        if not self._is_own and not copies:
            self._checksum = _checksum(self._weight)
        if self._checksum is None:
            self.copy()

    def copy(self) -> None:
        """Makes later changes to the weight harmless."""
        if not self._is_own and self._is_in_place():
            self._weight, self._is_own = self._weight.clone(), True

    def read(self) -> Tensor:
        """Returns the weight, or raises if it is lost."""
        if self._is_captured and not _is_capturing(self._weight):
            raise StaleLogitsError(f"the CUDA graph computes the loss without the logits; to read them, {REMEDY}")
        is_there = self._is_own or self._is_in_place()
        if not is_there or (self._checksum is not None and not torch.equal(_checksum(self._weight), self._checksum)):
            raise StaleLogitsError(
                "the loss was computed without the logits, and the head's weight has since changed or been freed; "
                f"read the logits before that, or {REMEDY}"
            )
        return self._weight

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


def _is_capturing(weight: Tensor) -> bool:
    return bool(weight.is_cuda and torch.cuda.is_current_stream_capturing())
