"""Kernels for the catalog that are written in Triton. Nothing imports Triton until one of them is compiled."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError, SetupError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers import parameters
from tilewright.catalog.providers.external import Built, Cubin, ExternalKernel, Interface, cached, entry_of
from tilewright.catalog.providers.parameters import ARRAY, CONSTANT, MAP, NULL, NUMBER, Parameter, first_misfit
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.tracing import Shape
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.runtime.shapes import check_block
from tilewright.runtime.specs import Scalar, any_wide
from tilewright.targets.target import Binary, Target

_SPELLINGS = {
    **{name: name[0] + str(x.bits) if x.is_integer else f"fp{x.bits}" for name, x in dtypes.BY_NAME.items()},
    "bool": "u1",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
}
_NUMBERS = {_SPELLINGS[name]: x for name, x in dtypes.BY_NAME.items() if not x.is_float or x.bits >= 32}

Path = tuple[int, ...]  # This is a parameter's position, and then positions in tuples.
_NO_BINARY = {"launcher": "triton"}
_WARP = 32
_FACTS = ("name", "num_warps", "num_ctas", "shared", "launch_pdl", "global_scratch_size", "profile_scratch_size")
_interpreter_lock = threading.RLock()  # The interpreter keeps the program's index in a global.


def triton_module(name: str = "") -> Any:
    """Triton, or one of its modules."""
    try:
        return importlib.import_module(f"triton.{name}" if name else "triton")
    except ImportError as error:
        raise SetupError(f"cannot import Triton ({error}); run: pip install 'triton>=3.6'") from error


def _triton_type(dtype: str) -> Any:
    """Triton's object for the dtype of that name."""
    return triton_module("language").str_to_ty(_SPELLINGS[dtype], None)


