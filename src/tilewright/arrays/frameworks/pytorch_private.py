"""Every private name of PyTorch's that Tilewright uses. Any release may rename one, and no other module names them.

Each key of `NAMES` is an attribute of this module. It is looked up on first use, so importing this imports no PyTorch.
A name that PyTorch lacks gives way to a slower substitute, or else disables the one feature that needs it.
"""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from tilewright.base.errors import SetupError

DYNAMO = "torch._dynamo"  # `torch.compile` loads this module.

TAKEOVER, QUANTIZED_LAYERS = "the takeover", "quantize_"
FUSED_BLOCKS = "optimize_"
FUNCTIONS_IN_GRAPHS = "compiling a call with a function"
DEFERRED_TENSORS = "deferring the logits and masks of optimize_"
_MATMULS, _CONVOLUTIONS, _BENCHMARK = "the takeover of matmuls", "the takeover of convolutions", "this benchmark"


class Name(NamedTuple):
    """An attribute of PyTorch's.

    Attributes:
        path: The dotted path from `torch`.
        otherwise: The substitute, or the feature that cannot do without it.
        adapt: Makes this module's attribute out of PyTorch's.
    """

    path: str
    otherwise: Callable[..., Any] | str
    adapt: Callable[[Any], Any] = lambda found: found


def _torch() -> Any:
    return importlib.import_module("torch")


def _public(path: str) -> Callable[..., Any]:
    return lambda *arguments: operator.attrgetter(path)(_torch())(*arguments)


def _any_requires_grad(*values: Any) -> bool:
    return any(getattr(x, "requires_grad", False) for x in values)


