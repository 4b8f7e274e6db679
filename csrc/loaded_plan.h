// A plan as the launcher holds it: it patches in the values of a call, and launches.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "cuda_launch.h"
#include "host_launch.h"
#include "simulator/simulator.h"

namespace tilewright {

inline constexpr uint64_t kLargeBytes = 8 << 20;

// Returns whether a launch takes its blocks last to first, if it `can`. The L2 cache holds only what a large launch
// touched last, so the next one starts at that end. Results do not depend on it.
inline bool GoesBackwards(const Call& call, bool can) {
  static std::atomic<bool> went_backwards;
  if (std::ranges::none_of(call.values, [](const Value& x) { return x.end - x.start >= kLargeBytes; })) return false;
  const bool backwards = can && !went_backwards.load(std::memory_order_relaxed);
  went_backwards.store(backwards, std::memory_order_relaxed);
  return backwards;
}

class Plan {
 public:
  Plan(std::string_view bytes, ffi::Any outcome, const Call& call) : outcome_(std::move(outcome)) {
    if (bytes.empty()) return;
    const char* cursor = bytes.data();
    std::memcpy(&launch_, cursor, sizeof launch_);
    cursor += sizeof launch_;
    if (launch_.next) {
      next_ = std::make_unique<const Plan>(bytes.substr(launch_.next), outcome_, call);
      bytes = bytes.substr(0, launch_.next);
    }
    if (launch_.backend == Backend::kRanges) {
      ranges_.resize((bytes.size() - sizeof launch_) / sizeof(Range));
      std::memcpy(ranges_.data(), cursor, ranges_.size() * sizeof(Range));
      return;
    }
    patches_.resize(launch_.patch_count);
    for (Patch& patch : patches_) {
      std::memcpy(&patch, cursor, sizeof patch);
      cursor += sizeof patch;
      patch.address -= call.values.at(patch.slot).word;
      can_go_backwards_ |= patch.kind == PatchKind::kBackwards;
    }
    TVM_FFI_ICHECK_LE(launch_.parameter_count, kMaxParameters);
    offsets_.resize(std::max(launch_.parameter_count, 1u));
    std::memcpy(offsets_.data(), cursor, launch_.parameter_count * sizeof(uint32_t));
    cursor += launch_.parameter_count * sizeof(uint32_t);
    parameters_.assign(cursor, bytes.data() + bytes.size());
    TVM_FFI_ICHECK_LE(parameters_.size(), kMaxParameterBytes);
  }

  bool Serves(const Call& call) const {
    return std::ranges::all_of(ranges_, [&](const Range& range) { return call.IsWithin(range); });
  }

  // Returns the plan's outcome, or the status of a launch that failed, or the simulator's report.
  ffi::Any Run(const Call& call, ffi::AnyView stream) const {
    if (launch_.backend == Backend::kNothing || launch_.backend == Backend::kRanges) return Finish(call, stream);
    std::optional<ContextScope> context;
    int status = launch_.backend == Backend::kCuda ? context.emplace(launch_.context).status() : 0;
    alignas(128) char parameters[kMaxParameterBytes];
    std::memcpy(parameters, parameters_.data(), parameters_.size());
    const bool backwards = GoesBackwards(call, can_go_backwards_);
    for (auto patch = patches_.begin(); patch != patches_.end() && status == 0; ++patch)
      if (patch->kind == PatchKind::kBackwards)
        parameters[patch->offset] = backwards;
      else
        status = Apply(*patch, call.values[patch->slot].word, parameters + patch->offset);
    if (launch_.backend == Backend::kSimulator) {
      std::vector<simulator::Region> regions;
      for (const Value& value : call.values) regions.push_back({value.start, value.end});
      const std::string report = simulator::Simulate(launch_, parameters, regions);
      return report.empty() ? Finish(call, stream) : ffi::Any(ffi::Bytes(report));
    }
    void* starts[kMaxParameters];
    for (size_t i = 0; i < offsets_.size(); ++i) starts[i] = parameters + offsets_[i];
    if (status == 0)
      status = context ? LaunchOnCuda(launch_, starts, call.Stream(stream)) : LaunchOnHost(launch_, parameters);
    return status ? ffi::Any(status) : Finish(call, stream);
  }

 private:
  ffi::Any Finish(const Call& call, ffi::AnyView stream) const { return next_ ? next_->Run(call, stream) : outcome_; }

  static int Apply(const Patch& patch, uint64_t word, char* field) {
    if (patch.kind == PatchKind::kPointer || patch.kind == PatchKind::kTensorMap) word += patch.address;
    if (patch.kind == PatchKind::kTensorMap) return ReplaceAddress(field, word);
    if (patch.kind == PatchKind::kFloat32) word = std::bit_cast<uint32_t>(float(std::bit_cast<double>(word)));
    std::memcpy(field, &word, patch.kind == PatchKind::kBool ? 1 : patch.kind >= PatchKind::kInt32 ? 4 : 8);
    return 0;
  }

  ffi::Any outcome_;
  Launch launch_{};
  bool can_go_backwards_ = false;
  std::vector<Range> ranges_;
  std::vector<Patch> patches_;
  std::vector<uint32_t> offsets_;
  std::string parameters_;
  std::unique_ptr<const Plan> next_;
};

}  // namespace tilewright
