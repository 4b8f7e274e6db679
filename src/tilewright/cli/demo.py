"""`tilewright demo`."""

import functools
import inspect
import textwrap

from tilewright import driver
from tilewright.base.errors import SetupError
from tilewright.bench import mlp, user
from tilewright.bench.conditions import processor
from tilewright.bench.libraries import INSTALL_CUDA_TORCH, NumPy, cuda_library
from tilewright.bench.results import OURS
from tilewright.cli.output import duration, print_facts, rate

ON_GPU = mlp.Block(tokens=4096, width=768, hidden=3072)
ON_HOST = mlp.Block(tokens=256, width=256, hidden=1024)


def demo() -> None:
    """Check and time a fused transformer MLP block."""
    if driver.device_count():
        block, device = ON_GPU, driver.Device(0).name
        try:
            library = cuda_library()
        except SetupError:
            arrays, run = "float16, in driver buffers", functools.partial(mlp.in_driver_buffers, block)
            note = f"The time includes a wait after each kernel. To race eager PyTorch, {INSTALL_CUDA_TORCH}."
        else:
            arrays, run = f"{library.dtype}, from PyTorch", functools.partial(mlp.beside_eager, library, block)
            note = "For more, run: tilewright bench"
    else:
        block, device = ON_HOST, f"no GPU, so the host ({processor()})"
        arrays, run = f"{NumPy.dtype}, from NumPy", functools.partial(mlp.beside_eager, NumPy(), block)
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
