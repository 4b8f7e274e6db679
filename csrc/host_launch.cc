#include "host_launch.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <vector>

#include "fiber.h"
#include "geometry.h"
#include "thread_pool.h"

namespace tilewright {
namespace {

constexpr int kWarpSize = 32, kNamedBarriers = 16;

class Cluster;

struct Fiber : tw::Thread {
  Cluster* cluster;
  void* stack;
  int block_number, warp_number;
  unsigned exchanges;
  bool finished;
};

struct Barrier {
  std::vector<Fiber*> waiting;
  int members = 0;  // This many threads of its scope have not returned.
  int passed = 0;   // This many have arrived and gone on.
};

struct Warp {
  Barrier barrier;
  tw::u64 offered[2][kWarpSize] = {};  // The two alternate, so one barrier per exchange is enough.
};

// One worker's fibers for one cluster at a time. A fiber runs until it waits or returns.
class Cluster {
 public:
  Cluster(const Launch& launch, const void* parameters)
      : launch_(launch),
        geometry_(launch),
        parameters_(parameters),
        entry_(reinterpret_cast<tw::Entry>(launch.function)) {}

  int Run(uint64_t number) {
    thread_local Arena shared_arena, stack_arena;
    const size_t shared_span = (launch_.shared_bytes + 1023) / 1024 * 1024;
    const int blocks = geometry_.cluster_blocks(), threads = geometry_.block_threads();
    char* shared = shared_arena.Reserve(shared_span * blocks);
    char* stacks = stack_arena.Reserve(size_t{launch_.stack_bytes} * blocks * threads);
    if (!shared || !stacks) return kOutOfMemory;

    const int block_warps = (threads + kWarpSize - 1) / kWarpSize;
    if (launch_.stack_bytes) {
      fibers_.resize(blocks * threads);
      warps_.resize(blocks * block_warps);
      named_.resize(blocks * kNamedBarriers);
      for (Barrier& barrier : named_) barrier.passed = 0;
    }
    for (int block = 0; block < blocks; ++block) {
      tw::Thread thread{};
      thread.shared = shared + block * shared_span, thread.shared_span = shared_span, thread.services = &kServices;
      geometry_.PlaceBlock(thread, number, block);
      for (int rank = 0; rank < threads; ++rank) {
        geometry_.PlaceThread(thread, rank);
        if (!launch_.stack_bytes) {
          entry_(parameters_, &thread);
          continue;
        }
        Fiber& fiber = fibers_[block * threads + rank];
        stacks += launch_.stack_bytes;
        fiber = {thread, this, PrepareFiber(stacks, Start, &fiber), block, block * block_warps + rank / kWarpSize,
                 0,      false};
        for (tw::Scope scope : {tw::WARP, tw::BLOCK, tw::CLUSTER}) ++BarrierOf(fiber, scope, 0).members;
        ready_.push_back(&fiber);
      }
    }
    while (!ready_.empty()) {
      Fiber* next = ready_.front();
      ready_.pop_front();
      tilewright_switch(&scheduler_, next->stack);
    }
    return everyone_.members == 0 ? kFinished : kDeadlock;
  }

 private:
  static void Start(void* argument) {
    Fiber& fiber = *static_cast<Fiber*>(argument);
    Cluster& cluster = *fiber.cluster;
    cluster.entry_(cluster.parameters_, &fiber);
    fiber.finished = true;
    for (tw::Scope scope : {tw::WARP, tw::BLOCK, tw::CLUSTER}) {
      Barrier& barrier = cluster.BarrierOf(fiber, scope, 0);
      cluster.ReleaseIfFull(barrier, --barrier.members);
    }
    tilewright_switch(&fiber.stack, cluster.scheduler_);
  }

  static void Sync(tw::Thread* thread, tw::Scope scope, int number, int count) {
    Fiber& fiber = *static_cast<Fiber*>(thread);
    Cluster& cluster = *fiber.cluster;
    Barrier& barrier = cluster.BarrierOf(fiber, scope, number);
    barrier.waiting.push_back(&fiber);
    cluster.ReleaseIfFull(barrier, count ? count : barrier.members);
    tilewright_switch(&fiber.stack, cluster.scheduler_);
  }

  static void Arrive(tw::Thread* thread, int number, int count) {
    Fiber& fiber = *static_cast<Fiber*>(thread);
    Sync(thread, tw::WARP, 0, 0);  // No lane may arrive twice before another has arrived once.
    Barrier& barrier = fiber.cluster->BarrierOf(fiber, tw::BLOCK, number);
    ++barrier.passed;
    fiber.cluster->ReleaseIfFull(barrier, count);
  }

  static void Yield(tw::Thread* thread) {
    Fiber& fiber = *static_cast<Fiber*>(thread);
    fiber.cluster->ready_.push_back(&fiber);
    tilewright_switch(&fiber.stack, fiber.cluster->scheduler_);
  }

  static const tw::u64* Exchange(tw::Thread* thread, tw::u64 value) {
    Fiber& fiber = *static_cast<Fiber*>(thread);
    Cluster& cluster = *fiber.cluster;
    tw::u64* offered = cluster.warps_[fiber.warp_number].offered[fiber.exchanges++ % 2];
    offered[fiber.rank % kWarpSize] = value;
    Sync(thread, tw::WARP, 0, 0);
    const int first = fiber.rank / kWarpSize * kWarpSize, threads = cluster.geometry_.block_threads();
    if (cluster.warps_[fiber.warp_number].barrier.members < std::min(kWarpSize, threads - first))
      for (int lane = 0; lane < kWarpSize && first + lane < threads; ++lane) {
        const Fiber& other = (&fiber)[first + lane - fiber.rank];
        if (other.finished && other.exchanges < fiber.exchanges) offered[lane] = 0;
      }
    return offered;
  }

  Barrier& BarrierOf(const Fiber& fiber, tw::Scope scope, int number) {
    if (scope == tw::WARP) return warps_[fiber.warp_number].barrier;
    return scope == tw::BLOCK ? named_[fiber.block_number * kNamedBarriers + unsigned(number) % kNamedBarriers]
                              : everyone_;
  }

  void ReleaseIfFull(Barrier& barrier, size_t count) {
    if (barrier.waiting.size() + barrier.passed < count) return;
    barrier.passed = 0;
    ready_.insert(ready_.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }

  static constexpr tw::Services kServices{Sync, Exchange, [] { std::fflush(stdout); }, nullptr, Arrive, Yield};

  const Launch& launch_;
  const Geometry geometry_;
  const void* parameters_;
  const tw::Entry entry_;
  std::vector<Fiber> fibers_;
  std::vector<Warp> warps_;
  std::vector<Barrier> named_;
  Barrier everyone_;
  std::deque<Fiber*> ready_;
  void* scheduler_ = nullptr;
};

}  // namespace

int LaunchOnHost(const Launch& launch, const void* parameters) {
  const uint64_t clusters = Geometry(launch).clusters(), batch = clusters / 1024 + 1;
  std::atomic<uint64_t> next = 0;
  std::atomic<int> status = kFinished;
  RunTogether(clusters - 1, [&] {
    Cluster cluster(launch, parameters);
    for (uint64_t first; status == kFinished && (first = next.fetch_add(batch)) < clusters;)
      for (uint64_t number = first; number < std::min(first + batch, clusters); ++number)
        if (const int result = cluster.Run(number)) {
          status = result;
          return;
        }
  });
  return status;
}

}  // namespace tilewright
