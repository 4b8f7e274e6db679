"""Proves that a mixture of experts treats each token alone, so that the padding may be dropped before it."""

from typing import Any

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks.experts import has_experts, recognize_experts
from tilewright.transformers.blocks.router import is_router, recognize_router
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.leaves import activation_of
from tilewright.transformers.proofs.probe import Probe, Unproved, agree, copy_of, probing, require_plain


def routes_each_token_alone(module: Module) -> bool:
    """Says whether the module only hands its tokens to a proved router, and both to proved experts."""
    probe, routed = Probe(activation_of), list[Tensor]()

    def route(x: Tensor) -> tuple[Tensor, ...]:
        routed.extend(probe.stub("router", i, 2)(x) for i in range(3))
        return tuple(routed)

    def mix(x: Tensor, *choices: Any) -> Tensor:
        with probe.unwatched():
            if not all(any(torch.equal(choice, each) for each in routed) for choice in choices):
                raise Unproved("it changes what the router has chosen")
        return probe.stub("experts", True)(x)

    def stubber(path: str, child: Module) -> Any:
        require_plain(child, path)
        if has_experts(child):
            return recognize_experts(child) and mix
        return recognize_router(child) and route

    try:
        require_plain(module, "it")
        routers = [child for child in module.children() if is_router(child) and not has_experts(child)]
        twin = probe.disarm(copy_of(module, stubber))
        with probing():
            found = probe.run(twin, x := probe.random(2, 3, routers[0].weight.shape[1] if routers else 1))
            _, expected = probe.take("experts", x)
            is_routed = len(probe.find("router", x)) == len(probe.calls) == len(routed) > 0
            return is_routed and agree(found[0] if type(found) is tuple else found, expected)
    except Unproved:
        return False
