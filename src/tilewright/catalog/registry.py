"""The register of kernel classes, and the kernels that they generate."""

from typing import Any, NamedTuple, TypeVar

from tilewright.base.bounded import BoundedDict, Choices, forget_choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog import plugins
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel

C = TypeVar("C", bound=type[Kernel[Any]])


class Candidates(NamedTuple):
    """The kernels for one kind of arguments. `tiers` has those that may suit, the most particular first.

    `rankings` keeps their order by class of sizes, and is None if some kernel's cost may tell more apart.
    """

    everything: tuple[Kernel[Any], ...]
    tiers: tuple[tuple[Kernel[Any], ...], ...]
    rankings: BoundedDict[Any, list[Kernel[Any]]] | None


_classes: list[type[Kernel[Any]]] = []
_candidates: Choices[Any, Candidates] = Choices(4096)


def register(kernel_class: C) -> C:
    """Puts a kernel class in the catalog. Use it as a decorator, or name the class in an entry point."""
    if not (isinstance(kernel_class, type) and issubclass(kernel_class, Kernel)):
        raise ArgumentTypeError(f"expected a subclass of Kernel, and got {kernel_class!r}")
    operation = getattr(kernel_class, "operation", None)
    if not (isinstance(operation, type) and issubclass(operation, Arguments)):
        raise ArgumentTypeError(f"{kernel_class.__name__}.operation must be the arguments class of an operation")
    if missing := sorted(kernel_class.__abstractmethods__):
        raise ArgumentTypeError(f"{kernel_class.__name__} does not define {', '.join(missing)}")
    if kernel_class not in _classes:
        _classes.append(kernel_class)
        forget_choices()
    return kernel_class


def unregister(kernel_class: type[Kernel[Any]]) -> None:
    """Takes a kernel class out of the catalog."""
    if kernel_class not in _classes:
        raise ArgumentError(f"{kernel_class!r} is not registered")
    _classes.remove(kernel_class)
    forget_choices()


def candidates(arguments: Arguments) -> Candidates:
    """The kernels of the arguments' operation, generated for their kind and their machine."""
    key = arguments.machine, arguments.kind
    if (found := _candidates.get(key)) is None:
        plugins.load_once(plugins.KERNELS, register)
        found = _candidates[key] = _generated(arguments)
    return found


def _generated(arguments: Arguments) -> Candidates:
    kernels: dict[str, Kernel[Any]] = {}
    for kernel_class in reversed(_classes):  # The latest registered wins among kernels that cost the same.
        for kernel in kernel_class.generate_kernels(arguments) if kernel_class.operation is type(arguments) else ():
            if not isinstance(kernel, Kernel):
                raise ArgumentTypeError(f"{kernel_class.__name__}.generate_kernels gave {kernel!r}, not a kernel")
            if (name := kernel.metadata.name) in kernels:
                raise ArgumentError(
                    f"{kernel_class.__name__} and {type(kernels[name]).__name__} both have a kernel {name}"
                )
            kernels[name] = kernel.bound_to_machine(arguments.machine)
    tiers: list[list[Kernel[Any]]] = [[], [], []]
    for kernel in kernels.values():
        metadata, operands = kernel.metadata, arguments.operands
        dtypes_fit = all(x.dtype is operands[name].dtype for name, x in metadata.operands.items() if name in operands)
        if dtypes_fit and kernel.machine_refusal(arguments.machine) is None:
            tiers[0 if metadata.architecture else 1 if metadata.vendor else 2].append(kernel)
    by_class = all(x.costs_by_size_class or type(x).cost is Kernel.cost for tier in tiers for x in tier)
    rankings: Any = BoundedDict(1024) if by_class and arguments.size_class is not None else None
    return Candidates(tuple(kernels.values()), tuple(tuple(tier) for tier in tiers if tier), rankings)
