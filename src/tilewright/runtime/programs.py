"""A recording as a program that the launcher replays on a compiler's buffers: see `csrc/programs.cc`."""

import hashlib
import secrets
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.arrays.frameworks.placeholders import Buffer, Placeholder, Recording
from tilewright.base.errors import ArgumentError
from tilewright.runtime import native, plans
from tilewright.runtime.compiled import digests_by_function

ARENA_ALIGNMENT = 256
NAME_LENGTH = 28

_PLACE = struct.Struct("<3q")  # slot, buffer, offset
_THIS_PROCESS = secrets.token_hex(16)
_installed: dict[str, list[object]] = {}  # By its name, this keeps alive the code that a program launches.


class Program:
    """The launches of a recording.

    It runs on the `given` buffers, in their order. All others lie in one more buffer, the arena, where those that are
    not in use at the same time share memory. One that is done before a result is begun may lie in that result instead.

    Attributes:
        arena_bytes: The least size of the arena, which is 0 if there are no temporaries.
        steps: Each launch's plan, the places of its arrays, and the values that it was planned for.
    """

    def __init__(self, recording: Recording, given: Sequence[Buffer], results: Sequence[Buffer] = ()) -> None:
        if not all(plan.reusable for plan, _ in recording.steps):
            raise ArgumentError("the kernel's launch holds for one call, so it cannot be part of a compiled program")
        launches = [(plan, call) for plan, call in recording.steps if plan.encoded]
        arrays = [{i: x for i, x in enumerate(call.values) if type(x) is Placeholder} for _, call in launches]
        self.ordinal, self.sizes = recording.place.ordinal, [buffer.nbytes for buffer in given]
        self.code = [plan.code for plan, _ in launches]

        numbers = {buffer: number for number, buffer in enumerate(given)}
        used = [[x.buffer for x in step.values()] for step in arrays]
        numbers |= {guest: numbers[host] for guest, host in _lodged(used, given, results).items()}
        starts = packed([[buffer for buffer in step if buffer not in numbers] for step in used])
        ends = (start + buffer.nbytes + ARENA_ALIGNMENT for buffer, start in starts.items())
        self.arena_bytes = max(ends, default=0)  # The launcher rounds the arena's address up.

        def place(slot: int, x: Placeholder) -> bytes:
            offset = starts.get(x.buffer, 0) + x.offset * x.dtype.itemsize
            return _PLACE.pack(slot, numbers.get(x.buffer, len(given)), offset)

        self.steps: list[list[Any]] = [
            [plan.encoded, b"".join(place(*item) for item in step.items()), *call.packed()]
            for (plan, call), step in zip(launches, arrays, strict=True)
        ]

    def digest(self) -> str:
        """Returns a digest of all that it does. The same program has it on any device and in any process."""
        names = digests_by_function()
        digest = hashlib.sha256(repr((self.sizes, self.arena_bytes, native.alignment)).encode())
        for encoded, places, *_ in self.steps:
            for launch in plans.launches_of(encoded):
                function, context, backend = struct.unpack_from("<QQI", launch)
                kernel = names.get(function, (_THIS_PROCESS, function))
                digest.update(repr((kernel, backend == plans.SIMULATED and context, launch[16:], places)).encode())
        return digest.hexdigest()


def install(programs: Sequence[Program]) -> tuple[str, int]:
    """Hands the launcher the same work for each of some devices, and returns its name and the size of its arena.

    The name follows from the content, so an executable from a cache can only ever find the launches it was made for.
    """
    arena_bytes = max(program.arena_bytes for program in programs)
    name = hashlib.sha256(repr(sorted({program.digest() for program in programs})).encode()).hexdigest()[:NAME_LENGTH]
    _installed.setdefault(name, [program.code for program in programs])
    for program in programs:
        sizes = [*program.sizes, arena_bytes] if arena_bytes else program.sizes
        native.module().add_program(name, program.ordinal, sizes, native.alignment, arena_bytes > 0, program.steps)
    return name, arena_bytes


def _lodged(
    steps: Sequence[Sequence[Buffer]], given: Sequence[Buffer], results: Sequence[Buffer]
) -> Mapping[Buffer, Buffer]:
    """Gives each result the largest temporary that fits in it and whose last step comes before the result's first."""
    last = {buffer: number for number, buffers in enumerate(steps) for buffer in buffers}
    first = {buffer: number for number, buffers in reversed(list(enumerate(steps))) for buffer in buffers}
    guests = sorted((x for x in last if x not in given), key=lambda x: -x.nbytes)
    hosts: dict[Buffer, Buffer] = {}
    for result in results:
        fitting = (x for x in guests if x not in hosts and x.nbytes <= result.nbytes and last[x] < first.get(result, 0))
        if (guest := next(fitting, None)) is not None:
            hosts[guest] = result
    return hosts


def packed(steps: Sequence[Sequence[Buffer]]) -> Mapping[Buffer, int]:
    """Gives each buffer the lowest place in the arena that is free from its first step to its last."""
    last = {buffer: number for number, buffers in enumerate(steps) for buffer in buffers}
    starts: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for number, buffers in enumerate(steps):
        live = [buffer for buffer in live if last[buffer] >= number]
        for buffer in buffers:
            if buffer in starts:
                continue
            start = 0
            for other in sorted(live, key=starts.__getitem__):
                if start + buffer.nbytes <= starts[other]:
                    break
                start = max(start, -(-(starts[other] + other.nbytes) // ARENA_ALIGNMENT) * ARENA_ALIGNMENT)
            starts[buffer] = start
            live.append(buffer)
    return starts
