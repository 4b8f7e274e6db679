"""Lists the catalogue's kernels, and compiles one for a described product."""

from typing import NamedTuple

from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import ArgumentError
from tilewright.catalog import KernelMetadata
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.machine import imagined
from tilewright.catalog.registry import candidates
from tilewright.catalog.selection import select
from tilewright.runtime.compiled import CompiledKernel
from tilewright.targets.cuda import Cuda

LAYOUTS = ("nn", "nt", "tn", "tt")


class Product(NamedTuple):
    """A product, and its defaults. `layout` has a letter for each operand: "n" row-major, "t" transposed."""

    dtype: str = "bfloat16"
    shape: tuple[int, ...] = (4096, 4096, 4096)
    layout: str = "nt"
    bias: bool = False
    activation: str | None = None

    def __str__(self) -> str:
        words = [self.dtype, " x ".join(map(str, self.shape)), f"layout {self.layout}", "bias" * self.bias]
        return ", ".join(filter(None, [*words, self.activation]))


def catalogue(target: Cuda) -> list[KernelMetadata]:
    """The kernels that there are for `target`."""
    return [kernel.metadata for tier in candidates(_arguments(Product(), target)).tiers for kernel in tier]


def compile_our_kernel(name: str, product: Product, target: Cuda) -> CompiledKernel:
    """Compiles the kernel as `tw.matmul(..., kernel=name)` would on aligned arrays."""
    arguments = _arguments(product, target)
    compiled: CompiledKernel = select(arguments, name).compile(arguments)._loaded
    return compiled


def _arguments(product: Product, target: Cuda) -> GemmArguments:
    if len(product.shape) != 3:
        raise ArgumentError(f"--shape has {len(product.shape)} sizes; it must be M,N,K")
    if product.layout not in LAYOUTS:
        raise ArgumentError(f"--layout is {product.layout!r}; it must be one of {', '.join(LAYOUTS)}")
    dtype, (m, n, k) = as_dtype(product.dtype, "--dtype"), product.shape
    a, b = (
        ArraySpec((rows, columns), dtype) if letter == "n" else ArraySpec((columns, rows), dtype).T
        for letter, (rows, columns) in zip(product.layout, ((m, k), (k, n)), strict=True)
    )
    out = ArraySpec((m, n), "bfloat16" if dtype.bits == 8 else dtype)
    bias = ArraySpec((n,), out.dtype) if product.bias else None
    return GemmArguments(a, b, out, bias=bias, activation=product.activation)._on(imagined(target.capability))
