"""Brings a compiled kernel into the process. Nothing is ever unloaded, because a captured graph may still launch it."""

import ctypes
import tempfile

from tilewright import driver
from tilewright.base.errors import SetupError
from tilewright.targets.target import Binary

_functions: dict[tuple[str, int], driver.Function] = {}
_entries: dict[str, int] = {}


def load_on_gpu(binary: Binary, entry: str, digest: str, device: driver.Device) -> driver.Function:
    """The kernel's function on `device`."""
    key = digest, device.ordinal
    return _functions.get(key) or _functions.setdefault(key, driver.Module(binary.image, device).function(entry))


def load_on_host(binary: Binary, entry: str, digest: str) -> int:
    """The address of the kernel's function."""
    if digest not in _entries:
        # A private copy, so that nothing done to the cache can change running code.
        with tempfile.NamedTemporaryFile(prefix=f"tilewright-{digest[:16]}-", suffix=".so") as file:
            file.write(binary.image)
            file.flush()
            try:
                library = ctypes.CDLL(file.name)
            except OSError as error:
                raise SetupError(
                    f"cannot load a kernel ({error}); set TMPDIR to a folder that allows programs"
                ) from error
        _entries[digest] = ctypes.cast(library[entry], ctypes.c_void_p).value or 0
    return _entries[digest]
