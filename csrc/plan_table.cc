// The warm call: finds the plan that was made for values like these, patches them in, and launches it.
//
// The key holds all that planning may depend on: each array's dtype, device, shape, strides, alignment and
// writability, each scalar's type, and the distance between arrays that share memory. So a hit is also the check.

#include <pthread.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <bit>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda_launch.h"
#include "host_launch.h"
#include "packed_array.h"
#include "simulator/simulator.h"

namespace tilewright {
namespace {

namespace ffi = tvm::ffi;

constexpr size_t kCapacity = 4096;
constexpr uint64_t kVectorBytes = 16;
constexpr int kOrdinaryAddressBits = 38;

struct Value {
  uint64_t word;                // an array's address, or a scalar's bits
  uint64_t start = 0, end = 0;  // the bytes that an array spans
};

class Call {
 public:
  std::string key;
  std::vector<Value> values;

  // False if some value is of a type that no plan takes. Addresses aligned to more than `alignment_bits` are alike.
  bool Read(ffi::PackedArgs arguments, int alignment_bits) {
    alignment_bits_ = alignment_bits;
    key.clear();
    values.clear();
    cuda_device_ = -1;
    for (int i = 0; i < arguments.size(); ++i)
      if (!ReadValue(arguments[i])) return false;
    for (size_t i = 0; i < values.size(); ++i)
      for (size_t j = 0; j < i; ++j)
        if (values[i].start < values[j].end && values[j].start < values[i].end) {
          const uint64_t pair[] = {i, j, values[i].word - values[j].word};
          Append(pair, 3);
        }
    return true;
  }

  // An explicit handle, or else the stream that TVM-FFI took from the arrays' library.
  void* Stream(ffi::AnyView given) const {
    if (auto handle = given.as<int64_t>()) return reinterpret_cast<void*>(*handle);
    return TVMFFIEnvGetStream(kDLCUDA, cuda_device_);
  }

 private:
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
    Append(&array, 1);
    Append(shape, array.rank);
    Append(strides, array.rank);
  }

  int cuda_device_ = -1, alignment_bits_ = 0;
};

class Plan {
 public:
  Plan(const ffi::Bytes& bytes, ffi::Any outcome, const Call& call) : outcome_(std::move(outcome)) {
    if (bytes.size() == 0) return;
    const char* cursor = bytes.data();
    std::memcpy(&launch_, cursor, sizeof launch_);
    cursor += sizeof launch_;
    patches_.resize(launch_.patch_count);
    for (Patch& patch : patches_) {
      std::memcpy(&patch, cursor, sizeof patch);
      cursor += sizeof patch;
      patch.address -= call.values.at(patch.slot).word;
    }
    TVM_FFI_ICHECK_LE(launch_.parameter_count, kMaxParameters);
    offsets_.resize(std::max(launch_.parameter_count, 1u));
    std::memcpy(offsets_.data(), cursor, launch_.parameter_count * sizeof(uint32_t));
    cursor += launch_.parameter_count * sizeof(uint32_t);
    parameters_.assign(cursor, bytes.data() + bytes.size());
    TVM_FFI_ICHECK_LE(parameters_.size(), kMaxParameterBytes);
  }

  // The plan's outcome, or the status of a launch that failed, or the simulator's report.
  ffi::Any Run(const Call& call, ffi::AnyView stream) const {
    if (launch_.backend == Backend::kNothing) return outcome_;
    std::optional<ContextScope> context;
    int status = launch_.backend == Backend::kCuda ? context.emplace(launch_.context).status() : 0;
    alignas(128) char parameters[kMaxParameterBytes];
    std::memcpy(parameters, parameters_.data(), parameters_.size());
    for (auto patch = patches_.begin(); patch != patches_.end() && status == 0; ++patch)
      status = Apply(*patch, call.values[patch->slot].word, parameters + patch->offset);
    if (launch_.backend == Backend::kSimulator) {
      std::vector<simulator::Region> regions;
      for (const Value& value : call.values) regions.push_back({value.start, value.end});
      const std::string report = simulator::Simulate(launch_, parameters, regions);
      return report.empty() ? outcome_ : ffi::Any(ffi::Bytes(report));
    }
    void* starts[kMaxParameters];
    for (size_t i = 0; i < offsets_.size(); ++i) starts[i] = parameters + offsets_[i];
    if (status == 0)
      status = context ? LaunchOnCuda(launch_, starts, call.Stream(stream)) : LaunchOnHost(launch_, parameters);
    return status ? ffi::Any(status) : outcome_;
  }

 private:
  static int Apply(const Patch& patch, uint64_t word, char* field) {
    if (patch.kind == PatchKind::kPointer || patch.kind == PatchKind::kTensorMap) word += patch.address;
    if (patch.kind == PatchKind::kTensorMap) return ReplaceAddress(field, word);
    if (patch.kind == PatchKind::kFloat32) word = std::bit_cast<uint32_t>(float(std::bit_cast<double>(word)));
    std::memcpy(field, &word, patch.kind == PatchKind::kBool ? 1 : patch.kind >= PatchKind::kInt32 ? 4 : 8);
    return 0;
  }

  ffi::Any outcome_;
  Launch launch_{};
  std::vector<Patch> patches_;
  std::vector<uint32_t> offsets_;
  std::string parameters_;
};

// One lock for all tables, so that a fork can hold it and the child never inherits it locked.
std::mutex tables_mutex;
const int kForkHook =
    pthread_atfork([] { tables_mutex.lock(); }, [] { tables_mutex.unlock(); }, [] { tables_mutex.unlock(); });

// A plan's outcome is a Python object, whose release takes the GIL: no plan may be destroyed under the lock.
class Table {
 public:
  std::shared_ptr<const Plan> Find(const std::string& key) const {
    std::lock_guard lock(tables_mutex);
    const auto found = plans_.find(key);
    return found == plans_.end() ? nullptr : found->second;
  }

  void Insert(const std::string& key, std::shared_ptr<const Plan> plan) {
    decltype(plans_) evicted;
    std::lock_guard lock(tables_mutex);
    if (plans_.size() >= kCapacity) plans_.swap(evicted);
    plans_[key].swap(plan);
  }

 private:
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans_;
};

thread_local Call this_call;

// Two functions over a new table. Both return what `Plan::Run` does.
//   run(stream, *values) returns None if it has no plan for such values.
//   add(plan, outcome, stream, *values) stores a plan and runs it.
ffi::Array<ffi::Function> MakeTable(int alignment_bits) {
  const auto table = std::make_shared<Table>();
  const auto run = [table, alignment_bits](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(1), alignment_bits)) return;
    if (const auto plan = table->Find(call.key)) *result = plan->Run(call, arguments[0]);
  };
  const auto add = [table, alignment_bits](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(3), alignment_bits))
      TVM_FFI_THROW(TypeError) << "the launcher cannot read one of the values";
    const auto plan = std::make_shared<const Plan>(arguments[0].cast<ffi::Bytes>(), arguments[1], call);
    *result = plan->Run(call, arguments[2]);
    table->Insert(call.key, plan);
  };
  return {ffi::Function::FromPacked(run), ffi::Function::FromPacked(add)};
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_table, MakeTable);

}  // namespace tilewright
