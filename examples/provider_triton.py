"""Adds a Triton kernel to the catalog. It runs on the GPU if there is one, or else in Triton's interpreter."""

import operator
import os

import torch

import tilewright as tw
from tilewright import catalog

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # this must precede the import of Triton

import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


@catalog.register
class Add(catalog.TritonKernel):
    operation, implements = tw.ElementwiseArguments, operator.add

    @classmethod
    def generate_kernels(cls, args):
        vector = tw.TensorAttributes("float32", stride=(1,), alignment=16)
        yield cls(tw.KernelMetadata("triton_add", cls, {"a": vector, "b": vector, "out": vector}))

    def compile(self, args):
        return self.build(args, add, num_warps=4)

    def launch(self, args, workspace):
        (n,) = args.out.shape
        return catalog.Launch(args.a, args.b, args.out, n, BLOCK, grid=triton.cdiv(n, BLOCK))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, out = (torch.randn(3000, device=device) for _ in range(3))
    chosen = tw.explain(tw.ElementwiseArguments(x, y, out)).chosen
    assert isinstance(chosen, Add)
    assert torch.equal(tw.elementwise(operator.add)(x, y), x + y)
    print(f"tw.elementwise chose {chosen.metadata.name} on {device}, and the sum is right.")
