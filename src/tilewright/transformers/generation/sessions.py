"""The memory and the recorded step for one batch size and capacity, and a model's pool of them."""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from tilewright.base.bounded import Choices
from tilewright.kernels.common import ceil_div
from tilewright.torch.blocks.choosing import Chooser, Embedding, Rules
from tilewright.torch.blocks.programs import Program
from tilewright.transformers.generation.decoder import Decoder, Tables, parameters_of
from tilewright.transformers.generation.request import Request
from tilewright.transformers.generation.step import Step
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.decoder import embedding_scale
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.tensors import operand_dtype

_MOST_IDLE = 4
_IDLE_SHARE, _IDLE_ON_HOST = 32, 1 << 28  # Idle sessions hold at most this part of a GPU, or so many bytes of a host.
_LEAST_CAPACITY = 256
_PREPARE, _CHOOSE, _STEP = range(3)

_epoch: Choices[None, object] = Choices(1)  # A change to the options or the registered kernels empties it.


class Shape(NamedTuple):
    """Sequences of up to `capacity` tokens, whose choice has these `Rules.launches`."""

    batch: int
    capacity: int
    launches: tuple[bool, bool]


class Session:
    """Once its step is recorded it holds no parameter, so it keeps no old weights alive.

    Attributes:
        caches: Each layer's keys and values, as (2, B, H, T, D). Position p of a sequence has slot p % T.
    """

    def __init__(self, model: Module, decoder: Decoder, shape: Shape, tables: Tables, embedding: Embedding) -> None:
        like, (batch, capacity, launches) = embedding.weight, shape
        self.shape, self.chooser = shape, Chooser(launches, batch, decoder.structure.head.outputs, capacity, like)
        self.caches = [like.new_empty(x, dtype=operand_dtype(like)) for x in _cache_shapes(decoder, batch, capacity)]
        self._tables = {name: [x.new_zeros((capacity, x.shape[1])) for x in pair] for name, pair in tables.items()}
        step = Step(model, decoder, self.chooser, self.caches, self._tables, embedding)
        self.program = Program([step.prepare, step.choose, step], self.chooser.x, parameters_of(model))

    def start(self, tables: Tables, rules: Rules, ends: list[int], steps: int) -> None:
        """Readies it for at most so many steps, with the parameters' present values."""
        self.program.launch(_PREPARE)  # It comes first, since a step reads its results before it waits.
        for name, pair in tables.items():
            for own, table in zip(self._tables[name], pair, strict=True):
                own[: len(table)] = table
        self.chooser.start(rules, ends, steps)

    def follow(self, other: "Session") -> None:
        """Takes over the sequences of a smaller session. A ring that has wrapped has the same size in both."""
        self.chooser.follow(other.chooser)
        for own, cache in zip(self.caches, other.caches, strict=True):
            own[..., : cache.shape[3], :] = cache

    def step(self, is_first: bool) -> None:
        """Chooses a token for each sequence. The first step has been through the layers with the prompts."""
        self.program.launch(_CHOOSE if is_first else _STEP)


class Pool:
    """The idle sessions of a model. A call takes one out, so no two threads share it."""

    def __init__(self) -> None:
        self._lock, self._state = threading.Lock(), object()
        self._idle: list[Session] = []  # The latest comes first.

    def __len__(self) -> int:
        return len(self._idle)

    def take(self, state: Hashable, shape: Shape) -> Session | None:
        """`state` is all that a recorded step depends on. The sessions for any other are dropped."""
        with self._lock:
            if state != self._state:
                self._state, self._idle = state, []
            return next((self._idle.pop(i) for i, x in enumerate(self._idle) if x.shape == shape), None)

    def put(self, state: Hashable, session: Session) -> None:
        """Takes a session whose work has ended."""
        limit = _idle_bytes(session.chooser.x.device)
        with self._lock:
            if state == self._state and session.program.is_recorded and session.program.nbytes <= limit:
                self._idle = [session, *self._idle[: _MOST_IDLE - 1]]
                while sum(x.program.nbytes for x in self._idle) > limit:
                    self._idle.pop()

    def clear(self) -> None:
        with self._lock:
            self._state, self._idle = object(), []


class Sessions:
    """The sessions of one call of `generate`."""

    def __init__(self, model: Module, decoder: Decoder, pool: Pool, request: Request) -> None:
        self._model, self._decoder, self._pool, self._request = model, decoder, pool, request
        structure, weight = decoder.structure, decoder.embedding(model)
        scale = structure.scale * embedding_scale(at(model, structure.embedding), weight.dtype)
        self.embedding = Embedding(weight, scale, structure.places and at(model, structure.places).weight)
        layouts = [(type(x), x.dtype, x.device, x.data_ptr(), x.stride()) for x in parameters_of(model)]
        casts = operand_dtype(weight), torch.is_autocast_enabled(weight.device.type)
        modes = casts, torch.are_deterministic_algorithms_enabled(), _epoch.setdefault(None, object())
        self._state: Any = decoder, scale, modes, layouts

    def open(self, length: int) -> tuple[Session, Tables]:
        """Returns a session with room past `length` tokens, and its rotary tables.

        A cache starts whole if that is cheap, and otherwise grows by half at a time.
        """
        request, weight = self._request, self.embedding.weight
        batch, most = len(request.lengths), request.longest + request.steps
        per_token = sum(map(torch.Size.numel, _cache_shapes(self._decoder, batch, 1))) * weight.itemsize
        cheap = _idle_bytes(weight.device) // 2 // per_token
        wanted = min(most, max(cheap, length + max(length // 2, _LEAST_CAPACITY)))
        unit = max(_LEAST_CAPACITY, 1 << max(wanted.bit_length() - 3, 0))
        shape = Shape(batch, ceil_div(wanted, unit) * unit, request.rules.launches)
        tables = self._decoder.tables(self._model, min(shape.capacity, most - 1), request.longest)
        if (session := self._pool.take(self._state, shape)) is None:
            with torch.inference_mode(False), torch.no_grad():  # A later call may be outside inference mode.
                session = Session(self._model, self._decoder, shape, tables, self.embedding)
        return session, tables

    def close(self, session: Session) -> None:
        """Gives the session back to the pool, where the next call may be on another stream."""
        self.wait()
        self._pool.put(self._state, session)

    def wait(self) -> None:
        """Waits for the queued work, after which a session's memory may be freed."""
        if self.embedding.weight.is_cuda:
            torch.cuda.current_stream(self.embedding.weight.device).synchronize()


def _cache_shapes(decoder: Decoder, batch: int, capacity: int) -> list[torch.Size]:
    sizes = ((*x.attention.heads[1:], min(capacity, x.place.window or capacity)) for x in decoder.layers)
    return [torch.Size((2, batch, heads, slots, size)) for heads, size, slots in sizes]


def _idle_bytes(device: Any) -> int:
    if device.type != "cuda":
        return _IDLE_ON_HOST
    return int(torch.cuda.get_device_properties(device).total_memory) // _IDLE_SHARE
