// The values of one call, as the launcher reads them.
//
// The key holds all that planning may depend on: each array's dtype, device, shape, strides, alignment and
// writability, each scalar's type, and the distance between arrays that share memory. So a hit is also the check.
// Where the values of integers matter too, the plan has a Range for each.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <vector>

#include "packed_array.h"
#include "plan.h"

namespace tilewright {

namespace ffi = tvm::ffi;

inline constexpr uint64_t kVectorBytes = 16;
inline constexpr int kRegularBytes = 1 << 30;
inline constexpr int kOrdinaryAddressBits = 41;

struct Value {
  uint64_t word;                // This is an array's address, or a scalar's bits.
  uint64_t start = 0, end = 0;  // An array spans these bytes.
  size_t in_key = 0;            // An array's PackedArray lies here; it is 0 for a scalar.
};

class Call {
 public:
  std::string key;
  std::vector<Value> values;

  // Returns false if no plan takes some value's type. Addresses aligned to more than `alignment_bits` are alike.
  bool Read(ffi::PackedArgs arguments, int alignment_bits) {
    alignment_bits_ = alignment_bits;
    key.clear();
    values.clear();
    cuda_device_ = -1;
    apart_ = true;
    for (int i = 0; i < arguments.size(); ++i)
      if (!ReadValue(arguments[i])) return false;
    for (size_t i = 0; i < values.size(); ++i)
      for (size_t j = 0; j < i; ++j)
        if (values[i].start < values[j].end && values[j].start < values[i].end) {
          const uint64_t pair[] = {i, j, values[i].word - values[j].word};
          Append(pair, 3);
          apart_ = false;
        }
    return true;
  }

  // Returns an explicit handle, or else the stream that TVM-FFI took from the arrays' library.
  void* Stream(ffi::AnyView given) const {
    if (auto handle = given.as<int64_t>()) return reinterpret_cast<void*>(*handle);
    return TVMFFIEnvGetStream(kDLCUDA, cuda_device_);
  }

  // Returns whether all arrays are `IsRegular`, then each one's address, dtype code, bits, rank, shape and strides, so
  // that Python need not ask. It is empty unless the arrays lie apart on one device, each at an ordinary address
  // that is aligned to its elements.
  ffi::Bytes Describe() const {
    std::vector<int64_t> numbers{true};
    int64_t place = -1;
    for (const Value& value : values) {
      if (!value.in_key) continue;
      PackedArray array;
      std::memcpy(&array, &key[value.in_key], sizeof array);
      const int64_t here = int64_t(array.device_type) << 32 | array.device_id;
      if (!apart_ || (place >= 0 && here != place) || array.rank > kMaxRank || array.bits < 8 ||
          value.word % (array.bits / 8) || int(std::bit_width(value.word)) < kOrdinaryAddressBits)
        return {};
      place = here;
      numbers.insert(numbers.end(), {int64_t(value.word), array.code, array.bits, array.rank});
      numbers.resize(numbers.size() + 2 * array.rank);
      std::memcpy(numbers.data() + numbers.size() - 2 * array.rank, &key[value.in_key + sizeof array], 16 * array.rank);
      const int64_t* shape = numbers.data() + numbers.size() - 2 * array.rank;
      numbers[0] &= IsRegular(value, array.rank, array.bits / 8, shape, shape + array.rank);
    }
    return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
  }

  bool IsWithin(const Range& range) const {
    const Value& value = values[range.slot];
    if (!value.in_key) return range.least <= int64_t(value.word) && int64_t(value.word) <= range.most;
    const UnpackedArray array(&key[value.in_key]);
    const int64_t count = array.header.rank ? array.shape()[0] : 1, stride = array.header.rank ? array.strides()[0] : 0;
    const int bytes = array.header.bits / 8, spare_bits = array.header.code == kDLInt ? 64 - array.header.bits : 0;
    for (int64_t i = 0, least = range.least; i < count; ++i) {
      int64_t element = 0;
      std::memcpy(&element, reinterpret_cast<const char*>(value.word) + i * stride * bytes, bytes);
      element = element << spare_bits >> spare_bits;
      if (element < least || element > range.most || (element < 0 && array.header.code != kDLInt)) return false;
      least = element;
    }
    return true;
  }

 private:
  // A regular array is not empty, is under a gigabyte, and has whole, aligned vectors along one of its last two axes.
  static bool IsRegular(const Value& value, int rank, int itemsize, const int64_t* shape, const int64_t* strides) {
    int contiguous = 0;
    for (int axis = 0; axis < rank; ++axis) {
      if (strides[axis] < 0 || shape[axis] < 1) return false;
      if (shape[axis] == 1) continue;
      const bool is_unit = strides[axis] == 1 && axis >= rank - 2;
      if (strides[axis] == 0 || (is_unit ? shape[axis] : strides[axis]) * itemsize % kVectorBytes) return false;
      contiguous += is_unit;
    }
    const bool small = std::all_of(strides, strides + rank, [](int64_t stride) { return stride < kRegularBytes; });
    return contiguous == 1 && small && value.word % kVectorBytes == 0 && value.end - value.start < kRegularBytes;
  }

  template <class T>
  void Append(const T* items, size_t count) {
    key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
  }

  bool ReadValue(ffi::AnyView value) {
    const TVMFFIAny raw = value.CopyToTVMFFIAny();
    if (raw.type_index <= kTVMFFIFloat) {  // none, int, bool or float
      key.push_back(char(raw.type_index));
      values.push_back({raw.v_uint64});
      return true;
    }
    if (raw.type_index == kTVMFFITensor) {
      const DLTensor& t = *TVMFFITensorGetDLTensorPtr(raw.v_obj);
      if (t.dtype.lanes != 1 || (t.ndim > 0 && !t.strides)) return false;
      const uint64_t address = reinterpret_cast<uint64_t>(t.data) + t.byte_offset;
      ReadArray({address, t.device.device_type, t.device.device_id, t.ndim, t.dtype.code, t.dtype.bits, 0, 0}, t.shape,
                t.strides);
      return true;
    }
    if (auto bytes = value.try_cast<ffi::Bytes>()) {
      const UnpackedArray array(bytes->data());
      ReadArray(array.header, array.shape(), array.strides());
      return true;
    }
    return false;
  }

  void ReadArray(PackedArray array, const int64_t* shape, const int64_t* strides) {
    Value value{array.address, array.address, array.address + array.bits / 8};
    bool empty = false;
    for (int axis = 0; axis < array.rank; ++axis) {
      empty |= shape[axis] == 0;
      (strides[axis] < 0 ? value.start : value.end) += (shape[axis] - 1) * strides[axis] * (array.bits / 8);
    }
    values.push_back(empty ? Value{array.address} : value);
    if (array.device_type == kDLCUDA && cuda_device_ < 0) cuda_device_ = array.device_id;
    // A view into storage that has been freed has only its offset for an address, and must not pass for a live one.
    const int magnitude = std::min<int>(std::bit_width(array.address), kOrdinaryAddressBits);
    const int alignment = std::min(std::countr_zero(array.address), alignment_bits_);
    array.address = array.address % kVectorBytes | alignment << 8 | magnitude << 16;
    key.push_back('A');
    values.back().in_key = key.size();
    Append(&array, 1);
    Append(shape, array.rank);
    Append(strides, array.rank);
  }

  int cuda_device_ = -1, alignment_bits_ = 0;
  bool apart_ = true;
};

}  // namespace tilewright
