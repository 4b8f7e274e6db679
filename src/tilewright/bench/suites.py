"""The suites, by name."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright import driver
from tilewright.base.errors import ArgumentError
from tilewright.bench import (
    attention,
    bandwidth,
    convolution,
    first_call,
    gated,
    generation,
    generators,
    grouped,
    head,
    host_cost,
    jax_suite,
    matmuls,
    models,
    quantized,
    races,
    selection,
    steps,
    triton_launch,
)
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.children import ChildError
from tilewright.bench.libraries import Library
from tilewright.bench.matmuls import GemmProblem
from tilewright.bench.results import Outcome, Row, Target, geometric_means

_RACED_ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Suite(NamedTuple):
    """A named set of cases. If `averaged`, they have a geometric mean, whose target on a GPU is `least`.

    If `cases` names them, `measure` takes some of those as `chosen`. `needs` are the packages that it must have.
    """

    name: str
    summary: str
    measure: Callable[..., Iterator[Row]]
    averaged: bool = False
    least: float | None = None
    cases: Sequence[str] = ()
    needs: Sequence[str] = ()
    gpu_only: bool = False

    def lack(self) -> str | None:
        """Returns why the suite cannot run on this machine, if it cannot."""
        if self.gpu_only and not driver.device_count():
            return f"the suite {self.name} needs a GPU"
        if missing := [name for name in self.needs if importlib.util.find_spec(name) is None]:
            return f"the suite {self.name} needs {' and '.join(missing)}; run: pip install {' '.join(missing)}"
        return None

    def outcome(self, library: Library, show: Callable[[str | Row], None]) -> Outcome:
        """Shows each case as it begins, then its row. A wrong result, a crash or a lack of memory ends the suite."""
        rows: list[Row] = []
        if lack := self.lack():
            return Outcome(self.summary, rows, skipped=lack)
        try:
            for row in self.measure(library, show):
                rows.append(row)
                show(row)
        except (WrongResultError, ChildError) as error:
            return Outcome(self.summary, rows, failure=str(error))
        except (library.out_of_memory, MemoryError):
            failure = "the device has too little free memory for the inputs and their float64 check"
            return Outcome(self.summary, rows, failure=failure)
        means = geometric_means(rows) if self.averaged else {}
        target = Target.of_mean(means, self.least) if means and self.least and library.on_gpu else None
        return Outcome(self.summary, rows, means, target)


def _large(name: str, formula: str, layout: str) -> Suite:
    summary = f"{formula}, M x N x K, large enough to fill the device"
    return Suite(name, summary, matmuls.large(layout), True, 1.02)


def _on_gpu(name: str, summary: str, measure: Callable[..., Iterator[Row]], cases: Iterable[str]) -> Suite:
    return Suite(name, summary, measure, cases=tuple(cases), needs=("torch",), gpu_only=True)


SUITES = {
    suite.name: suite
    for suite in (
        _large("large", "x @ w.T", "nt"),
        _large("large-nn", "a @ b", "nn"),
        _large("large-tn", "a.T @ b", "tn"),
        Suite("middle", "x @ w.T, M x N x K, with few or ragged tiles", matmuls.middle, True, 0.98),
        Suite("decode", "x @ w.T, M x N x K, with few rows", matmuls.decode, True, 1.00),
        Suite("models", "layers of published models, M x N x K", matmuls.models, True, 0.98),
        Suite("head", "GPT-2's head and its gradients, M x N x K, with an odd vocabulary", matmuls.head),
        Suite("swiglu", "swiglu(x @ w.T), M x N x K, beside mm, chunk, silu and mul", matmuls.swiglu),
        Suite("batched", "q @ k.mT, M x N x K", matmuls.batched),
        Suite("float32", "x @ w.T, M x N x K, without TF32", matmuls.float32, gpu_only=True),
        Suite("ampere", "x @ w.T, M x N x K, forced onto cp.async and mma.sync", matmuls.ampere, gpu_only=True),
        Suite("cpu", "x @ w.T, M x N x K, in float32 on all the host's cores", matmuls.cpu),
        Suite("fused", "gelu(x @ w.T + bias), M x N x K, through an epilogue", matmuls.fused),
        Suite("fp8", "x @ w.T, M x N x K, in FP8 with scales", quantized.fp8, needs=("torch",)),
        Suite("int8", "x @ w.T, M x N x K, in int8", quantized.int8, needs=("torch",)),
        Suite("weights", "x @ w.T, M x N x K, with few rows and quantized weights", quantized.weights),
        Suite("grouped", "a matmul for each group of rows, M x N x K", grouped.grouped, needs=("torch",)),
        Suite("conv", "3 x 3 convolutions, channels last", convolution.convolution, needs=("torch",)),
        _on_gpu("attention", "each pass, B x H/Hkv x S x D", attention.usual, attention.USUAL),
        _on_gpu("attention-odd", "each pass, with odd lengths and heads", attention.unusual, attention.UNUSUAL),
        _on_gpu("attention-masks", f"both passes, {attention.MASKED}", attention.masks, attention.MASKS),
        _on_gpu("attention-decode", "one query, B x H/Hkv x T x D", attention.decode, attention.DECODE_CASES),
        _on_gpu("gated", "both passes of an MLP with gate=, tokens x hidden x inner", gated.gated_mlps, gated.CASES),
        _on_gpu(
            "linear-cross-entropy", "a head and its loss, both passes, rows x V x D", head.head, map(str, head.CASES)
        ),
        Suite(
            "jax",
            "both passes under jax.jit",
            jax_suite.under_jit,
            cases=jax_suite.CASES,
            needs=("jax", "jax_tvm_ffi"),
            gpu_only=True,
        ),
        Suite(
            "bandwidth",
            "memory-bound operators; copy is a plain copy of as many bytes",
            bandwidth.bandwidth,
            cases=tuple(bandwidth.CASES),
        ),
        Suite("topk", "the largest of each row, in float32", selection.topk, needs=("torch",)),
        Suite("sample", "a token from each row of float32 logits", selection.sample, needs=models.NEEDS),
        Suite("host", "the host's time for a call on small arrays that change", host_cost.host),
        Suite("catalogue", "the host's time to find a kernel and to run it, checks included", host_cost.catalog),
        Suite(
            "triton",
            "the host's time to launch a Triton kernel",
            triton_launch.triton_launch,
            needs=("triton",),
            gpu_only=True,
        ),
        Suite("tensor-map", "the host's time to make a descriptor, checks included", host_cost.descriptors),
        Suite("first-call", "a new process's import, and its first gelu(x @ w.T + bias)", first_call.first_call),
        Suite("takeover", "the host's time for a small torch.add, taken over", host_cost.takeover, needs=("torch",)),
        Suite("steps", "Hugging Face models, taken over", steps.steps, cases=tuple(steps.SPEEDS), needs=models.NEEDS),
        Suite(
            "optimize",
            "Hugging Face models under optimize_, beside each layer and the loss compiled",
            races.races,
            cases=tuple(races.CASES),
            needs=models.NEEDS,
        ),
        Suite(
            "generate",
            "generate under optimize_, for each new token, prefill included; weights is the time to read them once",
            generation.generation,
            cases=tuple(generators.CASES),
            needs=models.NEEDS,
        ),
        Suite(
            "first-step",
            "the time that the takeover and optimize_ add to a model's first step in a new process",
            first_call.first_step,
            cases=first_call.CASES,
            needs=models.NEEDS,
        ),
    )
}


def suite_of(problems: Sequence[GemmProblem]) -> Suite:
    """Returns a suite of the user's own shapes."""
    on_gpu = driver.device_count() > 0
    memory = driver.Device(0).total_memory if on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for problem in problems:
        if (dtype := problem.dtype or ("bfloat16" if on_gpu else "float32")) not in _RACED_ITEMSIZES:
            raise ArgumentError(f"{problem}: the peer races only in {', '.join(_RACED_ITEMSIZES)}")
        m, n, k = problem[:3]
        if (needed := 2 * problem.batches * (m * k + k * n + m * n) * _RACED_ITEMSIZES[dtype]) > memory:
            raise ArgumentError(
                f"{problem}: two sets of its arrays take {needed / 2**30:.0f} GiB, "
                f"and the device has {memory / 2**30:.0f} GiB"
            )
    return Suite("shapes", "a @ b, M x N x K", functools.partial(matmuls.rows, problems=problems), True)


