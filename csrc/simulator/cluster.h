// The state of one simulated cluster. Its methods are defined by topic in the files beside this one.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <span>
#include <sstream>

#include "../fiber.h"
#include "../geometry.h"
#include "shadow.h"
#include "simulator.h"
#include "simulator_abi.h"

namespace tilewright::simulator {

inline constexpr int kWarpSize = 32, kWarpgroupSize = 128;

using Operands = std::span<const long long>;

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Ends the simulation.
struct Fault {
  std::string report;
};

// A thread's asynchronous work of one kind. Nothing in it takes effect until the thread waits for its group.
struct Queue {
  int agent = -1;
  uint32_t committed = 0;
  struct Work {
    uint32_t group;
    Touch origin;
    std::function<void()> finish;
  };
  std::deque<Work> pending;
};

// Registers that a wgmma in flight writes or reads.
struct Held {
  uint64_t start, end;
  Touch wgmma;  // Its epoch is its group.
};

class Cluster;
struct Block;

struct Fiber : tw::Thread {
  Cluster* cluster;
  Block* home;
  int number;  // This numbers it within the cluster, and is also its agent.
  void* stack;
  char* stack_top;
  Clock clock;
  Queue copies, stores, wgmmas;
  std::vector<Held> held;
  int budget;  // This is 0 until it releases or claims registers.
  Operands operands;  // These belong to the collective operation that it waits in.
  tw::u64 offered[kWarpSize];
  std::function<std::string()> awaited;  // This says what it waits for, and is empty while it can run.
  std::array<std::pair<uint64_t, uint64_t>, 4> polled;  // These are its latest pointers, and what lay there.
  bool has_fenced_registers, finished;
};

// A place where threads meet: a barrier, or an instruction that a warp or a warpgroup runs together.
struct Meeting {
  std::vector<Fiber*> waiting;
  size_t members = 0;   // This many threads of its scope have not returned.
  size_t expected = 0;  // It waits for this many, or for all if that is 0.
  size_t passed = 0;    // This many have arrived and gone on.
  const char* name = "";
  Clock gathered;
  std::function<void()> action;
};

struct MBarrier {
  int agent;
  long long arrivals, missing;
  long long expected = 0, started = 0, landed = 0;  // These count the bytes of this phase.
  uint32_t phase = 0;                               // This many phases have ended.
  Clock gathered, released;
  Touch announcement;  // This operation last changed the byte counts.
  std::vector<Fiber*> waiting;
};

struct Block {
  char* memory;
  Shadow shadow;
  std::span<Fiber> fibers;
  Meeting named[16];
  std::vector<Meeting> warps, warpgroups;
  std::map<size_t, MBarrier> barriers;  // The key is the offset.
  std::map<int, Touch> visits;          // This has the latest access or arrival by each thread of another block.
  Epochs outlived;                      // The threads that have returned had seen these.
  long long spare_registers;
  std::vector<Fiber*> claiming;
  bool has_ended() const { return named[0].members == 0; }
};

// What the clusters of a launch share.
struct Grid {
  const Launch& launch;
  const void* parameters;
  const std::vector<Region>& regions;
  std::mt19937_64 random;
  int idle_polls = 0;  // This many accesses in a row, by any thread, found what it had found there before.
};

class Cluster {
 public:
  explicit Cluster(Grid& grid);

  // scheduler.cc
  void Populate(uint64_t number);
  bool Run();  // Returns false if it stopped to wait for another cluster, and must be run again.

 private:
  static void Start(void* fiber);
  template <class Action>
  static void Guarded(tw::Thread* thread, Action action);
  static const tw::Services kServices;
  void Execute(Fiber&, tw::Operation, Operands);
  void Finish(Fiber&);
  void Suspend(Fiber&, std::function<std::string()> awaited);
  void Wake(std::vector<Fiber*>& fibers);
  void Yield(Fiber&);
  void LandOne();
  void Meet(Fiber&, Meeting&, const char* name, size_t expected, std::function<void()> action = {});
  void Enter(Fiber&, Meeting&, const char* name, size_t expected);
  void ReleaseIfFull(Meeting&);
  void Sync(Fiber&, tw::Scope, int barrier, int count);
  Meeting& NamedBarrier(Fiber&, int barrier);
  void ArriveNamed(Fiber&, int barrier, int count);
  void Together(Fiber&, int threads, const char* name, Operands, std::function<void(std::span<Fiber>)> action);
  void Release(Fiber&, Clock& into);
  Touch Enqueue(Fiber&, Queue&, tw::Access, Engine, std::function<void()> finish);
  void Drain(Fiber&, Queue&, long long pending);

