"""The suite of what launching a Triton kernel costs the host, through the catalog and through Triton."""

import operator
from collections.abc import Iterator
from typing import Any, Self

import tilewright as tw
from tilewright.arrays.view import View
from tilewright.bench import host_cost, timing
from tilewright.bench.libraries import Library
from tilewright.bench.results import Progress, Row
from tilewright.bench.timing import Contestant
from tilewright.catalog import Launch, TritonKernel

PEER = "Triton"
LAUNCH_COST = 0.5  # this is a share of the peer's time

_BLOCK, _BLOCKS = 1024, 16


class _Add(TritonKernel[tw.ElementwiseArguments]):
    operation, implements = tw.ElementwiseArguments, operator.add

    @classmethod
    def generate_kernels(cls, args: tw.ElementwiseArguments) -> Iterator[Self]:
        vector = tw.TensorAttributes(args.out.dtype, (1,), alignment=16)
        yield cls(tw.KernelMetadata("triton_add", cls, dict.fromkeys(args.operands, vector)))

    def compile(self, args: tw.ElementwiseArguments) -> tw.Artifact:
        from tilewright.bench.triton_add import add

        return self.build(args, add, divisibility={"n": 16})  # Triton specializes it so for these sizes

    def launch(self, args: tw.ElementwiseArguments, workspace: View | None) -> Launch:
        (n,) = args.out.shape
        return Launch(args.a, args.b, args.out, n, _BLOCK, grid=(n + _BLOCK - 1) // _BLOCK)


def triton_launch(library: Library, progress: Progress) -> Iterator[Row]:
    from tilewright.bench.triton_add import add

    n, grid, sum_of = _BLOCK * _BLOCKS, (_BLOCKS,), tw.elementwise(operator.add)

    def peer(a: Any, b: Any, c: Any) -> Any:
        add[grid](a, b, c, n, _BLOCK)
        return c

    for case, prebuilt in (("kernel.run(args)", True), ("elementwise(add)(a, b, out=c)", False)):
        progress(case)
        library.seed(case)
        sets = [(library.normal(n), library.normal(n), library.unwritten(n)) for _ in range(host_cost.BURST)]
        built = [(tw.ElementwiseArguments(*arrays),) for arrays in sets]
        (kernel,) = _Add.generate_kernels(built[0][0])

        def through_operator(a: Any, b: Any, c: Any, kernel: _Add = kernel) -> Any:
            return sum_of(a, b, out=c, kernel=kernel)

        ours: Contestant = kernel.run if prebuilt else through_operator
        our_sets: timing.InputSets = built if prebuilt else sets
        yield host_cost.race(library, case, ours, our_sets, peer, sets, LAUNCH_COST if prebuilt else None, PEER)
