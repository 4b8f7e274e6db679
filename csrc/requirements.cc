// The launcher's own check of an operand, for a caller that skips the catalog's. catalog/metadata.py words the fault.

#include <cstring>

#include "packed_array.h"

namespace tilewright {
namespace {

struct Requirement {
  int32_t code, bits, rank, unit_axis, divisibility, alignment;
};

// A fault on an axis is reported as kStride plus the axis.
enum Fault : int { kNone, kDtype, kRank, kAlignment, kStride };

}  // namespace

extern "C" __attribute__((visibility("default"))) int tilewright_first_fault(const char* packed, const char* wanted) {
  const UnpackedArray array(packed);
  Requirement requirement;
  std::memcpy(&requirement, wanted, sizeof requirement);
  if (array.header.code != requirement.code || array.header.bits != requirement.bits) return kDtype;
  if (array.header.rank != requirement.rank) return kRank;
  for (int axis = 0; axis < requirement.rank; ++axis) {
    const int64_t stride = array.strides()[axis];
    if (array.shape()[axis] > 1 && (axis == requirement.unit_axis ? stride != 1 : stride % requirement.divisibility))
      return kStride + axis;
  }
  return array.header.address % requirement.alignment ? kAlignment : kNone;
}

}  // namespace tilewright
