// Runs a kernel of the cpu target: clusters are shared among the processors, and their threads take turns.
#pragma once

#include "plan.h"

namespace tilewright {

// These are negative, so that no CUresult has the same value.
enum HostStatus : int { kFinished = 0, kDeadlock = -1, kOutOfMemory = -2 };

int LaunchOnHost(const Launch& launch, const void* parameters);

}  // namespace tilewright
