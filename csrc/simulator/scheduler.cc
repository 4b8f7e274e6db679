// Runs a cluster's threads in a seeded order, and makes them meet.

#include <cstdio>
#include <cstring>
#include <numeric>

#include "cluster.h"

namespace tilewright::simulator {
namespace {

constexpr int kPoison = 0xFF;           // This is NaN in every float dtype, and -1 in the signed integers.
constexpr tw::u64 kAbsentLane = ~1ull;  // This is NaN in 16 bits or more, and false in a ballot.

template <class T>
T TakeAny(std::vector<T>& items, std::mt19937_64& random) {
  std::swap(items[random() % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

}  // namespace

std::string Simulate(const Launch& launch, const void* parameters, const std::vector<Region>& regions) {
  const uint64_t count = Geometry(launch).clusters();
  uint64_t step = launch.context * 2654435761 % count;  // any step prime to the count visits each cluster once
  while (std::gcd(++step, count) != 1) continue;
  try {
    Cluster cluster(launch, parameters, regions);
    for (uint64_t i = 0, number = 0; i < count; ++i, number = (number + step) % count) cluster.Run(number);
  } catch (const Fault& fault) {
    return fault.report;
  }
  return "";
}

Cluster::Cluster(const Launch& launch, const void* parameters, const std::vector<Region>& regions)
    : launch_(launch),
      geometry_(launch),
      parameters_(parameters),
      regions_(regions),
      random_(launch.context),
      shared_span_((launch.shared_bytes + 1023) / 1024 * 1024),
      blocks_(geometry_.cluster_blocks()) {}

void Cluster::Populate(uint64_t number) {
  const size_t threads = geometry_.block_threads();
  char* shared = shared_arena_.Reserve(shared_span_ * blocks_.size());
  char* stack = stack_arena_.Reserve(launch_.stack_bytes * threads * blocks_.size());
  if (!shared || !stack) throw std::bad_alloc();
  std::memset(shared, kPoison, shared_span_ * blocks_.size());
  fibers_.assign(threads * blocks_.size(), {});
  everyone_ = {};
  everyone_.members = agents_ = fibers_.size();
  for (size_t rank = 0; rank < blocks_.size(); ++rank) {
    Block& block = blocks_[rank];
    block.memory = shared + rank * shared_span_;
    block.shadow.Reset(launch_.shared_bytes);
    block.fibers = std::span(fibers_).subspan(rank * threads, threads);
    std::ranges::fill(block.named, Meeting{});
    block.warps.assign((threads + kWarpSize - 1) / kWarpSize, {});
    block.warpgroups.assign((threads + kWarpgroupSize - 1) / kWarpgroupSize, {});
    block.barriers.clear();
    block.visits.clear();
    block.outlived = {};
    for (size_t i = 0; i < threads; ++i) {
      Fiber& fiber = block.fibers[i];
      geometry_.PlaceBlock(fiber, number, rank);
      geometry_.PlaceThread(fiber, i);
      fiber.shared = block.memory, fiber.shared_span = shared_span_, fiber.services = &kServices;
      fiber.cluster = this, fiber.home = &block, fiber.number = rank * threads + i;
      fiber.stack = PrepareFiber(fiber.stack_top = stack += launch_.stack_bytes, Start, &fiber);
      fiber.clock.seen.Raise(fiber.number, 1);
      fiber.wgmmas.agent = i % kWarpgroupSize ? block.fibers[i - 1].wgmmas.agent : agents_++;
      ++block.named[0].members, ++block.warps[i / kWarpSize].members;
      ready_.push_back(&fiber);
    }
  }
}

void Cluster::Run(uint64_t number) {
  Populate(number);
  while (!ready_.empty() || !in_flight_.empty()) {
    if (ready_.empty()) {
      LandOne();
      continue;
    }
    tilewright_switch(&scheduler_, TakeAny(ready_, random_)->stack);
    if (fault_) throw *fault_;
  }
  if (everyone_.members) FailOnDeadlock();
  for (const Block& block : blocks_)
    for (const auto& [offset, barrier] : block.barriers) RequireBytesBalanced(barrier);
}

void Cluster::LandOne() { TakeAny(in_flight_, random_)(); }

// An exception cannot pass through a kernel's frames, so a fiber that fails is abandoned where it stands.
template <class Action>
void Cluster::Guarded(tw::Thread* thread, Action action) {
  Fiber& fiber = *static_cast<Fiber*>(thread);
  Cluster& cluster = *fiber.cluster;
  try {
    return action(cluster, fiber);
  } catch (const Fault& fault) {
    cluster.fault_ = fault;
  } catch (const std::bad_alloc&) {
    cluster.fault_ = Fault{"the simulator ran out of memory"};
  }
  tilewright_switch(&fiber.stack, cluster.scheduler_);
}

void Cluster::Start(void* argument) {
  Fiber& fiber = *static_cast<Fiber*>(argument);
  reinterpret_cast<tw::Entry>(fiber.cluster->launch_.function)(fiber.cluster->parameters_, &fiber);
  Guarded(&fiber, [](Cluster& cluster, Fiber& fiber) { cluster.Finish(fiber); });
  tilewright_switch(&fiber.stack, fiber.cluster->scheduler_);
}

const tw::Services Cluster::kServices{
    .sync =
        [](tw::Thread* thread, tw::Scope scope, int barrier, int count) {
          Guarded(thread, [&](Cluster& cluster, Fiber& fiber) { cluster.Sync(fiber, scope, barrier, count); });
        },
    .exchange = [](tw::Thread* thread, tw::u64 value) -> const tw::u64* {
      Guarded(thread, [&](Cluster& cluster, Fiber& fiber) {
        const long long operand = value;
        fiber.operands = {&operand, 1};
        Meeting& warp = fiber.home->warps[fiber.rank / kWarpSize];
        cluster.Meet(fiber, warp, "a shuffle or ballot", 0, [&warp] {
          tw::u64 offered[kWarpSize];
          std::ranges::fill(offered, kAbsentLane);
          for (Fiber* lane : warp.waiting) offered[lane->rank % kWarpSize] = lane->operands[0];
          for (Fiber* lane : warp.waiting) std::ranges::copy(offered, lane->offered);
        });
      });
      return static_cast<Fiber*>(thread)->offered;
    },
    .flush = [] { std::fflush(stdout); },
    .execute =
        [](tw::Thread* thread, int operation, const long long* operands, int count) {
          Guarded(thread, [&](Cluster& cluster, Fiber& fiber) {
            cluster.Execute(fiber, tw::Operation(operation), {operands, size_t(count)});
          });
        },
};

void Cluster::Execute(Fiber& fiber, tw::Operation operation, Operands x) {
  switch (operation) {
    case tw::ACCESS: return Access(fiber, x);
    case tw::OUT_OF_BOUNDS:
      Fail(fiber, "out-of-bounds access",
           Text("uses index ", x[1], x[2] > 1 ? Text(" with ", x[2], " lanes") : "", " on an axis of `",
                reinterpret_cast<const char*>(x[0]), "` whose size is ", x[3]));
    case tw::FENCE_PROXY_ASYNC:
      fiber.clock.fenced.Join(fiber.clock.seen);
      return fiber.clock.seen.Raise(fiber.number, fiber.clock.seen[fiber.number] + 1);
    case tw::MBARRIER_INIT: return InitBarrier(fiber, x[0], x[1]);
    case tw::MBARRIER_ARRIVE: return Arrive(fiber, x.size() > 1 ? Visit(fiber, x[1]) : *fiber.home, x[0], 0);
    case tw::MBARRIER_ARRIVE_EXPECTING: return Arrive(fiber, *fiber.home, x[0], x[1]);
    case tw::MBARRIER_WAIT: return WaitOnBarrier(fiber, x[0], x[1]);
    case tw::CP_ASYNC: return CpAsync(fiber, x);
    case tw::CP_ASYNC_COMMIT: return void(++fiber.copies.committed);
    case tw::CP_ASYNC_WAIT: return Drain(fiber, fiber.copies, x[0]);
    case tw::TMA_LOAD: return TmaLoad(fiber, x);
    case tw::TMA_STORE: return TmaStore(fiber, x);
    case tw::TMA_STORE_COMMIT: return void(++fiber.stores.committed);
    case tw::TMA_STORE_WAIT: return Drain(fiber, fiber.stores, x[0]);
    case tw::LDMATRIX: return MoveMatrices(fiber, x, tw::READ);
    case tw::STMATRIX: return MoveMatrices(fiber, x, tw::WRITE);
    case tw::MMA: return Mma(fiber, x);
    case tw::WGMMA: return Wgmma(fiber, x);
    case tw::WGMMA_FENCE: return void(fiber.has_fenced_registers = true);
    case tw::WGMMA_COMMIT: return void(++fiber.wgmmas.committed);
    case tw::WGMMA_WAIT: return Drain(fiber, fiber.wgmmas, x[0]);
  }
}

void Cluster::Finish(Fiber& fiber) {
  for (const Queue* queue : {&fiber.stores, &fiber.wgmmas})
    if (!queue->pending.empty())
      Fail(queue->pending.front().origin, "missing wait",
           "returns before this operation has finished; commit it and wait for its group");
  fiber.finished = true;
  if (blocks_.size() > 1) {
    fiber.home->outlived.Join(fiber.clock.seen);
    Release(fiber, everyone_.gathered);  // returning counts as arriving at the cluster's barrier
  }
  for (Meeting* meeting : {&fiber.home->warps[fiber.rank / kWarpSize], &fiber.home->named[0], &everyone_}) {
    --meeting->members;
    ReleaseIfFull(*meeting);
  }
  if (fiber.home->has_ended()) RequireVisitsOver(*fiber.home);
}

void Cluster::Suspend(Fiber& fiber, std::function<std::string()> awaited) {
  fiber.awaited = std::move(awaited);
  tilewright_switch(&fiber.stack, scheduler_);
  fiber.awaited = nullptr;
}

void Cluster::Wake(std::vector<Fiber*>& fibers) {
  ready_.insert(ready_.end(), fibers.begin(), fibers.end());
  fibers.clear();
}

void Cluster::Yield(Fiber& fiber) {
  if (!in_flight_.empty()) LandOne();
  ready_.push_back(&fiber);
  Suspend(fiber, nullptr);
}

void Cluster::Release(Fiber& fiber, Clock& into) {
  into.Join(fiber.clock);
  fiber.clock.seen.Raise(fiber.number, fiber.clock.seen[fiber.number] + 1);
}

// With an action, the meeting is an instruction, and orders no memory. Without one, it is a barrier.
void Cluster::Meet(Fiber& fiber, Meeting& meeting, const char* name, size_t expected, std::function<void()> action) {
  if (!meeting.waiting.empty() && (std::strcmp(meeting.name, name) || meeting.expected != expected)) {
    const Fiber& other = *meeting.waiting.front();
    Fail(fiber, "divergence",
         Text("reaches ", name, " while ", Name(other), " waits in ", meeting.name,
              meeting.expected != expected ? " for another number of threads" : "", " at ", other.file, ":",
              other.line));
  }
  if (!action) Release(fiber, meeting.gathered);
  meeting.name = name, meeting.expected = expected, meeting.action = std::move(action);
  meeting.waiting.push_back(&fiber);
  ReleaseIfFull(meeting);
  Suspend(fiber, [&meeting] {
    return Text(meeting.name, ", which ", meeting.waiting.size(), " of ",
                meeting.expected ? meeting.expected : meeting.members, " threads have reached");
  });
}

void Cluster::ReleaseIfFull(Meeting& meeting) {
  if (meeting.waiting.empty() || meeting.waiting.size() < (meeting.expected ? meeting.expected : meeting.members))
    return;
  if (meeting.action) {
    meeting.action();
  } else {
    for (Fiber* fiber : meeting.waiting) fiber->clock.Join(meeting.gathered);
    meeting.gathered = {};
  }
  Wake(meeting.waiting);
}

void Cluster::Sync(Fiber& fiber, tw::Scope scope, int barrier, int count) {
  if (scope == tw::WARP) return Meet(fiber, fiber.home->warps[fiber.rank / kWarpSize], "sync_warp", 0);
  if (scope == tw::CLUSTER) return Meet(fiber, everyone_, "sync_cluster", 0);
  if (barrier < 0 || barrier > 15) Fail(fiber, "out-of-bounds access", Text("uses barrier ", barrier, " of 16"));
  Meet(fiber, fiber.home->named[barrier], count ? "sync_named" : "sync_block", count);
}

void Cluster::Together(Fiber& fiber, int threads, const char* name, Operands operands,
                       std::function<void(std::span<Fiber>)> action) {
  Block& block = *fiber.home;
  const size_t group = fiber.rank / threads;
  Meeting& meeting = (threads == kWarpSize ? block.warps : block.warpgroups)[group];
  if (!meeting.waiting.empty()) {
    const Fiber& other = *meeting.waiting.front();
    if (other.line != fiber.line || std::strcmp(other.file, fiber.file))
      Fail(fiber, "divergence",
           Text("reaches ", name, " while ", Name(other), " waits in ", meeting.name, " at ", other.file, ":",
                other.line));
  }
  fiber.operands = operands;
  Meet(fiber, meeting, name, threads, [&] { action(block.fibers.subspan(group * threads, threads)); });
}

Touch Cluster::Enqueue(Fiber& fiber, Queue& queue, tw::Access access, Engine engine, std::function<void()> finish) {
  if (queue.agent < 0) queue.agent = agents_++;
  Touch touch = TouchBy(fiber, access, engine);
  touch.agent = queue.agent, touch.epoch = queue.committed + 1;
  queue.pending.push_back({touch.epoch, touch, std::move(finish)});
  return touch;
}

void Cluster::Drain(Fiber& fiber, Queue& queue, long long pending) {
  const long long done = queue.committed - pending;
  for (; !queue.pending.empty() && queue.pending.front().group <= done; queue.pending.pop_front())
    queue.pending.front().finish();
  if (queue.agent >= 0 && done > 0) fiber.clock.seen.Raise(queue.agent, done);
}

}  // namespace tilewright::simulator
