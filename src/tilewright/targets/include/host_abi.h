// What a kernel compiled for the host and the launcher agree on.
#ifndef TILEWRIGHT_HOST_ABI
#define TILEWRIGHT_HOST_ABI

namespace tw {

using u64 = unsigned long long;

// Where shared addresses start, as on a GPU whose first kilobyte is reserved.
constexpr int SHARED_WINDOW = 1024;

enum Scope : int { WARP, BLOCK, CLUSTER };
enum Access : unsigned char { READ, WRITE, UPDATE, POLL };  // The last two are atomic, and POLL only reads.

struct Thread;

struct Services {
  // Waits for `count` threads, or for all of the scope if that is 0. A block has 16 barriers.
  void (*sync)(Thread*, Scope, int barrier, int count);
  // Offers a value to the warp, waits for it, and returns what each lane offered.
  const u64* (*exchange)(Thread*, u64);
  void (*flush)();
  // Only the simulator has this: see simulator_abi.h.
  void (*execute)(Thread*, int operation, const long long* operands, int count);
  // Counts the thread's warp among the `count` threads of one of the block's barriers, and goes on.
  void (*arrive)(Thread*, int barrier, int count);
  // Lets the cluster's other threads run.
  void (*yield)(Thread*);
};

struct Thread {
  int thread[3], block[3], grid[3];
  int rank;  // within the block
  char* shared;
  const Services* services;
  long long shared_span;  // from one block's shared memory to the next one's in the cluster
  const char* file;       // the Python line being run, for the simulator's reports
  int line;
};

using Entry = void (*)(const void* parameters, Thread*);

}  // namespace tw

#endif
