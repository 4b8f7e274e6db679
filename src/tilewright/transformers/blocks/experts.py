"""A module of experts whose weights are stacked, as a fused block and as an experts implementation."""

import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.utils import logging

from tilewright.arrays.frameworks.pytorch_private import PARAMETERS
from tilewright.lang import math
from tilewright.torch.blocks.activations import FUNCTIONS
from tilewright.torch.blocks.experts import Experts, Stack, activation_inputs
from tilewright.torch.blocks.tape import Tensor, run
from tilewright.transformers.modules import Module, original_class, parameter_names, settings_of
from tilewright.transformers.proofs.leaves import ACTIVATIONS
from tilewright.transformers.proofs.probe import Crashed, Unproved, copy_of
from tilewright.transformers.proofs.weighted import (
    WeightedProbe,
    own_parameters,
    positional,
    probing_gradients,
    rows_agree,
)
from tilewright.transformers.sites import Site, is_plain_eager
from tilewright.transformers.tensors import are_usable, is_usable_input, operand_dtype

_EXPERTS_ATTRIBUTE = "_experts_implementation_internal"
_IN_PYTORCH = "auto", "grouped_mm", "batched_mm"  # A probe can run these implementations on the host.
_ARGUMENTS = 3  # These are the tokens, and their experts' indices and weights.
_TOKENS, _TOP_K, _WIDTH, _INNER, _PROBED_EXPERTS = 32, 2, 32, 12, 4

_sites: weakref.WeakKeyDictionary[Module, Site] = weakref.WeakKeyDictionary()


class Gate(NamedTuple):
    """`activation(gate) * (up + offset)`, or `activation(x)` of one input.

    The activation is a name, or the `slope` in `x * sigmoid(slope * x)`. Any `limit` bounds `up` on both sides, and
    from above the activation's input or, if it `limits_result`, its result.
    """

    activation: str | float
    offset: float = 0.0
    limit: float | None = None
    limits_result: bool = False

    def function(self, activations: Mapping[str, Callable[[Any], Any]], library: Any) -> Callable[..., Any]:
        """Returns it as a function of tensors or of a kernel's numbers. `library` has their `sigmoid` and `clamp`."""
        (slope, offset, limit, limits_result), sigmoid, clamp = self, library.sigmoid, library.clamp
        plain = activations[slope] if isinstance(slope, str) else lambda x: x * sigmoid(slope * x)

        def function(gate: Any, up: Any = None) -> Any:
            if up is None:
                return plain(gate)
            if limit is None:
                gate = plain(gate)
            else:
                gate = clamp(plain(gate), None, limit) if limits_result else plain(clamp(gate, None, limit))
                up = clamp(up, -limit, limit)
            return gate * (up + offset if offset else up)

        return function


@functools.cache
def _in_kernels(gate: Gate) -> Callable[..., Any]:
    """All the layers share one function, and so their plans."""
    return gate.function(FUNCTIONS, math)


