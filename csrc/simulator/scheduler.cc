// Runs a cluster's threads in a seeded order, and makes them meet.

#include <cstdio>
#include <cstring>

#include "cluster.h"

namespace tilewright::simulator {
namespace {

constexpr int kPatience = 4096;         // After this many idle polls, another cluster gets a turn.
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

Cluster::Cluster(Grid& grid)
    : grid_(grid),
      launch_(grid.launch),
      geometry_(launch_),
      shared_span_((launch_.shared_bytes + 1023) / 1024 * 1024),
      blocks_(geometry_.cluster_blocks()) {}

void Cluster::Populate(uint64_t number) {
  const size_t threads = geometry_.block_threads();
  char* shared = shared_arena_.Reserve(shared_span_ * blocks_.size());
  char* stack = stack_arena_.Reserve(launch_.stack_bytes * threads * blocks_.size());
  if (!shared || !stack) throw std::bad_alloc();
  std::memset(shared, kPoison, shared_span_ * blocks_.size());
  fibers_.assign(threads * blocks_.size(), {});
  everyone_ = {};
  released_.clear();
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
    block.spare_registers = 0;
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

bool Cluster::Run() {
  for (idle_polls_ = 0; !ready_.empty() || !in_flight_.empty();) {
    if (idle_polls_ > kPatience) return false;
    if (ready_.empty()) {
      LandOne();
      continue;
    }
    tilewright_switch(&scheduler_, TakeAny(ready_, grid_.random)->stack);
    if (fault_) throw *fault_;
  }
  if (everyone_.members) FailOnDeadlock();
  for (const Block& block : blocks_)
    for (const auto& [offset, barrier] : block.barriers) RequireBytesBalanced(barrier);
  grid_.idle_polls = 0;
  return true;
}

void Cluster::LandOne() { TakeAny(in_flight_, grid_.random)(); }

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
  reinterpret_cast<tw::Entry>(fiber.cluster->launch_.function)(fiber.cluster->grid_.parameters, &fiber);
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
    .arrive =
        [](tw::Thread* thread, int barrier, int count) {
          Guarded(thread, [&](Cluster& cluster, Fiber& fiber) { cluster.ArriveNamed(fiber, barrier, count); });
        },
    .yield = nullptr,  // Every atomic access yields here.
};

void Cluster::Execute(Fiber& fiber, tw::Operation operation, Operands x) {
  switch (operation) {
    case tw::ACCESS: return Access(fiber, x);
    case tw::OUT_OF_BOUNDS:
      Fail(fiber, "out-of-bounds access",
           Text("uses index ", x[1], x[2] > 1 ? Text(" with ", x[2], " lanes") : "", " on an axis of `",
                reinterpret_cast<const char*>(x[0]), "` whose size is ", x[3]));
    case tw::ACQUIRE: return fiber.clock.Join(released_[x[0]]);
    case tw::RELEASE: return Release(fiber, released_[x[0]]);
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
    case tw::TMA_STORE: return TmaStore(fiber, x, std::nullopt);
    case tw::TMA_REDUCE_ADD: return TmaStore(fiber, x.subspan(1), tw::Element(x[0]));
    case tw::BULK_LOAD: return BulkLoad(fiber, x);
    case tw::BULK_STORE: return BulkStore(fiber, x);
    case tw::TMA_STORE_COMMIT: return void(++fiber.stores.committed);
    case tw::TMA_STORE_WAIT: return Drain(fiber, fiber.stores, x[0]);
    case tw::LDMATRIX: return MoveMatrices(fiber, x, tw::READ);
    case tw::STMATRIX: return MoveMatrices(fiber, x, tw::WRITE);
    case tw::MMA: return Mma(fiber, x);
    case tw::WGMMA: return Wgmma(fiber, x);
    case tw::WGMMA_FENCE: return void(fiber.has_fenced_registers = true);
    case tw::WGMMA_COMMIT: return void(++fiber.wgmmas.committed);
    case tw::WGMMA_WAIT: return WaitForWgmma(fiber, x[0]);
    case tw::WGMMA_FRAGMENT: return Hold(fiber, x[0], 4, tw::READ);
    case tw::RELEASE_REGISTERS: return SetBudget(fiber, false, x[0], x[1]);
    case tw::CLAIM_REGISTERS: return SetBudget(fiber, true, x[0], x[1]);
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

void Cluster::Enter(Fiber& fiber, Meeting& meeting, const char* name, size_t expected) {
  if (!meeting.waiting.empty() && (std::strcmp(meeting.name, name) || meeting.expected != expected)) {
    const Fiber& other = *meeting.waiting.front();
    Fail(fiber, "divergence",
         Text("reaches ", name, " while ", Name(other), " waits in ", meeting.name,
              meeting.expected != expected ? " for another number of threads" : "", " at ", other.file, ":",
              other.line));
  }
  if (meeting.passed && meeting.expected != expected)
    Fail(fiber, "divergence",
         Text("counts ", expected, " threads at a barrier where arrive_named has counted ", meeting.expected));
  meeting.name = name, meeting.expected = expected;
}

// With an action, the meeting is an instruction, and orders no memory. Without one, it is a barrier.
void Cluster::Meet(Fiber& fiber, Meeting& meeting, const char* name, size_t expected, std::function<void()> action) {
  Enter(fiber, meeting, name, expected);
  if (!action) Release(fiber, meeting.gathered);
  meeting.action = std::move(action);
  meeting.waiting.push_back(&fiber);
  ReleaseIfFull(meeting);
  Suspend(fiber, [&meeting] {
    return Text(meeting.name, ", which ", meeting.waiting.size() + meeting.passed, " of ",
                meeting.expected ? meeting.expected : meeting.members, " threads have reached");
  });
}

void Cluster::ReleaseIfFull(Meeting& meeting) {
  const size_t arrived = meeting.waiting.size() + meeting.passed;
  if (!arrived || arrived < (meeting.expected ? meeting.expected : meeting.members)) return;
  meeting.passed = 0;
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
  Meet(fiber, NamedBarrier(fiber, barrier), count ? "sync_named" : "sync_block", count);
}

Meeting& Cluster::NamedBarrier(Fiber& fiber, int barrier) {
  if (barrier < 0 || barrier > 15) Fail(fiber, "out-of-bounds access", Text("uses barrier ", barrier, " of 16"));
  return fiber.home->named[barrier];
}

// A warp arrives as one, so no lane can arrive twice before another has arrived once.
void Cluster::ArriveNamed(Fiber& fiber, int barrier, int count) {
  Meeting& meeting = NamedBarrier(fiber, barrier);
  const long long operand = barrier;
  Together(fiber, kWarpSize, "arrive_named", {&operand, 1}, [&](std::span<Fiber> warp) {
    Enter(fiber, meeting, "sync_named", count);
    for (Fiber& lane : warp) {
      if (lane.operands[0] != barrier)
        Fail(lane, "divergence", Text("arrives at another barrier than ", Name(fiber), " does"));
      Release(lane, meeting.gathered);
    }
    meeting.passed += kWarpSize;
    ReleaseIfFull(meeting);
  });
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
