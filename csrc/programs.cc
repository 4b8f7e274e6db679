// Replays a recorded sequence of plans on other buffers, for a compiler that owns the memory and the stream.
// runtime/programs.py writes the programs.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <cfenv>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "call.h"
#include "loaded_plan.h"

namespace tilewright {
namespace {

constexpr uint64_t kArenaAlignment = 256;

// An array among a step's values starts `offset` bytes into the buffer of that number.
struct Place {
  int64_t slot, buffer, offset;
};

struct Step {
  Plan plan;
  std::vector<Value> values;
  std::vector<Place> places;
};

struct Program {
  std::vector<Step> steps;
  std::vector<uint64_t> sizes;  // Each buffer has this many bytes.
  uint64_t alignment;           // The plans rely on this much of each buffer's address.
  bool has_arena;               // The last buffer holds the temporaries.
};

// XLA's threads flush denormals to zero. Kernels on the host must not, nor may the pool's threads inherit that mode.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

// The key is a name and a GPU's ordinal, or 0. Nothing is ever removed, since an executable may still run it.
std::mutex programs_mutex;
auto& programs = *new std::map<std::pair<std::string, int>, const Program>;

// Each step has its plan, its places, and the values that it was planned for.
void AddProgram(ffi::String name, int ordinal, ffi::Array<int64_t> sizes, int64_t alignment, bool has_arena,
                ffi::Array<ffi::Array<ffi::Any>> steps) {
  Program program{{}, {sizes.begin(), sizes.end()}, uint64_t(alignment), has_arena};
  for (const ffi::Array<ffi::Any>& step : steps) {
    const std::vector<ffi::Any> fields(step.begin(), step.end());
    const std::vector<ffi::AnyView> values(fields.begin() + 2, fields.end());
    Call call;
    TVM_FFI_ICHECK(call.Read(ffi::PackedArgs(values.data(), values.size()), 0));
    const auto plan = fields[0].cast<ffi::Bytes>(), packed = fields[1].cast<ffi::Bytes>();
    std::vector<Place> places(packed.size() / sizeof(Place));
    std::memcpy(places.data(), packed.data(), packed.size());
    program.steps.push_back({Plan({plan.data(), plan.size()}, nullptr, call), call.values, std::move(places)});
  }
  std::lock_guard lock(programs_mutex);
  programs.emplace(std::pair(std::string(name), ordinal), std::move(program));
}

const Program& FindProgram(const std::string& name, int ordinal) {
  std::lock_guard lock(programs_mutex);
  const auto found = programs.find({name, ordinal});
  if (found == programs.end())
    TVM_FFI_THROW(RuntimeError) << "Tilewright has no program " << name << " for device " << ordinal
                                << "; the function must be lowered in the process that runs it";
  return found->second;
}

// Takes a program's name in one or more pieces, and then its buffers.
void RunProgram(ffi::PackedArgs arguments, ffi::Any*) {
  std::string name;
  for (; const auto piece = arguments[0].as<ffi::String>(); arguments = arguments.Slice(1)) name += std::string(*piece);
  const auto buffer = [&](size_t number) -> const DLTensor& { return *arguments[number].cast<DLTensor*>(); };
  const DLDevice device = buffer(0).device;
  const bool on_gpu = device.device_type == kDLCUDA;
  const Program& program = FindProgram(name, on_gpu ? device.device_id : 0);
  TVM_FFI_ICHECK_EQ(size_t(arguments.size()), program.sizes.size());

  std::vector<uint64_t> addresses;
  for (size_t i = 0; i < program.sizes.size(); ++i) {
    TVM_FFI_ICHECK_EQ(ffi::GetDataSize(buffer(i)), program.sizes[i]);
    uint64_t address = reinterpret_cast<uint64_t>(buffer(i).data) + buffer(i).byte_offset;
    if (program.has_arena && i + 1 == program.sizes.size()) address += -address % kArenaAlignment;
    if (program.sizes[i] && address % program.alignment)
      TVM_FFI_THROW(ValueError) << "Tilewright needs arrays that are aligned to " << program.alignment << " bytes";
    addresses.push_back(address);
  }

  std::optional<DefaultFloatMode> float_mode;
  if (!on_gpu) float_mode.emplace();
  const int64_t stream = on_gpu ? reinterpret_cast<int64_t>(TVMFFIEnvGetStream(kDLCUDA, device.device_id)) : 0;
  Call call;
  for (const Step& step : program.steps) {
    call.values = step.values;
    for (const Place& place : step.places) {
      Value& value = call.values[place.slot];
      const uint64_t shift = addresses[place.buffer] + place.offset - value.word;
      value = {value.word + shift, value.start + shift, value.end + shift};
    }
    const ffi::Any outcome = step.plan.Run(call, stream);
    if (const auto report = outcome.try_cast<ffi::Bytes>()) TVM_FFI_THROW(RuntimeError) << std::string(*report);
    if (const auto status = outcome.as<int64_t>())
      TVM_FFI_THROW(RuntimeError) << "a launch of Tilewright's failed with " << (on_gpu ? "CUDA error " : "status ")
                                  << *status;
  }
}

ffi::Function ProgramRunner() { return ffi::Function::FromPacked(RunProgram); }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_program, AddProgram);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(program_runner, ProgramRunner);

}  // namespace tilewright
