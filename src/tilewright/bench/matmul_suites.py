"""The suites of matmuls: their shapes on a GPU, smaller ones for the host, and their targets."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from tilewright.base.options import overridden
from tilewright.bench.libraries import Library, host_library
from tilewright.bench.matmuls import GemmProblem, measure
from tilewright.bench.results import Progress, Row, Target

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
