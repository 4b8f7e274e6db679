// A launch with everything decided but the arrays' addresses and the scalars. runtime/plans.py writes these bytes:
// a Launch, its patches, the 32-bit offset of each parameter, and the parameters.
#pragma once

#include <cstdint>

namespace tilewright {

inline constexpr uint32_t kMaxParameterBytes = 4096, kMaxParameters = 256;

enum class Backend : uint32_t { kNothing, kCuda, kHost, kSimulator, kRanges };

struct Launch {
  uint64_t function;
  uint64_t context;  // The simulator keeps its seed and its size here.
  Backend backend;
  uint32_t block[3];
  uint32_t cluster[3];
  uint32_t shared_bytes;
  uint32_t stack_bytes;      // Each fiber on the host has this much, or 0 if no thread ever waits for another.
  uint32_t pdl;     // This asks for programmatic dependent launch: the kernel waits for the previous one.
  uint32_t parameter_count;  // It is 0 if the kernel takes one structure.
  uint32_t patch_count;
  uint32_t grid[3];
  uint32_t next;  // The next launch lies this many bytes on, or 0 if there is none.
};

enum class PatchKind : uint32_t { kPointer, kTensorMap, kBool, kInt64, kFloat64, kInt32, kFloat32, kBackwards };

// Copies something from the call's value number `slot` to `offset` in the parameters. kBackwards is the launcher's own.
struct Patch {
  PatchKind kind;
  uint32_t offset;
  uint64_t slot;
  uint64_t address;  // The view lay here when the plan was made; the table rebases it on the array's address.
};

// The parameters of a kRanges launch, which comes first and runs nothing. The plan serves only calls whose value
// number `slot` lies in the range: a scalar's bits, or a host array of at most one axis whose integers never decrease.
struct Range {
  uint64_t slot;
  int64_t least, most;
};

}  // namespace tilewright
