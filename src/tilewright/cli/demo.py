"""`tilewright demo`: a transformer's MLP block, checked and timed."""

import functools
import inspect
import math
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.dtypes import float16
from tilewright.arrays.frameworks.foreign import DeviceArray
from tilewright.arrays.view import Device
from tilewright.base.errors import SetupError
from tilewright.bench import timing, user
from tilewright.bench.accuracy import check
from tilewright.bench.conditions import processor
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import INSTALL_CUDA_TORCH, Library, NumPy, cuda_library
from tilewright.bench.results import OURS, Row
from tilewright.cli.output import duration, print_facts, rate

_CASE = "the MLP block"


class Block(NamedTuple):
    tokens: int
    width: int
    hidden: int

    def flops_per_second(self, microseconds: float) -> float:
        return 4 * math.prod(self) / microseconds * 1e6


ON_GPU = Block(tokens=4096, width=768, hidden=3072)
ON_HOST = Block(tokens=256, width=256, hidden=1024)


def demo() -> None:
    """Check and time a fused transformer MLP block."""
    if driver.device_count():
        block, device = ON_GPU, driver.Device(0).name
        try:
            library = cuda_library()
        except SetupError:
            arrays, run = "float16, in driver buffers", functools.partial(_in_driver_buffers, block)
            note = f"The time includes a wait after each kernel. To race eager PyTorch, {INSTALL_CUDA_TORCH}."
        else:
            arrays, run = f"{library.dtype}, from PyTorch", functools.partial(_beside_eager, library, block)
            note = "For more, run: tilewright bench"
    else:
        block, device = ON_HOST, f"no GPU, so the host ({processor()})"
        arrays, run = f"{NumPy.dtype}, from NumPy", functools.partial(_beside_eager, NumPy(), block)
        note = "The host runs the portable kernel. The same code runs on tensor cores on a Hopper GPU."

    print("A transformer MLP block as two kernels, with bias, GELU and residual fused in:\n")
    print(textwrap.indent(textwrap.dedent(inspect.getsource(user.mlp).partition("\n")[2]), "    "))
    sizes = f"{block.tokens} tokens, width {block.width}, hidden width {block.hidden}"
    print_facts([("Device", device), ("Arrays", arrays), ("Sizes", sizes)])
    row = run()
    assert row.errors is not None
    ours, eager = row.errors.ours, row.errors.peer
    print_facts([("Check", f"passed: the error against float64 is {ours:.1e}, and eager arithmetic has {eager:.1e}")])
    for name, microseconds in row.microseconds.items():
        speed = "" if name == OURS else f"; Tilewright runs at {row.speedups[name]:.2f}x its speed"
        print_facts([(name, f"{duration(microseconds)}, {rate(block.flops_per_second(microseconds), 'FLOP')}{speed}")])
    print(f"\n{note}")


def _beside_eager(library: Library, block: Block) -> Row:
    """Races the block against the library's own operators."""
    sets = input_sets(library, _CASE, lambda: _inputs(library, block))
    peers = {f"{library.name} eager": functools.partial(_eager, library, lambda x: x)}
    microseconds, errors = contest(library, _CASE, user.mlp, peers, sets)
    return Row(_CASE, microseconds, errors)


def _in_driver_buffers(block: Block) -> Row:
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
    return Row(_CASE, timing.race({OURS: runner}), errors)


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
