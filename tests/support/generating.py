"""A tiny model in float32 beside an optimized copy, for comparing what they generate."""

import torch

from support.tiny_models import LENGTH, Trio, tiny_model

LEFT = (torch.arange(LENGTH) >= torch.tensor([[0], [3], [LENGTH - 2]])).long()


def reason(report):
    """Returns why the last call took transformers' loop, or None."""
    return report.skipped.get("generate")


class Pair(Trio):
    def __init__(self, model, device, **changes):
        super().__init__(tiny_model(model, **changes) if isinstance(model, str) else model, device, torch.float32)

    def __iter__(self):
        return iter((self.ours, self.eager))

    def same(self, make=dict, *, cause=None, **settings):
        """Returns both greedy results, which must have the same tokens. Ours takes our loop unless there is a `cause`.

        `make()` gives each model further settings of its own.
        """
        results = []
        for model in self:
            given = {"tokens": self.tokens, "max_new_tokens": 9, "do_sample": False} | settings | make()
            results.append(model.generate(given.pop("tokens"), **given))
        assert reason(self.report) is None if cause is None else cause in reason(self.report), reason(self.report)
        torch.testing.assert_close(*(getattr(x, "sequences", x) for x in results), atol=0, rtol=0)
        return results


class Recorded:
    """A streamer. It raises any `error` in place of taking its third token."""

    def __init__(self, error=None):
        self.calls, self._error = [], error

    def put(self, tokens):
        if self._error and len(self.calls) == 3:
            raise self._error
        self.calls.append((tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self):
        self.calls.append("end")
