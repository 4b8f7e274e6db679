"""NVIDIA's Python packages. They come in a CUDA 12 and a CUDA 13 series, and cuda-bindings decides which is used."""

import importlib

from tilewright.base.errors import SetupError

INSTALL = "run: pip install 'cuda-bindings[all]'"
INSTALL_FOR_CUDA_12 = "run: pip install 'cuda-bindings[all]<13'"


def major() -> int:
    """Returns the major CUDA version of cuda-bindings, which loads an NVRTC of the same major version."""
    try:
        version: str = importlib.import_module("cuda.bindings").__version__
    except ImportError as error:
        raise SetupError(f"cannot import cuda-bindings ({error}); {INSTALL}") from None
    return int(version.partition(".")[0])
