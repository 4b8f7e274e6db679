"""Brings a compiled kernel into the process."""

import ctypes
import weakref

from tilewright import driver
from tilewright.base.scratch import temporary_folder
from tilewright.targets.target import Binary


class HostCode:
    """A shared object that is unloaded with its last reference. Whatever keeps `address` must keep the object too."""

    def __init__(self, image: bytes, entry: str, digest: str) -> None:
        # The copy is private, so that nothing done to the cache can change running code.
        with temporary_folder() as folder:
            (path := folder / f"tilewright-{digest[:16]}.so").write_bytes(image)
            library = ctypes.CDLL(str(path))
        self.address = ctypes.cast(library[entry], ctypes.c_void_p).value or 0
        weakref.finalize(self, _dlclose, ctypes.c_void_p(library._handle)).atexit = False


_dlclose = ctypes.CDLL(None).dlclose
_on_gpus: dict[tuple[str, int], driver.Function] = {}
_on_host: weakref.WeakValueDictionary[str, HostCode] = weakref.WeakValueDictionary()


def load_on_gpu(binary: Binary, entry: str, digest: str, device: driver.Device) -> driver.Function:
    """Returns the kernel's function on `device`. It is never unloaded, because a captured graph may still launch it."""
    key = digest, device.ordinal
    return _on_gpus.get(key) or _on_gpus.setdefault(key, driver.Module(binary.image, device).function(entry))


def load_on_host(binary: Binary, entry: str, digest: str) -> HostCode:
    """Returns the kernel's code in this process."""
    return _on_host.get(digest) or _on_host.setdefault(digest, HostCode(binary.image, entry, digest))
