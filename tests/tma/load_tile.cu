// Loads one tile into shared memory that starts as all ones, and writes out that memory and whether the barrier
// completed. The wait is bounded, so that a wrong byte count gives a failure and not a hang.
struct alignas(64) TensorMap { unsigned long long words[16]; };
constexpr int WORDS = 8192;

extern "C" __global__ void load_tile(const __grid_constant__ TensorMap map, unsigned* out, int rank, bool im2col,
                                     int expected_bytes, int c0, int c1, int c2, int c3) {
  __shared__ alignas(1024) unsigned tile[WORDS];
  __shared__ unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(tile), at = __cvta_generic_to_shared(&barrier);
  for (int i = threadIdx.x; i < WORDS; i += blockDim.x) tile[i] = ~0u;
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at) : "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(expected_bytes) : "memory");
#define LOAD(SHAPE, MODE, COORDINATES, OFFSETS)                                                                  \
  asm volatile("cp.async.bulk.tensor." SHAPE ".shared::cluster.global." MODE ".mbarrier::complete_tx::bytes "    \
               "[%0], [%1, " COORDINATES "], [%2]" OFFSETS ";" ::"r"(to), "l"(&map), "r"(at), "r"(c0), "r"(c1), \
               "r"(c2), "r"(c3), "h"((unsigned short)0) : "memory")
    if (im2col) LOAD("4d", "im2col", "{%3, %4, %5, %6}", ", {%7, %7}");
    else if (rank == 2) LOAD("2d", "tile", "{%3, %4}", "");
    else if (rank == 3) LOAD("3d", "tile", "{%3, %4, %5}", "");
    else LOAD("4d", "tile", "{%3, %4, %5, %6}", "");

    unsigned done = 0;
    for (long long start = clock64(); !done && clock64() - start < 200000000;)
      asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(at) : "memory");
    for (long long start = clock64(); clock64() - start < 200000;) {}  // lets any bytes beyond those expected land
    out[WORDS] = done;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < WORDS; i += blockDim.x) out[i] = tile[i];
}
