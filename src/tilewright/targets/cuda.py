"""NVIDIA GPUs, through NVRTC. Compiling needs no GPU."""

import functools
import math

from tilewright.base.errors import CompileError, SetupError
from tilewright.driver import nvrtc
from tilewright.lang import ir
from tilewright.lang.threads import HOPPER
from tilewright.targets.emitter import Emitter, header, identifier
from tilewright.targets.target import Binary, Source, Target

OLDEST = (8, 0)


class Cuda(Target):
    kind = "cuda"
    capability: tuple[int, int]

    def __init__(self, capability: tuple[int, int]) -> None:
        if capability < OLDEST:
            raise SetupError(
                f"the GPU has compute capability {capability[0]}.{capability[1]}; 8.0 is the oldest supported"
            )
        self.capability = capability
        self.name = f"sm_{capability[0]}{capability[1]}{'a' if capability == HOPPER else ''}"
        self.flags = (f"-arch={self.name}", "-std=c++17", "-w", "--minimal", "-Xptxas=-v")

    def toolchain(self) -> str:
        return f"NVRTC {nvrtc.version()} {' '.join(self.flags)}"

    def emit(self, program: ir.Program) -> Source:
        entry = f"tw_{identifier(program.name)}"
        resident = f", {program.resident_blocks}" if program.resident_blocks else ""
        attributes = f"__launch_bounds__({math.prod(program.block)}{resident})"
        if math.prod(program.cluster) > 1:
            if self.capability < HOPPER:
                raise CompileError(f"a cluster needs compute capability 9.0, not {self.name}")
            attributes += f" __cluster_dims__{program.cluster}"
        emitter = Emitter(program, self.name, "cuda", self.capability)
        signature = f"__global__ void {attributes} {entry}(const __grid_constant__ Parameters p)"
        return Source(emitter.source("", header("device.h"), signature), entry, emitter.synchronizes)

    def build(self, source: Source) -> Binary:
        compiled = nvrtc.compile_source(source.text, f"{source.entry}.cu", self.flags)
        return Binary(compiled.cubin, compiled.log)


cuda_target = functools.cache(Cuda)
