// Stacks that take turns on one thread. A switch saves only the registers that a call must preserve.
#pragma once

#include <cstddef>

namespace tilewright {

// Saves the running fiber's stack pointer in `*from`, and resumes the one at `to`.
extern "C" void tilewright_switch(void** from, void* to);

// Returns a stack pointer whose first resumption calls `entry(argument)`. `entry` must never return.
void* PrepareFiber(char* stack_top, void (*entry)(void*), void* argument);

// Address space that is committed only as it is touched, and kept for the next launch.
class Arena {
 public:
  ~Arena();
  char* Reserve(size_t bytes);  // The result is page-aligned, or null if there is no room.

 private:
  char* start_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace tilewright
