// Python packs an array that TVM-FFI cannot read as a header, then the shape and the strides.
#pragma once

#include <cstdint>
#include <cstring>

namespace tilewright {

inline constexpr int kMaxRank = 16;

struct PackedArray {
  uint64_t address;
  int32_t device_type, device_id, rank;
  uint8_t code, bits, readonly, unused;
};

class UnpackedArray {
 public:
  explicit UnpackedArray(const char* bytes) {
    std::memcpy(&header, bytes, sizeof header);
    std::memcpy(numbers_, bytes + sizeof header, 2 * header.rank * sizeof(int64_t));
  }
  const int64_t* shape() const { return numbers_; }
  const int64_t* strides() const { return numbers_ + header.rank; }

  PackedArray header;

 private:
  int64_t numbers_[2 * kMaxRank];
};

}  // namespace tilewright
