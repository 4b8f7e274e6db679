"""A digest of a kernel's generated code, which stays the same when its Python is renamed or moved."""

import hashlib
import re

from tilewright.lang.tracing import Shape
from tilewright.targets.target import Source

_IGNORED = re.compile(
    r"""
    ^(\#line\ | \ *self->file\ =\ | \ *//).*\n  # a source location, or a line of comment
    | \ \ //\ .*                                # a comment at the end of a line
    | OUT_OF_BOUNDS,\ "[^"]*"                   # the name that the simulator reports a tensor by
    """,
    re.MULTILINE | re.VERBOSE,
)
# The emitter names a variable `v7`, or `stem_7` after a Python name. A function or a template has a bracket after it.
_VARIABLE = re.compile(r"\b[A-Za-z]\w*_(\d+)\b(?![(<])")


def code_digest(source: Source, block: Shape, cluster: Shape, shared_bytes: int, pdl: bool) -> str:
    """Hashes a kernel with no compiler. Two kernels with one digest compute the same, and take the same launch."""
    helpers, _, kernel = _IGNORED.sub("", source.text).partition("struct Parameters {")
    kernel = _VARIABLE.sub(r"v\1", kernel.replace(f" {source.entry}(", " kernel(", 1))
    text = f"{block} {cluster} {shared_bytes} {pdl}\n{helpers}{kernel}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]
