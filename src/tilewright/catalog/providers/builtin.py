"""The base of Tilewright's own kernels, whose artifacts outlive changes to them.

A loaded binary is launched only if the kernel, traced now, gives the code that the binary was compiled from. Today's
launch then suits it by construction. Tracing needs no compiler, and nobody has to mark a kernel as changed. Any other
artifact is migrated: the kernel as it is now is compiled, and runs in its place.
"""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import CompileError, SetupError, warn
from tilewright.base.options import options
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError, check_operands, require_same
from tilewright.catalog.kernel import A
from tilewright.catalog.metadata import KernelMetadata
from tilewright.catalog.providers.language import LanguageKernel, Step, chain_of, check_chain, takes_as_many
from tilewright.lang.keys import Watch
from tilewright.lang.parameters import Layout, Spec, TensorSpec
from tilewright.lang.tracing import trace_kernel
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import CompiledKernel
from tilewright.runtime.shapes import as_shape
from tilewright.runtime.specs import key_of_spec
from tilewright.targets.digest import code_digest
from tilewright.targets.target import Target

_RENEW = f"{COMPILE_AGAIN}, and save it"


class BuiltinKernel(LanguageKernel[A]):
    """A subclass gives `_steps` in place of `compile`."""

    def __init__(self, metadata: KernelMetadata) -> None:
        super().__init__(metadata)
        self._traced: BoundedDict[Hashable, str] = BoundedDict(256)

    @abc.abstractmethod
    def _steps(self, args: A) -> Sequence[Step]:
        """The function, block and cluster of each launch."""

    def compile(self, args: A) -> Artifact:
        return self._build(args, *self._steps(args))

    def _build(self, args: A, *steps: Step) -> Artifact:
        artifact = super()._build(args, *steps)
        artifact.code_digests = functools.cache(functools.partial(_digests, artifact.live_form))
        return artifact

    def _check_class(self, artifact: Artifact, args: A) -> None:
        """The kernel's own attributes and design may have changed, so only the operands are held to the artifact's."""
        if artifact.code_digests is None:
            raise ArtifactError(f"the artifact was compiled for a user's kernel {self.metadata.name}; {COMPILE_AGAIN}")
        check_operands(artifact, args)

    def _checked(self, artifact: Artifact, args: A, each: list[Sequence[Any]], call: Call) -> Artifact:
        watch = Watch(*self._components())
        if self._is_current(artifact, args, each, watch.key):
            artifact.code_watches = (watch,) if watch.is_needed() else ()
            check_chain(artifact, each, call)
            return artifact
        saved = artifact.made_for["traits"]
        for what, wanted in self._traits(args).items():
            require_same(what, saved.get(what, wanted), wanted)
        outdated = f"the artifact holds another build of the kernel {self.metadata.name} than this Tilewright's"
        try:
            successor = self._artifact_for(args, each)
        except (CompileError, SetupError) as error:
            kind = CompileError if isinstance(error, CompileError) else SetupError
            raise kind(f"{outdated}, which must be compiled: {error}. Where compiling is allowed, {_RENEW}") from error
        if options.on_compile == "warn" and not artifact.warned_of_migration:
            artifact.warned_of_migration = True
            warn(f"{outdated}, which runs in its place; {_RENEW}")
        return successor

    def _is_current(self, artifact: Artifact, args: A, each: list[Sequence[Any]], components: Hashable) -> bool:
        """Whether the artifact holds what this kernel would be compiled to, for the artifact's class of arguments."""
        digests = artifact.code_digests() if artifact.code_digests else ()
        steps = self._steps(args)
        if not len(digests) == len(steps) == len(each) or not takes_as_many(chain := chain_of(artifact), each):
            return False
        for step, compiled, arguments, digest in zip(steps, chain, each, digests, strict=True):
            specs = tuple(map(_as_saved, compiled.specs, self._specs(args, arguments), arguments))
            if any(saved not in (None, spec) for saved, spec in zip(compiled.specs, specs, strict=True)):
                return False
            key = step, components, *map(key_of_spec, specs)
            if (traced := self._traced.get(key)) is None:
                traced = self._traced[key] = _traced_digest(step, specs, self._target(args))
            if traced != digest:
                return False
        return True


def format_trait(fmt: QuantFormat | None) -> str:
    """A format as the traits of an artifact spell it."""
    if fmt is None:
        return ""
    blocks = f"blocks of {fmt.block[0]} x {fmt.block[1]}" if fmt.block else "one block"
    packing = f", packed along axis {fmt.packed_axis}" if fmt.dtype == "int4" else ""
    return f"{fmt.dtype} in {blocks}{packing}{', with zero points' if fmt.zero_points else ''}"


def _as_saved(saved: Spec | None, present: Spec, argument: Any) -> Spec:
    """The caller's arrays and numbers keep the artifact's class. The kernel decides that of all other arguments."""
    if isinstance(saved, TensorSpec | DType) and type(saved) is type(present) and argument.slot >= 0:
        return saved
    return present


def _traced_digest(step: Step, specs: Sequence[Spec], target: Target) -> str:
    """The digest of a launch's code, which is empty if the function no longer takes arguments of these classes."""
    function, block, cluster = step[0], as_shape(step[1], "block", 1), as_shape(step[2], "cluster", 1)
    try:
        program = trace_kernel(function.__wrapped__, Layout(specs, [""] * len(specs)), block, cluster)
        return code_digest(target.emit(program), block, cluster, program.shared_bytes, program.pdl)
    except CompileError:
        return ""


def _digests(chain: Sequence[CompiledKernel]) -> list[str]:
    return [code_digest(x.source, x.block, x.cluster, x.shared_bytes, x.outline.pdl) for x in chain if x.source]
