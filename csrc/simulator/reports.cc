// The wording of faults. A report's first line starts with "file:line: kind: ".

#include "cluster.h"

namespace tilewright::simulator {
namespace {

std::string Triple(const int (&x)[3], bool flat) {
  return flat ? Text(x[0]) : Text("(", x[0], ", ", x[1], ", ", x[2], ")");
}

std::string BlockName(const Fiber& fiber) { return "block " + Triple(fiber.block, fiber.grid[1] * fiber.grid[2] == 1); }

std::string Verb(const Touch& touch) {
  const char* verb = touch.only_reads() ? "reads" : touch.access == tw::WRITE ? "writes" : "atomically updates";
  constexpr const char* kEngines[] = {"", "starts a cp.async that ", "starts a TMA copy that ", "starts a wgmma that "};
  return Text(kEngines[int(touch.engine)], verb);
}

// Formats sorted numbers as "0-31, 64".
std::string Ranges(const std::vector<int>& numbers) {
  std::string text;
  for (size_t first = 0, last; first < numbers.size(); first = last + 1) {
    for (last = first; last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1;) ++last;
    text += Text(first ? ", " : "", numbers[first], last > first ? Text("-", numbers[last]) : "");
  }
  return text;
}

}  // namespace

std::string Cluster::Name(const Fiber& fiber) const {
  return Text("thread ", Triple(fiber.thread, launch_.block[1] * launch_.block[2] == 1), " of ", BlockName(fiber));
}

std::string Cluster::Describe(const Touch& touch) const {
  return Text(Name(fibers_[touch.thread]), " ", Verb(touch), " it at ", touch.file, ":", touch.line);
}

void Cluster::Fail(const Touch& touch, const char* kind, const std::string& detail) const {
  throw Fault{Text(touch.file, ":", touch.line, ": ", kind, ": ", Name(fibers_[touch.thread]), " ", detail)};
}

void Cluster::Fail(const Fiber& fiber, const char* kind, const std::string& detail) const {
  Fail(TouchBy(fiber, tw::READ), kind, detail);
}

void Cluster::FailOnConflict(const Touch& touch, const Conflict& conflict) const {
  const Touch& earlier = conflict.earlier;
  const std::string both = Text(Verb(touch), " shared byte ", conflict.offset, ", and ", Describe(earlier));
  if (conflict.lacks_only_fence)
    Fail(touch, "missing fence.proxy.async", both + "; the writer needs fence_proxy_async() before the barrier");
  if (earlier.engine == Engine::kThread && touch.engine == Engine::kThread)
    Fail(touch, "shared-memory race", both + ", with no barrier between them");
  if (earlier.only_reads())
    Fail(touch, "stage overwritten while it is being read", both + "; wait until the reader has released it");
  Fail(touch, earlier.engine == Engine::kThread ? "shared-memory race" : "missing wait",
       both + "; nothing makes it wait for that write");
}

void Cluster::FailOnDeadlock() const {
  for (const Block& block : blocks_)
    for (const auto& [offset, barrier] : block.barriers)
      if (barrier.missing == 0) RequireBytesBalanced(barrier);
  std::string first, lines;
  for (const Block& block : blocks_) {
    std::map<std::string, std::vector<int>> groups;
    for (const Fiber& fiber : block.fibers) {
      if (fiber.finished) continue;
      if (first.empty()) first = Text(fiber.file, ":", fiber.line);
      groups[Text(" at ", fiber.file, ":", fiber.line, " in ", fiber.awaited())].push_back(fiber.rank);
    }
    for (const auto& [where, ranks] : groups)
      lines += Text("\n  ", ranks.size() > 1 ? "threads " : "thread ", Ranges(ranks), " of ",
                    BlockName(block.fibers[0]), ranks.size() > 1 ? " wait" : " waits", where);
  }
  throw Fault{first + ": deadlock: no thread can go on" + lines};
}

}  // namespace tilewright::simulator
