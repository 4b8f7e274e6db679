"""The register of kernels, and the choice among them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments import Arguments
from tilewright.catalog.kernel import A, Kernel
from tilewright.targets.target import Target

Generator = Callable[[Target], Iterable[Kernel[Any]]]

_generators: dict[type[Arguments], list[Generator]] = {}


def register(operation: type[Arguments], generator: Generator) -> None:
    """Adds the kernels that `generator` gives for each target."""
    _generators.setdefault(operation, []).append(generator)
    kernels_for.cache_clear()


@functools.cache
def kernels_for(operation: type[Arguments], target: Target) -> tuple[Kernel[Any], ...]:
    """Every kernel of an operation that runs on `target`."""
    return tuple(kernel for generator in _generators.get(operation, ()) for kernel in generator(target))


def require_kernel(wanted: object) -> None:
    """Refuses a `kernel=` argument of the wrong type."""
    if not isinstance(wanted, str | Kernel | None):
        raise ArgumentTypeError(f"kernel is of type {type(wanted).__name__}; it must be a kernel or its name")


def select(arguments: A, wanted: object = None) -> Kernel[A]:
    """The cheapest kernel that supports `arguments`, or the one that `wanted` is or names."""
    kernels = kernels_for(type(arguments), arguments.machine.target)  # type: ignore[arg-type]
    if wanted is not None:
        names = ", ".join(kernel.metadata.name for kernel in kernels)
        kernels = tuple(kernel for kernel in kernels if wanted in (kernel, kernel.metadata.name))
        if not kernels:
            raise ArgumentError(f"kernel is {wanted!r}; those for {arguments.machine.target.name} are {names}")
    costs = [kernel.cost(arguments) for kernel in kernels]
    for position in sorted(range(len(costs)), key=costs.__getitem__):
        if kernels[position].supports(arguments).reason is None:
            return kernels[position]
    reasons = "; ".join(f"{kernel.metadata.name}: {kernel.supports(arguments).reason}" for kernel in kernels)
    raise ArgumentError(f"no kernel takes these arguments ({reasons})")
