"""Programmatic dependent launch (PDL): a kernel's set-up overlaps the end of the kernel before it in the stream."""

from tilewright.lang.hopper import instruction
from tilewright.lang.trace import current


def wait_for_previous_kernel() -> None:
    """Waits until the previous kernel's writes are visible. A kernel that calls this is launched with PDL.

    It may then start before the previous one ends, so every thread must call this before it touches global memory.
    """
    current().pdl = True
    instruction("wait_for_previous_kernel", "griddepcontrol.wait;", ";")


def allow_next_kernel() -> None:
    """Lets the next kernel start, if it uses PDL, once every block has called this or ended.

    Call it after `wait_for_previous_kernel`, or the following kernel may overlap the previous one too.
    """
    instruction("allow_next_kernel", "griddepcontrol.launch_dependents;", ";")
