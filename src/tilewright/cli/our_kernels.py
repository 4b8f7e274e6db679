"""Lists the catalogue's kernels, and compiles one for a described product."""

from typing import NamedTuple

from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.kernel import KernelMetadata
from tilewright.catalog.machine import Machine
from tilewright.catalog.selection import kernels_for, select
from tilewright.cli.described import stand_in
from tilewright.lang.parameters import Fixed
from tilewright.ops.fusion import fused
from tilewright.runtime.compiled import CompiledKernel
from tilewright.targets.target import Target

LAYOUTS = ("nn", "nt", "tn", "tt")

_MULTIPROCESSORS = 132  # only the cost model reads this, and naming a kernel leaves it no choice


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


def catalogue(target: Target) -> list[KernelMetadata]:
    """The kernels that there are for `target`."""
    return [kernel.metadata for kernel in kernels_for(GemmArguments, target)]


def compile_our_kernel(name: str, product: Product, target: Target) -> CompiledKernel:
    """Compiles the kernel as `tw.matmul(..., kernel=name)` would on aligned arrays."""
    if len(product.shape) != 3:
        raise ArgumentError(f"--shape has {len(product.shape)} sizes; it must be M,N,K")
    if product.layout not in LAYOUTS:
        raise ArgumentError(f"--layout is {product.layout!r}; it must be one of {', '.join(LAYOUTS)}")
    dtype, (m, n, k) = as_dtype(product.dtype, "--dtype"), product.shape
    a, b = (
        stand_in(dtype, rows, columns) if letter == "n" else stand_in(dtype, columns, rows).transposed()
        for letter, (rows, columns) in zip(product.layout, ((m, k), (k, n)), strict=True)
    )
    out = stand_in(as_dtype("bfloat16") if dtype.bits == 8 else dtype, m, n)
    extras = [out.restrided((m, n), (0, 1))] if product.bias else []
    epilogue = Fixed(fused(product.bias, product.activation, None, 0), (__name__, product.bias, product.activation))
    arguments = GemmArguments(a, b, out, epilogue, extras, Machine(target, _MULTIPROCESSORS))
    return select(arguments, name).compile(arguments)
