"""Tells the user's code, which is rewritten and watched, from libraries, which are taken as they are."""

import sys

_LIBRARIES = sys.stdlib_module_names | {
    *("tilewright", "numpy", "ml_dtypes", "scipy", "torch", "cupy", "jax", "jaxlib"),
    *("pytest", "_pytest", "hypothesis"),
}


def is_library(module: str | None) -> bool:
    """Whether the module of that name is Python's, Tilewright's or a well-known library's."""
    return module is not None and module.partition(".")[0] in _LIBRARIES


def attributes(x: object) -> dict[str, object]:
    """The instance attributes of `x`, whether in its dictionary or in slots."""
    found = dict(getattr(x, "__dict__", ()))
    for cls in type(x).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor" and hasattr(x, name):
                    found[name] = getattr(x, name)
    return found
