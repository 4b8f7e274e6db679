"""The base of kernels whose run step describes a launch, which the native launcher then repeats."""

import abc
from typing import Any, NoReturn

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentTypeError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A, Kernel
from tilewright.lang.tracing import Shape
from tilewright.runtime.shapes import as_shape


class Launch:
    """A kernel's arguments and its grid, in blocks.

    Arguments are operands of `args` or views of them, tensor maps over those, the numbers of `args`, and constants.
    With `persistent`, the grid is cut to the blocks that run at once, so the kernel must loop.
    """

    __slots__ = ("arguments", "grid", "next_launch", "persistent")

    def __init__(self, *arguments: Any, grid: Any, persistent: bool = False) -> None:
        self.arguments, self.persistent = arguments, persistent
        self.next_launch: Launch | None = None  # This launches the artifact's next function.
        self.grid: Shape = (grid, 1, 1) if type(grid) is int and grid >= 0 else as_shape(grid, "grid", 0)


class DeclaredKernel(Kernel[A]):
    """A subclass gives `launch` in place of `execute`."""

    @abc.abstractmethod
    def launch(self, args: A, workspace: View | None) -> Launch:
        """The launch for these arguments. It is kept, so it must depend only on their layouts, not on their values."""

    def execute(self, args: A, artifact: Artifact, stream: int, workspace: Any) -> NoReturn:
        raise ArgumentTypeError(f"{type(self).__name__} describes its launch; call run")

    def _launch_of(self, args: A, workspace: View | None) -> Launch:
        if type(launch := self.launch(args, workspace)) is not Launch:
            raise ArgumentTypeError(f"{type(self).__name__}.launch gave {launch!r}; it must give a Launch")
        return launch

    def _launch_to_compile(self, args: A) -> Launch:
        """The launch with a stand-in for the workspace."""
        nbytes = self.workspace_bytes(args)
        return self._launch_of(args, args.stand_in_workspace(nbytes) if nbytes else None)