class Layout(NamedTuple):
    """The names of the weights and of any biases. An expert's weight is (N, K), or (K, N) if it `is_transposed`."""

    up: str
    down: str
    up_bias: str | None
    down_bias: str | None
    is_transposed: bool
    inputs: int  # The activation has this many.

    def shapes(self, experts: int, width: int, inner: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each parameter."""
        wide, step = inner * self.inputs, -1 if self.is_transposed else 1
        sizes = (wide, width)[::step], (width, inner)[::step], (wide,), (width,)
        return {name: (experts, *size) for name, size in zip(self[:4], sizes, strict=True) if type(name) is str}

    def sizes(self, parameters: Mapping[str, Any]) -> tuple[int, ...] | None:
        """Returns the arguments for which `shapes` describes these parameters, if there are any."""
        if (down := parameters.get(self.down)) is None or down.dim() != 3:
            return None
        found = down.shape[0], *down.shape[1:][:: -1 if self.is_transposed else 1]
        return found if self.shapes(*found) == {k: x.shape for k, x in parameters.items() if x is not None} else None


@dataclasses.dataclass(frozen=True)
class FusedExperts:
    """The gate's two inputs are the halves of a row, unless they are `interleaved`."""

    layout: Layout
    gate: Gate
    interleaved: bool
    method: Any  # The proof holds for this `_apply_gate` of the class, which a guard does not watch.

    def __str__(self) -> str:
        name = self.gate.activation if isinstance(self.gate.activation, str) else "swish"
        return f"experts with {'clamped ' * bool(self.gate.limit)}{'gated ' * (self.layout.inputs > 1)}{name}"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        if len(args := positional(module, args, keywords)) != _ARGUMENTS:
            return NotImplemented
        x, chosen, weights = args
        if (stage := self.stage(module, x)) is None or not is_usable_input(weights) or weights.device != x.device:
            return NotImplemented
        if (
            type(chosen) is not torch.Tensor
            or chosen.dtype not in (torch.int32, torch.int64)
            or chosen.device != x.device
        ):
            return NotImplemented
        if chosen.dim() != 2 or chosen.shape != weights.shape or chosen.shape[0] != x.shape[0]:
            return NotImplemented
        # For a few tokens, autocast's copy would read every expert.
        keeps_dtype = chosen.numel() < len(stage.up.weight) and not torch.is_grad_enabled()
        return run(stage, stage.up.weight.dtype if keeps_dtype else operand_dtype(x), *args)[0]

    def stage(self, module: Module, x: Any) -> Experts | None:
        """Returns the stage for such tokens, if there is one."""
        layout, parameters = self.layout, vars(module)[PARAMETERS]
        if _gate_method(module) is not self.method or not (is_usable_input(x) and are_usable(parameters.values(), x)):
            return None
        if (sizes := layout.sizes(parameters)) is None or 0 in sizes or x.shape[1:] != sizes[1:2]:
            return None
        up, down = parameters[layout.up], parameters[layout.down]
        if up.dtype is not down.dtype or operand_dtype(up) is not operand_dtype(x):
            return None
        up, down = (up.mT, down.mT) if layout.is_transposed else (up, down)
        up, down = Stack(up, parameters.get(layout.up_bias)), Stack(down, parameters.get(layout.down_bias))
        return Experts(up, _in_kernels(self.gate), down, self.interleaved)


def _gate_method(module: Module) -> Any:
    return getattr(type(module), "_apply_gate", None)


def has_experts(module: Module) -> bool:
    """Says whether a module is meant as a stack of experts. It may still be of a kind that cannot be fused."""
    own = (x for name, x in module.named_parameters() if "." not in name or name.startswith("parametrizations."))
    return len(parameter_names(original_class(module))) == _ARGUMENTS and any(x.dim() >= 3 for x in own)


def recognize_experts(module: Module) -> FusedExperts:
    """Tries each way to read the parameters' shapes."""
    parameters, reason = own_parameters(module), Unproved("it does not have two stacks of weights, with any biases")
    implementation = getattr(getattr(module, "config", None), _EXPERTS_ATTRIBUTE, None)
    if implementation not in (None, "eager", "tilewright", *_IN_PYTORCH):
        raise Unproved(f"it uses the experts implementation {implementation!r}")
    weights, biases = ([name for name, x in parameters.items() if x.dim() == rank] for rank in (3, 2))
    pairs = itertools.permutations(weights, 2), dict.fromkeys(itertools.permutations([*biases, None, None], 2))
    for stacks, added, is_transposed, inputs in itertools.product(*pairs, (False, True), (2, 1)):
        layout = Layout._make((*stacks, *added, is_transposed, inputs))
        if (sizes := layout.sizes(parameters)) is not None:
            try:
                with probing_gradients():
                    return _prove(module, layout, sizes, implementation if implementation in _IN_PYTORCH else "eager")
            except Unproved as found:
                reason = reason if type(found) is Crashed and type(reason) is _OtherFormula else found
    raise reason


class _OtherFormula(Unproved):
    """The module took the probe's weights, and computed something else."""


def _prove(module: Module, layout: Layout, sizes: tuple[int, ...], implementation: str) -> FusedExperts:
    """The copy has all the experts, and narrow weights. The tokens range from tiny ones to ones that show any clamp."""
    probe, twin, experts = WeightedProbe(), copy_of(module), sizes[0]
    leaves = {name: probe.weight(*shape) for name, shape in layout.shapes(experts, _WIDTH, _INNER).items()}
    vars(twin)[PARAMETERS].update(leaves)
    if hasattr(getattr(twin, "config", None), _EXPERTS_ATTRIBUTE):
        twin.config = copy.copy(twin.config)
        vars(twin.config)[_EXPERTS_ATTRIBUTE] = implementation
    x, weights = probe.rows(_TOKENS, _WIDTH, -6, 20).requires_grad_(), probe.weight(_TOKENS, _TOP_K)
    chosen = probe.random(_TOKENS, _PROBED_EXPERTS).topk(_TOP_K).indices * (experts - 1) // (_PROBED_EXPERTS - 1)
    found = probe.call(twin, x, chosen.clone(), weights.clone())

    def linear(rows: Tensor, weight: str, bias: str | None) -> Callable[[Tensor], Tensor]:
        stack, added = leaves[weight][rows], 0 if bias is None else leaves[bias][rows]
        return lambda x: (x[:, None] @ (stack if layout.is_transposed else stack.mT))[:, 0] + added

    up, down = (linear(chosen.flatten(), *names) for names in (layout[0:4:2], layout[1:4:2]))
    first = up(x.repeat_interleave(_TOP_K, 0))
    for gate, interleaved in itertools.product(_gates(module, layout, sizes), (False, True)[: layout.inputs]):
        inner = gate.function(ACTIVATIONS, torch)(*activation_inputs(first, _INNER, interleaved))
        expected = (down(inner).view(_TOKENS, _TOP_K, _WIDTH) * weights[..., None]).sum(1)
        if rows_agree(found, expected):
            probe.require_same_gradients(found, expected, [x, weights, *leaves.values()])
            return FusedExperts(layout, gate, interleaved, _gate_method(module))
    raise _OtherFormula("its experts are not two linear layers around a known activation or gate")


def _gates(module: Module, layout: Layout, sizes: tuple[int, ...]) -> Iterator[Gate]:
    """A slope or a limit is one of the numbers that the module holds."""
    settings = (x for each in module.modules() for x in settings_of(each).values())
    numbers = sorted({float(x) for x in settings if type(x) is float or (type(x) is int and x not in sizes)})
    activations: list[Any] = [*ACTIVATIONS, *numbers]
    limits = [(None, False), *itertools.product(numbers, (False, True))]
    for limit, offset in itertools.product(limits, (0.0, 1.0)) if layout.inputs > 1 else [(limits[0], 0.0)]:
        yield from (Gate(activation, offset, *limit) for activation in activations)


def experts_forward(module: Module, *args: Any, **keywords: Any) -> Any:
    """The experts implementation. Whatever it cannot prove or take goes to transformers' "grouped_mm"."""
    if not torch.compiler.is_compiling() and is_plain_eager():
        if (site := _sites.get(module)) is None:
            site = _sites[module] = Site(recognize_experts)
        if (block := site.block(module)) is None:
            message = f'{type(module).__name__} runs under "grouped_mm", since {site.reason}'
            logging.get_logger("transformers.tilewright").warning_once(message)
        elif (result := block(module, *args, **keywords)) is not NotImplemented:
            return result
    return grouped_mm_experts_forward(module, *args, **keywords)
