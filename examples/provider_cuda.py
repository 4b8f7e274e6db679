"""Adds a matmul in CUDA C++ to the catalog. Without a GPU, it is chosen and compiled but not run."""

import torch

import tilewright as tw
from tilewright import catalog

SOURCE = r"""
extern "C" __global__ void short_matmul(const float* a, const float* b, float* out, int m, int n, int k,
                                         long long a_pitch, long long b_pitch, long long out_pitch) {
  const long long index = blockIdx.x * 256ll + threadIdx.x, row = index / n, column = index % n;
  if (row >= m) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * a_pitch + i] * b[i * b_pitch + column];
  out[row * out_pitch + column] = sum;
}
"""


@catalog.register
class ShortMatmul(catalog.CudaKernel):
    operation = tw.GemmArguments

    @classmethod
    def generate_kernels(cls, args):
        rows = tw.TensorAttributes("float32", stride=(0, 1))
        yield cls(tw.KernelMetadata("short_matmul", cls, {"a": rows, "b": rows, "out": rows}, targets=("cuda",)))

    def refusal(self, args):
        return "K is more than 16" if args.k > 16 else None

    def compile(self, args):
        return self.build(args, SOURCE, "short_matmul", block=256)

    def launch(self, args, workspace):
        arrays = args.a, args.b, args.out
        pitches = [x.strides[0] for x in arrays]
        return catalog.Launch(*arrays, args.m, args.n, args.k, *pitches, grid=(args.m * args.n + 255) // 256)


if __name__ == "__main__":
    args = tw.GemmArguments(*(tw.ArraySpec(shape, "float32") for shape in ((100, 8), (8, 50), (100, 50))))
    chosen = tw.explain(args).chosen
    assert isinstance(chosen, ShortMatmul)
    print(f"tw.matmul chose {chosen.metadata.name}, which compiles to {chosen.compile(args)}.")
    if torch.cuda.is_available():
        a, b = torch.randn(100, 8), torch.randn(8, 50)
        torch.testing.assert_close(tw.matmul(a.cuda(), b.cuda()).cpu(), a @ b)
        print("The matmul is right.")
