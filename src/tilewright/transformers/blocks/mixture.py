"""Proves that a module is just a router and its experts. It then treats each token alone."""

from typing import Any, NamedTuple

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks.experts import FusedExperts, has_experts, recognize_experts
from tilewright.transformers.blocks.router import FusedRouter, is_router, recognize_router
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.leaves import activation_of
from tilewright.transformers.proofs.probe import Probe, Unproved, agree, copy_of, probing, require_plain


class MixtureAt(NamedTuple):
    """The path and the block of each of its two children."""

    router: tuple[str, FusedRouter]
    experts: tuple[str, FusedExperts]


def mixture_of(module: Module) -> MixtureAt | None:
    """Returns its parts, if the module only hands its tokens to a proved router, and both to proved experts."""
    probe, routed, parts = Probe(activation_of), dict[int, Tensor](), dict[str, Any]()

    def route(x: Tensor) -> tuple[Tensor, ...]:
        routed.update((i, probe.stub("router", i, 2)(x)) for i in parts["router"][1].order)
        return tuple(routed.values())

    def mix(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        with probe.unwatched():
            if not (torch.equal(chosen, routed[2]) and torch.equal(weights, routed[1])):
                raise Unproved("it changes what the router has chosen")
        return probe.stub("experts", True)(x)

    def stubber(path: str, child: Module) -> Any:
        require_plain(child, path)
        kind, recognize = ("experts", recognize_experts) if has_experts(child) else ("router", recognize_router)
        if parts.setdefault(kind, (path, recognize(child)))[0] != path:
            raise Unproved(f"it has a second {kind}")
        return mix if kind == "experts" else route

    try:
        require_plain(module, "it")
        routers = [child for child in module.children() if is_router(child) and not has_experts(child)]
        twin = probe.disarm(copy_of(module, stubber))
        with probing():
            found = probe.run(twin, x := probe.random(2, 3, routers[0].weight.shape[1] if routers else 1))
            _, expected = probe.take("experts", x)
            is_routed = len(probe.find("router", x)) == len(probe.calls) == len(routed) > 0
            is_proved = is_routed and agree(found[0] if type(found) is tuple else found, expected)
            return MixtureAt(**parts) if is_proved else None
    except Unproved:
        return None
