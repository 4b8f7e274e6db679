// The few driver calls of a warm launch. libcuda is opened on first use, so the library loads without it.
#pragma once

#include "plan.h"

namespace tilewright {

// Makes a device's primary context current for its lifetime, unless the thread already has a context of that device.
// That may be a green context or the caller's own, whose default stream is not the primary context's.
class ContextScope {
 public:
  explicit ContextScope(uint64_t primary);
  ~ContextScope();
  int status() const { return status_; }

 private:
  void* previous_ = nullptr;
  bool switched_ = false;
  int status_ = 0;
};

// Each returns a CUresult.
int ReplaceAddress(void* tensor_map, uint64_t address);
int LaunchOnCuda(const Launch& launch, void** parameters, void* stream);

}  // namespace tilewright
