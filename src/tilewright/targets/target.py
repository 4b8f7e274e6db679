"""The interface that every target implements."""

import abc
from typing import NamedTuple

from tilewright.lang import ir


class Source(NamedTuple):
    """A whole C++ file, and the function to call in it."""

    text: str
    entry: str
    synchronizes: bool


class Binary(NamedTuple):
    """A cubin or a shared object, and what the compiler said."""

    image: bytes
    log: str


class Target(abc.ABC):
    """A kind of machine. There is one object per kind."""

    name: str
    kind: str  # this is "cuda", "cpu", "simulator", or a vendor's word for a chip that only its providers compile for
    capability: tuple[int, int] | None = None  # the compute capability of the GPU that it is or models

    @abc.abstractmethod
    def toolchain(self) -> str:
        """Returns everything but the source that decides the binary: machine, compiler version and flags."""

    @abc.abstractmethod
    def emit(self, program: ir.Program) -> Source:
        """Returns the C++ of `program`."""

    @abc.abstractmethod
    def build(self, source: Source) -> Binary:
        """Compiles `source`."""
