// The few driver calls of a warm launch. libcuda is opened on first use, so the library loads without it.
#pragma once

#include "plan.h"

namespace tilewright {

// Makes a context current for its lifetime. A thread that had none keeps it, as after a CUDA runtime call.
class ContextScope {
 public:
  explicit ContextScope(uint64_t context);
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
