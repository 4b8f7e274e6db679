"""Checks and times one matmul beside the library's own."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilewright import driver
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import EAGER, OURS, Memory, Row
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.ops.matmul.dense import matmul

_FEW_ROWS = 128  # up to here, reading the operands sets the pace


class GemmProblem(NamedTuple):
    """A matmul. `layout` has a letter for each operand: n is row-major, t transposed. `dtype` None is the library's."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    name: str = ""
    batches: int = 1
    dtype: str | None = None

    def __str__(self) -> str:
        sizes = (f"{self.batches} of " if self.batches > 1 else "") + f"{self.m} x {self.n} x {self.k}"
        return ", ".join(
            filter(None, (self.name, sizes, "" if self.layout == "nt" else self.layout.upper(), self.dtype))
        )

    @property
    def batch(self) -> tuple[int, ...]:
        return (self.batches,) if self.batches > 1 else ()

    def operands(self, library: Library) -> tuple[Any, Any]:
        """Returns random operands, scaled so that the result is of order one."""

        def matrix(letter: str, rows: int, columns: int, scale: float) -> Any:
            if letter == "t":
                return library.normal(*self.batch, columns, rows, scale=scale).mT
            return library.normal(*self.batch, rows, columns, scale=scale)

        return matrix(self.layout[0], self.m, self.k, 1.0), matrix(self.layout[1], self.k, self.n, self.k**-0.5)


def measure(library: Library, problem: GemmProblem, *, swiglu: bool = False, kernel: str | None = None) -> Row:
    """Checks and times the problem. `kernel` names one to use in place of the catalog's choice."""
    library, case, activation = library.with_dtype(problem.dtype), str(problem), "swiglu" if swiglu else None
    ours = functools.partial(matmul, activation=activation, kernel=kernel)
    peers = {EAGER: lambda a, b: library.swiglu(a @ b)} if swiglu else {library.blas_name: operator.matmul}
    sets = input_sets(library, case, lambda: problem.operands(library))
    (a, b), out = sets[0], library.unwritten(*problem.batch, problem.m, problem.n // 2 if swiglu else problem.n)
    name, memory = _load_kernel(GemmArguments(a, b, out, activation=activation), kernel), None
    if isinstance(library, PyTorch) and library.on_gpu:
        memory = _extra_memory(library.torch, lambda: ours(a, b, out=out))
    microseconds, errors = contest(library, case, ours, peers, sets, by_rows=True)
    row, seconds = Row(case, microseconds, errors, extra_memory=memory, kernel=name), microseconds[OURS] / 1e6
    if min(problem.m, problem.n) <= _FEW_ROWS:
        return replace(row, bytes_per_second=(a.nbytes + b.nbytes + out.nbytes) / seconds)
    return replace(row, flops_per_second=2 * problem.batches * problem.m * problem.n * problem.k / seconds)


def _load_kernel(arguments: GemmArguments, wanted: str | None) -> str:
    """Names the matmul's kernel, and loads it without a launch, so that its code does not count as working memory."""
    kernel = select(arguments, wanted)
    if arguments.out.device.kind == "cuda":
        for compiled in kernel.compile(arguments).live_form or ():
            compiled.function_on(arguments.out.device)
    return kernel.metadata.name


def _extra_memory(torch: Any, call: Callable[[], Any]) -> Memory:
    """Measures the first call of a shape, because a workspace that is kept would not show in a later one."""
    device = driver.Device(0)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    allocated, free = torch.cuda.memory_allocated(), device.free_memory
    call()
    torch.cuda.synchronize()
    return Memory(torch.cuda.max_memory_allocated() - allocated, free - device.free_memory)
