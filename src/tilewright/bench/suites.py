"""The suites, by name."""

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
    products,
    triton_launch,
)
from tilewright.bench.libraries import Library
from tilewright.bench.results import Progress, Row


class Suite(NamedTuple):
    """`averaged` says that the cases are alike enough for a geometric mean."""

    name: str
    summary: str
    measure: Callable[[Library, Progress], Iterator[Row]]
    averaged: bool = False


SUITES = {
    suite.name: suite
    for suite in (
        Suite("large", "x @ w.T, M x N x K, large enough to fill the device", products.large, averaged=True),
        Suite("middle", "x @ w.T, M x N x K, with few or ragged tiles", products.middle, averaged=True),
        Suite("decode", "x @ w.T, M x N x K, with few rows", products.decode, averaged=True),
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


def suites_named(names: Sequence[str]) -> list[Suite]:
    """These suites, each once. No names means all."""
    for name in names:
        if name not in SUITES:
            raise ArgumentError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    return [SUITES[name] for name in dict.fromkeys(names or SUITES)]
