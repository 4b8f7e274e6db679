"""Kernels for the catalog that are written in Triton. Nothing imports Triton until one of them is compiled."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError, SetupError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers.cubin import Cubin, Interface
from tilewright.catalog.providers.external import Built, ExternalKernel, cached, entry_of
from tilewright.catalog.providers.parameters import first_misfit, flattened, normalized
from tilewright.catalog.providers.triton_launcher import OwnLauncher, active_backend, is_interpreted, is_interpreting
from tilewright.catalog.providers.triton_signature import Signature, triton_module
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.runtime.shapes import check_block
from tilewright.targets.target import Binary, Target

_NO_BINARY = {"launcher": "triton"}

_WARP = 32
_FACTS = ("name", "num_warps", "num_ctas", "shared", "launch_pdl", "global_scratch_size", "profile_scratch_size")


class TritonKernel(ExternalKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `@triton.jit` function.

    The function is compiled for its `tl.constexpr` arguments and for the alignment that the metadata promises, so one
    artifact serves every size. On an NVIDIA GPU the native launcher runs it. Triton's own does in the interpreter,
    which serves host arrays, and on a vendor's target.
    """

    def build(
        self,
        args: A,
        function: Any,
        *,
        divisibility: Mapping[str, int] | None = None,
        vendor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Artifact:
        """Compiles `function` with Triton's `options`, such as `num_warps` and `num_stages`.

        Args:
            divisibility: What integer parameters are multiples of, by name. Each launch is checked against it.
            vendor_options: Options that only the Triton of a vendor's own target is given.
        """
        if not is_interpreted(function) and type(function) is not triton_module().JITFunction:
            raise ArgumentTypeError(f"function is {function!r}; it must be made by @triton.jit, and by nothing more")
        for name, mapping in (("divisibility", divisibility), ("vendor_options", vendor_options)):
            if not isinstance(mapping, Mapping | None):
                raise ArgumentTypeError(f"{name} is {mapping!r}; it must be a dictionary with names as keys")
        arguments, target = normalized(self._launch_to_compile(args).arguments), self._target(args)
        signature = Signature(function, arguments, functools.partial(self._alignment, args), divisibility or {})
        if reason := first_misfit(signature.parameters, list(flattened(arguments)), signature.narrow):
            self._refuse(reason)
        if not is_interpreted(function):
            if target.kind == "cuda":
                return _compile(function, signature, options, target).artifact()
            if target.kind == "cpu":
                raise SetupError(f"{function.__name__} was defined before TRITON_INTERPRET was set; set it first")
            if active_backend() == target.name:
                options |= vendor_options or {}
        artifact = Artifact(b"", dict(_NO_BINARY))
        artifact.live_form = OwnLauncher(function, signature, options, args.machine.units)
        return artifact

    def _alignment(self, args: A, view: View) -> int:
        """The alignment that the view has in every call, as far as Triton cares."""
        for name, attributes in self._attributes:
            if ((operand := args.operands[name]).slot, operand.address) == (view.slot, view.address):
                return min(attributes.alignment, VECTOR_BYTES)
        return VECTOR_BYTES if self._is_workspace(args, view) else 1

    def _program(self, artifact: Artifact, args: A, arguments: Sequence[Any]) -> Any:
        if artifact.live_form is None and artifact.details == _NO_BINARY:
            return self._specialized(args, arguments)
        return super()._program(artifact, args, arguments)

    def machine_refusal(self, machine: Machine) -> str | None:
        if reason := super().machine_refusal(machine):
            return reason
        if machine.target.kind == "simulator":
            return "it is Triton, which the simulator does not run"
        if machine.target.kind == "cpu" and not is_interpreting():
            return "it is Triton, which runs on the host only with TRITON_INTERPRET=1"
        return None


def _compile(function: Any, signature: Signature, options: dict[str, Any], target: Target) -> Cubin:
    """Compiles for an NVIDIA GPU, which need not be there. It specializes as `signature` says, and no further."""
    triton, name = triton_module(), function.__name__
    major, minor = target.capability or (0, 0)
    gpu = triton_module("backends.compiler").GPUTarget("cuda", 10 * major + minor, _WARP)
    options = {"debug": bool(function.debug or triton.knobs.runtime.debug), **options}
    settings = _settings(gpu, options)
    source = triton.compiler.ASTSource(function, signature.types, signature.constants, signature.attributes)

    def build() -> Built:
        try:
            compiled = triton.compile(source, target=gpu, options=options)
        except Exception as error:
            raise CompileError(f"Triton cannot compile {name} for {target.name}: {_causes(error)}") from error
        facts = {field: getattr(compiled.metadata, field) for field in _FACTS}
        declared = entry_of(compiled.asm["ptx"], facts["name"]) if "ptx" in compiled.asm else None
        if declared is None:
            raise SetupError(f"Triton kept no PTX of {name}; unset TRITON_STORE_BINARY_ONLY and clear Triton's cache")
        return Binary(compiled.asm["cubin"], ""), facts | declared._asdict()

    variables = sorted(triton_module("_C.libtriton").get_cache_invalidating_env_vars().items())
    text = repr((function.cache_key, signature.parameters, signature.types))
    binary, facts = cached(name, text, target, f"Triton {triton.__version__} {settings.hash()} {variables}", build)

    # Warp specialization adds warps, so their number comes from the compiler and not from the options.
    block, cluster = (_WARP * facts["num_warps"], 1, 1), (facts["num_ctas"], 1, 1)
    check_block(block, cluster)
    interface = Interface(
        facts["name"],
        signature.parameters,
        block,
        cluster,
        facts["shared"],
        starts_early=facts["launch_pdl"],
        narrow=signature.narrow,
        grid_in_clusters=True,
        scratch_bytes=(facts["global_scratch_size"], facts["profile_scratch_size"]),
    )
    if (found := (facts["sizes"], tuple(facts["cluster"]))) != (expected := (interface.sizes(), cluster)):
        raise SetupError(
            f"Triton {triton.__version__} gives {name} the parameter sizes and cluster {found}, where Tilewright "
            f"expects {expected}; run: pip install 'triton==3.6.*'"
        )
    return Cubin(binary.image, interface)


def _settings(gpu: Any, options: dict[str, Any]) -> Any:
    """Triton's own compile call drops an option that it does not know without a word."""
    try:
        settings = triton_module("compiler").make_backend(gpu).parse_options(dict(options))
    except (AssertionError, TypeError, ValueError) as error:
        raise ArgumentError(f"Triton refuses the options {options}: {error}") from error
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(settings)}):
        raise ArgumentError(f"Triton has no option {', '.join(unknown)}; give a tl.constexpr its value in the launch")
    if settings.launch_cooperative_grid:
        raise ArgumentError("launch_cooperative_grid is not supported")
    return settings


def _causes(error: BaseException) -> str:
    return f"{error}\n{_causes(error.__cause__)}" if error.__cause__ else str(error)
