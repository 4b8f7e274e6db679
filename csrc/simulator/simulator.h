// Runs a GPU kernel that was compiled for the host, with a model of the Hopper features that it uses.
#pragma once

#include <string>
#include <vector>

#include "../plan.h"

namespace tilewright::simulator {

// The bytes that an array argument spans.
struct Region {
  uint64_t start, end;
};

// Returns the report of the first fault, or nothing. The low half of `launch.context` seeds the order of threads and
// copies, and the high half counts the multiprocessors.
std::string Simulate(const Launch& launch, const void* parameters, const std::vector<Region>& regions);

}  // namespace tilewright::simulator
