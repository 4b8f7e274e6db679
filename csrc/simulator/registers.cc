// The registers that a wgmma in flight holds, and register budgets.

#include "cluster.h"

namespace tilewright::simulator {

void Cluster::Hold(Fiber& fiber, uint64_t pointer, size_t bytes, tw::Access access) {
  Touch wgmma = TouchBy(fiber, access, Engine::kWgmma);
  wgmma.epoch = fiber.wgmmas.committed + 1;
  // A chain of wgmmas into one accumulator holds it until the last has finished.
  std::erase_if(fiber.held, [&](const Held& held) {
    return held.start == pointer && held.end == pointer + bytes && held.wgmma.access == access;
  });
  fiber.held.push_back({pointer, pointer + bytes, wgmma});
}

void Cluster::WaitForWgmma(Fiber& fiber, long long pending) {
  Drain(fiber, fiber.wgmmas, pending);
  std::erase_if(fiber.held, [&](const Held& held) { return held.wgmma.epoch <= fiber.wgmmas.committed - pending; });
}

void Cluster::RequireNotInFlight(const Fiber& fiber, uint64_t pointer, size_t bytes, tw::Access access) const {
  for (const auto& [start, end, wgmma] : fiber.held) {
    const bool is_accumulator = wgmma.access == tw::WRITE;
    if (pointer < end && start < pointer + bytes && (is_accumulator || access == tw::WRITE))
      Fail(fiber, "register in flight",
           Text(access == tw::WRITE ? "writes " : "reads ", is_accumulator ? "an accumulator" : "a fragment of A",
                " of the wgmma at ", wgmma.file, ":", wgmma.line, "; commit it and wait for its group first"));
  }
}

void Cluster::SetBudget(Fiber& fiber, bool claims, int budget, int entry) {
  Block& block = *fiber.home;
  const int before = fiber.budget ? fiber.budget : entry, more = budget - before;
  if (claims ? more < 0 : more > 0)
    Fail(fiber, "bad register budget",
         Text(claims ? "claims" : "releases down to", " a budget of ", budget, ", and has ", before));
  while (block.spare_registers < more) {
    block.claiming.push_back(&fiber);
    Suspend(fiber, [=, &block] {
      return Text("claim_registers(", budget, "), which needs ", more, " more for each thread; they started with ",
                  entry, " each, and the block has ", block.spare_registers, " to spare in all");
    });
  }
  block.spare_registers -= more;
  fiber.budget = budget;
  if (!claims) Wake(block.claiming);
}

}  // namespace tilewright::simulator
