"""What a compiled kernel takes of a multiprocessor."""

import math
from collections.abc import Iterator

from tilewright import driver
from tilewright.arrays.view import Device
from tilewright.base.errors import ArgumentError, Error
from tilewright.cli.output import count
from tilewright.driver import nvrtc
from tilewright.runtime.compiled import CompiledKernel
from tilewright.targets.cuda import Cuda


def resource_facts(compiled: CompiledKernel, target: Cuda) -> Iterator[tuple[str, str]]:
    """Names and values. The driver's figure is among them if the first GPU is of this target."""
    used = nvrtc.resources(compiled.binary.log)
    threads, cluster = math.prod(compiled.block), math.prod(compiled.cluster)
    shared_bytes = used.static_shared_bytes + compiled.shared_bytes
    yield "Target", target.name
    yield "Block", count(threads, "thread") + (f", in clusters of {cluster} blocks" if cluster > 1 else "")
    yield "Registers", f"{used.registers} per thread"
    spills = f"{used.spill_store_bytes} bytes stored and {used.spill_load_bytes} loaded per thread"
    yield "Spills", spills if used.spill_store_bytes or used.spill_load_bytes else "none"
    yield "Stack", f"{used.stack_bytes} bytes per thread"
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
