"""Programmatic dependent launch (PDL): a kernel's set-up overlaps the end of the kernel before it in the stream."""

from tilewright.lang.hopper import instruction
from tilewright.lang.trace import current


def wait_for_previous_kernel() -> None:
    """Waits until the previous kernel's writes are visible. Using this lets the kernel start before that one ends.

    Every thread must call it before it touches global memory.
    """
    current().starts_early = True
    instruction("wait_for_previous_kernel", "griddepcontrol.wait;", ";")


def allow_next_kernel() -> None:
    """Lets a following kernel that waits for itself start once every block has said so, or ended.

    Call it after `wait_for_previous_kernel`, or the following kernel may overlap the previous one too.
    """
    instruction("allow_next_kernel", "griddepcontrol.launch_dependents;", ";")
