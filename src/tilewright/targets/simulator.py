"""A GPU kernel compiled for the host, to run under the model of Hopper in `csrc/simulator/`."""

from tilewright.base.errors import CompileError
from tilewright.driver.residency import shared_limit
from tilewright.lang import ir
from tilewright.lang.threads import HOPPER
from tilewright.targets.cpu import Cpu
from tilewright.targets.emitter import Emitter, header
from tilewright.targets.target import Source

MAX_SHARED_BYTES = shared_limit(HOPPER)


class Simulator(Cpu):
    name = kind = "simulator"
    capability = HOPPER
    flags = ("-O1",)  # the time goes into compiling and into the model, not into the kernel's own code

    def emit(self, program: ir.Program) -> Source:
        if program.shared_bytes > MAX_SHARED_BYTES:
            raise CompileError(
                f"the kernel needs {program.shared_bytes} bytes of shared memory, and Hopper has {MAX_SHARED_BYTES}"
            )
        prelude = f"{header('simulator.h')}constexpr int ENTRY_REGISTERS = {program.entry_registers};"
        source = self._source(Emitter(program, self.name, "simulated"), header("simulator_abi.h"), prelude)
        return source._replace(synchronizes=True)


SIMULATOR = Simulator()
