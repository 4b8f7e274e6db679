"""Compiles a `@triton.jit` function for an NVIDIA GPU, which need not be there."""

import dataclasses
from typing import Any

from tilewright.base.errors import ArgumentError, CompileError, SetupError
from tilewright.catalog.providers.cubin import Cubin, Interface
from tilewright.catalog.providers.external import Built, cached
from tilewright.catalog.providers.ptx import entry_of
from tilewright.catalog.providers.triton_signature import Signature, triton_module
from tilewright.runtime.shapes import check_block
from tilewright.targets.target import Binary, Target

_WARP = 32
_FACTS = ("name", "num_warps", "num_ctas", "shared", "launch_pdl", "global_scratch_size", "profile_scratch_size")


def compile_triton(function: Any, signature: Signature, options: dict[str, Any], target: Target) -> Cubin:
    """The function specialized as `signature` says, and no further."""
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
