"""The suites of matmuls: how one is checked and timed beside the library's own, and their shapes and targets."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilewright import driver
from tilewright.base.options import overridden
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, PyTorch, host_library
from tilewright.bench.results import EAGER, OURS, Memory, Progress, Row, Target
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


def rows(
    library: Library,
    progress: Progress,
    problems: Iterable[GemmProblem],
    least: float | None = None,
    lean: bool = False,
    **how: Any,
) -> Iterator[Row]:
    """Yields a row for each problem. On a GPU it should reach `least` and, if `lean`, take no memory but its output."""
    for problem in problems:
        progress(str(problem))
        row = measure(library, problem, **how)
        if least is not None and library.on_gpu:
            target = Target.of_speed(row.microseconds, next(iter(row.speedups)), least)
            row = replace(row, target=target.and_no(row.extra_memory) if lean and row.extra_memory else target)
        yield row


_LARGE = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 6144, 4096),
    (4096, 28672, 4096),
    (4096, 4096, 14336),
    (8192, 3072, 768),
    (8192, 768, 3072),
]
_MODELS = [
    GemmProblem(2048, 1280, 8192, name="Llama 3 70B QKV on one of 8 GPUs"),
    GemmProblem(1000, 3584, 18944, name="Qwen2.5 7B down"),
    GemmProblem(8224, 4096, 1024, name="ViT-L/14 up"),
    GemmProblem(1500, 5120, 1280, name="Whisper large up"),
    GemmProblem(4096, 576, 7168, name="DeepSeek-V3 KV down"),
    GemmProblem(300, 14336, 4096, name="Mixtral expert up"),
    GemmProblem(768, 3072, 12288, "tn", "BERT weight gradient"),
    GemmProblem(4096, 16, 4096, name="LoRA down"),
    GemmProblem(64, 3584, 3584, name="Qwen2.5 7B output, decoding"),
    GemmProblem(8, 4096, 11008, name="Llama 2 7B down, decoding"),
]
_SMALL_MODELS = [GemmProblem(197, 768, 192, name="DeiT-Ti up"), GemmProblem(4, 2304, 768, name="GPT-2 QKV, decoding")]


def large(layout: str, library: Library, progress: Progress) -> Iterator[Row]:
    shapes = _LARGE if library.on_gpu else [(512, 512, 512), (384, 1536, 384)]
    return rows(library, progress, [GemmProblem(*shape, layout) for shape in shapes], 0.96, lean=True)


def middle(library: Library, progress: Progress) -> Iterator[Row]:
    on_gpu = [(1024, 1024, 1024), (2048, 2048, 2048), (3000, 5000, 2008), (512, 4096, 4096)]
    shapes = on_gpu if library.on_gpu else [(192, 256, 256), (300, 500, 200)]
    return rows(library, progress, [GemmProblem(*shape) for shape in shapes], 0.90)


def decode(library: Library, progress: Progress) -> Iterator[Row]:
    on_gpu = [(128, 4096, 14336), (16, 6144, 4096), (1, 28672, 4096)]
    shapes = on_gpu if library.on_gpu else [(16, 768, 512), (1, 2048, 512)]
    return rows(library, progress, [GemmProblem(*shape) for shape in shapes], 0.95)


def models(library: Library, progress: Progress) -> Iterator[Row]:
    return rows(library, progress, _MODELS if library.on_gpu else _SMALL_MODELS, 0.90)


def head(library: Library, progress: Progress) -> Iterator[Row]:
    tokens, words, width = (16384, 50257, 768) if library.on_gpu else (256, 1001, 192)
    yield from rows(library, progress, [GemmProblem(tokens, words, width, name="X @ W.T")], 4.5)
    gradients = GemmProblem(tokens, width, words, "nn", "dY @ W"), GemmProblem(words, width, tokens, "tn", "dY.T @ X")
    yield from rows(library, progress, gradients, 3.0)


def swiglu(library: Library, progress: Progress) -> Iterator[Row]:
    problem = GemmProblem(4096, 28672, 4096) if library.on_gpu else GemmProblem(256, 896, 256)
    return rows(library, progress, [problem], 1.08, lean=True, swiglu=True)


def batched(library: Library, progress: Progress) -> Iterator[Row]:
    problem = GemmProblem(1024, 1024, 128, batches=64) if library.on_gpu else GemmProblem(192, 192, 64, batches=8)
    return rows(library, progress, [problem], 0.95)


def float32(library: Library, progress: Progress) -> Iterator[Row]:
    with overridden(allow_tf32=False):
        yield from rows(library, progress, [GemmProblem(4096, 4096, 4096, dtype="float32")], 0.85)


def ampere(library: Library, progress: Progress) -> Iterator[Row]:
    return rows(library, progress, [GemmProblem(4096, 4096, 4096)], 0.55, kernel="ampere_128x256")


def cpu(_: Library, progress: Progress) -> Iterator[Row]:
    host = host_library()
    with host.on_every_core():
        (row,) = rows(host, progress, [GemmProblem(1024, 1024, 1024)])
    yield replace(row, target=Target.of_speed(row.microseconds, host.blas_name, 0.6))
