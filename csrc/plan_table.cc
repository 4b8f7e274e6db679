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
#include "simulator/simulator.h"

namespace tilewright {
namespace {

namespace ffi = tvm::ffi;

constexpr size_t kCapacity = 4096;
constexpr uint64_t kAlignmentClass = 16;
constexpr int kOrdinaryAddressBits = 38;

// How runtime/dispatch.py passes an array that TVM-FFI cannot read. The shape and the strides follow.
struct PackedArray {
  uint64_t address;
  int32_t device_type, device_id, rank;
  uint8_t code, bits, readonly, unused;
};

struct Value {
  uint64_t word;                // an array's address, or a scalar's bits
  uint64_t start = 0, end = 0;  // the bytes that an array spans
};

class Call {
 public:
  std::string key;
  std::vector<Value> values;

  // False if some value is of a type that no plan takes.
  bool Read(ffi::PackedArgs arguments) {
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
      PackedArray array;
      std::memcpy(&array, bytes->data(), sizeof array);
      numbers_.resize(2 * array.rank + 1);
      std::memcpy(numbers_.data(), bytes->data() + sizeof array, 2 * array.rank * sizeof(int64_t));
      ReadArray(array, numbers_.data(), numbers_.data() + array.rank);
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
    array.address = array.address % kAlignmentClass + magnitude * kAlignmentClass;
    key.push_back('A');
    Append(&array, 1);
    Append(shape, array.rank);
    Append(strides, array.rank);
  }

  std::vector<int64_t> numbers_;
  int cuda_device_ = -1;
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
    if (status == 0)
      status = context ? LaunchOnCuda(launch_, parameters, call.Stream(stream)) : LaunchOnHost(launch_, parameters);
    return status ? ffi::Any(status) : outcome_;
  }

 private:
  static int Apply(const Patch& patch, uint64_t word, char* field) {
    if (patch.kind == PatchKind::kPointer || patch.kind == PatchKind::kTensorMap) word += patch.address;
    if (patch.kind == PatchKind::kTensorMap) return ReplaceAddress(field, word);
    std::memcpy(field, &word, patch.kind == PatchKind::kBool ? 1 : sizeof word);
    return 0;
  }

  ffi::Any outcome_;
  Launch launch_{};
  std::vector<Patch> patches_;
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
ffi::Array<ffi::Function> MakeTable() {
  const auto table = std::make_shared<Table>();
  const auto run = [table](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(1))) return;
    if (const auto plan = table->Find(call.key)) *result = plan->Run(call, arguments[0]);
  };
  const auto add = [table](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(3))) TVM_FFI_THROW(TypeError) << "the launcher cannot read one of the values";
    const auto plan = std::make_shared<const Plan>(arguments[0].cast<ffi::Bytes>(), arguments[1], call);
    *result = plan->Run(call, arguments[2]);
    table->Insert(call.key, plan);
  };
  return {ffi::Function::FromPacked(run), ffi::Function::FromPacked(add)};
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_table, MakeTable);

}  // namespace tilewright
