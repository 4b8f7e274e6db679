"""A kernel in CUDA C++ that takes one of Tilewright's tensor maps. It needs a Hopper GPU, and only NumPy beside."""

import sys

import numpy as np

import tilewright as tw
from tilewright import driver

SOURCE = r"""
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

extern "C" __global__ void column_sums(const __grid_constant__ TensorMap map, int top, float* sums) {
  __shared__ alignas(128) float tile[8][32];
  __shared__ unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" :: "r"(done) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" :: "r"(done) : "memory");
    // PTX takes the coordinates innermost first.
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {0, %2}], [%3];"
                 :: "r"(to), "l"(&map), "r"(top), "r"(done) : "memory");
  }
  __syncthreads();
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra AGAIN;}"
               :: "r"(done) : "memory");
  float sum = 0;
  for (int row = 0; row < 8; ++row) sum += tile[row][threadIdx.x];
  sums[threadIdx.x] = sum;
}
"""


def main() -> None:
    if not driver.device_count() or driver.Device(0).compute_capability < (9, 0):
        sys.exit("This example needs a Hopper GPU.")
    # Pinned memory is a NumPy array here, and within the GPU's reach.
    x = np.asarray(driver.Buffer(64 * 32 * 4, kind="pinned")).view(np.float32).reshape(64, 32)
    x[:] = np.arange(x.size).reshape(x.shape)
    sums = driver.Buffer(32 * 4)

    function = driver.Module.from_source(SOURCE).function("column_sums")
    function.launch(tw.tensor_map(x, (8, 32)), 16, sums, grid=1, block=32)
    assert np.array_equal(np.frombuffer(sums.read(), np.float32), x[16:24].sum(0))
    print(f"The sums are right, from a kernel of {function.registers} registers.")


if __name__ == "__main__":
    main()
