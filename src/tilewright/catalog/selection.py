"""The choice among kernels, and the reasons for it."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import A, Kernel
from tilewright.catalog.machine import imagined
from tilewright.catalog.metadata import KernelMetadata, capability
from tilewright.catalog.registry import candidates
from tilewright.catalog.tuning.winners import open_blocks, tune_if_new, winners_on
from tilewright.runtime import builds, rehearsals
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


def by_cost(arguments: A) -> list[Kernel[A]]:
    """The kernels that may suit, best first as their own estimates have it."""
    _, tiers, rankings = candidates(arguments)
    if rankings is None or (ranking := rankings.get(arguments.size_class)) is None:
        ranking = [kernel for tier in tiers for kernel in sorted(tier, key=lambda x: x.cost(arguments))]
        if rankings is not None:
            rankings[arguments.size_class] = ranking
    return ranking


def _preferred(arguments: A) -> list[Kernel[A]]:
    """`by_cost`, with a tuned winner in front. Whether it supports these very arguments is still to be asked."""
    ranking = by_cost(arguments)
    if arguments.tunable and (winners := winners_on(arguments.machine)).by_class:
        return winners.reordered(arguments, ranking)
    return ranking


def _ranked(arguments: A) -> Iterator[Kernel[A]]:
    return (kernel for kernel in _preferred(arguments) if kernel.supports(arguments))


def _placed(args: A, cc: Any) -> A:
    if not isinstance(args, Arguments):
        raise ArgumentTypeError(f"args is of type {type(args).__name__}; it must be the arguments of an operation")
    return args.on_machine(None if cc is None else imagined(capability(cc, "cc")))


def find_kernels(args: A, *, filter: Callable[[KernelMetadata], Any] | None = None, cc: Any = None) -> list[Kernel[A]]:
    """The kernels that support `args`, best first. It compiles nothing.

    Args:
        filter: A function of a kernel's metadata, which keeps the kernel if it is true.
        cc: The compute capability of a GPU to choose for, in place of the device of the arrays.
    """
    if filter is not None and not callable(filter):
        raise ArgumentTypeError(f"filter is of type {type(filter).__name__}; it must be a function of the metadata")
    return [kernel for kernel in _ranked(_placed(args, cc)) if filter is None or filter(kernel.metadata)]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The kernel that the array functions take, if any, and by name why each other one is not taken."""

    chosen: Kernel[Any] | None
    reasons: dict[str, str]

    def __str__(self) -> str:
        first = f"{self.chosen.metadata.name}: chosen" if self.chosen else "No kernel supports these arguments."
        return "\n".join([first, *(f"{name}: {reason}" for name, reason in self.reasons.items())])


def explain(args: Arguments, *, cc: Any = None) -> Explanation:
    """Which kernel is chosen for `args`, and why each other one is not."""
    args = _placed(args, cc)
    best, *others = [*_ranked(args)] or [None]  # type: ignore[list-item]
    outrun = set(map(id, itertools.takewhile(lambda kernel: kernel is not best, by_cost(args))))
    reasons = {kernel.metadata.name: _why_second(kernel, best, args, id(kernel) in outrun) for kernel in others}
    for kernel in candidates(args).everything:
        if kernel is not best and kernel.metadata.name not in reasons:
            reasons[kernel.metadata.name] = str(kernel.supports(args))
    return Explanation(best, reasons)


def _why_second(kernel: Kernel[Any], best: Any, arguments: Arguments, is_cheaper: bool) -> str:
    ours, theirs = kernel.metadata, best.metadata
    if is_cheaper:
        return f"supported, but {theirs.name} won in tuning"
    if (ours.vendor, ours.architecture) != (theirs.vendor, theirs.architecture):
        return f"supported, but {theirs.name} is made for {theirs.architecture or theirs.vendor}"
    cost, least = kernel.cost(arguments), best.cost(arguments)
    if cost == least:
        return f"supported at the same cost, but {theirs.name} comes first"
    return f"supported, but estimated to take {f'{cost / least:.2f} times as long' if least else 'longer'}"


class Recipe(abc.ABC):
    """What `kernel=` may be in place of a kernel: something that makes one for each kind of arguments."""

    @abc.abstractmethod
    def kernel(self, args: Any) -> Kernel[Any]:
        """The kernel for arguments of this kind."""


KernelChoice = str | Kernel[Any] | Recipe | None


def require_kernel(wanted: object) -> None:
    """Refuses a `kernel=` argument of the wrong type."""
    if not isinstance(wanted, str | Kernel | Recipe | None):
        raise ArgumentTypeError(
            f"kernel is of type {type(wanted).__name__}; it must be a kernel, its name or a Composition"
        )


def select(arguments: A, wanted: KernelChoice = None) -> Kernel[A]:
    """The best kernel for `arguments`, or the one that `wanted` is or names."""
    if wanted is None:
        for kernel in _preferred(arguments):
            # The ranking has settled the machine, which leaves less to ask unless a class asks in its own way.
            own_way = type(kernel).supports is not Kernel.supports
            if kernel.supports(arguments) if own_way else kernel.operand_refusal(arguments) is None:
                return kernel
        reasons = "; ".join(f"{name}: {reason}" for name, reason in explain(arguments).reasons.items())
        raise ArgumentError(f"no kernel takes these arguments ({reasons})")
    if isinstance(wanted, str):
        named = {kernel.metadata.name: kernel for kernel in candidates(arguments).everything}
        if wanted not in named:
            here = ", ".join(name for name, x in named.items() if x.machine_refusal(arguments.machine) is None)
            raise ArgumentError(f"kernel is {wanted!r}; those for {arguments.machine.target.name} are {here}")
        wanted = named[wanted]
    elif isinstance(wanted, Recipe):
        wanted = wanted.kernel(arguments)
    wanted.require_support(wanted.supports(arguments))
    return wanted


def plan_of(arguments: Arguments, call: Call, wanted: KernelChoice = None) -> Plan:
    """The plan of an array function's call."""
    if arguments.is_empty:
        return Plan()
    arguments.resolve_key()
    if call.is_dry:
        return Plan()
    settled = True
    is_free = wanted is None and not builds.is_only_compiling()
    if arguments.tunable and is_free:
        winners = winners_on(arguments.machine)
        if (open_blocks or winners.always_tunes) and winners.usable:
            settled = tune_if_new(winners, arguments, call, by_cost(arguments))
    kernel = select(arguments, wanted)
    if is_free and (offer := rehearsals.offer.get()) and offer.takes_substitutes:
        kernel, settled = _without_waiting(kernel, arguments, settled)
    plan = kernel.plan_supported(arguments, call)
    return plan if settled else plan._replace(reusable=False)  # A later call is tuned, or gets the best kernel.


def _without_waiting(best: Kernel[A], arguments: A, settled: bool) -> tuple[Kernel[A], bool]:
    """Returns a kernel that is ready and gives the same bits, while the best compiles. It says if that is for good."""
    if best.summation_order is None or best.is_ready(arguments):
        return best, settled
    alike = (x for x in _preferred(arguments) if x.summation_order == best.summation_order)
    if (substitute := next((x for x in alike if x.is_ready(arguments) and x.supports(arguments)), None)) is None:
        return best, settled
    try:
        best.prepare(arguments)
    except CompileError:  # `options.on_compile` forbids it.
        return substitute, settled
    return (best, settled) if best.is_ready(arguments) else (substitute, False)
