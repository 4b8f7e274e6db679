"""Decides which loop a call of `generate` takes, and tells the report."""

from typing import Any

import torch

from tilewright.transformers.generation.decoder import Decoder
from tilewright.transformers.generation.loop import Loop
from tilewright.transformers.generation.request import read_request
from tilewright.transformers.generation.sessions import Pool
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.report import Report
from tilewright.transformers.sites import Site, is_plain_eager
from tilewright.transformers.tensors import is_being_captured

ENTRY = "generate"

_OTHER_LOOPS = {
    "_beam_search": "it searches with beams",
    "_assisted_decoding": "it has an assistant, or looks tokens up",
}


class Generation:
    """What a model keeps for `generate`. A copy starts with no sessions.

    Attributes:
        obstacle: Why our loop is never taken, if some part of the model is to run its own code.
    """

    def __init__(self, report: Report, obstacle: str | None = None) -> None:
        self._report, self.obstacle, self._site, self.pool = report, obstacle, Site(Decoder), Pool()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._report, self.obstacle)

    def __call__(self, model: Module, loop: str, /, *args: Any, **keywords: Any) -> Any:
        """Stands in for the method of transformers' that `loop` names, or returns NotImplemented."""
        try:
            try:
                ours = self._loop(model, loop, *args, **keywords)
            except Unproved as reason:
                self._report.skipped[ENTRY] = f"the last call took transformers' loop, since {reason}"
                return NotImplemented
            self._report.skipped.pop(ENTRY, None)
            return ours.run()
        except torch.OutOfMemoryError:
            self.pool.clear()
            raise

    def _loop(self, model: Module, loop: str, /, *args: Any, **keywords: Any) -> Loop:
        if reason := self.obstacle or (loop != "_sample" and _OTHER_LOOPS.get(loop, f"it calls {loop}")):
            raise Unproved(reason)
        if not is_plain_eager() or is_being_captured(next(model.parameters())):
            raise Unproved("a tracer, a CUDA graph or a global hook is watching")
        request = read_request(*args, **keywords)
        if not isinstance(decoder := self._site.block(model), Decoder):
            raise Unproved(self._site.reason)
        return Loop(model, decoder, self.pool, request)
