// Checks of ordinary accesses, and cp.async.

#include <cstring>

#include "cluster.h"

namespace tilewright::simulator {

Touch Cluster::TouchBy(const Fiber& fiber, tw::Access access, Engine engine) {
  const uint16_t number = fiber.number;
  return {fiber.file, fiber.line, fiber.clock.seen[number], number, number, access, engine};
}

void Cluster::Access(Fiber& fiber, Operands x) {
  const uint64_t pointer = x[0], bytes = x[1], alignment = x[2];
  const auto access = tw::Access(x[3]);
  if (access == tw::UPDATE || access == tw::POLL) Yield(fiber);  // a thread may be spinning on this word
  if (reinterpret_cast<uint64_t>(fiber.stack_top) - pointer <= launch_.stack_bytes)  // These are registers.
    return RequireNotInFlight(fiber, pointer, bytes, access);
  const uint64_t distance = pointer - reinterpret_cast<uint64_t>(blocks_[0].memory);
  if (distance >= shared_span_ * blocks_.size()) {
    RequireGlobal(fiber, reinterpret_cast<const void*>(pointer), bytes, alignment);
  } else {
    const size_t offset = SharedOffset(fiber, distance % shared_span_ + tw::SHARED_WINDOW, bytes, alignment);
    Record(Visit(fiber, distance / shared_span_), offset, bytes, TouchBy(fiber, access), fiber.clock);
  }
  RequireProgress(fiber, pointer, bytes, access);
}

// A launch cannot be interrupted, so a spin that nothing ends must become a report.
void Cluster::RequireProgress(Fiber& fiber, uint64_t pointer, size_t bytes, tw::Access access) {
  constexpr int kMostIdlePolls = 1 << 23;
  std::pair<uint64_t, uint64_t> found{pointer, 0};
  std::memcpy(&found.second, reinterpret_cast<const void*>(pointer), std::min(bytes, sizeof found.second));
  const bool is_known = std::ranges::find(fiber.polled, found) != fiber.polled.end();
  if (!is_known) {
    std::shift_right(fiber.polled.begin(), fiber.polled.end(), 1);
    fiber.polled[0] = found;
  }
  if (!is_known || access == tw::WRITE) {
    grid_.idle_polls = idle_polls_ = 0;
    return;
  }
  idle_polls_ += access != tw::READ;
  if (++grid_.idle_polls < kMostIdlePolls) return;
  Fail(fiber, "deadlock",
       idle_polls_ ? "spins on a word that no running block changes; a later block starts only when there is room"
                   : "spins on a plain load, which need never see another thread's write; use an atomic");
}

void Cluster::RequireGlobal(const Fiber& fiber, const void* pointer, size_t bytes, size_t alignment) const {
  const auto start = reinterpret_cast<uint64_t>(pointer);
  const auto holds = [&](Region region) {
    return region.start <= start && start < region.end && bytes <= region.end - start;
  };
  if (std::ranges::none_of(grid_.regions, holds))
    Fail(fiber, "out-of-bounds access", Text("touches ", bytes, " bytes that lie outside every array of the launch"));
  if (start % alignment)
    Fail(fiber, "misaligned access",
         Text("uses a global address that is ", start % alignment, " bytes past a multiple of ", alignment));
}

size_t Cluster::SharedOffset(const Fiber& fiber, long long address, size_t bytes, size_t alignment) const {
  const long long offset = address - tw::SHARED_WINDOW;
  if (offset < 0 || offset + bytes > launch_.shared_bytes)
    Fail(fiber, "out-of-bounds access",
         Text("touches ", bytes, " bytes from shared byte ", offset, ", and the block has ", launch_.shared_bytes));
  if (offset % alignment)
    Fail(fiber, "misaligned access",
         Text("uses shared byte ", offset, " where a multiple of ", alignment, " is needed"));
  return offset;
}

void Cluster::Record(Block& block, size_t offset, size_t bytes, const Touch& touch, const Clock& clock) {
  if (const auto conflict = block.shadow.Record(offset, bytes, touch, clock)) FailOnConflict(touch, *conflict);
}

Block& Cluster::Peer(const Fiber& fiber, long long rank) {
  if (size_t(rank) >= blocks_.size())
    Fail(fiber, "out-of-bounds access", Text("reaches for rank ", rank, " in a cluster of ", blocks_.size()));
  if (blocks_[rank].has_ended())
    Fail(fiber, "block has ended",
         Text("reaches into the block of rank ", rank, ", which has returned; end the kernel with sync_cluster()"));
  return blocks_[rank];
}

// A block's shared memory exists only while it runs, so a visit must be ordered after its start and before its end.
Block& Cluster::Visit(const Fiber& fiber, long long rank) {
  Block& block = Peer(fiber, rank);
  if (&block == fiber.home) return block;
  if (std::ranges::none_of(block.fibers, [&](const Fiber& host) { return fiber.clock.seen[host.number] > 0; }))
    Fail(fiber, "block has not started",
         Text("reaches into the block of rank ", rank, ", which may not be running yet; call sync_cluster() first"));
  block.visits[fiber.number] = TouchBy(fiber, tw::READ);
  return block;
}

void Cluster::RequireVisitsOver(const Block& block) const {
  for (const auto& [thread, visit] : block.visits)
    if (visit.epoch > block.outlived[thread])
      Fail(visit, "block has ended",
           Text("reaches into the block of rank ", &block - blocks_.data(),
                ", which may have returned; end the kernel with sync_cluster()"));
}

void Cluster::CpAsync(Fiber& fiber, Operands x) {
  const char* source = reinterpret_cast<const char*>(x[1]);
  const size_t bytes = x[2], read = x[3], offset = SharedOffset(fiber, x[0], bytes, bytes);
  if (read) RequireGlobal(fiber, source, read, bytes);
  const auto copy = [=, destination = fiber.home->memory + offset] {
    std::memset(destination, 0, bytes);
    if (read) std::memcpy(destination, source, read);
  };
  Record(*fiber.home, offset, bytes, Enqueue(fiber, fiber.copies, tw::WRITE, Engine::kCpAsync, copy), fiber.clock);
}

}  // namespace tilewright::simulator
