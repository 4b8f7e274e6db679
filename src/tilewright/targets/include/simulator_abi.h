// The operations that a simulated kernel hands to the simulator, each with its operands in order.
// "Address" is a 32-bit shared-memory address, and "pointer" a host pointer.
#ifndef TILEWRIGHT_SIMULATOR_ABI
#define TILEWRIGHT_SIMULATOR_ABI

namespace tw {

enum Operation : int {
  ACCESS,                     // pointer, bytes, alignment, Access
  OUT_OF_BOUNDS,              // tensor's name, index, lanes, size
  FENCE_PROXY_ASYNC,          //
  MBARRIER_INIT,              // address, arrivals
  MBARRIER_ARRIVE,            // address, cluster rank if it is another block's
  MBARRIER_ARRIVE_EXPECTING,  // address, bytes
  MBARRIER_WAIT,              // address, parity
  CP_ASYNC,                   // address, pointer, bytes, bytes to read
  CP_ASYNC_COMMIT,            //
  CP_ASYNC_WAIT,              // groups that may stay pending
  TMA_LOAD,                   // address, map, barrier's address, multicast mask or -1, coordinates, im2col offsets
  TMA_STORE,                  // address, map, coordinates
  TMA_STORE_COMMIT,           //
  TMA_STORE_WAIT,             // groups that may stay pending
  LDMATRIX,                   // address, transpose, count, pointer to the fragments
  STMATRIX,                   // address, transpose, fragments
  MMA,                        // accumulators, Element, 4 fragments of A, 2 of B
  WGMMA,                      // accumulators, Element, N, accumulate, transpose A, transpose B, B, A or its 4 fragments
  WGMMA_FENCE,                //
  WGMMA_COMMIT,               //
  WGMMA_WAIT,                 // groups that may stay pending
  TMA_REDUCE_ADD,             // Element, address, map, coordinates
  BULK_LOAD,                  // address, pointer, bytes, barrier's address
  BULK_STORE,                 // address, pointer, bytes, Element if it adds
  ACQUIRE,                    // pointer
  RELEASE,                    // pointer
  WGMMA_FRAGMENT,             // pointer to a register that the latest WGMMA reads
  RELEASE_REGISTERS,          // budget, budget at entry
  CLAIM_REGISTERS,            // budget, budget at entry
};

enum Element : int { BFLOAT16, FLOAT16, FLOAT32, FLOAT8_E4M3FN, FLOAT8_E5M2, INT8, UINT32, UINT64, FLOAT64 };

}  // namespace tw

#endif