def _empty_strided(device: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return _torch().empty_strided(shape, strides, dtype=dtype, device=device)


def _is_casting() -> bool:
    import torch  # `torch.compile` can trace only this way to load it.

    return bool(torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    import torch

    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _level_reader(_: int) -> Callable[[], int]:
    """The level is a variable, so it is read on each call. PyTorch 2.11 cannot compile a `partial` that does so."""
    module = _torch().autograd.forward_ad
    return lambda: module._current_level


def _layout_guard(guards: Any) -> Callable[..., Callable[..., bool]]:
    """The guard of some tensors says whether as many others have their classes, dtypes, devices, shapes and strides."""
    return lambda *tensors: guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _asks_profiler() -> bool:
    return bool(__getattr__("is_profiling")())


def _flag_reader(_: bool) -> Callable[[], bool]:
    """The flag says whether any thread has a profiler. It is read in a third of the time that `is_profiling` takes."""
    return functools.partial(getattr, _torch().autograd.profiler, "_is_profiler_enabled")


def has_mode(*kinds: str) -> bool:
    """Whether a dispatch mode of a kind such as "PROXY" is on. Where PyTorch cannot say which, any mode counts."""
    if has("get_dispatch_mode") and has("ModeKey"):
        return any(_get("get_dispatch_mode")(getattr(_get("ModeKey"), kind)) is not None for kind in kinds)
    return has("dispatch_modes") and bool(_get("dispatch_modes")())


def has_forward_hooks(module: Any) -> bool:
    """Whether a hook runs before or after the forward pass of an `nn.Module`."""
    try:
        return bool(module._forward_hooks or module._forward_pre_hooks)
    except AttributeError as error:
        refuse(f"nn.Module.{error.name}", QUANTIZED_LAYERS)


# These keys of an `nn.Module`'s attributes hold its children, its tensors, its hooks, and what `compile` made of it.
CHILDREN, PARAMETERS, BUFFERS, COMPILED_CALL = "_modules", "_parameters", "_buffers", "_compiled_call_impl"
COMPILED_CHILD = "_orig_mod"  # What `torch.compile` returns for a module has that module under this name.
APPLY = "_apply"  # A module's `to`, `cpu`, `half` and the like all call this method.
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"

_OF_DYNAMO = {
    "comptime": "comptime.comptime",
    "translator_of": "comptime.ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "graph_break": "graph_break",
    "install_guard": "guards.install_guard",
    "identity_guard": "guards.GuardBuilder.ID_MATCH",
    "length_guard": "guards.GuardBuilder.SEQUENCE_LENGTH",
    "absence_guard": "guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT",
    "AttrSource": "source.AttrSource",
    "Variable": "variables.VariableTracker",
    "NestedFunction": "variables.NestedUserFunctionVariable",
    "SymbolicNumber": "variables.tensor.SymNodeVariable",
    "UsersObject": "variables.UserDefinedObjectVariable",
}

NAMES = {
    # The array functions use these, so each has a substitute.
    "any_requires_grad": Name("_C._any_requires_grad", _any_requires_grad),
    "increment_version": Name("_C._increment_version", _public("autograd.graph.increment_version")),
    "current_stream": Name(
        "_C._cuda_getCurrentRawStream", lambda index: _torch().cuda.current_stream(index).cuda_stream
    ),
    "current_device": Name("_C._cuda_getDevice", _public("cuda.current_device")),
    "is_jit_tracing": Name("_C._is_tracing", _public("jit.is_tracing")),
    "is_casting": Name("_C._is_any_autocast_enabled", _is_casting),
    "without_autocast": Name("_C._DisableAutocast", _without_autocast),
    "forward_ad_level": Name("autograd.forward_ad._current_level", lambda: 0, _level_reader),  # 0 has tangents checked
    "dispatch_modes": Name("_C._len_torch_dispatch_stack", lambda: has_mode("PROXY", "FAKE", "FUNCTIONAL")),
    "in_functorch": Name("_C._are_functorch_transforms_active", lambda: False),  # PyTorch then refuses the call itself
    "is_batched": Name("_C._functorch.is_batchedtensor", lambda tensor: False),  # A kernel then refuses the tensor.
    "is_legacy_batched": Name("_C._functorch.is_legacy_batchedtensor", lambda tensor: False),
    "is_zero_tensor": Name("Tensor._is_zerotensor", lambda tensor: True),  # The caller then copies every tensor.
    "eval_frame_callback": Name("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None),
    # These two are native, so nothing of `DYNAMO` is imported.
    "empty_strided_cpu": Name("_C._dynamo.guards._empty_strided_cpu", functools.partial(_empty_strided, "cpu")),
    "empty_strided_cuda": Name("_C._dynamo.guards._empty_strided_cuda", functools.partial(_empty_strided, "cuda")),
    "is_profiling": Name("_C._autograd._profiler_enabled", lambda: False),  # The profiler then shows only the kernels.
    "may_be_profiling": Name("autograd.profiler._is_profiler_enabled", _asks_profiler, _flag_reader),
    "record_function": Name(
        "_C._profiler._RecordFunctionFast", lambda name, _: _torch().profiler.record_function(name)
    ),
    "dispatch_mode_at": Name("_C._get_dispatch_stack_at", lambda index: None),  # Some calls then go uncounted.
    # A call with a function breaks the graph if one of these is missing. Reading one imports `DYNAMO`.
    **{key: Name(f"_dynamo.{path}", FUNCTIONS_IN_GRAPHS) for key, path in _OF_DYNAMO.items()},
    # Only `has_mode` uses these two, and it does without them.
    "get_dispatch_mode": Name("_C._get_dispatch_mode", "telling dispatch modes apart"),
    "ModeKey": Name("_C._TorchDispatchModeKey", "telling dispatch modes apart"),
    "has_kernel_for_key": Name("_C._dispatch_has_kernel_for_dispatch_key", TAKEOVER),
    "has_kernel": Name("_C._dispatch_has_kernel", TAKEOVER),
    "schemas_of": Name("_C._jit_get_schemas_for_operator", TAKEOVER),
    "destroy_library": Name("library.Library._destroy", TAKEOVER),
    "dispatch_key": Name("_C._dispatch_key_parse", TAKEOVER),
    "DispatchKeySet": Name("_C.DispatchKeySet", TAKEOVER),
    "force_dispatch_keys": Name("_C._ForceDispatchKeyGuard", TAKEOVER),
    "without_torch_function": Name("_C.DisableTorchFunction", TAKEOVER),
    "saved_factor": Name("_C._functions.MulBackward0._saved_other", TAKEOVER, lambda member: member.__get__),
    # These are native, so nothing of `DYNAMO` is imported.
    "skip_frame": Name("_C._dynamo.eval_frame._FrameAction.SKIP", TAKEOVER),
    "FrameStrategy": Name("_C._dynamo.eval_frame._FrameExecStrategy", TAKEOVER),
    "set_frame_strategy": Name("_C._dynamo.eval_frame.set_code_exec_strategy", TAKEOVER),
    "layout_guard": Name("_C._dynamo.guards.TensorGuards", lambda *_: lambda *_: False, _layout_guard),
    # The takeover declines a call that needs one of these.
    "fp32_precision": Name("_C._get_fp32_precision_getter", "the takeover of float32 matmuls and convolutions"),
    "bf16_reduction": Name("_C._get_cublas_allow_bf16_reduced_precision_reduction", _MATMULS),
    "fp16_reduction": Name("_C._get_cublas_allow_fp16_reduced_precision_reduction", _MATMULS),
    "cudnn_enabled": Name("_C._get_cudnn_enabled", _CONVOLUTIONS),
    "mkldnn_enabled": Name("_C._get_mkldnn_enabled", _CONVOLUTIONS),
    "conv_backend": Name("_C._select_conv_backend", _CONVOLUTIONS),
    "conv_memory_format": Name("_C._conv_determine_backend_memory_format", _CONVOLUTIONS),
    # The quantized layers override these.
    **{
        f"module{name}": Name(f"nn.Module.{name}", QUANTIZED_LAYERS)
        for name in ("_apply", "_load_from_state_dict", "_save_to_state_dict")
    },
    "make_wrapper": Name("Tensor._make_wrapper_subclass", DEFERRED_TENSORS),
    "forbid_address": Name("_C._set_throw_on_mutable_data_ptr", DEFERRED_TENSORS),
    "version_of": Name("Tensor._version", lambda tensor: 0, lambda member: member.__get__),  # A checksum remains.
    "without_subclass_functions": Name("_C.DisableTorchFunctionSubclass", DEFERRED_TENSORS),
    "without_subclass_dispatch": Name("_C._DisableTorchDispatch", DEFERRED_TENSORS),
    "backward_pass_id": Name("_C._current_graph_task_id", FUSED_BLOCKS),  # It gives -1 outside any.
    "after_backward": Name("autograd.Variable._execution_engine.queue_callback", FUSED_BLOCKS),
    "has_global_hooks": Name("nn.modules.module._has_any_global_hook", FUSED_BLOCKS),
    "addmm_activation": Name("_addmm_activation", _BENCHMARK),
    "grouped_mm": Name("_grouped_mm", _BENCHMARK),
    "int_mm": Name("_int_mm", _BENCHMARK),
    "scaled_mm": Name("_scaled_mm", _BENCHMARK),
}


def require(feature: str) -> None:
    """Refuses a feature if PyTorch lacks a name that it needs."""
    for key, name in NAMES.items():
        if name.otherwise == feature and not has(key):
            refuse(name.path, feature)


def has_all(feature: str) -> bool:
    """Whether this PyTorch has every name that a feature needs."""
    return all(has(key) for key, name in NAMES.items() if name.otherwise == feature)


@functools.cache
def has(key: str) -> bool:
    """Whether this PyTorch has the name."""
    try:
        operator.attrgetter(NAMES[key].path)(_torch())
    except AttributeError:
        return False
    return True


@functools.cache
def _get(key: str) -> Any:
    path, otherwise, adapt = NAMES[key]
    if has(key):
        return adapt(operator.attrgetter(path)(_torch()))
    return (lambda *_, **__: refuse(path, otherwise)) if isinstance(otherwise, str) else otherwise


def refuse(path: str, feature: str) -> NoReturn:
    """Raises the error for a feature that needs a name which PyTorch lacks."""
    raise SetupError(
        f"PyTorch {_torch().__version__} has no torch.{path}, which {feature} needs; "
        "upgrade Tilewright, or install an earlier PyTorch"
    )


def __getattr__(key: str) -> Any:
    if key not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {key!r}")
    return globals().setdefault(key, _get(key))
