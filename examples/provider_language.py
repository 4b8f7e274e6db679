"""Adds a kernel in Tilewright's language to the catalog. It runs on the GPU if there is one, or else on the host."""

import operator

import torch

import tilewright as tw
from tilewright import catalog, lang

THREADS = 128


@tw.kernel
def add(a: lang.Tensor, b: lang.Tensor, out: lang.Tensor) -> None:
    i = lang.block_index() * THREADS + lang.thread_index()
    if i < out.shape[0]:
        out[i] = a[i] + b[i]


@catalog.register
class Add(catalog.LanguageKernel):
    operation, implements = tw.ElementwiseArguments, operator.add

    @classmethod
    def generate_kernels(cls, args):
        vector = tw.TensorAttributes("float32", stride=(1,))
        yield cls(tw.KernelMetadata("my_add", cls, {"a": vector, "b": vector, "out": vector}))

    def compile(self, args):
        return self.build(args, add, block=THREADS)

    def launch(self, args, workspace):
        return catalog.Launch(args.a, args.b, args.out, grid=(args.out.shape[0] + THREADS - 1) // THREADS)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, out = (torch.randn(1000, device=device) for _ in range(3))
    chosen = tw.explain(tw.ElementwiseArguments(x, y, out)).chosen
    assert isinstance(chosen, Add)
    assert torch.equal(tw.elementwise(operator.add)(x, y), x + y)
    print(f"tw.elementwise chose {chosen.metadata.name} on {device}, and the sum is right.")
