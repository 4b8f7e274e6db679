"""A transformer's MLP block, checked and timed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.dtypes import float16
from tilewright.arrays.frameworks.foreign import DeviceArray
from tilewright.arrays.view import Device
from tilewright.bench import timing, user
from tilewright.bench.accuracy import check
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, NumPy
from tilewright.bench.results import OURS, Row

_CASE = "the MLP block"


class Block(NamedTuple):
    tokens: int
    width: int
    hidden: int

    def flops_per_second(self, microseconds: float) -> float:
        return 4 * math.prod(self) / microseconds * 1e6


def beside_eager(library: Library, block: Block) -> Row:
    """Races the block against the library's own operators."""
    sets = input_sets(library, _CASE, lambda: _inputs(library, block))
    peers = {f"{library.name} eager": functools.partial(_eager, library, lambda x: x)}
    microseconds, errors = contest(library, _CASE, user.mlp, peers, sets)
    return Row(_CASE, microseconds, errors, block.flops_per_second(microseconds[OURS]))


def in_driver_buffers(block: Block) -> Row:
    """Runs the block in float16 on the GPU with no GPU array library. Each call then waits for its kernel."""
    library = NumPy()
    library.seed(_CASE)
    inputs = [array.astype("float16") for array in _inputs(library, block)]
    outputs = [library.unwritten(block.tokens, width).astype("float16") for width in (block.hidden, block.width)]
    on_gpu = tuple(map(_on_gpu, inputs + outputs))
    runner = timing.HostRunner(user.mlp, [on_gpu])
    ours = library.numpy.frombuffer(runner.result().buffer.read(), "float16").reshape(outputs[-1].shape)
    # Rounding after every operator, as an eager library does, gives the error to stay within.
    peer = _eager(library, lambda x: x.astype("float16").astype("float32"), *(x.astype("float32") for x in inputs))
    errors = check(_CASE, ours, peer, _eager(library, lambda x: x, *map(library.widen, inputs)))
    microseconds = timing.race({OURS: runner})
    return Row(_CASE, microseconds, errors, block.flops_per_second(microseconds[OURS]))


def _inputs(library: Library, block: Block) -> tuple[Any, ...]:
    x, w1, b1 = library.layer(block.tokens, block.hidden, block.width)
    return x, w1, b1, library.normal(block.width, block.hidden, scale=block.hidden**-0.5), library.normal(block.width)


def _eager(library: Library, stored: Callable[[Any], Any], x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    hidden = stored(library.gelu(stored(library.linear(x, w1, b1)), tanh=True))
    return stored(stored(library.linear(hidden, w2, b2)) + x)


def _on_gpu(array: Any) -> DeviceArray:
    copy = DeviceArray(array.shape, float16, Device("cuda", driver.Device.current().ordinal))
    copy.buffer.write(array)
    return copy
