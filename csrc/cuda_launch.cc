#include "cuda_launch.h"

#include <dlfcn.h>

namespace tilewright {
namespace {

constexpr int kErrorNotFound = 500;
constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {  // CUlaunchAttribute
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  bool complete = library != nullptr;
  int (*get_context)(void**) = Find<decltype(get_context)>("cuCtxGetCurrent");
  int (*set_context)(void*) = Find<decltype(set_context)>("cuCtxSetCurrent");
  int (*get_device)(int*) = Find<decltype(get_device)>("cuCtxGetDevice");
  int (*replace_address)(void*, uint64_t) = Find<decltype(replace_address)>("cuTensorMapReplaceAddress");
  int (*launch)(const LaunchConfig*, uint64_t, void**, void**) = Find<decltype(launch)>("cuLaunchKernelEx");

  template <class Function>
  Function Find(const char* name) {
    void* symbol = library ? dlsym(library, name) : nullptr;
    complete = complete && symbol;
    return reinterpret_cast<Function>(symbol);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// Returns the ordinal of the current context's device, or -1 if the thread has no context.
int CurrentDevice() {
  int device;
  return driver().get_device(&device) == 0 ? device : -1;
}

}  // namespace

ContextScope::ContextScope(uint64_t primary) {
  void* wanted = reinterpret_cast<void*>(primary);
  status_ = driver().complete ? driver().get_context(&previous_) : kErrorNotFound;
  if (status_ != 0 || previous_ == wanted) return;
  const int callers_device = CurrentDevice();
  status_ = driver().set_context(wanted);
  switched_ = status_ == 0 && CurrentDevice() != callers_device;
  if (status_ == 0 && !switched_) status_ = driver().set_context(previous_);
}

ContextScope::~ContextScope() {
  if (switched_) driver().set_context(previous_);
}

int ReplaceAddress(void* tensor_map, uint64_t address) { return driver().replace_address(tensor_map, address); }

int LaunchOnCuda(const Launch& launch, void** parameters, void* stream) {
  LaunchAttribute early{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{{launch.grid[0], launch.grid[1], launch.grid[2]},
                            {launch.block[0], launch.block[1], launch.block[2]},
                            launch.shared_bytes,
                            stream,
                            &early,
                            launch.pdl};
  return driver().launch(&config, launch.function, parameters, nullptr);
}

}  // namespace tilewright
