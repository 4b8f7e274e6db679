// The warm call: finds the plan that was made for values like these, patches them in, and launches it.

#include <pthread.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "call.h"
#include "loaded_plan.h"

namespace tilewright {
namespace {

constexpr size_t kCapacity = 4096;

// One lock serves all tables, so that a fork can hold it and the child never inherits it locked.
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

// Makes two functions over a new table. Both return what `Plan::Run` does.
//   run(stream, *values) returns `Call::Describe` if it has no plan for such values, or None if it cannot read them.
//   add(plan, outcome, stream, *values) stores a plan and runs it.
ffi::Array<ffi::Function> MakeTable(int alignment_bits) {
  const auto table = std::make_shared<Table>();
  const auto run = [table, alignment_bits](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(1), alignment_bits)) return;
    const auto plan = table->Find(call.key);
    *result = plan && plan->Serves(call) ? plan->Run(call, arguments[0]) : ffi::Any(call.Describe());
  };
  const auto add = [table, alignment_bits](ffi::PackedArgs arguments, ffi::Any* result) {
    Call& call = this_call;
    if (!call.Read(arguments.Slice(3), alignment_bits))
      TVM_FFI_THROW(TypeError) << "the launcher cannot read one of the values";
    const auto bytes = arguments[0].cast<ffi::Bytes>();
    const auto plan = std::make_shared<const Plan>(std::string_view(bytes.data(), bytes.size()), arguments[1], call);
    *result = plan->Run(call, arguments[2]);
    table->Insert(call.key, plan);
  };
  return {ffi::Function::FromPacked(run), ffi::Function::FromPacked(add)};
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_table, MakeTable);

}  // namespace tilewright
