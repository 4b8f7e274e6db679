"""Describes kernels by metadata, and chooses one for a set of arguments. It knows no particular kernel.

These are the names for adding kernels and vendors. Those for finding and running kernels are in `tilewright`.
"""

from tilewright.catalog.artifact import Artifact, ArtifactError
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.machine import Vendor, register_vendor
from tilewright.catalog.metadata import KernelDesign, KernelMetadata, TensorAttributes
from tilewright.catalog.providers.cuda import CudaKernel
from tilewright.catalog.providers.declared import Launch
from tilewright.catalog.providers.language import LanguageKernel
from tilewright.catalog.providers.triton import TritonKernel
from tilewright.catalog.registry import register, unregister

__all__ = [
    "Artifact",
    "ArtifactError",
    "CudaKernel",
    "Kernel",
    "KernelDesign",
    "KernelMetadata",
    "LanguageKernel",
    "Launch",
    "TensorAttributes",
    "TritonKernel",
    "Vendor",
    "register",
    "register_vendor",
    "unregister",
]