class _Signature:
    """Gives each argument of a launch its type in Triton, from what holds for every size and not from its value.

    `parameters` has an item for each flattened argument. `types`, `constants` and `attributes` are for Triton.
    `alignment` gives the bytes that an array's address is promised to be a multiple of.
    """

    def __init__(
        self, function: Any, arguments: Sequence[Any], alignment: Callable[[View], int], divisibility: Mapping[str, int]
    ) -> None:
        self.parameters: list[Parameter] = []
        self.constants: dict[Path, Any] = {}
        self.attributes: dict[Path, Any] = {}
        self.types: dict[str, Any] = {}
        self.narrow = False
        self._alignment, self._wide = alignment, any_wide(parameters.flattened(arguments))

        declared = list(inspect.signature(function.fn).parameters.values())
        names = [x.name for x in declared]
        if len(arguments) > len(declared) or any(x.default is x.empty for x in declared[len(arguments) :]):
            raise ArgumentError(
                f"{function.__name__} takes {len(names)} arguments ({', '.join(names)}), "
                f"and the launch gives {len(arguments)}"
            )
        if unknown := sorted(divisibility.keys() - set(names[: len(arguments)])):
            raise ArgumentError(f"divisibility names {', '.join(unknown)}, which the launch does not give")
        for position, parameter in enumerate(declared):
            name, annotation = parameter.name, triton_module("runtime.jit").KernelParam(0, parameter, 0, 0).annotation
            if position >= len(arguments):
                self.types[name], self.constants[position,] = "constexpr", parameter.default
                continue
            divisor = integer(f"the divisibility of {name}", divisibility.get(name, 1), 1, 1 << 30)
            self.types[name] = self._add(name, (position,), arguments[position], annotation, divisor)
        self._given = list(self.types.values())[: len(arguments)]

    def nested(self, values: Sequence[Any]) -> list[Any]:
        """Flattened arguments, back in their tuples."""
        remaining = iter(values)

        def rebuilt(types: Any) -> Any:
            return tuple(map(rebuilt, types)) if type(types) is tuple else next(remaining)

        return [rebuilt(types) for types in self._given]

    def _add(self, name: str, path: Path, x: Any, annotation: str, divisor: int) -> Any:
        if type(x) is tuple:
            return tuple(self._add(f"{name}[{i}]", (*path, i), item, annotation, divisor) for i, item in enumerate(x))
        kind = parameters.kind_of(x)
        if kind == MAP:
            raise ArgumentTypeError(f"{name} is a tensor map; make it in the kernel, with tl.make_tensor_descriptor")
        if "constexpr" in annotation or kind in (NULL, CONSTANT):
            if (text := parameters.constant_text(x)) is None:
                what = repr(x) if kind == CONSTANT else f"{kind} of the call"
                raise ArgumentTypeError(f"{name} is {what}, which Triton cannot compile in")
            parameter, spelling = Parameter(name, CONSTANT, text), "constexpr"
            self.constants[path] = _constant_value(x)
        elif kind == ARRAY:
            parameter, spelling = (
                Parameter(name, kind, x.dtype.name, self._alignment(x)),
                f"*{_SPELLINGS[x.dtype.name]}",
            )
            if annotation in _NUMBERS or (annotation.startswith("*") and annotation.replace("*k", "*") != spelling):
                raise ArgumentTypeError(
                    f"{name} is annotated as {annotation}, and the launch gives an array of {x.dtype}"
                )
        else:
            dtype = self._number_type(name, x, annotation)
            parameter, spelling = Parameter(name, kind, dtype.name, divisor), _SPELLINGS[dtype.name]
        if divisor > 1 and not (parameter.kind == NUMBER and x.slot < 0 and spelling[0] != "f"):
            raise ArgumentError(f"divisibility names {name}, which is not an integer that follows from the layouts")
        if parameter.divisor > 1:
            self.attributes[path] = [["tt.divisibility", parameter.divisor & -parameter.divisor]]
        self.parameters.append(parameter)
        return spelling

    def _number_type(self, name: str, x: Scalar, annotation: str) -> dtypes.DType:
        if annotation in _NUMBERS:
            return _NUMBERS[annotation]
        if annotation.startswith("*") or annotation in _SPELLINGS.values():
            raise ArgumentTypeError(f"{name} is annotated as {annotation}, which cannot take a number of the launch")
        if x.dtype is not dtypes.int64:
            return dtypes.float32 if x.dtype.is_float else dtypes.bool_
        if x.slot >= 0 or self._wide or not dtypes.int32.smallest <= x.value <= dtypes.int32.largest:
            return dtypes.int64
        self.narrow = True
        return dtypes.int32


def _constant_value(x: Any) -> Any:
    """A compile-time argument as Triton takes it."""
    return x.value if type(x) is Scalar else _triton_type(x.name) if isinstance(x, dtypes.DType) else x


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
        if not _is_interpreted(function) and type(function) is not triton_module().JITFunction:
            raise ArgumentTypeError(f"function is {function!r}; it must be made by @triton.jit, and by nothing more")
        for name, mapping in (("divisibility", divisibility), ("vendor_options", vendor_options)):
            if not isinstance(mapping, Mapping | None):
                raise ArgumentTypeError(f"{name} is {mapping!r}; it must be a dictionary with names as keys")
        arguments, target = parameters.normalized(self._launch_to_compile(args).arguments), self._target(args)
        signature = _Signature(function, arguments, functools.partial(self._alignment, args), divisibility or {})
        if reason := first_misfit(signature.parameters, list(parameters.flattened(arguments)), signature.narrow):
            self._refuse(reason)
        if not _is_interpreted(function):
            if target.kind == "cuda":
                return _compile(function, signature, options, target).artifact()
            if target.kind == "cpu":
                raise SetupError(f"{function.__name__} was defined before TRITON_INTERPRET was set; set it first")
            if _active_backend() == target.name:
                options |= vendor_options or {}
        artifact = Artifact(b"", dict(_NO_BINARY))
        artifact.live_form = _OwnLauncher(function, signature, options, args.machine.units)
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
        if machine.target.kind == "cpu" and not _is_interpreting():
            return "it is Triton, which runs on the host only with TRITON_INTERPRET=1"
        return None


