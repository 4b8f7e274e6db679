"""The global switches. Each starts from its `TILEWRIGHT_*` environment variable."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from tilewright.base.bounded import forget_choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")
Reader = Callable[[str, Any], T]
_ON_COMPILE = ("allow", "warn", "error")
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class _Option(Generic[T]):
    """An attribute that follows its variable, or else its `default`, until a value other than None is assigned.

    `check` takes what errors call the value, and the value. `parse` does the same for the text of the variable.
    """

    def __init__(self, default: Callable[["Options"], T], check: Reader[T], parse: Reader[T] | None = None) -> None:
        self._default, self._check, self._parse = default, check, parse or check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._variable = name, f"TILEWRIGHT_{name.upper()}"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: "Options", owner: type | None = None) -> T: ...
    def __get__(self, instance: "Options | None", owner: type | None = None) -> T | Self:
        if instance is None:
            return self
        value: T | None = instance._assigned.get(self._name)
        if value is None and (text := os.environ.get(self._variable, "")).strip():
            value = self._parse(self._variable, text)
        return self._default(instance) if value is None else value

    def __set__(self, instance: "Options", value: T | str | os.PathLike[str] | None) -> None:
        instance._assigned[self._name] = None if value is None else self._check(f"options.{self._name}", value)
        if self._name != "on_compile":  # No choice of kernel depends on that one.
            forget_choices()


def _truth(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True, False or None")
    return value


def _spelled_truth(name: str, text: str) -> bool:
    if (text := text.strip().lower()) not in _TRUTHS:
        raise ArgumentError(f"{name} is {text!r}; it must be one of {', '.join(_TRUTHS)}")
    return _TRUTHS[text]


def _policy(name: str, value: object) -> str:
    if not isinstance(value, str) or value not in _ON_COMPILE:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, _ON_COMPILE))}")
    return value


def _vendor(name: str, value: object) -> str | None:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a name, or None")
    return value.strip().lower() or None


def _path(kind: str, name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} is of type {type(path).__name__}; it must be a path, or None for the default")
    text = os.path.expanduser(os.fsdecode(path))
    if not text or "\0" in text:
        raise ArgumentError(f"{name} is {text!r}; it must name a {kind}")
    try:
        return Path(text).absolute()
    except OSError as error:
        raise ArgumentError(f"{name} is {text!r}, and the current folder cannot be found ({error.strerror})") from None


def _switch(default: bool) -> _Option[bool]:
    return _Option(lambda _: default, _truth, _spelled_truth)


def _users_cache(_: "Options") -> Path:
    import platformdirs

    return platformdirs.user_cache_path("tilewright")


class Options:
    """The type of `tilewright.options`. Assign to an attribute to override its variable.

    Attributes:
        allow_tf32: Whether float32 matmuls may use the tensor cores, with 11 bits of precision.
        always_trace: Whether Tilewright's own kernels are traced even if the cache knows their binaries.
        autotune: Whether the first matmul of each class times its best kernels.
        batch_invariant: Whether the bits of a result's row must not depend on the other rows.
        cache_dir: Where compiled kernels are kept.
        on_compile: What to do when a kernel is not in the cache: "allow", "warn" or "error".
        tuning_file: Where the winners of tuning are kept. By default it is in the cache.
        use_tuning: False ignores the tuning file, and tunes nothing.
        use_tvm_ffi: False launches kernels from plain Python, for debugging.
        vendor: The name of the vendor to use whatever the hardware, or None to detect it.
    """

    __slots__ = ("_assigned",)

    allow_tf32 = _switch(False)
    always_trace = _switch(False)
    autotune = _switch(False)
    batch_invariant = _switch(False)
    cache_dir = _Option(_users_cache, functools.partial(_path, "folder"))
    on_compile = _Option(lambda _: "allow", _policy, lambda name, text: _policy(name, text.strip().lower()))
    tuning_file: _Option[Path] = _Option(lambda x: x.cache_dir / "tuning.json", functools.partial(_path, "file"))
    use_tuning = _switch(True)
    use_tvm_ffi = _switch(True)
    vendor = _Option(lambda _: None, _vendor)

    def __init__(self) -> None:
        self._assigned: dict[str, Any] = {}

    def __copy__(self) -> "Options":
        other = Options()
        other._assigned.update(self._assigned)
        return other

    def __repr__(self) -> str:
        settings = {name: getattr(self, name) for name, x in vars(Options).items() if isinstance(x, _Option)}
        settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
        return f"Options({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


options = Options()


@contextlib.contextmanager
def overridden(**settings: object) -> Iterator[None]:
    """Sets some options for a `with` block. One that followed its variable does so again afterwards."""
    before = {name: options._assigned.get(name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)
