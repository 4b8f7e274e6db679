"""The suites of matmuls: how one is checked and timed beside the library's own, and their shapes and targets."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilewright import driver
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.options import overridden
from tilewright.bench.contest import bytes_of, contest, input_sets
from tilewright.bench.libraries import Library, PyTorch, host_library
from tilewright.bench.results import EAGER, Memory, Progress, Row, Target
from tilewright.bench.timing import Contestant
from tilewright.bench.user import with_gelu, with_gelu_tanh
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.ops.matmul.dense import linear, matmul

Measure = Callable[[Library, Progress], Iterator[Row]]
_FEW_ROWS = 128  # up to here, reading the operands sets the pace
SWIGLU, RESIDUAL = "SwiGLU", "bias and residual"


class GemmProblem(NamedTuple):
    """A matmul. `layout` has a letter for each operand: n is row-major, t transposed. `dtype` None is the library's."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    name: str = ""
    batches: int = 1
    dtype: str | None = None
    form: str = ""  # It may be `SWIGLU` or `RESIDUAL`.

    def __str__(self) -> str:
        sizes = (f"{self.batches} of " if self.batches > 1 else "") + f"{self.m} x {self.n} x {self.k}"
        layout = "" if self.layout == "nt" else self.layout.upper()
        return ", ".join(filter(None, (self.name, sizes, layout, self.dtype, self.form)))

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
    if problem.form == RESIDUAL:
        return _measure_with_residual(library.with_dtype(problem.dtype), problem)
    swiglu = swiglu or problem.form == SWIGLU
    library, case, activation = library.with_dtype(problem.dtype), str(problem), "swiglu" if swiglu else None
    ours = functools.partial(matmul, activation=activation, kernel=kernel)
    peers = {EAGER: lambda a, b: library.swiglu(a @ b)} if swiglu else {library.blas_name: operator.matmul}
    if problem.form:  # A fused form is also held to the library's bare matmul.
        peers[library.blas_name] = operator.matmul
    sets = input_sets(library, case, lambda: problem.operands(library))
    (a, b), out = sets[0], library.unwritten(*problem.batch, problem.m, problem.n // 2 if swiglu else problem.n)
    name, memory = _load_kernel(GemmArguments(a, b, out, activation=activation), kernel), None
    if isinstance(library, PyTorch) and library.on_gpu:
        memory = _extra_memory(library.torch, lambda: ours(a, b, out=out))
    microseconds, errors = contest(library, case, ours, peers, sets, by_rows=True)
    nbytes = bytes_of(a, b, out) if min(problem.m, problem.n) <= _FEW_ROWS else None
    row = Row(case, microseconds, errors, extra_memory=memory, kernel=name)
    return row.rated(2 * problem.batches * problem.m * problem.n * problem.k, nbytes)


def _measure_with_residual(library: Library, problem: GemmProblem) -> Row:
    m, n, k = problem[:3]

    def ours(x: Any, weight: Any, bias: Any, residual: Any) -> Any:
        return linear(x, weight, bias, epilogue=operator.add, epilogue_args=(residual,))

    peers = {EAGER: lambda x, weight, bias, residual: library.linear(x, weight, bias) + residual}
    peers[library.blas_name] = lambda x, weight, bias, residual: x @ weight.T
    sets = input_sets(library, case := str(problem), lambda: (*library.layer(m, n, k), library.normal(m, n)))
    return Row(case, *contest(library, case, ours, peers, sets)).rated(2 * m * n * k, bytes_of(*sets[0]))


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
        row = measure(library, problem, **how).aiming_at(least if library.on_gpu else None)
        if lean and row.target and (memory := row.extra_memory):
            row = replace(row, target=row.target & Target("no memory", max(memory.pytorch, memory.driver) <= 0))
        yield row


def _suite(on_gpu: Sequence[GemmProblem], on_host: Sequence[GemmProblem], least: float, **how: Any) -> Measure:
    return lambda library, progress: rows(library, progress, on_gpu if library.on_gpu else on_host, least, **how)


def _sized(*shapes: tuple[int, int, int], **fields: Any) -> list[GemmProblem]:
    return [GemmProblem(*shape, **fields) for shape in shapes]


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
_MIDDLE = _sized((1024, 1024, 1024), (2048, 2048, 2048), (3000, 5000, 2008), (512, 4096, 4096))
_DECODE = [
    *_sized((128, 4096, 14336), (16, 6144, 4096), (1, 28672, 4096)),
    *_sized((1, 28672, 4096), (16, 28672, 4096), form=SWIGLU),
    *_sized((1, 4096, 14336), (16, 4096, 4096), form=RESIDUAL),
]
_SMALL_DECODE = [
    *_sized((16, 768, 512), (1, 2048, 512)),
    *(GemmProblem(1, 512, 256, form=x) for x in (SWIGLU, RESIDUAL)),
]

middle = _suite(_MIDDLE, _sized((192, 256, 256), (300, 500, 200)), 0.90)
decode = _suite(_DECODE, _SMALL_DECODE, 0.95)
models = _suite(_MODELS, _SMALL_MODELS, 0.90)
swiglu = _suite(_sized((4096, 28672, 4096)), _sized((256, 896, 256)), 1.08, lean=True, swiglu=True)
batched = _suite(_sized((1024, 1024, 128), batches=64), _sized((192, 192, 64), batches=8), 0.95)
ampere = _suite(_sized((4096, 4096, 4096)), (), 0.55, kernel="ampere_128x256")


def large(layout: str) -> Measure:
    on_host = _sized((512, 512, 512), (384, 1536, 384), layout=layout)
    return _suite(_sized(*_LARGE, layout=layout), on_host, 0.96, lean=True)


def head(library: Library, progress: Progress) -> Iterator[Row]:
    tokens, words, width = (16384, 50257, 768) if library.on_gpu else (256, 1001, 192)
    yield from rows(library, progress, [GemmProblem(tokens, words, width, name="X @ W.T")], 4.5)
    gradients = GemmProblem(tokens, width, words, "nn", "dY @ W"), GemmProblem(words, width, tokens, "tn", "dY.T @ X")
    yield from rows(library, progress, gradients, 3.0)


def float32(library: Library, progress: Progress) -> Iterator[Row]:
    with overridden(allow_tf32=False):
        yield from rows(library, progress, [GemmProblem(4096, 4096, 4096, dtype="float32")], 0.85)


def cpu(_: Library, progress: Progress) -> Iterator[Row]:
    host = host_library()
    with host.on_every_core():
        (row,) = rows(host, progress, [GemmProblem(1024, 1024, 1024)])
    yield row.aiming_at(0.6)


def layer_shape(library: Library) -> tuple[int, int, int]:
    """Returns M, N and K of the layer."""
    return (8192, 3072, 768) if library.on_gpu else (256, 768, 192)


def eager(library: Library, tanh: bool) -> Contestant:
    """Returns the same layer from the library's own operators."""
    return lambda x, w, bias: library.gelu(library.linear(x, w, bias), tanh)


def fused(library: Library, progress: Progress) -> Iterator[Row]:
    """The suite of matmuls with a fused bias and GELU."""
    for tanh in (True, False) if isinstance(library, PyTorch) else (True,):
        progress(case := f"{'tanh' if tanh else 'erf'} GELU, {' x '.join(map(str, layer_shape(library)))}")
        yield _fused_row(library, case, tanh)


def _fused_row(library: Library, case: str, tanh: bool) -> Row:
    m, n, k = layer_shape(library)
    peers = {EAGER: eager(library, tanh)}
    if tanh and isinstance(library, PyTorch) and library.on_gpu:
        addmm = private.addmm_activation
        peers["cuBLASLt"] = lambda x, w, bias: addmm(bias, x, w.T, use_gelu=True)
    sets = input_sets(library, case, lambda: library.layer(m, n, k))
    microseconds, errors = contest(library, case, with_gelu_tanh if tanh else with_gelu, peers, sets)
    target = Target.of_speed(microseconds, EAGER, 1.30 if tanh else 1.20) if library.on_gpu else None
    if target and "cuBLASLt" in peers:
        target &= Target.of_speed(microseconds, "cuBLASLt", 1.00)
    return Row(case, microseconds, errors, target=target).rated(2 * m * n * k)
