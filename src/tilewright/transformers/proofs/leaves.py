"""Recognizes the small modules that blocks are made of: linear layers with their adapters, norms and activations.

What it returns names the module by its path within the block, and holds none of its parameters.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from tilewright.arrays.frameworks.pytorch_private import PARAMETERS
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import Adapter, Linear
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.modules import Module, original_class, settings_of
from tilewright.transformers.proofs.probe import Probe, Unproved, agree, copy_of, probing, require_plain

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x).square(),
}

Getter = Callable[[str], Any]  # It gives the tensor that a path or another name stands for, or None.

_getter = functools.cache(operator.attrgetter)


def at(module: Module, path: str) -> Any:
    """Returns the descendant or the tensor at a dotted path, which may be empty."""
    return _getter(path)(module) if path else module


def activation_of(function: Callable[[Tensor], Tensor]) -> str:
    """Returns the name of the activation that a function computes, from tiny inputs to vast ones."""
    with probing():
        sizes = torch.cat([torch.linspace(0, 12, 50), torch.logspace(-4, 4, 50)]).double()
        x = torch.stack([sizes, -sizes])
        found = function(x.clone())
        for name, known in ACTIVATIONS.items():
            if (
                torch.is_tensor(found)
                and found.shape == x.shape
                and torch.allclose(found.double(), known(x), 1e-6, 1e-6)
            ):
                return name
    raise Unproved(f"its activation is none of {', '.join(ACTIVATIONS)}")


class AdapterAt(NamedTuple):
    down: str
    up: str
    scale: float
    dropout: float

    @property
    def mask(self) -> str:
        """The name of its dropout's mask."""
        return f"mask of {self.down}"


class LinearAt(NamedTuple):
    """An `nn.Linear`, or a `Conv1D`, which holds its weight transposed."""

    path: str
    is_transposed: bool
    inputs: int
    outputs: int
    adapters: tuple[AdapterAt, ...] = ()

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of its weight as (N, K), of its bias, and of its adapters' weights."""
        own = f"{self.path}.weight.T" if self.is_transposed else f"{self.path}.weight", f"{self.path}.bias"
        return *own, *(f"{path}.weight" for x in self.adapters for path in x[:2])

    def read(self, get: Getter) -> Linear:
        weight, bias, *others = map(get, self.paths)
        factors = zip(others[::2], others[1::2], self.adapters, strict=True)
        return Linear(weight, bias, [Adapter(down, up, x.scale, x.dropout, get(x.mask)) for down, up, x in factors])


def is_linear(module: Module) -> bool:
    """Says whether a module is meant as a linear layer. It may still be of a kind that cannot be fused."""
    return (
        isinstance(module, torch.nn.Linear | Conv1D) or hasattr(module, "base_layer") or hasattr(module, "in_features")
    )


def recognize_linear(module: Module, path: str) -> LinearAt:
    require_plain(module, path)
    if hasattr(module, "base_layer"):
        return _adapted(module, path)
    forward = original_class(module).forward
    if forward not in (torch.nn.Linear.forward, Conv1D.forward) or any(module.children()) or module.weight.dim() != 2:
        raise Unproved(f"{path} is a {type(module).__name__}, and not a plain linear layer")
    is_transposed = forward is Conv1D.forward
    return LinearAt(path, is_transposed, *module.weight.shape[:: 1 if is_transposed else -1])


def _adapted(module: Module, path: str) -> LinearAt:
    """Proves that one of peft's layers is its base layer plus some scaled products of two more."""
    probe = Probe(activation_of)

    def stubber(where: str, child: Module) -> Any:
        if not is_linear(child):
            return None
        linear = recognize_linear(child, where)
        if where != base.path and child.bias is not None:
            raise Unproved(f"{where} has a bias")
        return probe.stub("linear", linear, linear.outputs)

    base, adapters = recognize_linear(module.base_layer, f"{path}.base_layer"), []
    with probing():
        x = probe.random(2, 3, base.inputs)
        try:
            found = probe.run(probe.disarm(copy_of(module, stubber, path)), x)
        except Unproved as error:
            raise Unproved(f"{path} is not a plain LoRA layer: {error}") from error
        first, expected = probe.take("linear", x)
        while first == base and probe.calls:
            dropout, dropped = (None, x) if probe.calls[0].kind == "linear" else probe.take("dropout", x)
            down, low = probe.take("linear", dropped)
            up, term = probe.take("linear", low)
            if up is None or down is None or any(each.is_transposed or each.adapters for each in (down, up)):
                break
            scale = float(getattr(module, "scaling", {}).get(down.path.rpartition(".")[2], 1.0))
            adapters.append(AdapterAt(down.path, up.path, scale, dropout or 0.0))
            expected = expected + scale * term
        if first != base or probe.calls or not agree(found, expected):
            raise Unproved(f"{path} is not a plain LoRA layer")
    return base._replace(adapters=(*base.adapters, *adapters))


class NormAt(NamedTuple):
    """An RMSNorm or a LayerNorm along the last axis."""

    path: str
    has_bias: bool
    eps: float
    centers: bool
    offset: float

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(
            f"{self.path}.{name}".lstrip(".") for name in (("weight", "bias") if self.has_bias else ("weight",))
        )

    def read(self, get: Getter) -> Norm:
        weight, bias, *_ = *map(get, self.paths), None
        return Norm(weight, bias, *self[2:])


def is_norm(module: Module) -> bool:
    """Says whether a module has just the parameters of a norm."""
    shapes = {name: x.dim() for name, x in module.named_parameters()}
    return shapes in ({"weight": 1}, {"weight": 1, "bias": 1}) and not any(module.buffers())


def recognize_norm(module: Module, path: str) -> NormAt:
    """The rows range from ones that `eps` dominates to vast ones, and the weights likewise."""
    with probing():
        twin, random = copy_of(module), Probe(activation_of).random
        (width,), has_bias = module.weight.shape, getattr(module, "bias", None) is not None
        weight, bias = random(width) * torch.logspace(-1, 3, width), random(width) * has_bias
        vars(twin)[PARAMETERS].update({"weight": weight} | ({"bias": bias} if has_bias else {}))
        x = (random(2, 7, width) + 1) * torch.logspace(-8, 5, 14).view(2, 7, 1)
        found = twin.forward(x.clone())
        epsilons = [each for each in settings_of(module).values() if type(each) is float and 0 < each < 1]
        for eps, centers, offset in itertools.product(epsilons, (False, True), (0.0, 1.0)):
            normalized = F.layer_norm(x, (width,), eps=eps) if centers else F.rms_norm(x, (width,), eps=eps)
            size = offset + weight.abs() + 1  # The comparison is of numbers near 1.
            is_shaped = torch.is_tensor(found) and found.shape == x.shape and (centers or not has_bias)
            if is_shaped and agree(found / size, (normalized * (offset + weight) + bias) / size):
                return NormAt(path, has_bias, eps, centers, offset)
    raise Unproved(f"{path or 'it'} is neither an RMSNorm nor a LayerNorm along the last axis")
