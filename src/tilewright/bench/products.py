"""The suites of plain products, `x @ w.T`."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import driver
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Memory, Progress, Row
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.selection import select
from tilewright.ops.products import matmul

Shape = tuple[int, int, int]  # M, N, K


def large(library: Library, progress: Progress) -> Iterator[Row]:
    on_gpu = [
        (4096, 4096, 4096),
        (8192, 8192, 8192),
        (4096, 6144, 4096),
        (4096, 28672, 4096),
        (4096, 4096, 14336),
        (8192, 3072, 768),
        (8192, 768, 3072),
    ]
    return _rows(library, progress, on_gpu if library.on_gpu else [(512, 512, 512), (384, 1536, 384)])


def middle(library: Library, progress: Progress) -> Iterator[Row]:
    on_gpu = [(1024, 1024, 1024), (2048, 2048, 2048), (3000, 5000, 2008), (512, 4096, 4096)]
    return _rows(library, progress, on_gpu if library.on_gpu else [(192, 256, 256), (300, 500, 200)])


def decode(library: Library, progress: Progress) -> Iterator[Row]:
    on_gpu = [(128, 4096, 14336), (16, 6144, 4096), (1, 28672, 4096)]
    return _rows(library, progress, on_gpu if library.on_gpu else [(16, 768, 512), (1, 2048, 512)], memory_bound=True)


def _rows(library: Library, progress: Progress, shapes: Sequence[Shape], memory_bound: bool = False) -> Iterator[Row]:
    for shape in shapes:
        progress(case := " x ".join(map(str, shape)))
        yield _row(library, case, *shape, memory_bound)


def _row(library: Library, case: str, m: int, n: int, k: int, memory_bound: bool) -> Row:
    sets = input_sets(library, case, lambda: (library.normal(m, k), library.normal(n, k, scale=k**-0.5).T))
    (a, b), out = sets[0], library.unwritten(m, n)
    kernel = _load_kernel(a, b, out)
    memory = _extra_memory(library.torch, a, b, out) if isinstance(library, PyTorch) and library.on_gpu else None
    microseconds, errors = contest(library, case, matmul, {library.product_name: library.mm}, sets)
    seconds = microseconds[OURS] / 1e6
    if memory_bound:
        return Row(case, microseconds, errors, None, (a.nbytes + b.nbytes + out.nbytes) / seconds, memory, kernel)
    return Row(case, microseconds, errors, 2 * m * n * k / seconds, None, memory, kernel)


def _load_kernel(a: Any, b: Any, out: Any) -> str:
    """Names the product's kernel, and loads it without a launch, so that its code does not count as working memory."""
    kernel = select(arguments := GemmArguments(a, b, out))
    if arguments.out.device.kind == "cuda":
        for compiled in kernel.compile(arguments)._loaded:
            compiled.function_on(arguments.out.device)
    return kernel.metadata.name


def _extra_memory(torch: Any, a: Any, b: Any, out: Any) -> Memory:
    """Measured over the first call of a shape, because a workspace that is kept would not show in a later one."""
    device = driver.Device(0)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    allocated, free = torch.cuda.memory_allocated(), device.free_memory
    matmul(a, b, out=out)
    torch.cuda.synchronize()
    return Memory(torch.cuda.max_memory_allocated() - allocated, free - device.free_memory)
