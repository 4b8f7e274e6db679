"""The suites, by name."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewright.base.errors import ArgumentError
from tilewright.bench import (
    bandwidth,
    catalogue_cost,
    descriptors,
    epilogues,
    first_call,
    host_cost,
    product_suites,
    triton_launch,
)
from tilewright.bench.libraries import Library
from tilewright.bench.products import Product
from tilewright.bench.results import Progress, Row

_RACED_DTYPES = ("bfloat16", "float16", "float32")


class Suite(NamedTuple):
    """`averaged` says that the cases are alike enough for a geometric mean, whose target on a GPU is `least`."""

    name: str
    summary: str
    measure: Callable[[Library, Progress], Iterator[Row]]
    averaged: bool = False
    least: float | None = None


def _large(name: str, formula: str, layout: str) -> Suite:
    summary = f"{formula}, M x N x K, large enough to fill the device"
    return Suite(name, summary, functools.partial(product_suites.large, layout), True, 1.02)


SUITES = {
    suite.name: suite
    for suite in (
        _large("large", "x @ w.T", "nt"),
        _large("large-nn", "a @ b", "nn"),
        _large("large-tn", "a.T @ b", "tn"),
        Suite("middle", "x @ w.T, M x N x K, with few or ragged tiles", product_suites.middle, True, 0.98),
        Suite("decode", "x @ w.T, M x N x K, with few rows", product_suites.decode, True, 1.00),
        Suite("models", "layers of published models, M x N x K", product_suites.models, True, 0.98),
        Suite("head", "GPT-2's head and its gradients, M x N x K, with an odd vocabulary", product_suites.head),
        Suite("swiglu", "swiglu(x @ w.T), M x N x K, beside mm, chunk, silu and mul", product_suites.swiglu),
        Suite("batched", "q @ k.mT, M x N x K", product_suites.batched),
        Suite("float32", "x @ w.T, M x N x K, without TF32; needs a GPU", product_suites.float32),
        Suite("ampere", "x @ w.T, M x N x K, forced onto cp.async and mma.sync; needs a GPU", product_suites.ampere),
        Suite("cpu", "x @ w.T, M x N x K, in float32 on all the host's cores", product_suites.cpu),
        Suite("fused", "gelu(x @ w.T + bias), M x N x K, through an epilogue", epilogues.fused),
        Suite("bandwidth", "memory-bound operators; copy is a plain copy of as many bytes", bandwidth.bandwidth),
        Suite("host", "the host's time for a call on small arrays that change", host_cost.host),
        Suite("catalogue", "the host's time to find a kernel and to run it, checks included", catalogue_cost.catalogue),
        Suite(
            "triton", "the host's time to launch a Triton kernel; needs a GPU and Triton", triton_launch.triton_launch
        ),
        Suite("tensor-map", "the host's time to make a descriptor, checks included", descriptors.descriptors),
        Suite("first-call", "gelu(x @ w.T + bias) as the first call of a new process", first_call.first_call),
    )
}


def suite_of(products: Sequence[Product]) -> Suite:
    """A suite of the user's own shapes."""
    for product in products:
        if product.dtype not in (None, *_RACED_DTYPES):
            raise ArgumentError(f"{product}: the peer races only in {', '.join(_RACED_DTYPES)}")
    return Suite("shapes", "a @ b, M x N x K", functools.partial(product_suites.rows, products=products), True)


def suites_named(names: Sequence[str]) -> list[Suite]:
    """These suites, each once."""
    for name in names:
        if name not in SUITES:
            raise ArgumentError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    return [SUITES[name] for name in dict.fromkeys(names)]
