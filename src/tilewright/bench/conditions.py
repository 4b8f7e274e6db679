"""The machine, versions and method of a run."""

import datetime
import os
import platform

import tilewright
from tilewright import driver
from tilewright.base.options import options
from tilewright.bench import accuracy, contest, first_call, generation, generators, host_cost, races, steps, timing
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import Gpu, Machine, Run
from tilewright.driver import nvrtc
from tilewright.targets.cpu import compiler, processor_name


def processor() -> str:
    """Returns the host's processor, and how many of its cores this process may use."""
    return f"{processor_name()}, {len(os.sched_getaffinity(0))} cores"


def compiler_version() -> str:
    """Returns the first line of what the host's compiler says of itself."""
    return compiler().run("--version").stdout.partition("\n")[0]


def conditions(library: Library) -> Run:
    """Returns a run with no suites yet, which holds what someone needs to know to repeat it."""
    import numpy

    versions = {"tilewright": tilewright.__version__, "python": platform.python_version(), "numpy": numpy.__version__}
    if isinstance(library, PyTorch):
        versions["torch"] = str(library.torch.__version__)
    gpu = None
    if library.on_gpu:
        x = driver.Device(0)
        gpu = Gpu(x.name, list(x.compute_capability), x.multiprocessors, x.l2_bytes, x.total_memory)
        versions |= {"cuda_driver": ".".join(map(str, driver.version())), "nvrtc": nvrtc.version()}
    else:
        versions["compiler"] = compiler_version()
    machine = Machine(processor(), gpu, platform.platform())
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Run(machine, {}, date, versions, _method(library), complete=False)


def _method(library: Library) -> dict[str, str]:
    clock = "plain calls over two input sets, by the host's clock"
    if library.on_gpu:
        clock = f"CUDA-graph replays over input sets that together are at least {timing.L2_MULTIPLE} times L2"
    return {
        "peer": library.name,
        "dtype": library.dtype,
        "kernels": f"the winners in {options.tuning_file}" if options.use_tuning else "untuned",
        "data": "seeded, normally distributed",
        "products": f"{clock}; the median of {timing.ROUNDS} turns of about {timing.TURN_SECONDS * 1e3:g} ms each, "
        "contestants interleaved in rotating order",
        "host": f"the median of {host_cost.BURSTS} interleaved bursts of {host_cost.BURST} calls, each on other "
        f"arrays; for new shapes the median of {host_cost.NEW_SHAPES} single calls",
        "first-call": "one call and the wait for it, after the imports and the inputs are done; for the import the "
        f"median of {first_call.IMPORTS} processes, with the bytecode compiled",
        "steps": f"the median of {steps.ROUNDS} turns of {steps.TURN} steps each, after {steps.WARM_UP} steps, eager "
        "and taken over in rotating order",
        "optimize": f"the median of {races.ROUNDS} turns of {races.TURN} steps each, after {races.WARM_UP} steps, with "
        "the contestants in separate processes, in rotating order",
        "generate": f"the median of {generation.ROUNDS} calls, after {generators.WARM_UP} calls, over the number of "
        "new tokens, with the contestants in separate processes, in rotating order",
        "first-step": "importing and enabling the takeover, any optimize_ and one step, less a warm eager step; for "
        "generation optimize_ and the whole call",
        "accuracy": f"every element against float64; root-mean-square error at most {accuracy.RMS_LIMIT} times the "
        f"peer's, worst error at most {accuracy.WORST_LIMIT} times; of a matmul with more than "
        f"{contest.MOST_CHECKED} elements in A or in the result, about {contest.SAMPLED_ROWS} rows",
        "speedups": "the peer's time over Tilewright's",
    }