def _compile(function: Any, signature: _Signature, options: dict[str, Any], target: Target) -> Cubin:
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
        pdl=facts["launch_pdl"],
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


def _is_interpreting() -> bool:
    """Whether TRITON_INTERPRET is on. It imports nothing."""
    if (knobs := sys.modules.get("triton.knobs")) is not None:
        return bool(knobs.runtime.interpret)
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _is_interpreted(function: Any) -> bool:
    """Whether `@triton.jit` made `function` for the interpreter."""
    return type(function).__name__ == "InterpretedFunction"


def _active_backend() -> str:
    """What the installed Triton calls the device that it drives."""
    try:
        return str(triton_module("runtime").driver.active.get_current_target().backend)
    except RuntimeError as error:
        raise SetupError(f"Triton drives no device here ({error}); install the vendor's own Triton") from error


class _OwnLauncher:
    """Stands in for a `Cubin`. It runs Triton's own launcher while it plans, so nothing is kept."""

    def __init__(self, function: Any, signature: _Signature, options: dict[str, Any], units: int) -> None:
        self._function, self._signature, self._options, self._units = function, signature, options, units

    def misfit(self, arguments: Sequence[Any]) -> str | None:
        return first_misfit(self._signature.parameters, arguments, self._signature.narrow)

    def plan(self, arguments: Sequence[Any], grid: Shape, persistent: bool, call: Call) -> Plan:
        call.require_memory()
        grid = (min(grid[0], self._units), *grid[1:]) if persistent else grid
        values = [self._value(*pair, call) for pair in zip(self._signature.parameters, arguments, strict=True)]
        with _interpreter_lock if _is_interpreted(self._function) else contextlib.nullcontext(), _stream_of(call):
            self._function[grid](*self._signature.nested(values), **self._options)
        return Plan(reusable=False)

    def _value(self, parameter: Parameter, x: Any, call: Call) -> Any:
        if parameter.kind == CONSTANT:
            return _constant_value(x)
        if not _is_interpreted(self._function):
            return _tensor(x, call) if parameter.kind == ARRAY else x.value
        if parameter.kind != ARRAY:
            return _interpreted(x.value, parameter.type, _triton_type(parameter.type))
        if call.place.kind != "cpu":
            return _tensor(x, call)  # The interpreter copies it to the host and back.
        return _interpreted(x.address, "uint64", triton_module("language").pointer_type(_triton_type(parameter.type)))


def _interpreted(value: float, stored: str, of_type: Any) -> Any:
    """A typed value. Left to itself, the interpreter ignores annotations and takes only PyTorch's arrays."""
    import numpy

    with numpy.errstate(over="ignore"):
        handle = triton_module("runtime.interpreter").TensorHandle(numpy.array([value], stored), of_type)
    return triton_module("language").tensor(handle, of_type)


def _tensor(view: View, call: Call) -> Any:
    """The view as a tensor, which is all that Triton's launchers take."""
    torch, whole = sys.modules.get("torch"), call.values[view.slot]
    if torch is None or not isinstance(whole, torch.Tensor):
        raise ArgumentTypeError(f"{call.names[view.slot]} is not a PyTorch tensor, which Triton's launcher needs")
    storage = whole.untyped_storage()
    offset = (view.address - storage.data_ptr()) // view.dtype.itemsize
    return whole.new_empty(0, dtype=getattr(torch, view.dtype.name)).set_(storage, offset, view.shape, view.strides)


@contextlib.contextmanager
def _stream_of(call: Call) -> Iterator[None]:
    """Triton launches on PyTorch's current device and stream, wherever the arrays are."""
    with contextlib.ExitStack() as stack:
        if call.place.kind == "cuda":
            cuda = sys.modules["torch"].cuda
            stack.enter_context(cuda.device(call.place.ordinal))
            if call.is_on_another_stream():
                stream = cuda.ExternalStream(call.stream) if call.stream else cuda.default_stream()
                stack.enter_context(cuda.stream(stream))
        yield


os.register_at_fork(after_in_child=_interpreter_lock._at_fork_reinit)  # type: ignore[attr-defined]
