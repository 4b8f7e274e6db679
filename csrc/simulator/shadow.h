// Remembers who last touched each byte of a block's shared memory, to find accesses that nothing orders.
#pragma once

#include <optional>

#include "clock.h"
#include "host_abi.h"

namespace tilewright::simulator {

enum class Engine : uint8_t { kThread, kCpAsync, kTma, kWgmma };

// Asynchronous work is recorded when it starts, under the epoch that waiting for it will reveal.
struct Touch {
  const char* file;
  int line;
  uint32_t epoch;
  uint16_t agent, thread;
  tw::Access access;
  Engine engine;
  uint8_t bytes = 0;  // This is a mask over one word.

  bool only_reads() const { return access == tw::READ || access == tw::POLL; }
};

struct Conflict {
  Touch earlier;
  size_t offset;
  bool lacks_only_fence;
};

class Shadow {
 public:
  void Reset(size_t bytes) {
    words_.resize((bytes + 3) / 4);
    for (auto& touches : words_) touches.clear();
  }

  // Records `touch`, unless it conflicts with an earlier one that `clock` has not seen.
  std::optional<Conflict> Record(size_t offset, size_t bytes, Touch touch, const Clock& clock) {
    const bool crosses_proxies = touch.engine == Engine::kTma || touch.engine == Engine::kWgmma;
    for (size_t word = offset / 4; word * 4 < offset + bytes; ++word) {
      const size_t first = std::max(offset, word * 4), last = std::min(offset + bytes, word * 4 + 4);
      touch.bytes = ((1 << (last - first)) - 1) << first % 4;
      auto& touches = words_[word];
      for (Touch& earlier : touches) {
        if (!(earlier.bytes & touch.bytes)) continue;
        const bool ordered = earlier.epoch <= clock.seen[earlier.agent];
        const bool commutes = earlier.access == touch.access && touch.access != tw::WRITE;
        const bool polls = earlier.access == tw::POLL || touch.access == tw::POLL;
        const bool writes = earlier.access == tw::WRITE || touch.access == tw::WRITE;
        if (!ordered && !commutes && (writes || !polls)) return Conflict{earlier, first, false};
        if (crosses_proxies && !earlier.only_reads() && earlier.engine <= Engine::kCpAsync &&
            earlier.epoch > clock.fenced[earlier.agent])
          return Conflict{earlier, first, true};
        // Whatever is ordered after this touch is then ordered after the earlier one, which can be forgotten.
        if (touch.access == tw::WRITE || (commutes && (ordered || earlier.agent == touch.agent)))
          earlier.bytes &= ~touch.bytes;
      }
      std::erase_if(touches, [](const Touch& earlier) { return !earlier.bytes; });
      touches.push_back(touch);
    }
    return std::nullopt;
  }

 private:
  std::vector<std::vector<Touch>> words_;
};

}  // namespace tilewright::simulator
