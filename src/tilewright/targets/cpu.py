"""The host's processors, through its C++ compiler."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess

from tilewright.base.errors import CompileError, SetupError
from tilewright.base.scratch import temporary_folder
from tilewright.lang import ir
from tilewright.targets.emitter import Emitter, header
from tilewright.targets.target import Binary, Source, Target

ENTRY = "tw_thread"

# Nothing here may reorder floating-point sums: compensated accumulators depend on that.
_FLAGS = (
    *("-std=gnu++17", "-w", "-Wfatal-errors", "-shared", "-fPIC", "-fno-exceptions", "-fno-rtti"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)
# A thread that acquires may be spinning on what another thread of its block has yet to write.
_UNOBSERVED = """
TW_FUNCTION void observe(Thread*, const void*, int, int, Access) {}
TW_FUNCTION void acquired(Thread* self, const void*) { self->services->yield(self); }
TW_FUNCTION void released(Thread*, const void*) {}"""
# These are the flags that a compiler may use. The others differ among machines that run the same code.
_INSTRUCTION_SETS = re.compile(
    r"s?sse|avx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|xop|tbm|apx|asimd|sve|fphp|atomics|bf16|i8mm|lrcpc|sha3"
)
_ROOM_BYTES = 4 << 20  # this is more than the files of one compile take
_INSTALL = "install g++ or clang++ (on Debian or Ubuntu: apt install g++), or name one in the CXX variable"


class Compiler:
    """The host's C++ compiler, set up for this processor."""

    def __init__(self, named: str) -> None:
        try:  # no shell sees it
            command = [named] if shutil.which(named) else shlex.split(named)
        except ValueError as error:
            raise SetupError(f"the CXX variable is {named!r}, which is no command: {error}") from None
        command = command or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
        if shutil.which(command[0]) is None:
            raise SetupError(f"kernels on host arrays need a C++ compiler, and {command[0]!r} is not found; {_INSTALL}")
        for tuning in (["-march=native"], []):
            self.command = [*command, *_FLAGS, *tuning]
            probe = self.run("-dM", "-E", "-x", "c++", os.devnull)
            if probe.returncode == 0:
                break
        else:
            raise SetupError(f"{command[0]!r} does not work as a C++ compiler ({probe.stderr.strip()}); {_INSTALL}")
        # The predefined macros name the compiler's version and every feature that "native" resolved to.
        self.fingerprint = hashlib.sha256("\n".join(sorted(probe.stdout.splitlines())).encode()).hexdigest()

    def run(self, *arguments: str, source: str = "") -> subprocess.CompletedProcess[str]:
        """Runs the compiler with no pipe, whose end a child forked by another thread would hold open."""
        command = [*self.command, *arguments]
        with temporary_folder() as folder:
            given, output, errors = folder / "stdin", folder / "stdout", folder / "stderr"
            given.write_text(source, "utf-8", "replace")
            with given.open("rb") as stdin, output.open("wb") as stdout, errors.open("wb") as stderr:
                try:
                    status = subprocess.call(
                        command,
                        # These two make it use posix_spawn. Otherwise it learns of the start through a pipe.
                        executable=shutil.which(command[0]),
                        close_fds=False,
                        env=os.environ | {"TMPDIR": str(folder)},
                        stdin=stdin,
                        stdout=stdout,
                        stderr=stderr,
                    )
                except OSError as error:
                    raise SetupError(f"cannot run {command[0]!r} ({error}); {_INSTALL}") from error
            if status:  # in a full folder the compiler cannot even write why it failed, so this write raises the cause
                (folder / "room").write_bytes(bytes(_ROOM_BYTES))
            texts = (path.read_text("utf-8", "replace") for path in (output, errors))
            return subprocess.CompletedProcess(command, status, *texts)


_compiler = functools.lru_cache(8)(Compiler)


def compiler() -> Compiler:
    """Returns the compiler that `CXX` names, or else the first usual one on the path."""
    return _compiler(os.environ.get("CXX", ""))


@functools.cache
def processor_features() -> frozenset[str]:
    """Returns the processor's architecture and instruction sets, found with no compiler."""
    return frozenset([platform.machine(), *filter(_INSTRUCTION_SETS.match, _cpuinfo("flags", "Features").split())])


@functools.cache
def processor_name() -> str:
    """Returns the processor's model, or else its architecture."""
    return _cpuinfo("model name") or platform.machine()


def _cpuinfo(*keys: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        return next((line.partition(":")[2].strip() for line in file if line.startswith(keys)), "")
    return ""


class Cpu(Target):
    name = kind = "cpu"
    flags: tuple[str, ...] = ("-O3", "-fno-tree-slp-vectorize")  # g++ 12 miscompiles bools in straight-line vectors

    @functools.cached_property
    def vector_bytes(self) -> int:
        """The width of the processor's vector registers."""
        return 64 if "avx512f" in processor_features() else 32 if "avx" in processor_features() else 16

    def toolchain(self) -> str:
        return f"{shlex.join([*compiler().command[1:], *self.flags])} {compiler().fingerprint}"

    def emit(self, program: ir.Program) -> Source:
        return self._source(Emitter(program, self.name, "host"), "", _UNOBSERVED)

    def _source(self, emitter: Emitter, interface: str, prelude: str) -> Source:
        text = emitter.source(
            header("host_abi.h") + interface,
            header("host.h") + prelude,
            f"void {ENTRY}(const void* parameters, Thread* self)",
            "\n  const Parameters& p = *(const Parameters*)parameters;",
        )
        return Source(text, ENTRY, emitter.synchronizes)

    def build(self, source: Source) -> Binary:
        with temporary_folder() as folder:
            path = folder / "kernel.so"
            result = compiler().run(*self.flags, "-x", "c++", "-", "-o", str(path), source=source.text)
            if result.returncode or not path.exists():
                why = result.stderr.strip() or f"it ended with status {result.returncode}, and wrote nothing"
                raise CompileError(f"the host compiler failed:\n{why}")
            return Binary(path.read_bytes(), result.stderr)


CPU = Cpu()