  // reports.cc
  std::string Name(const Fiber&) const;
  std::string Describe(const Touch&) const;
  [[noreturn]] void Fail(const Touch&, const char* kind, const std::string& detail) const;
  [[noreturn]] void Fail(const Fiber&, const char* kind, const std::string& detail) const;
  [[noreturn]] void FailOnConflict(const Touch&, const Conflict&) const;
  [[noreturn]] void FailOnDeadlock() const;

  // memory.cc
  static Touch TouchBy(const Fiber&, tw::Access, Engine = Engine::kThread);
  void Access(Fiber&, Operands);
  void RequireProgress(Fiber&, uint64_t pointer, size_t bytes, tw::Access);
  void RequireGlobal(const Fiber&, const void* pointer, size_t bytes, size_t alignment) const;
  size_t SharedOffset(const Fiber&, long long address, size_t bytes, size_t alignment) const;
  void Record(Block&, size_t offset, size_t bytes, const Touch&, const Clock&);
  Block& Peer(const Fiber&, long long rank);
  Block& Visit(const Fiber&, long long rank);
  void RequireVisitsOver(const Block&) const;
  void CpAsync(Fiber&, Operands);

  // mbarrier.cc
  void InitBarrier(Fiber&, long long address, long long arrivals);
  MBarrier& BarrierAt(Fiber&, Block&, long long address);
  void Arrive(Fiber&, Block&, long long address, long long bytes);
  void WaitOnBarrier(Fiber&, long long address, long long parity);
  void Settle(MBarrier&);
  void RequireBytesBalanced(const MBarrier&) const;

  // tma.cc
  struct Transfer;
  Transfer Walk(const Fiber&, long long address, long long map, Operands position);
  Transfer Stretch(const Fiber&, long long address, long long pointer, long long bytes);
  void Load(Fiber&, Transfer, long long barrier_address, long long multicast);
  void Store(Fiber&, Transfer, std::optional<tw::Element> summed);
  void TmaLoad(Fiber&, Operands);
  void TmaStore(Fiber&, Operands, std::optional<tw::Element> summed);
  void BulkLoad(Fiber&, Operands);
  void BulkStore(Fiber&, Operands);

  // matrices.cc
  void MoveMatrices(Fiber&, Operands, tw::Access);
  void Mma(Fiber&, Operands);
  void Wgmma(Fiber&, Operands);

  // registers.cc
  void Hold(Fiber&, uint64_t pointer, size_t bytes, tw::Access);
  void WaitForWgmma(Fiber&, long long pending);
  void RequireNotInFlight(const Fiber&, uint64_t pointer, size_t bytes, tw::Access) const;
  void SetBudget(Fiber&, bool claims, int budget, int entry);

  Grid& grid_;
  const Launch& launch_;
  const Geometry geometry_;
  Arena shared_arena_, stack_arena_;
  size_t shared_span_;
  std::vector<Fiber> fibers_;
  std::vector<Block> blocks_;
  Meeting everyone_;
  int agents_ = 0;
  int idle_polls_ = 0;  // This counts the grid's idle polls since this cluster last began to run.
  std::map<uint64_t, Clock> released_;  // For each word, this has what a thread that acquires it comes to see.
  std::vector<Fiber*> ready_;
  std::vector<std::function<void()>> in_flight_;  // These TMA loads land only when no thread can go on.
  void* scheduler_ = nullptr;
  std::optional<Fault> fault_;
};

// Returns where a byte at a shared-memory address lies under a swizzle of `span` bytes. A span of 16 is no swizzle.
inline size_t Swizzled(size_t address, size_t span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

}  // namespace tilewright::simulator
