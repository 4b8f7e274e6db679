"""The global switches. Each starts from its `TILEWRIGHT_*` environment variable."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tilewright.base.bounded import forget_choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError

_ON_COMPILE = ("allow", "warn", "error")
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class _Switch:
    """An option that is true or false."""

    def __init__(self, default: bool) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._slot, self._variable = name, f"_{name}", f"TILEWRIGHT_{name.upper()}"

    def __get__(self, instance: object, owner: type | None = None) -> bool:
        if (chosen := getattr(instance, self._slot, None)) is not None:
            return bool(chosen)
        text = os.environ.get(self._variable, "").strip().lower()
        if text and text not in _TRUTHS:
            raise ArgumentError(f"{self._variable} is {text!r}; it must be one of {', '.join(_TRUTHS)}")
        return _TRUTHS.get(text, self._default)

    def __set__(self, instance: object, chosen: bool | None) -> None:
        if not isinstance(chosen, bool | None):
            raise ArgumentTypeError(f"options.{self._name} is {chosen!r}; it must be True, False or None")
        setattr(instance, self._slot, chosen)
        forget_choices()


class Options:
    """The type of `tilewright.options`. Assign to an attribute to override its variable."""

    __slots__ = (
        "_allow_tf32",
        "_autotune",
        "_batch_invariant",
        "_cache_dir",
        "_on_compile",
        "_tuning_file",
        "_use_tuning",
        "_use_tvm_ffi",
        "_vendor",
    )

    allow_tf32 = _Switch(False)  # float32 matmuls may use the tensor cores, with 11 bits of precision
    autotune = _Switch(False)  # the first matmul of each class times its best kernels
    batch_invariant = _Switch(False)  # the bits of a result's row do not depend on the other rows
    use_tuning = _Switch(True)  # False ignores the tuning file, and tunes nothing
    use_tvm_ffi = _Switch(True)  # False launches kernels from plain Python, for debugging

    def __init__(self) -> None:
        self._cache_dir: Path | None = None
        self._on_compile: str | None = None
        self._tuning_file: Path | None = None
        self._allow_tf32 = self._autotune = self._batch_invariant = self._use_tuning = self._use_tvm_ffi = None
        self._vendor: str | None = None

    @property
    def cache_dir(self) -> Path:
        """Where compiled kernels are kept (`TILEWRIGHT_CACHE_DIR`)."""
        if self._cache_dir is not None:
            return self._cache_dir
        if named := os.environ.get("TILEWRIGHT_CACHE_DIR"):
            return _path("TILEWRIGHT_CACHE_DIR", named)
        import platformdirs

        return platformdirs.user_cache_path("tilewright")

    @cache_dir.setter
    def cache_dir(self, path: str | os.PathLike[str] | None) -> None:
        self._cache_dir = None if path is None else _path("options.cache_dir", path)
        forget_choices()  # the tuning file may have moved with it

    @property
    def tuning_file(self) -> Path:
        """Where the winners of tuning are kept (`TILEWRIGHT_TUNING_FILE`). By default it is in the cache."""
        if self._tuning_file is not None:
            return self._tuning_file
        if named := os.environ.get("TILEWRIGHT_TUNING_FILE"):
            return _path("TILEWRIGHT_TUNING_FILE", named, "file")
        return self.cache_dir / "tuning.json"

    @tuning_file.setter
    def tuning_file(self, path: str | os.PathLike[str] | None) -> None:
        self._tuning_file = None if path is None else _path("options.tuning_file", path, "file")
        forget_choices()

    @property
    def on_compile(self) -> str:
        """What to do when a kernel is not in the cache: "allow", "warn" or "error" (`TILEWRIGHT_ON_COMPILE`)."""
        return self._on_compile or _choice(
            "TILEWRIGHT_ON_COMPILE", os.environ.get("TILEWRIGHT_ON_COMPILE", "").strip().lower() or "allow"
        )

    @on_compile.setter
    def on_compile(self, policy: str | None) -> None:
        self._on_compile = None if policy is None else _choice("options.on_compile", policy)

    @property
    def vendor(self) -> str | None:
        """The name of the vendor to use whatever the hardware, or None to detect it (`TILEWRIGHT_VENDOR`)."""
        return self._vendor or os.environ.get("TILEWRIGHT_VENDOR", "").strip().lower() or None

    @vendor.setter
    def vendor(self, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"options.vendor is {name!r}; it must be a name, or None")
        self._vendor = name and name.strip().lower()
        forget_choices()

    def __repr__(self) -> str:
        settings = {slot[1:]: getattr(self, slot[1:]) for slot in self.__slots__}
        settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
        return f"Options({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


def _path(name: str, path: str | os.PathLike[str], kind: str = "folder") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} is of type {type(path).__name__}; it must be a path, or None for the default")
    text = os.path.expanduser(os.fsdecode(path))
    if not text or "\0" in text:
        raise ArgumentError(f"{name} is {text!r}; it must name a {kind}")
    try:
        return Path(text).absolute()
    except OSError as error:
        raise ArgumentError(f"{name} is {text!r}, and the current folder cannot be found ({error.strerror})") from None


def _choice(name: str, policy: str) -> str:
    if not isinstance(policy, str) or policy not in _ON_COMPILE:
        raise ArgumentError(f"{name} is {policy!r}; it must be one of {', '.join(map(repr, _ON_COMPILE))}")
    return policy


options = Options()


@contextlib.contextmanager
def overridden(**settings: object) -> Iterator[None]:
    """Sets some options for a `with` block. One that followed its variable does so again afterwards."""
    before = {name: getattr(options, f"_{name}") for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)
