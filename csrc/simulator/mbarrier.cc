// Barriers in shared memory. Their state is kept beside it, and their eight bytes are watched for races.

#include "cluster.h"

namespace tilewright::simulator {
namespace {

constexpr size_t kBytes = 8;
constexpr long long kCountLimit = 1 << 20;

}  // namespace

void Cluster::InitBarrier(Fiber& fiber, long long address, long long arrivals) {
  const size_t offset = SharedOffset(fiber, address, kBytes, kBytes);
  if (arrivals < 1 || arrivals >= kCountLimit) Fail(fiber, "bad mbarrier", Text("sets ", arrivals, " arrivals"));
  Record(*fiber.home, offset, kBytes, TouchBy(fiber, tw::WRITE), fiber.clock);
  MBarrier& barrier = fiber.home->barriers[offset] = {};
  barrier.agent = agents_++;
  barrier.arrivals = barrier.missing = arrivals;
}

MBarrier& Cluster::BarrierAt(Fiber& fiber, Block& block, long long address) {
  const size_t offset = SharedOffset(fiber, address, kBytes, kBytes);
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end())
    Fail(fiber, "bad mbarrier",
         Text("uses the mbarrier at shared byte ", offset, " before it is initialized; init it, then synchronize"));
  Record(block, offset, 1, TouchBy(fiber, tw::READ), fiber.clock);
  return found->second;
}

void Cluster::Arrive(Fiber& fiber, Block& block, long long address, long long bytes) {
  MBarrier& barrier = BarrierAt(fiber, block, address);
  if (bytes < 0 || barrier.expected + bytes >= kCountLimit)
    Fail(fiber, "wrong byte count", Text("expects ", bytes, " bytes"));
  if (barrier.missing == 0)
    Fail(fiber, "bad mbarrier",
         Text("arrives at an mbarrier whose phase has had its ", barrier.arrivals,
              " arrivals and still waits for bytes"));
  Release(fiber, barrier.gathered);
  if (bytes) barrier.announcement = TouchBy(fiber, tw::READ);
  barrier.expected += bytes;
  --barrier.missing;
  Settle(barrier);
}

void Cluster::Settle(MBarrier& barrier) {
  if (barrier.missing) return;
  if (barrier.started > barrier.expected) RequireBytesBalanced(barrier);
  if (barrier.landed != barrier.expected) return;
  barrier.released = barrier.gathered;
  barrier.released.seen.Raise(barrier.agent, ++barrier.phase);
  barrier.missing = barrier.arrivals;
  barrier.expected = barrier.started = barrier.landed = 0;
  Wake(barrier.waiting);
}

void Cluster::RequireBytesBalanced(const MBarrier& barrier) const {
  if (barrier.started != barrier.expected)
    Fail(barrier.announcement, "wrong byte count",
         Text("uses an mbarrier whose phase expects ", barrier.expected, " bytes, and its copies bring ",
              barrier.started));
}

void Cluster::WaitOnBarrier(Fiber& fiber, long long address, long long parity) {
  MBarrier& barrier = BarrierAt(fiber, *fiber.home, address);
  if (parity != 0 && parity != 1)
    Fail(fiber, "bad mbarrier", Text("waits for parity ", parity, ", which is not 0 or 1"));
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(&fiber);
    Suspend(fiber, [&barrier, address] {
      return Text("the mbarrier at shared byte ", address - tw::SHARED_WINDOW, ", whose phase ", barrier.phase,
                  " has had ", barrier.arrivals - barrier.missing, " of ", barrier.arrivals, " arrivals");
    });
  }
  fiber.clock.Join(barrier.released);
}

}  // namespace tilewright::simulator
