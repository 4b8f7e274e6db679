// Vector clocks. An agent is a thread, a barrier's phases, or a queue of asynchronous work; each counts its own epochs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tilewright::simulator {

class Epochs {
 public:
  uint32_t operator[](size_t agent) const { return agent < epochs_.size() ? epochs_[agent] : 0; }

  void Raise(size_t agent, uint32_t epoch) {
    if (agent >= epochs_.size()) epochs_.resize(agent + 1);
    epochs_[agent] = std::max(epochs_[agent], epoch);
  }

  void Join(const Epochs& other) {
    if (other.epochs_.size() > epochs_.size()) epochs_.resize(other.epochs_.size());
    for (size_t i = 0; i < other.epochs_.size(); ++i) epochs_[i] = std::max(epochs_[i], other.epochs_[i]);
  }

  void Meet(const Epochs& other) {
    epochs_.resize(std::min(epochs_.size(), other.epochs_.size()));
    for (size_t i = 0; i < epochs_.size(); ++i) epochs_[i] = std::min(epochs_[i], other.epochs_[i]);
  }

 private:
  std::vector<uint32_t> epochs_;
};

struct Clock {
  Epochs seen;    // These happened before this point.
  Epochs fenced;  // These of them are also behind a fence.proxy.async.

  void Join(const Clock& other) { seen.Join(other.seen), fenced.Join(other.fenced); }
  void Meet(const Clock& other) { seen.Meet(other.seen), fenced.Meet(other.fenced); }
};

}  // namespace tilewright::simulator
