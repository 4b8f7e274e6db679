// What a kernel compiled for the host and the launcher agree on.
#ifndef TILEWRIGHT_HOST_ABI
#define TILEWRIGHT_HOST_ABI

namespace tw {

using u64 = unsigned long long;

enum Scope : int { WARP, BLOCK, CLUSTER };

struct Thread;

struct Services {
  // Waits for `count` threads, or for all of the scope if that is 0. A block has 16 barriers.
  void (*sync)(Thread*, Scope, int barrier, int count);
  // Offers a value to the warp, waits for it, and returns what each lane offered.
  const u64* (*exchange)(Thread*, u64);
  void (*flush)();
};

struct Thread {
  int thread[3], block[3], grid[3];
  int rank;  // within the block
  char* shared;
  const Services* services;
};

using Entry = void (*)(const void* parameters, Thread*);

}  // namespace tw

#endif
