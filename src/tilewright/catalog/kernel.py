"""What every kernel in the catalogue offers."""

import abc
import dataclasses
from typing import Generic, TypeVar

from tilewright.catalog.arguments import Arguments
from tilewright.runtime.compiled import CompiledKernel, Plan

A = TypeVar("A", bound=Arguments)


@dataclasses.dataclass(frozen=True)
class KernelMetadata:
    """A kernel's name and design."""

    name: str
    tile: tuple[int, ...]
    cluster: int = 1
    stages: int = 1


@dataclasses.dataclass(frozen=True)
class Status:
    """True if a kernel supports the arguments. Otherwise false, with the reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


SUPPORTED = Status()


class Kernel(abc.ABC, Generic[A]):
    """One way to carry out an operation on one target."""

    metadata: KernelMetadata

    @abc.abstractmethod
    def supports(self, arguments: A) -> Status:
        """Whether the kernel gives the right result for these arguments."""

    @abc.abstractmethod
    def cost(self, arguments: A) -> float:
        """An estimate of the run time, comparable among the kernels of one operation and target."""

    @abc.abstractmethod
    def compile(self, arguments: A) -> CompiledKernel:
        """The binary for the class of these arguments. It needs no GPU."""

    @abc.abstractmethod
    def plan(self, arguments: A) -> Plan:
        """The launch on these arguments."""

    def __repr__(self) -> str:
        return f"<kernel {self.metadata.name}>"
