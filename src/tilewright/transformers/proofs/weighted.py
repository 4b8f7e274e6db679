"""Compares a module that holds its own weights with a formula, in its results and in their gradients."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from tilewright.arrays.frameworks.pytorch_private import CHILDREN, PARAMETERS
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.modules import Module, original_class, parameter_names
from tilewright.transformers.proofs.leaves import activation_of
from tilewright.transformers.proofs.probe import Probe, Unproved, agree, probing

_GRADIENT_SLACK = 100  # Gradients are longer sums than results, and may differ by this many times as much.


class WeightedProbe(Probe):
    """Runs a copy of a module on real numbers. It may call any function, or only a polynomial's and the `allowed`.

    Attributes:
        called: The names of the allowed functions that it has called, in order.
    """

    def __init__(self, allowed: Collection[str] | None = None) -> None:
        super().__init__(activation_of)
        self.called: list[str] = []
        self._allowed = allowed

    def rows(self, count: int, width: int, lowest: int, highest: int) -> Tensor:
        """Returns small integers, times a power of two for each row. Their products with `weight` add up exactly."""
        scales = 2 ** torch.linspace(lowest, highest, count, dtype=torch.float32).round()
        return (self.random(count, width) * 4).round() * scales[:, None]

    def weight(self, *shape: int) -> Tensor:
        return ((self.random(*shape) * 64).round() / 1024).requires_grad_()

    def call(self, twin: Module, x: Tensor, *others: Tensor) -> Any:
        """Returns what the copy gives for these arguments. They go by position, since implementations rename them."""
        twin.forward = lambda x: type(twin).forward(twin, x, *others)
        return self.run(twin, x)

    def require_same_gradients(self, found: Tensor, expected: Tensor, leaves: list[Tensor]) -> None:
        """Equal results may still differ there, as they do if the module detaches a tensor."""
        direction = self.random(*expected.shape) / _row_sizes(expected)
        gradients = (
            torch.autograd.grad(x, leaves, direction, retain_graph=True, materialize_grads=True)
            for x in (found, expected)
        )
        for theirs, ours in zip(*gradients, strict=True):
            size = ours.abs().max().clamp(min=torch.finfo(ours.dtype).tiny) * _GRADIENT_SLACK
            if not agree(theirs / size, ours / size):
                raise Unproved("its gradient is not the derivative of its result")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if self._allowed is not None and name not in self._allowed:
            return super().__torch_function__(function, types, args, kwargs)
        self.called.append(name)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def probing_gradients() -> Iterator[None]:
    """Works as `probing`, with autograd on. A checkpoint or an offloader around the proof sees none of its tensors."""
    unseen = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    with torch.inference_mode(False), probing(), torch.enable_grad(), unseen:
        yield


def rows_agree(found: Any, expected: Tensor) -> bool:
    """Says whether two matrices agree, relative to the size of each row."""
    if type(found) is not torch.Tensor or found.shape != expected.shape or not found.is_floating_point():
        return False
    return agree(found / _row_sizes(expected), expected / _row_sizes(expected))


def _row_sizes(x: Tensor) -> Tensor:
    return x.detach().abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).eps)


def own_parameters(module: Module) -> dict[str, Tensor]:
    """Returns the module's parameters, and refuses one that holds any other tensor or any but plain floats."""
    if "parametrizations" in vars(module)[CHILDREN]:
        raise Unproved("its weights are parametrized")
    found = {name: x for name, x in vars(module)[PARAMETERS].items() if x is not None}
    for name, x in found.items():
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise Unproved(f"{name} is a {type(x).__name__}, and not a plain tensor")
        if not x.is_floating_point() or x.element_size() < 2:
            raise Unproved(f"{name} is quantized to {x.dtype}")
    held = [*module.named_parameters(), *module.named_buffers(), *vars(module).items()]
    if other := next((name for name, x in held if torch.is_tensor(x) and name not in found), None):
        raise Unproved(f"it holds {other}, which no fused block reads")
    return found


def positional(module: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Returns a call's arguments in the order of `forward`'s, or none if some keyword has no such place."""
    names = parameter_names(original_class(module))[len(args) : len(args) + len(keywords)]
    return (*args, *(keywords[name] for name in names)) if keywords.keys() == set(names) else ()
