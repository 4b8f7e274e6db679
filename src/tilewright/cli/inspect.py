"""`tilewright inspect`."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

from typer import Argument, Option

from tilewright import driver
from tilewright.arrays.view import Device
from tilewright.base.errors import ArgumentError, Error
from tilewright.catalog import LanguageKernel
from tilewright.catalog.machine import Machine
from tilewright.catalog.problems import TEMPLATES, flag_of, sizes
from tilewright.catalog.selection import select
from tilewright.cli.kernels import catalog, print_catalog
from tilewright.cli.output import count, fact_line, print_facts, refuse
from tilewright.cli.problems import OPERATIONS, Words, arguments_for, machine_for, summary, with_options
from tilewright.cli.user_kernels import compile_user_kernel
from tilewright.driver import nvrtc
from tilewright.runtime.compiled import CompiledKernel
from tilewright.targets.cuda import Cuda

_KERNEL = "A name from the catalog, FILE.py:KERNEL or MODULE:KERNEL. Leave it out to list the catalog."
_ARGUMENTS = "Your kernel's arguments, such as 2.0 'float32[1024]' 'tensor_map(float16[512,512],(64,64))'."
_ARCH = "The compute capability, such as 8.0 or sm_90. By default the GPU's, or else 9.0."


@with_options()
def inspect(
    kernel: Annotated[str | None, Argument(help=_KERNEL, show_default=False)] = None,
    arguments: Annotated[list[str] | None, Argument(help=_ARGUMENTS)] = None,
    arch: Annotated[str | None, Option(metavar="X.Y", help=_ARCH)] = None,
    source: Annotated[bool, Option("--source", help="Print the generated CUDA C++.")] = False,
    ptx: Annotated[bool, Option("--ptx", help="Print the PTX.")] = False,
    block: Annotated[str | None, Option(metavar="X[,Y,Z]", help="Your kernel: the threads of a block.")] = None,
    cluster: Annotated[str | None, Option(metavar="X[,Y,Z]", help="Your kernel: the blocks of a cluster.")] = None,
    *,
    words: Words,
) -> None:
    """Show a kernel's registers, spills, shared memory, occupancy and ptxas's warnings. It needs no GPU."""
    machine = machine_for(arch)
    if not isinstance(target := machine.target, Cuda):
        raise ArgumentError(f"inspect is for NVIDIA GPUs, not {target.name}; give --arch a compute capability")
    described = list(map(flag_of, words))
    for_theirs = [flag for flag, text in (("--block", block), ("--cluster", cluster)) if text is not None]
    if kernel is None:
        listings = [flag for flag, wanted in (("--source", source), ("--ptx", ptx)) if wanted]
        refuse(described + for_theirs + listings, "needs a KERNEL")
        print_catalog(machine)
        return
    if ":" in kernel:
        refuse(described, "is for the catalog's kernels; describe your kernel's arguments after its name")
        if block is None:
            raise ArgumentError("a kernel is compiled for its block size; give it, as in --block 256")
        shapes = sizes(block, "--block"), (1,) if cluster is None else sizes(cluster, "--cluster")
        compiled, case = compile_user_kernel(kernel, arguments or (), *shapes, target), ", ".join(arguments or ())
    else:
        compiled, case = _from_catalog(kernel, for_theirs, arguments or (), words, machine)

    facts = [("Kernel", kernel), ("Arguments", case or "none"), *_resource_facts(compiled, target)]
    if not (source or ptx):
        print_facts(facts)
        return
    # The facts are printed as comments, so that the output can be saved and compiled.
    print(*(f"// {fact_line(name, ' '.join(text.split()))}" for name, text in facts), sep="\n")
    assert compiled.source is not None  # Only a loaded artifact has none.
    if source:
        print(compiled.source.text)
    if ptx:
        print(nvrtc.compile_source(compiled.source.text, f"{compiled.source.entry}.cu", target.flags).ptx)


def _from_catalog(
    name: str, flags: Sequence[str], positional: Sequence[str], words: Words, machine: Machine
) -> tuple[CompiledKernel, str]:
    """Compiles the kernel as an array function with `kernel=name` would."""
    # Operations may share the names of their kernels, so those that take all the given options have precedence.
    listed = catalog(machine)
    for operation in reversed(OPERATIONS):
        if words.keys() <= (options := TEMPLATES[operation].options).keys():
            variant = {option: text for option, text in words.items() if options[option].changes_kernels}
            if variant and "dtype" in words:
                variant["dtype"] = words["dtype"]
            listed |= catalog(machine, [operation], variant)
    if name not in listed:
        raise ArgumentError(
            f"the catalog has no kernel {name!r} for {machine.target.name}; it has {', '.join(listed)}. "
            "Name your own as FILE.py:KERNEL or MODULE:KERNEL"
        )
    refuse(flags, "is for your own kernels; the catalog's have theirs built in")
    if positional:
        raise ArgumentError(f"{name} takes no arguments; describe them with --dtype, --shape and --layout")
    operation, words = listed[name].operation, {**listed[name].words, **words}
    if not isinstance(kernel := select(arguments := arguments_for(operation, words, machine), name), LanguageKernel):
        raise ArgumentError(f"{name} is not written in Tilewright's language, so it cannot be inspected")
    # In a chain of launches, the one that does the main work has the most shared memory.
    return max(kernel.compile(arguments).live_form, key=lambda x: x.shared_bytes), summary(operation, words)


def _resource_facts(compiled: CompiledKernel, target: Cuda) -> Iterator[tuple[str, str]]:
    """Yields what the kernel takes of a multiprocessor, with the driver's figure if the first GPU is of this target."""
    used = nvrtc.resources(compiled.binary.log)
    threads, cluster = math.prod(compiled.block), math.prod(compiled.cluster)
    shared_bytes = used.static_shared_bytes + compiled.shared_bytes
    yield "Target", target.name
    yield "Block", count(threads, "thread") + (f", in clusters of {cluster} blocks" if cluster > 1 else "")
    yield "Registers", f"{used.registers} per thread"
    spills = f"{used.spill_store_bytes} bytes stored and {used.spill_load_bytes} loaded per thread"
    yield "Spills", spills if used.spill_store_bytes or used.spill_load_bytes else "none"
    yield "Stack", f"{used.stack_bytes} bytes per thread"
    for warning in used.warnings or ["none"]:
        yield "Warnings", warning
    yield "Shared memory", f"{shared_bytes} bytes per block"
    try:
        fit = driver.occupancy(
            registers=used.registers,
            shared_bytes=shared_bytes,
            threads=threads,
            compute_capability=target.capability,
            barriers=used.barriers,
        )
    except ArgumentError as error:
        yield "Occupancy", f"unknown: {error}"
    else:
        yield "Occupancy", f"{count(fit.blocks, 'block')} per multiprocessor, {fit.fraction:.0%} of its warps"
        yield "Limited by", " and ".join(name for name, blocks in fit.limits.items() if blocks == fit.blocks)
        yield "Blocks allowed", ", ".join(f"{blocks} by {name}" for name, blocks in fit.limits.items())
    if driver.device_count() and driver.Device(0).compute_capability == target.capability:
        yield "Driver", _from_the_driver(compiled)


def _from_the_driver(compiled: CompiledKernel) -> str:
    gpu = Device("cuda", 0)
    try:
        function = compiled.function_on(gpu)
        blocks = function.max_active_blocks(compiled.block, compiled.shared_bytes)
        answer = f"{count(blocks, 'block')} per multiprocessor of the {function.device.name}"
        if math.prod(compiled.cluster) > 1:
            clusters = function.max_active_clusters(compiled.block, compiled.cluster, compiled.shared_bytes)
            answer += f", {count(clusters, 'cluster')} in all"
    except Error as error:
        return f"refuses the kernel: {error}"
    return answer
