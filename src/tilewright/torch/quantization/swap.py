"""`quantize_`, which swaps a model's linear layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.arrays.quant_format import SCALE_DTYPES, QuantFormat, require_format
from tilewright.base.errors import ArgumentError, Error, warn
from tilewright.kernels.quantize.arguments import infer_parts
from tilewright.ops.quantize.conversions import quantize, require_dtype, require_range
from tilewright.torch.quantization.layers import QuantizedLinear, QuantizedWeight
from tilewright.torch.selecting import ORIGINAL, Patterns, aligned, matching, original_class, require_module

_LORA_FACTORS = ("lora_a", "lora_b", "lora_down", "lora_up")


def quantize_(
    model: Any,
    weights: QuantFormat,
    *,
    activations: QuantFormat | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    scale_dtype: Any = None,
) -> list[str]:
    """Swaps the model's linear layers for quantized ones, whose weights are frozen, and gives their names.

    It takes each `nn.Linear` and each `Conv1D` of Hugging Face's GPT-2, but no subclass and no LoRA adapter. Finding
    none to swap is an error. After an error, the model is as it was. Stacked weights, such as those of a mixture of
    experts, stay as they are, with a warning unless `include` or `exclude` leaves them out.

    Args:
        weights: The format of each weight, as (out_features, in_features).
        activations: The format that each call brings its input to. None leaves the input as it is.
        include: Names of the layers to take, or of modules that hold them, with `*` and `?` as in a shell. By default
            all, except one whose weight is tied to something that stays, such as an embedding.
        exclude: The same, of those to leave.
        scale_dtype: That of the weights' scales, as for `tw.quantize`.
    """
    require_module(model)
    if _is_linear(model):
        raise ArgumentError("model is itself a linear layer, which cannot be swapped in place; wrap it in a Sequential")
    require_format(weights, "weights")
    if activations is not None:
        require_format(activations, "activations")
    if scale_dtype is not None:
        require_dtype(scale_dtype, "scale_dtype", SCALE_DTYPES)
    layers, stacks = _chosen(model, include, exclude)
    shared: dict[Any, QuantizedWeight] = {}
    swapped: dict[Any, QuantizedLinear] = {}
    for name, layer in layers.items():
        key = id(layer.weight), original_class(layer)
        try:
            if key not in shared:
                shared[key] = _quantized_weight(layer, weights, scale_dtype)
        except Error as error:
            raise type(error)(f"cannot quantize {name}: {error}") from error
        if layer not in swapped:
            swapped[layer] = QuantizedLinear(shared[key], layer.bias, activations).train(layer.training)
    if stacks:  # This comes before any change, since a warning can be an error.
        share = sum(x.numel() for x in stacks.values()) / sum(x.numel() for x in model.parameters() if not is_lazy(x))
        warn(
            f"quantize_ skipped {_listed(list(stacks))}, {share:.0%} of the model's parameters: stacked weights are "
            "not linear layers. Quantize them with tw.quantize for tw.grouped_matmul, or name them in exclude"
        )
    for name, layer in layers.items():
        if layer.bias is not None and (bias := aligned(layer.bias)) is not layer.bias:
            layer.bias.data = bias
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, swapped[layer])
    return list(layers)


def _is_linear(module: Any) -> bool:
    kind = original_class(module) if ORIGINAL in vars(type(module)) else type(module)
    return kind is torch.nn.Linear or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."))


def _adapters(modules: dict[str, Any]) -> set[Any]:
    """The modules inside adapters: those that PEFT declares, and those under a name such as `lora_A`."""
    return {
        inner
        for module in modules.values()
        for name, child in module.named_children()
        if name.lower() in _LORA_FACTORS or name in getattr(module, "adapter_layer_names", ())
        for inner in child.modules()
    }


def _stacks(model: Any) -> dict[str, torch.Tensor]:
    """The parameters that hold several matrices. Those of PyTorch's convolutions and `Bilinear` are something else."""
    return {
        name: x
        for prefix, module in model.named_modules()
        if not isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d | torch.nn.Bilinear)
        for name, x in module.named_parameters(prefix, recurse=False)
        if not is_lazy(x) and x.dim() == 3 and min(x.shape) > 1
    }


def _chosen(model: Any, include: Patterns, exclude: Patterns) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The layers to swap, under each of their names, and the stacked weights that the patterns also ask for."""
    private.require(private.QUANTIZED_LAYERS)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if _is_linear(module)}
    names = [*layers, *(stacks := _stacks(model))]
    excluded = set(matching(names, exclude, "exclude", "linear layer"))
    included = set(names if include is None else matching(names, include, "include", "linear layer"))
    left = {layers[name] for name in excluded & layers.keys()}
    taken = wanted = {layers[name] for name in included & layers.keys()} - left - _adapters(modules)
    if include is None:
        staying = {id(x) for module in modules.values() if module not in taken for x in module.parameters(False)}
        taken = {layer for layer in taken if id(layer.weight) not in staying}
    for name, layer in (chosen := {name: layer for name, layer in layers.items() if layer in taken}).items():
        if private.has_forward_hooks(layer) or "forward" in vars(layer):
            raise ArgumentError(f"{name} has hooks or a forward of its own, which would be lost; remove or exclude it")
        held = [x for x, _ in (*layer.named_parameters(), *layer.named_buffers()) if x not in ("weight", "bias")]
        if held:
            raise ArgumentError(f"{name} also holds {', '.join(held)}, which would be lost; remove that or exclude it")
    if not chosen:
        raise ArgumentError(f"there is no layer to quantize: {_skipped(modules, left, wanted, stacks)}")
    return chosen, {name: x for name, x in stacks.items() if name in included and name not in excluded}


def _skipped(modules: dict[str, Any], excluded: set[Any], tied: set[Any], stacks: Iterable[str]) -> str:
    """The linear layers and stacked weights of a model in which none is taken, by their reasons."""
    groups: dict[str, list[str]] = {}
    adapters = _adapters(modules)
    for name, module in modules.items():
        if isinstance(module, QuantizedLinear):
            reason = "already quantized"
        elif _is_linear(module) and module in adapters:
            reason = "part of an adapter"
        elif _is_linear(module):
            reason = "excluded" if module in excluded else "tied to what stays" if module in tied else "not included"
        elif isinstance(module, torch.nn.Linear):
            reason = f"{type(module).__name__}, a subclass of nn.Linear"
        else:
            continue
        groups.setdefault(reason, []).append(name or "the model")
    groups["stacked weights, which are not linear layers"] = list(stacks)
    listed = [f"{_listed(names)} ({why})" for why, names in groups.items() if names]
    return f"it skipped {'; '.join(listed)}" if listed else "the model has no nn.Linear"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _quantized_weight(layer: Any, fmt: QuantFormat, scale_dtype: Any) -> QuantizedWeight:
    weight = aligned(layer.weight.detach())
    weight = weight if isinstance(layer, torch.nn.Linear) else weight.T
    if weight.is_meta:
        parts = [x.make(FRAMEWORK, weight) for x in infer_parts(weight.shape, fmt, scale_dtype, "the weight")]
    else:
        q = quantize(weight, fmt, scale_dtype=scale_dtype)
        parts = [q.values, q.scales, q.zero_points]
        if not q.scales.isfinite().all():
            raise ArgumentError("its weight holds NaN or an infinity")
        if weight.is_cuda:  # On the host, `quantize` has checked this.
            require_range(weight, q)
    return QuantizedWeight(parts, fmt, tuple(weight.shape), weight.dtype)