def suites_named(names: Sequence[str]) -> list[Suite]:
    """Returns the named suites, each once."""
    for name in names:
        if name not in SUITES:
            raise ArgumentError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    return [SUITES[name] for name in dict.fromkeys(names)]


def narrowed(suites: Sequence[Suite], words: Sequence[str]) -> list[Suite]:
    """Narrows the suites to the cases whose names contain one of `words`, and drops those that have none."""
    if not (cases := [case for suite in suites for case in suite.cases]):
        able = ", ".join(name for name, suite in SUITES.items() if suite.cases)
        raise ArgumentError(f"--case chooses among the cases of these suites only: {able}")
    chosen = matching(cases, words)
    kept = [suite for suite in suites if chosen.intersection(suite.cases)]
    return [suite._replace(measure=functools.partial(suite.measure, chosen=chosen)) for suite in kept]


def matching(cases: Sequence[str], words: Sequence[str]) -> set[str]:
    """Returns the cases whose names contain one of `words`, in either letter case. Each word must find one."""
    found: set[str] = set()
    for word in words:
        if not (some := [case for case in cases if word.lower() in case.lower()]):
            known = ", ".join(map(repr, dict.fromkeys(cases)))
            raise ArgumentError(f"no case has {word!r} in its name; the cases are {known}")
        found.update(some)
    return found
