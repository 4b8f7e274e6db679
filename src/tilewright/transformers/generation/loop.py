"""Our loop. It reads the prompts, and then queues a recorded step for each token."""

from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.generation.caches import fill_cache
from tilewright.transformers.generation.decoder import Decoder
from tilewright.transformers.generation.prompts import read_prompts
from tilewright.transformers.generation.request import Request
from tilewright.transformers.generation.sessions import Pool, Sessions
from tilewright.transformers.generation.watching import Watcher
from tilewright.transformers.modules import Module


class Loop:
    """The constructor may still refuse the call, and changes nothing that transformers' loop would need."""

    def __init__(self, model: Module, decoder: Decoder, pool: Pool, request: Request) -> None:
        decoder.check(model, request)
        self._model, self._decoder, self._request = model, decoder, request
        self._sessions = Sessions(model, decoder, pool, request)
        self._session, self._tables = self._sessions.open(request.longest)
        self._outputs: dict[str, list[Tensor]] = {name: [] for name in ("scores", "logits") if request.wants(name)}
        self._tokens: list[Tensor] = []  # Each session adds its own, as (B, steps).
        self._count = 0

    def run(self) -> Any:
        """Returns what transformers' loop would."""
        try:
            return self._run()
        except BaseException:
            self._sessions.wait()
            raise

    def _run(self) -> Any:
        request = self._request
        self._read_prompts()
        while not self._fill_session():
            old = self._session
            self._session, self._tables = self._sessions.open(old.shape.capacity)
            self._session.follow(old)
            self._sessions.close(old)
        if request.streamer is not None:
            request.streamer.end()
        result = torch.cat([request.tokens, *(x.to(request.tokens.device) for x in self._tokens)], 1)
        if request.config.return_dict_in_generate:
            lengths, width = [x + self._count - 1 for x in request.lengths], request.length + self._count - 1
            fill_cache(request.cache, self._session.caches, self._decoder.layers, lengths, width)
            outputs = {name: tuple(x[: self._count]) for name, x in self._outputs.items()}
            result = GenerateDecoderOnlyOutput(sequences=result, **outputs, **{request.cache_name: request.cache})
        self._sessions.close(self._session)
        return result

    def _read_prompts(self) -> None:
        request, session = self._request, self._session
        ends = read_prompts(self._model, self._decoder, request, self._sessions.embedding, self._tables, session.caches)
        session.chooser.follow_prompts(*ends, request.seen(session.chooser.logits))

    def _fill_session(self) -> bool:
        """Takes the steps that the session has room for, and says whether they were the last."""
        request, session, done = self._request, self._session, self._count
        steps = min(request.steps, session.shape.capacity - request.longest) - done
        least = max(request.rules.least - done, 0)
        session.start(self._tables, request.rules._replace(least=least), request.ends, steps)
        returns_rings = request.config.return_dict_in_generate and any(x.place.window for x in self._decoder.layers)
        watcher = Watcher(session.chooser.history, request.streamer, least if request.ends else steps, returns_rings)
        for step in range(done, done + steps):
            session.step(is_first=not step)
            for name, found in self._outputs.items():
                found.append(getattr(session.chooser, name).to(request.tokens.device, copy=True))
            watcher.note_step()
            if watcher.count:
                break
        watcher.finish()
        self._count += watcher.count or steps
        self._tokens.append(session.chooser.history[: self._count - done, 0].T.clone())
        return bool(watcher.count) or self._count == request.steps
