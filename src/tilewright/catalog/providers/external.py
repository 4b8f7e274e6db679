"""What kernels in CUDA C++ and in Triton share: a compiler that is not ours, its PTX, and flat parameters."""

import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, CompileError
from tilewright.catalog.artifact import Artifact, outside_class
from tilewright.catalog.kernel import A
from tilewright.catalog.providers.cubin import Cubin
from tilewright.catalog.providers.declared import DeclaredKernel
from tilewright.catalog.providers.parameters import flattened, is_wide, normalized
from tilewright.runtime import cache
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.targets.target import Binary, Source, Target

Built = tuple[Binary, dict[str, Any]]  # This is a binary, and facts about it that suit JSON.

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class ExternalKernel(DeclaredKernel[A]):
    """An artifact's live form has `misfit` and `plan`, as a `Cubin` does."""

    def _plan(self, args: A, call: Call, artifact: Artifact | None, workspace: View | None) -> Plan:
        launch = self._launch_of(args, workspace)
        if 0 in launch.grid:
            return Plan()
        arguments = list(flattened(normalized(launch.arguments)))
        if artifact is None:
            program = self._specialized(args, arguments)
        elif reason := (program := self._program(artifact, args, arguments)).misfit(arguments):
            raise outside_class(reason)
        plan: Plan = program.plan(arguments, launch.grid, launch.persistent, call)
        return plan._replace(written=args.output_slots)

    def _specialized(self, args: A, arguments: Sequence[Any]) -> Any:
        """Only a compiled kernel knows what it has assumed, so the reason why one does not fit leads to the next."""
        types = tuple([getattr(x, "dtype", None) for x in arguments])
        key: tuple[Hashable, ...] = args.kind, types, is_wide(arguments)
        while reason := (program := self._program(self._compiled(args, key), args, arguments)).misfit(arguments):
            if reason in key:
                self._refuse(reason)
            key += (reason,)
        return program

    def _program(self, artifact: Artifact, args: A, arguments: Sequence[Any]) -> Any:
        if artifact.live_form is None:
            artifact.live_form = Cubin.restored(artifact)
        return artifact.live_form

    def _is_workspace(self, args: A, view: View) -> bool:
        """Whether an argument of `_launch_to_compile` starts at the workspace."""
        return view.address == args.stand_in_workspace(0).address

    def _refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"the launch of {self.metadata.name} does not suit its function: {reason}")


class _Job(Target):
    """One compilation, in the form that the disk cache takes. The facts are the last line of the log."""

    def __init__(self, target: Target, toolchain: str, build: Callable[[], Built]) -> None:
        self.name, self.kind, self._toolchain, self._build = target.name, target.kind, toolchain, build

    def toolchain(self) -> str:
        return self._toolchain

    def emit(self, program: object) -> NoReturn:
        raise CompileError(f"{self._toolchain} does not compile Tilewright's kernel language")

    def build(self, source: Source) -> Binary:
        binary, facts = self._build()
        return Binary(binary.image, f"{binary.log}\n{json.dumps(facts)}")


def cached(name: str, text: str, target: Target, toolchain: str, build: Callable[[], Built]) -> Built:
    """What `build` gives, from the disk cache if it is there. `text` and `toolchain` must decide it."""
    source, job = Source(text, name, False), _Job(target, toolchain, build)
    binary = cache.binary_for(source, job, cache.digest_of(source, job), name)
    return binary, json.loads(binary.log.rpartition("\n")[2])


class Entry(NamedTuple):
    """`sizes` are the parameters' bytes. `most_threads` is 0 where the kernel sets no limit."""

    sizes: list[int]
    cluster: list[int]
    most_threads: int


def entry_of(ptx: str, name: str) -> Entry | None:
    """Reads what the PTX declares about the kernel called `name`, if there is one."""
    if not (found := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{;]*)\{{", ptx)):
        return None
    sizes = [math.ceil(int(bits) / 8) * int(count or 1) for bits, count in _PARAMETER.findall(found[1])]
    threads = _directive(found[2], "maxntid") or _directive(found[2], "reqntid") or [0]
    return Entry(sizes, [*_directive(found[2], "reqnctapercluster"), 1, 1, 1][:3], math.prod(threads))


def _directive(text: str, name: str) -> list[int]:
    found = re.search(rf"\.{name}\s+([\d, ]+)", text)
    return list(map(int, found[1].split(","))) if found else []
